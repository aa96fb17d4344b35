#include "kernels/checkpoint/tfra_table.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <set>
#include <utility>

namespace tfra_compat {
namespace {

// What TFRA calls the slots that TensorFlow numbers `Adam`, `Adam_1` and so on.
const std::map<std::string, std::vector<std::string>> kSlotNames = {
    {"Adadelta", {"Adadelta_accum"}},
    {"Adadelta_1", {"Adadelta_accum_update"}},
    {"Adagrad", {"Adagrad_accumulator"}},
    {"AdagradDA", {"AdagradDA_gradient_accumulator"}},
    {"AdagradDA_1", {"AdagradDA_gradient_squared_accumulator"}},
    {"Adam", {"Adam_m"}},
    {"Adam_1", {"Adam_v"}},
    {"Ftrl", {"Ftrl_accum"}},
    {"Ftrl_1", {"Ftrl_linear"}},
    {"Momentum", {"Momentum_momentum"}},
    {"ProximalAdagrad", {"ProximalAdagrad_accumulator"}},
    {"RMSProp", {"RMSProp_rms"}},
    {"RMSProp_1", {"RMSProp_mg", "RMSProp_momentum"}},  // Only the centered one has `mg`.
    {"RMSProp_2", {"RMSProp_momentum"}},
};

template <typename T>
T Element(const std::string& bytes, size_t index) {
  T value;
  std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

std::string Flat(std::string name) {
  std::replace(name.begin(), name.end(), '/', '_');
  return name;
}

// The flat names that may stand for `name`, best first.
std::vector<std::string> FlatNamesFor(const std::string& name) {
  std::vector<std::string> names = {Flat(name)};
  const size_t slash = name.rfind('/');
  const auto slots = kSlotNames.find(name.substr(slash + 1));
  if (slash == std::string::npos || slots == kSlotNames.end()) return names;
  for (const std::string& slot : slots->second)
    names.push_back(Flat(name.substr(0, slash + 1)) + slot);
  return names;
}

void CheckComplete(const std::vector<TfraShardName>& shards) {
  const TfraShardName& first = shards.front();
  std::set<std::pair<long long, long long>> seen;
  for (const TfraShardName& name : shards) {
    if (name.table != first.table) {
      Fail(ErrorCode::kInvalidArgument, "TFRA saved both ", first.table, " and ", name.table,
           ". Map the variable to one of these names");
    }
    if (name.shards != first.shards || name.ranks != first.ranks || name.shard < 1 ||
        name.shard > name.shards || name.rank < 0 || name.rank >= name.ranks ||
        !seen.emplace(name.shard, name.rank).second) {
      Fail(ErrorCode::kDataLoss, first.stem, " and ", name.stem, " are not from the same save");
    }
  }
  if (static_cast<long long>(seen.size()) != first.shards * first.ranks) {
    Fail(ErrorCode::kDataLoss, "TFRA saved ", first.table, " in ", first.shards * first.ranks,
         " shards, of which ", seen.size(), " are there");
  }
}

// With table_store_mode 1, a table in Redis is saved as one row of uninitialised memory per shard.
bool AreStandIns(TensorReader& file, const std::vector<TfraShardName>& shards) {
  return std::all_of(shards.begin(), shards.end(), [&](const TfraShardName& shard) {
    const std::optional<TensorInfo> keys = file.Find(shard.stem + "-keys");
    return keys && keys->shape == Shape{1};
  });
}

[[noreturn]] void RefuseStandIn() {
  Fail(ErrorCode::kInvalidArgument,
       "TFRA saved one key for each shard, which is what it writes in ",
       "place of rows that stay in Redis. Have TFRA save it with table_store_mode 0. If these are ",
       "its real rows, move them with save_to_file_system");
}

std::vector<TfraShardName> AllShards(TensorReader& file) {
  std::vector<TfraShardName> all;
  for (const std::string& tensor : file.NamesStartingWith("", SIZE_MAX)) {
    if (const auto parsed = TfraShardName::Parse(tensor)) all.push_back(*parsed);
  }
  return all;
}

std::vector<TfraShardName> Matching(const std::vector<TfraShardName>& all,
                                    const std::string& name) {
  std::vector<TfraShardName> found;
  const auto select = [&](const auto& matches) {
    if (found.empty()) std::copy_if(all.begin(), all.end(), std::back_inserter(found), matches);
  };
  if (name.find('/') != std::string::npos) {
    select([&](const TfraShardName& shard) { return shard.table == name; });
  }
  for (const std::string& flat : FlatNamesFor(name)) {
    select([&](const TfraShardName& shard) { return shard.flat() == flat; });
  }
  return found;
}

std::vector<TfraShardName> ShardsFor(TensorReader& file, const std::string& name) {
  const std::vector<TfraShardName> all = AllShards(file), found = Matching(all, name);
  if (found.empty()) return found;
  CheckComplete(found);
  // Not `found`: among many tables, one may well have a single key.
  if (AreStandIns(file, all)) RefuseStandIn();
  return found;
}

}  // namespace

std::optional<TfraShardName> TfraShardName::Parse(const std::string& keys_name) {
  const size_t at = keys_name.rfind("_mht_"), end = keys_name.rfind("-keys");
  if (at == std::string::npos || end == std::string::npos || end < at ||
      keys_name.substr(end) != "-keys") {
    return std::nullopt;
  }
  TfraShardName name{keys_name.substr(0, at), keys_name.substr(0, end)};
  int length = 0;
  const int fields = std::sscanf(keys_name.c_str() + at, "_mht_%9lldof%9lld_rank%9lld_size%9lld%n",
                                 &name.shard, &name.shards, &name.rank, &name.ranks, &length);
  name.is_raw_file = at + length == end;
  return fields == 2 || fields == 4 ? std::optional(name) : std::nullopt;
}

bool TfraTable::IsIn(TensorReader& file, const std::string& name) {
  return !Matching(AllShards(file), name).empty();
}

std::unique_ptr<TfraTable> TfraTable::Find(TensorReader& file, const std::string& name,
                                           ValueType type, size_t width, size_t raw_key_bytes) {
  std::vector<TfraShardName> shards = ShardsFor(file, name);
  std::unique_ptr<TensorReader> raw_files = shards.empty() ? file.OpenRawFiles() : nullptr;
  if (raw_files) shards = ShardsFor(*raw_files, name);
  if (shards.empty()) return nullptr;
  std::unique_ptr<TfraTable> table(
      new TfraTable(raw_files ? *raw_files : file, width * SizeOf(type)));
  table->raw_files_ = std::move(raw_files);
  for (const TfraShardName& shard : shards) table->AddShard(shard.stem, type, width, raw_key_bytes);
  return table;
}

std::vector<std::string> TfraTable::StemsIn(TensorReader& file, const std::string& name) {
  std::vector<std::string> stems;
  for (const TfraShardName& shard : ShardsFor(file, name)) stems.push_back(shard.stem);
  return stems;
}

void TfraTable::CheckIsNoStandIn(TensorReader& file, const std::string& name) {
  const std::vector<TfraShardName> shards = ShardsFor(file, name);
  if (!shards.empty() && AreStandIns(file, shards)) RefuseStandIn();
}

void TfraTable::AddShard(const std::string& stem, ValueType type, size_t width,
                         size_t raw_key_bytes) {
  const std::optional<TensorInfo> keys = file_.Find(stem + "-keys");
  const std::optional<TensorInfo> values = file_.Find(stem + "-values");
  if (!keys || !values) Fail(ErrorCode::kDataLoss, "a part of it is missing: ", stem, "-values");
  // A raw file does not say what it holds, so its size is all that can be checked.
  const bool raw = keys->dtype == "uint8";
  if (keys->shape.size() != 1 || (!raw && keys->dtype != "int64" && keys->dtype != "int32")) {
    Fail(ErrorCode::kInvalidArgument, stem, "-keys is ", Describe(*keys),
         ", but a table has integer keys");
  }
  const int64_t rows = keys->shape[0] / (raw ? raw_key_bytes : 1);
  const TensorInfo fitting = raw ? TensorInfo{"uint8", {static_cast<int64_t>(rows * row_bytes_)}}
                                 : TensorInfo{NameOf(type), {rows, static_cast<int64_t>(width)}};
  if (values->dtype != fitting.dtype || values->shape != fitting.shape ||
      (raw && keys->shape[0] % raw_key_bytes != 0)) {
    Fail(ErrorCode::kInvalidArgument, stem, " has keys of ", Describe(*keys), " and values of ",
         Describe(*values), ", which are not rows of ", width, " ", NameOf(type), " values");
  }
  shards_.push_back({stem, rows, raw ? raw_key_bytes == sizeof(int32_t) : keys->dtype == "int32"});
  rows_ += rows;
}

void TfraTable::Stream(const RowSink& sink) const {
  for (const Shard& shard : shards_) {
    if (shard.rows == 0) continue;
    std::string key_bytes;
    file_.Read(shard.stem + "-keys", &key_bytes);
    if (key_bytes.size() != shard.rows * (shard.narrow_keys ? sizeof(int32_t) : sizeof(int64_t))) {
      Fail(ErrorCode::kDataLoss, shard.stem, "-keys changed while it was read");
    }
    const std::string name = shard.stem + "-values";
    const int64_t length = file_.Find(name).value().shape[0];
    const int64_t per_row = length / shard.rows;  // A raw file counts bytes.
    std::vector<int64_t> keys;
    const auto visit = [&](RowRange chunk, const char* values) {
      keys.resize(chunk.count / per_row);
      for (size_t i = 0, row = chunk.start / per_row; i < keys.size(); ++i, ++row) {
        keys[i] =
            shard.narrow_keys ? Element<int32_t>(key_bytes, row) : Element<int64_t>(key_bytes, row);
      }
      sink({keys.data(), keys.size()}, {values});
    };
    file_.Stream(name, {0, length}, RowsPerChunk(row_bytes_) * per_row, visit);
  }
}

}  // namespace tfra_compat
