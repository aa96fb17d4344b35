#include "kernels/checkpoint/erasure.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <utility>

#include "kernels/checkpoint/saved_policy.h"

namespace tfra_compat {

Erasure::Erasure(TensorReader& file, Keys keys, std::map<std::string, std::string> new_bases)
    : file_(file), keys_(keys.begin(), keys.end()), new_bases_(std::move(new_bases)) {}

void Erasure::AddTable(const std::vector<std::string>& names) {
  const SavedTable first(file_, names.front());
  const int64_t declared_rows = first.geometry().declared_rows();
  buckets_ = first.wide() ? declared_rows : 0;
  std::set<int> numbers;
  for (const int64_t key : keys_) {
    const int64_t row = FloorMod(key, declared_rows);
    if (first.wide() || row == key) base_rows_.insert(row);
    numbers.insert(first.geometry().Locate(key).shard);
  }
  for (const int number : numbers) {
    // One shard at a time, as each holds a pool. A base, or a slot of one partition, has only some.
    std::list<SavedTable> tables;
    Shards shards;
    for (const std::string& name : names) {
      if (!file_.Find(ShardPrefix(name, number) + "header")) continue;
      shards.push_back(&tables.emplace_back(file_, name).Shard(number));
      if (shards.back()->keys_from != shards.front()->name) {
        Fail(ErrorCode::kFailedPrecondition, name, " does not share the keys of ", names.front());
      }
    }
    if (!shards.empty()) EraseShard(tables.front(), shards);
  }
}

std::vector<int64_t> Erasure::ReadIntegers(const std::string& name) const {
  std::vector<int64_t> integers(LengthOfVector(file_, name, "int64"));
  std::string bytes;
  file_.Read(name, &bytes);
  std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(integers.data()));
  return integers;
}

bool Erasure::IsErased(int64_t key) {
  if (keys_.count(key)) return true;
  if (buckets_ > 0 && base_rows_.count(FloorMod(key, buckets_))) found.neighbours.insert(key);
  return false;
}

void Erasure::EraseShard(const SavedTable& table, const Shards& shards) {
  const SavedShard& weights = *shards.front();
  ShardHeader header = weights.header;
  const auto is_erased = [this](int64_t key) { return IsErased(key); };
  const std::set<int64_t> dropped = DropRows(shards, true, is_erased, header);
  found.own_keys.insert(dropped.begin(), dropped.end());
  if (header.is_incremental) {
    header.own.rows = weights.header.own.rows;
    table.Stream({&weights}, true, [&](Keys keys, const std::vector<const char*>&) {
      for (const int64_t key : keys) header.own.rows -= keys_.count(key);
    });
  }
  if (!header.base_rows_are_initial) ResetBaseRows(table, shards);
  if (weights.is_stock) ResetTensors(table, shards, dropped, header);
  EraseMentions(weights);

  const std::vector<int64_t> before = weights.header.Encode(), after = header.Encode();
  for (size_t field = 0; field < after.size(); ++field) {
    if (after[field] == before[field]) continue;
    for (const SavedShard* shard : shards) {
      edits_[ShardPrefix(shard->name, header.shard) + "header"].rows[field].emplace(
          reinterpret_cast<const char*>(&after[field]), sizeof(int64_t));
    }
  }
}

std::set<int64_t> Erasure::DropRows(const Shards& shards, bool own,
                                    const std::function<bool(int64_t)>& goes, ShardHeader& header) {
  ShardHeader::Extent& extent = own ? header.own : header.base;
  std::set<int64_t> dropped;
  int64_t kept_chunks = 0;
  for (int64_t chunk = 0; chunk < extent.chunks; ++chunk) {
    const std::vector<int64_t> keys =
        ReadIntegers(ChunkPrefix(shards.front()->name, header.shard, own, chunk) + "keys");
    std::vector<size_t> places;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (goes(keys[i])) places.push_back(i), dropped.insert(keys[i]);
    }
    extent.rows -= places.size();
    // A header cannot state more chunks than rows, so an empty one goes, and the later move up.
    const bool is_empty = places.size() == keys.size();
    for (const SavedShard* shard : shards) {
      if (!is_empty && places.empty() && kept_chunks == chunk) break;
      const std::string prefix = ChunkPrefix(shard->name, header.shard, own, chunk);
      for (const std::string& name : file_.NamesStartingWith(prefix, SIZE_MAX)) {
        TensorEdit& edit = edits_[name];
        for (const size_t i : places) edit.rows[i].reset();
        edit.is_deleted = is_empty;
        edit.new_name =
            ChunkPrefix(shard->name, header.shard, own, kept_chunks) + name.substr(prefix.size());
      }
    }
    kept_chunks += !is_empty;
  }
  extent.chunks = kept_chunks;
  return dropped;
}

