#include "kernels/checkpoint/shard_writer.h"

#include "kernels/checkpoint/saved_policy.h"

namespace tfra_compat {
namespace {

template <typename Items>
Shape LengthOf(const Items& items) {
  return {static_cast<int64_t>(items.size())};
}

}  // namespace

ShardWriter::ShardWriter(const ShardSpec& spec, const Shape& row_shape,
                         const std::vector<NamedColumn>& columns, TensorWriter& file)
    : spec_(spec),
      columns_(columns),
      key_holder_(columns.front().name),
      file_(file),
      header_{spec.geometry, spec.shard, spec.wide, false, false, {}, {}, row_shape} {}

std::vector<ColumnId> ShardWriter::ids() const {
  std::vector<ColumnId> ids;
  for (const NamedColumn& column : columns_) ids.push_back(column.id);
  return ids;
}

void ShardWriter::WriteVariables(const std::function<void(size_t, const ChunkVisitor&)>& stream) {
  for (size_t c = 0; c < columns_.size(); ++c) {
    header_.base = header_.own = {};
    stream(c, [&](const RowChunk& chunk) { WriteChunk(chunk, c); });
  }
}

void ShardWriter::WriteChunk(const RowChunk& chunk, size_t first) {
  const bool own = chunk.level == Level::kOwn;
  ShardHeader::Extent& extent = own ? header_.own : header_.base;
  const std::string prefix = ChunkPrefix(key_holder_, spec_.shard, own, extent.chunks);
  if (first == 0) WriteKeys(prefix + "keys", chunk.keys);
  if (chunk.usage) WriteUsage(file_, prefix, chunk);
  const TensorInfo info{NameOf(spec_.type), WithRows(chunk.keys.size, header_.row_shape)};
  for (size_t c = 0; c < chunk.values.size(); ++c) {
    const std::string& name = columns_[first + c].name;
    file_.Write(ChunkPrefix(name, spec_.shard, own, extent.chunks) + "values", info,
                chunk.values[c]);
  }
  CountRows(chunk.level, chunk.keys.size);
  ++extent.chunks;
}

void ShardWriter::CountRows(Level level, size_t rows) {
  header_.base_rows_are_initial |= level == Level::kInitial;
  (level == Level::kOwn ? header_.own : header_.base).rows += rows;
}

void ShardWriter::ReferToBase(const std::string& id, bool base_rows_are_initial,
                              const Changes& changes) {
  header_.is_incremental = true;
  header_.base_rows_are_initial = base_rows_are_initial;
  file_.Write(BasePrefix(key_holder_, spec_.shard) + id, {"uint8", {0}}, "");
  for (const bool own : {false, true}) {
    const Changes::OnLevel& level = own ? changes.own : changes.base;
    CountRows(own ? Level::kOwn : Level::kBase, level.unchanged_rows);
    WriteKeys(LevelPrefix(key_holder_, spec_.shard, own) + "removed",
              {level.removed.data(), level.removed.size()});
  }
}

void ShardWriter::WritePolicy(const Storage& storage) {
  if (std::optional<PolicyState> state = storage.GetPolicyState()) {
    WritePolicyState(file_, ShardPrefix(key_holder_, spec_.shard), spec_, std::move(*state));
  }
}

void ShardWriter::Finish(const std::vector<Pool>& pools) {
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

void ShardWriter::WritePosition(const Storage& storage) {
  const std::string position = storage.Position();
  if (position.empty()) return;
  file_.Write(PositionName(key_holder_, spec_.shard), {"uint8", LengthOf(position)},
              position.data());
}

void ShardWriter::WriteKeys(const std::string& name, Keys indices) {
  keys_.clear();
  for (const int64_t index : indices) {
    keys_.push_back(spec_.geometry.KeyAt(spec_.shard, index).value());
  }
  file_.Write(name, {"int64", LengthOf(keys_)}, keys_.data());
}

}  // namespace tfra_compat
