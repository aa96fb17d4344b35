#include "kernels/checkpoint/save.h"

#include "kernels/checkpoint/saved_policy.h"

namespace tfra_compat {
namespace {

template <typename Items>
Shape LengthOf(const Items& items) {
  return {static_cast<int64_t>(items.size())};
}

std::string PositionName(const std::string& name, int shard) {
  return ShardPrefix(name, shard) + "position";
}

// Takes the chunks of a scan, and then writes the headers that describe them.
class ShardWriter {
 public:
  ShardWriter(const ShardSpec& spec, const Shape& row_shape,
              const std::vector<NamedColumn>& columns, TensorWriter& file)
      : spec_(spec),
        columns_(columns),
        key_holder_(columns.front().name),
        file_(file),
        header_{spec.geometry, spec.shard, spec.wide, false, false, {}, {}, row_shape} {}

  const ShardHeader& header() const { return header_; }

  // Calls one of the scans of Storage.
  template <typename Table, typename Scan>
  auto WriteRows(Table& storage, Scan scan) {
    std::vector<ColumnId> ids;
    for (const NamedColumn& column : columns_) ids.push_back(column.id);
    return (storage.*scan)(ids, RowsPerChunk(spec_.row_bytes()),
                           [this](const RowChunk& chunk) { WriteChunk(chunk); });
  }

  void WriteVariables(const std::function<void(size_t, const ChunkVisitor&)>& stream) {
    for (size_t c = 0; c < columns_.size(); ++c) {
      header_.base = header_.own = {};
      stream(c, [&](const RowChunk& chunk) { WriteChunk(chunk, c); });
    }
  }

  void ReferToBase(const std::string& id, bool base_rows_are_initial, const Changes& changes) {
    header_.is_incremental = true;
    header_.base_rows_are_initial = base_rows_are_initial;
    file_.Write(BasePrefix(key_holder_, spec_.shard) + id, {"uint8", {0}}, "");
    for (const bool own : {false, true}) {
      const Changes::OnLevel& level = own ? changes.own : changes.base;
      (own ? header_.own : header_.base).rows += level.unchanged_rows;
      WriteKeys(LevelPrefix(key_holder_, spec_.shard, own) + "removed",
                {level.removed.data(), level.removed.size()});
    }
  }

  void Finish(const std::vector<Pool>& pools) {
    const std::vector<int64_t> fields = header_.Encode();
    for (size_t c = 0; c < columns_.size(); ++c) {
      const std::string prefix = ShardPrefix(columns_[c].name, spec_.shard);
      const std::string& samples = pools[c].samples();
      const int64_t pool_size = samples.size() / SizeOf(spec_.type);
      file_.Write(prefix + "header", {"int64", LengthOf(fields)}, fields.data());
      file_.Write(prefix + "keys_from", {"uint8", LengthOf(key_holder_)}, key_holder_.data());
      file_.Write(prefix + "pool", {NameOf(spec_.type), {pool_size}}, samples.data());
      if (pools[c].is_trained()) file_.Write(prefix + "pool_is_trained", {"uint8", {0}}, "");
    }
  }

  // After the rows, so that it also vouches for them.
  void WritePosition(const Storage& storage) {
    const std::string position = storage.Position();
    if (position.empty()) return;
    file_.Write(PositionName(key_holder_, spec_.shard), {"uint8", LengthOf(position)},
                position.data());
  }

  // Before the rows. By later clocks, they would seem to have been idle while the save ran.
  void WritePolicy(const Storage& storage) {
    if (std::optional<PolicyState> state = storage.GetPolicyState()) {
      WritePolicyState(file_, ShardPrefix(key_holder_, spec_.shard), spec_, std::move(*state));
    }
  }

 private:
  void WriteKeys(const std::string& name, Keys indices) {
    keys_.clear();
    for (const int64_t index : indices) {
      keys_.push_back(spec_.geometry.KeyAt(spec_.shard, index).value());
    }
    file_.Write(name, {"int64", LengthOf(keys_)}, keys_.data());
  }

  // The chunk has the values of the columns from `first` on.
  void WriteChunk(const RowChunk& chunk, size_t first = 0) {
    const bool own = chunk.level == Level::kOwn;
    ShardHeader::Extent& extent = own ? header_.own : header_.base;
    header_.base_rows_are_initial |= chunk.level == Level::kInitial;
    const std::string prefix = ChunkPrefix(key_holder_, spec_.shard, own, extent.chunks);
    if (first == 0) WriteKeys(prefix + "keys", chunk.keys);
    if (chunk.usage) WriteUsage(file_, prefix, chunk);
    const TensorInfo info{NameOf(spec_.type), WithRows(chunk.keys.size, header_.row_shape)};
    for (size_t c = 0; c < chunk.values.size(); ++c) {
      const std::string& name = columns_[first + c].name;
      file_.Write(ChunkPrefix(name, spec_.shard, own, extent.chunks) + "values", info,
                  chunk.values[c]);
    }
    extent.rows += chunk.keys.size;
    ++extent.chunks;
  }

  const ShardSpec& spec_;
  const std::vector<NamedColumn>& columns_;
  const std::string& key_holder_;
  TensorWriter& file_;
  ShardHeader header_;
  std::vector<int64_t> keys_;
};

}  // namespace

void SaveShard(const Storage& storage, const Shape& row_shape,
               const std::vector<NamedColumn>& columns, TensorWriter& file) {
  ShardWriter writer(storage.spec(), row_shape, columns, file);
  writer.WritePolicy(storage);
  writer.Finish(writer.WriteRows(storage, &Storage::Scan));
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
