#include "kernels/checkpoint/save.h"

#include "kernels/checkpoint/saved_policy.h"
#include "kernels/checkpoint/shard_writer.h"
#include "kernels/checkpoint/stock_save.h"

namespace tfra_compat {

void SaveShard(const Storage& storage, const Shape& row_shape,
               const std::vector<NamedColumn>& columns, TensorWriter& file) {
  ShardWriter writer(storage.spec(), row_shape, columns, file);
  writer.WritePolicy(storage);
  const std::optional<std::vector<Pool>> pools = WriteStockRows(storage, columns, writer, file);
  writer.Finish(pools ? *pools : writer.WriteRows(storage, &Storage::Scan));
  writer.WritePosition(storage);
}

void SaveVariables(const ShardSpec& spec, const Shape& row_shape,
                   const std::vector<std::string>& names, const std::vector<Pool>& pools,
                   const std::optional<PolicyState>& policy,
                   const std::function<void(size_t, const ChunkVisitor&)>& stream,
                   TensorWriter& file) {
  std::vector<NamedColumn> columns;
  for (const std::string& name : names) columns.push_back({name, {}});
  ShardWriter writer(spec, row_shape, columns, file);
  if (policy) WritePolicyState(file, ShardPrefix(names.front(), spec.shard), spec, *policy);
  writer.WriteVariables(stream);
  writer.Finish(pools);
}

std::string SavedPosition(TensorReader& file, const std::string& name, int shard) {
  std::string position;
  if (file.Find(PositionName(name, shard))) file.Read(PositionName(name, shard), &position);
  return position;
}

void IncrementalSaver::Save(Storage& storage, const Shape& row_shape,
                            const std::vector<NamedColumn>& columns, TensorWriter& file,
                            BaseStore& bases) {
  const std::lock_guard lock(mutex_);
  const ShardStats stats = storage.Stats();
  const size_t rows = stats.own_rows + stats.base_rows;
  if (rows * columns.size() * storage.spec().row_bytes() < kLeastBytes) {
    base_.reset();
    SaveShard(storage, row_shape, columns, file);
    return bases.Sweep("");
  }

  ShardWriter writer(storage.spec(), row_shape, columns, file);
  writer.WritePolicy(storage);
  std::optional<Changes> changes;
  if (base_ && base_->columns == columns && bases.Has(base_->id)) {
    changes = writer.WriteRows(storage, &Storage::ScanChanges);
  }
  if (!changes) {
    // First, because the storage forgets the old base even if the new one fails.
    base_.reset();
    bool base_rows_are_initial = false;
    const std::string id = bases.Create([&](TensorWriter& base_file) {
      ShardWriter full(storage.spec(), row_shape, columns, base_file);
      const std::vector<Pool> pools = full.WriteRows(storage, &Storage::ScanAndTrack);
      full.Finish(pools);
      base_rows_are_initial = full.header().base_rows_are_initial;
      const size_t base_rows = full.header().base.rows, own_rows = full.header().own.rows;
      changes = Changes{{base_rows, {}}, {own_rows, {}}, pools};
    });
    base_ = Base{id, columns, base_rows_are_initial};
  }
  const size_t written = writer.header().base.rows + writer.header().own.rows;
  writer.ReferToBase(base_->id, base_->base_rows_are_initial, *changes);
  writer.Finish(changes->pools);
  writer.WritePosition(storage);
  bases.Sweep(base_->id);
  // Changes only add up. From half of the rows on, a new base pays for itself.
  if (written + changes->base.removed.size() + changes->own.removed.size() > rows / 2) {
    base_.reset();
  }
}

}  // namespace tfra_compat
