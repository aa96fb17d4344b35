// Carries out a planned restore.

#include <algorithm>
#include <cstring>
#include <memory>

#include "kernels/checkpoint/restore.h"
#include "kernels/checkpoint/save.h"

namespace tfra_compat {

bool TableRestore::ReplacesValues() const {
  for (const auto& [unused, shard] : shards_) {
    for (const LoadPlan::Column& column : shard.plan.columns) {
      if (shard.storage->IsInitialized(column.id)) return true;
    }
    // Last, because a storage that has lost its rows cannot count them.
    const ShardStats stats = shard.storage->Stats();
    if (stats.own_rows + stats.base_rows > 0) return true;
  }
  return false;
}

void TableRestore::Verify() const {
  for (const RowStream& stream : streams_)
    stream.read([](Keys, const std::vector<const char*>&) {});
  for (const auto& [unused, shard] : shards_)
    SavedPolicy::Merge(shard.policies, shard.storage->spec());
}

void TableRestore::Run(const std::string& folder) {
  // In ascending order of shards, so that two restores cannot deadlock.
  std::map<int, std::unique_ptr<Loader>> loaders;
  for (auto& [number, shard] : shards_) {
    shard.plan.checkpoint_folder = folder;
    for (const std::string& name : shard.names) {
      shard.plan.checkpoint_position = SavedPosition(file_, name, number);
      if (!shard.plan.checkpoint_position.empty()) break;
    }
    loaders[number] = shard.storage->BeginLoad(shard.plan);
    if (shard.policies.empty()) continue;
    const PolicyState state = SavedPolicy::Merge(shard.policies, shard.storage->spec());
    loaders[number]->PutPolicyState(state);
    shard.now = state.now;
  }
  for (const RowStream& stream : streams_) {
    stream.read([&](Keys keys, const std::vector<const char*>& values) {
      for (const auto& [number, shard] : shards_) {
        if (stream.shard.value_or(number) != number) continue;
        Deliver(stream, keys, values, shard, *loaders[number]);
      }
    });
  }
  for (const auto& [unused, loader] : loaders) loader->Commit();
}

void TableRestore::Deliver(const RowStream& stream, Keys keys,
                           const std::vector<const char*>& values, const ShardPlan& shard,
                           Loader& loader) const {
  std::vector<ColumnId> columns;
  RowChunk chunk{stream.level, keys, {}};
  for (size_t c = 0; c < shard.names.size(); ++c) {
    const auto name = std::find(stream.names.begin(), stream.names.end(), shard.names[c]);
    if (name == stream.names.end()) continue;
    columns.push_back(shard.plan.columns[c].id);
    chunk.values.push_back(values[name - stream.names.begin()]);
  }
  if (columns.empty()) return;
  if ((spec_.geometry.shards() == 1 || stream.shard) && !stream.policy) {
    return loader.Put(columns, chunk);
  }

  std::vector<int64_t> indices;
  std::vector<size_t> positions;
  const int number = shard.storage->spec().shard;
  for (size_t i = 0; i < keys.size; ++i) {
    const Geometry::Location at = spec_.geometry.Locate(keys.data[i]);
    if (at.shard != number) continue;
    indices.push_back(at.index);
    positions.push_back(i);
  }
  chunk.keys = {indices.data(), indices.size()};
  const size_t bytes = spec_.row_bytes();
  std::vector<std::string> selected(indices.size() < keys.size ? columns.size() : 0);
  for (size_t c = 0; c < selected.size(); ++c) {
    selected[c].reserve(positions.size() * bytes);
    for (const size_t position : positions)
      selected[c].append(chunk.values[c] + position * bytes, bytes);
    chunk.values[c] = selected[c].data();
  }
  std::vector<Usage> usage(stream.policy ? positions.size() : 0);
  for (size_t i = 0; i < usage.size(); ++i) {
    std::memcpy(&usage[i], values.back() + positions[i] * sizeof(Usage), sizeof(Usage));
    usage[i] = stream.policy->Shifted(usage[i], shard.now);
  }
  if (stream.policy) chunk.usage = usage.data();
  loader.Put(columns, chunk);
}

}  // namespace tfra_compat