void Erasure::ResetBaseRows(const SavedTable& table, const Shards& shards) {
  const ShardHeader& header = shards.front()->header;
  const size_t bytes = RowBytes(table.type(), table.shape());
  std::string values, initial(bytes, '\0');
  for (int64_t chunk = 0; chunk < header.base.chunks; ++chunk) {
    const std::vector<int64_t> rows =
        ReadIntegers(ChunkPrefix(shards.front()->name, header.shard, false, chunk) + "keys");
    std::vector<size_t> places;
    for (size_t i = 0; i < rows.size(); ++i) {
      if (base_rows_.count(rows[i])) places.push_back(i);
    }
    if (places.empty()) continue;
    for (const SavedShard* shard : shards) {
      const std::string name = ChunkPrefix(shard->name, header.shard, false, chunk) + "values";
      file_.Read(name, &values);
      if (values.size() != rows.size() * bytes) {
        Fail(ErrorCode::kDataLoss, name, " does not fit the weights");
      }
      for (const size_t i : places) {
        shard->pool.Draw(rows[i], bytes / SizeOf(table.type()), initial.data());
        if (values.compare(i * bytes, bytes, initial) == 0) continue;
        edits_[name].rows[i] = initial;
        found.base_rows.insert(rows[i]);
      }
    }
  }
}

void Erasure::ResetTensors(const SavedTable& table, const Shards& shards,
                           const std::set<int64_t>& dropped, ShardHeader& header) {
  const Geometry& geometry = header.geometry;
  const SavedShard& weights = *shards.front();
  // A tensor that holds the initial value has data only in its own rows.
  std::map<int64_t, size_t> places;
  std::vector<int64_t> ids, positions;
  for (const int64_t id : base_rows_) {
    const Geometry::Location at = geometry.Locate(id);
    if (at.shard != header.shard || (header.base_rows_are_initial && !dropped.count(id))) continue;
    places[id] = ids.size();
    ids.push_back(id), positions.push_back(at.index);
  }
  if (ids.empty()) return;
  const size_t bytes = RowBytes(table.type(), table.shape());
  for (const SavedShard* shard : shards) {
    std::string rows(ids.size() * bytes, '\0');
    for (size_t i = 0; i < ids.size(); ++i) {
      shard->pool.Draw(ids[i], bytes / SizeOf(table.type()), &rows[i * bytes]);
    }
    const auto take = [&](Keys keys, const std::vector<const char*>& values) {
      for (size_t i = 0; i < keys.size; ++i) {
        const auto place = places.find(keys.data[i]);
        if (place != places.end())
          rows.replace(place->second * bytes, bytes, values[0] + i * bytes, bytes);
      }
    };
    if (header.base_rows_are_initial) table.Stream({shard}, false, take);
    const std::vector<bool> differed = SetRows(StockRowsName(shard->name, header.shard),
                                               {positions.data(), ids.size()}, rows.data(), bytes);
    for (size_t i = 0; i < ids.size(); ++i) {
      if (differed[i] && !dropped.count(ids[i])) found.base_rows.insert(ids[i]);
    }
  }
  if (weights.header.own.rows > 0 && weights.header.own.chunks == 0) {
    // Every row is an own row, and no list can say that one is not. Base data trains alike.
    if (header.base.rows > 0) Fail(ErrorCode::kDataLoss, "it has base rows under unlisted keys");
    header.base.rows = std::exchange(header.own.rows, 0);
  } else if (weights.has_base_rows_in_tensor) {
    // The tensor now supplies these base rows, so the chunks must not.
    DropRows(shards, false, [&](int64_t id) { return dropped.count(id) > 0; }, header);
    header.base.rows += dropped.size();
  }
}

void Erasure::EraseMentions(const SavedShard& weights) {
  const int number = weights.header.shard;
  if (const auto policy = SavedPolicy::Find(file_, ShardPrefix(weights.name, number))) {
    policy->ForEachWaitingChunk([&](const std::string& name, const std::vector<int64_t>& pairs) {
      for (size_t i = 0; i < pairs.size(); i += 2) {
        if (IsErased(pairs[i])) edits_[name].rows[i / 2], found.waiting_keys.insert(pairs[i]);
      }
    });
  }
  if (!weights.header.is_incremental) return;
  const std::string removed = LevelPrefix(weights.name, number, true) + "removed";
  const std::vector<int64_t> keys = ReadIntegers(removed);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (keys_.count(keys[i])) edits_[removed].rows[i];
  }
  if (const auto renewed = new_bases_.find(weights.base); renewed != new_bases_.end()) {
    const std::string prefix = BasePrefix(weights.name, number);
    edits_[prefix + weights.base].new_name = prefix + renewed->second;
  }
}

std::vector<bool> Erasure::SetRows(const std::string& name, Keys positions, const char* rows,
                                   size_t row_bytes) {
  std::multimap<int64_t, size_t> wanted;
  for (size_t i = 0; i < positions.size; ++i) wanted.emplace(positions.data[i], i);
  std::vector<bool> differed(positions.size);
  const auto among = [&](RowRange range) {
    return std::pair(wanted.lower_bound(range.start), wanted.lower_bound(range.end()));
  };
  for (const RowRange stored : file_.StoredRanges(name)) {
    if (among(stored).first == among(stored).second) continue;
    file_.Stream(name, stored, RowsPerChunk(row_bytes), [&](RowRange range, const char* values) {
      for (auto [each, end] = among(range); each != end; ++each) {
        const auto [position, i] = *each;
        const char* row = rows + i * row_bytes;
        differed[i] = std::memcmp(values + (position - range.start) * row_bytes, row, row_bytes);
        if (differed[i]) edits_[name].rows[position].emplace(row, row_bytes);
      }
    });
  }
  return differed;
}

}  // namespace tfra_compat
