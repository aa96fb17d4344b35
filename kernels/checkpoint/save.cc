#include "kernels/checkpoint/save.h"

#include "kernels/checkpoint/format.h"

namespace tfra_compat {

void SaveShard(const Storage& storage, const Shape& row_shape,
               const std::vector<NamedColumn>& columns, TensorWriter& file) {
  const ShardSpec& spec = storage.spec();
  const std::string dtype = NameOf(spec.type);
  const std::string& key_holder = columns.front().name;
  const auto length = [](const auto& items) { return Shape{static_cast<int64_t>(items.size())}; };
  ShardHeader header{spec.geometry, spec.shard, spec.wide, false, {}, {}, row_shape};

  std::vector<ColumnId> ids;
  for (const NamedColumn& column : columns) ids.push_back(column.id);
  std::vector<int64_t> keys;
  const auto write_chunk = [&](const RowChunk& chunk) {
    const bool own = chunk.level == Level::kOwn;
    ShardHeader::Extent& extent = own ? header.own : header.legacy;
    header.legacy_is_initial |= chunk.level == Level::kInitial;
    keys.clear();
    for (const int64_t index : chunk.keys) {
      keys.push_back(spec.geometry.KeyAt(spec.shard, index).value());
    }
    const auto prefix = [&](const std::string& name) {
      return ChunkPrefix(name, spec.shard, own, extent.chunks);
    };
    file.Write(prefix(key_holder) + "keys", {"int64", length(keys)}, keys.data());
    for (size_t c = 0; c < columns.size(); ++c) {
      file.Write(prefix(columns[c].name) + "values", {dtype, WithRows(keys.size(), row_shape)},
                 chunk.values[c]);
    }
    extent.rows += keys.size();
    ++extent.chunks;
  };
  const std::vector<Pool> pools = storage.Scan(ids, RowsPerChunk(spec.row_bytes()), write_chunk);

  const std::vector<int64_t> fields = header.Encode();
  for (size_t c = 0; c < columns.size(); ++c) {
    const std::string prefix = ShardPrefix(columns[c].name, spec.shard);
    const std::string& samples = pools[c].samples();
    const int64_t pool_size = samples.size() / SizeOf(spec.type);
    file.Write(prefix + "header", {"int64", length(fields)}, fields.data());
    file.Write(prefix + "keys_from", {"uint8", length(key_holder)}, key_holder.data());
    file.Write(prefix + "pool", {dtype, {pool_size}}, samples.data());
  }
}

}  // namespace tfra_compat
