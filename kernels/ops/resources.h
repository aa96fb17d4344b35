// A shard and its columns as TensorFlow resources. A column takes the place of one variable.

#ifndef KERNELS_OPS_RESOURCES_H_
#define KERNELS_OPS_RESOURCES_H_

#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "kernels/checkpoint/format.h"
#include "kernels/checkpoint/key_fields.h"
#include "kernels/checkpoint/save.h"
#include "kernels/ops/support.h"
#include "kernels/table/hit_rate.h"
#include "kernels/table/id_range.h"
#include "kernels/table/storage.h"
#include "tensorflow/core/framework/resource_mgr.h"

namespace tfra_compat {

struct Shard {
  std::string table_name;
  // All that two graphs must agree on to share the shard, in words.
  std::string contract;
  tf::DataType dtype;
  Shape row_shape;
  std::unique_ptr<Storage> storage;
  std::unique_ptr<IdRange> range;
  std::unique_ptr<KeyRecord> keys =
      std::make_unique<KeyRecord>(storage->spec().geometry.declared_rows());
  std::unique_ptr<IncrementalSaver> saver = std::make_unique<IncrementalSaver>();
  std::unique_ptr<HitRate> hit_rate = std::make_unique<HitRate>();
  std::unique_ptr<std::once_flag> warned_of_zeros = std::make_unique<std::once_flag>();
};

struct ShardResource : tf::ResourceBase {
  explicit ShardResource(std::shared_ptr<Shard> shard) : shard(std::move(shard)) {}
  std::string DebugString() const override { return shard->table_name + ": " + shard->contract; }

  const std::shared_ptr<Shard> shard;
};

struct ColumnRef {
  std::shared_ptr<Shard> shard;
  ColumnId id;
  bool is_slot = false;

  Storage& storage() const { return *shard->storage; }
  const ShardSpec& spec() const { return shard->storage->spec(); }
  IdRange& range() const { return *shard->range; }

  // A Find by the model, which counts towards the hit rate.
  void Lookup(Keys keys, char* rows, const ParallelFor& parallel) const {
    range().Read(keys, rows, [&](Keys kept) {
      const std::optional<size_t> hits = storage().FindAndCount(id, kept, rows, parallel);
      if (hits && !is_slot) shard->hit_rate->Add(kept.size, *hits);
    });
  }

  // An update by the model.
  void Update(const UpdateRequest& request, const ParallelFor& parallel) const {
    WarnOfDropped(request.keys);
    range().Update(storage(), request, parallel);
  }

  void WarnOfDropped(Keys keys) const {
    const bool is_unasked = !range().is_fixed() && range().mode() == OutOfRange::kZeros;
    if (const auto dropped = is_unasked ? range().FirstOutside(keys) : std::nullopt) {
      std::call_once(*shard->warned_of_zeros, [&] {
        LOG(WARNING) << "tfra_compat: table '" << shard->table_name << "': id " << *dropped
                     << " is out of range, so it reads zeros and is not trained, as in stock "
                        "TensorFlow on a GPU. TableOptions(out_of_range='key') gives such ids "
                        "rows, and out_of_range='zeros' ends this warning";
      });
    }
  }

  // For UpdateRequest. A step is one run of a Session, or one turn of a loop in it.
  std::optional<uint64_t> TrainingStep(tf::OpKernelContext* context, Rule rule) const {
    if (rule == Rule::kAssign && !is_slot) return std::nullopt;
    const tf::FrameAndIter turn = context->frame_iter();
    return context->step_id() * 0x9E3779B97F4A7C15u + turn.frame_id + turn.iter_id;
  }

  void CheckType(tf::DataType dtype) const {
    if (dtype == shard->dtype) return;
    Fail(ErrorCode::kInvalidArgument, "it holds ", tf::DataTypeString(shard->dtype), ", not ",
         tf::DataTypeString(dtype));
  }

  Pool PoolFrom(const tf::Tensor& samples) const {
    CheckType(samples.dtype());
    return Pool(spec().type, std::string(samples.tensor_data()));
  }
};

struct ColumnResource : tf::ResourceBase {
  explicit ColumnResource(ColumnRef column) : column(std::move(column)) {}
  std::string DebugString() const override { return "a column of " + column.shard->table_name; }

  const ColumnRef column;
};

// The column behind a handle. From here on, errors name its table.
inline ColumnRef ColumnInput(tf::OpKernelContext* context, int input, Subject& subject) {
  if (context->input(input).NumElements() != 1) {
    Fail(ErrorCode::kInvalidArgument, "input ", input, " is not one handle");
  }
  tf::core::RefCountPtr<ColumnResource> resource;
  Check(tf::LookupResource(context, tf::HandleFromInput(context, input), &resource));
  subject.table = resource->column.shard->table_name;
  return resource->column;
}

}  // namespace tfra_compat

#endif  // KERNELS_OPS_RESOURCES_H_
