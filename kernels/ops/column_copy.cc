#include "kernels/ops/column_copy.h"

#include <algorithm>

#include "kernels/checkpoint/as_tensor.h"
#include "kernels/checkpoint/packed_tensors.h"
#include "kernels/checkpoint/restore.h"
#include "kernels/checkpoint/saved_range.h"
#include "kernels/table/memory.h"

namespace tfra_compat {
namespace {

// The variable's name within a copy, which errors show. A copy may go into another variable.
constexpr char kCopied[] = "the copied table";

std::string_view PackedIn(const tf::Tensor& copy) { return {BytesOf(copy), copy.TotalBytes()}; }

// A load leaves a key in place while another column has a value for it.
void RemoveKeysAbsentFrom(SavedTable& copied, Storage& storage) {
  if (storage.Stats().own_rows == 0) return;
  std::vector<int64_t> kept, absent;
  if (copied.wide() == storage.spec().wide) {
    copied.Stream({&copied.FirstShard()}, true, [&](Keys keys, const std::vector<const char*>&) {
      for (const int64_t key : keys) kept.push_back(copied.geometry().Locate(key).index);
    });
  }
  std::sort(kept.begin(), kept.end());
  storage.Scan({}, RowsPerChunk(sizeof(int64_t)), [&](const RowChunk& chunk) {
    if (chunk.level != Level::kOwn) return;
    for (const int64_t key : chunk.keys) {
      if (!std::binary_search(kept.begin(), kept.end(), key)) absent.push_back(key);
    }
  });
  storage.Remove({absent.data(), absent.size()});
}

}  // namespace

void OutputCopy(tf::OpKernelContext* context, int output, const ColumnRef& column) {
  column.CheckType(context->expected_output_dtype(output));
  Storage& storage = column.storage();
  if (!storage.IsInitialized(column.id)) {
    Fail(ErrorCode::kFailedPrecondition, "it is uninitialized, and so has no value to fetch");
  }
  storage.RemoveExpired();
  TensorPacker packer;
  SaveRange(column.range(), kCopied, column.spec().shard, packer);
  column.shard->keys->Save(kCopied, column.spec().shard, packer);
  SaveShard(storage, column.shard->row_shape, {{kCopied, column.id}}, packer);
  Shape shape(column.shard->row_shape.size() + 2, 1);
  shape.back() = packer.size() / SizeOf(column.spec().type);
  packer.MoveTo(BytesOf(Output(context, output, shape)));
}

bool IsCopy(const ColumnRef& column, const tf::Tensor& value) {
  return static_cast<size_t>(value.dims()) == column.shard->row_shape.size() + 2 &&
         PackedTensors::AreIn(PackedIn(value));
}

void LoadCopy(const ColumnRef& column, const tf::Tensor& copy) {
  const ShardSpec& spec = column.spec();
  PackedTensors file(PackedIn(copy));
  SavedTable copied(file, kCopied, spec.type,
                    WithRows(spec.geometry.declared_rows(), column.shard->row_shape));
  if (!copied.geometry().RoutesLike(spec.geometry) || copied.first_shard() != spec.shard) {
    Fail(ErrorCode::kFailedPrecondition, "the value was fetched from a partition that holds other ",
         "ids than this one. To move rows between partitions, go through a checkpoint");
  }
  TableRestore restore(file, {{kCopied, &column.storage(), column.id, std::nullopt}},
                       column.shard->row_shape);
  KeyFields fields = column.shard->keys->CheckRestore(file, kCopied);
  restore.Verify();
  // A later hash would add a term to every penalty, and under a limit any later key would push
  // out one of the copy. Otherwise an id keeps its slots, as it does in a static table.
  if ((spec.wide && !column.is_slot) || spec.policy.max_rows > 0) {
    RemoveKeysAbsentFrom(copied, column.storage());
  }
  restore.Run();
  if (column.is_slot) return;
  column.shard->keys->Inherit(std::move(fields));
  column.range().Follow(ModeAfterRestore(file, kCopied, column.range().mode()));
}

void OutputRowsOfCopy(tf::OpKernelContext* context, int output, const tf::Tensor& copy) {
  PackedTensors file(PackedIn(copy));
  const SavedTable copied(file, kCopied);
  const Geometry& geometry = copied.geometry();
  const int shard = copied.first_shard();
  const ValueType type = ValueTypeOf(context->expected_output_dtype(output));
  Shape shape = copied.shape();
  shape[0] = geometry.RowsIn(shard);
  RequireRoomForRows(shape[0], RowBytes(type, shape));
  ReadAsTensor(file, kCopied, type, copied.shape(), geometry, Reshard::kNever,
               {geometry.OffsetOf(shard), shape[0]}, BytesOf(Output(context, output, shape)));
}

void RequireRoomForRows(int64_t rows, size_t row_bytes) {
  if (rows <= static_cast<int64_t>(PhysicalMemoryBytes() / row_bytes)) return;
  Fail(ErrorCode::kResourceExhausted, "its ", rows,
       " declared rows do not fit in memory, so it cannot be read whole. Look rows up by id, or "
       "use tfra_compat.table(variable).export()");
}

}  // namespace tfra_compat
