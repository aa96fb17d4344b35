#include "kernels/checkpoint/saved_policy.h"

#include <algorithm>
#include <cstring>

#include "kernels/checkpoint/format.h"

namespace tfra_compat {
namespace {

enum PolicyField {
  kHasUsage,
  kOrder,
  kStep,
  kLevel,
  kStepsSinceAging,
  kEvictionsSinceAging,
  kOlderChunks,
  kNewerChunks,
  kGlobalStep,
  kFields,
};

constexpr int64_t kUsageFields = sizeof(Usage) / sizeof(int64_t);
// Sums of two such numbers cannot overflow.
constexpr int64_t kLargest = (int64_t{1} << 62) - 1;

std::string WaitingName(const std::string& prefix, int generation, int64_t chunk) {
  return prefix + "waiting/" + std::to_string(generation) + "/" + Padded(chunk);
}

// Reads an int64 tensor of `shape`, whose first size may be -1 for any.
std::vector<int64_t> ReadIntegers(TensorReader& file, const std::string& name, Shape shape) {
  const std::optional<TensorInfo> info = file.Find(name);
  if (!info) Fail(ErrorCode::kDataLoss, "a part of it is missing: ", name);
  if (shape[0] < 0 && !info->shape.empty()) shape[0] = info->shape[0];
  if (info->dtype != "int64" || info->shape != shape) {
    Fail(ErrorCode::kDataLoss, name, " cannot be ", Describe(*info));
  }
  std::string bytes;
  file.Read(name, &bytes);
  std::vector<int64_t> integers(bytes.size() / sizeof(int64_t));
  if (!integers.empty()) std::memcpy(integers.data(), bytes.data(), bytes.size());
  return integers;
}

void CheckRange(const std::string& name, const int64_t* values, size_t count) {
  const auto fits = [](int64_t value) { return value >= 0 && value <= kLargest; };
  if (std::all_of(values, values + count, fits)) return;
  Fail(ErrorCode::kDataLoss, name, " holds a number that is out of range");
}

}  // namespace

void WritePolicyState(TensorWriter& file, const std::string& prefix, const ShardSpec& spec,
                      PolicyState state) {
  int64_t fields[kFields] = {};
  fields[kHasUsage] = spec.policy.RanksRows();
  fields[kOrder] = state.now.order;
  fields[kStep] = state.now.step;
  fields[kLevel] = state.now.level;
  fields[kStepsSinceAging] = state.steps_since_aging;
  fields[kEvictionsSinceAging] = state.evictions_since_aging;
  fields[kGlobalStep] = state.global_step;
  const int64_t per_chunk = RowsPerChunk(sizeof(int64_t));
  for (const int generation : {0, 1}) {
    std::vector<PolicyState::Waiting>& keys = state.waiting[generation];
    for (PolicyState::Waiting& each : keys) {
      each.key = spec.geometry.KeyAt(spec.shard, each.key).value();
    }
    // So that a table that was just restored saves the same bytes again.
    std::sort(keys.begin(), keys.end(), [](auto a, auto b) { return a.key < b.key; });
    for (int64_t first = 0, count = keys.size(); first < count; first += per_chunk) {
      file.Write(WaitingName(prefix, generation, fields[kOlderChunks + generation]++),
                 {"int64", {std::min(per_chunk, count - first), 2}}, &keys[first]);
    }
  }
  file.Write(prefix + "policy", {"int64", {kFields}}, fields);
}

void WriteUsage(TensorWriter& file, const std::string& prefix, const RowChunk& chunk) {
  const int64_t rows = chunk.keys.size;
  file.Write(prefix + "usage", {"int64", {rows, kUsageFields}}, chunk.usage);
}

void ReadUsage(TensorReader& file, const std::string& prefix, size_t rows, std::string* bytes) {
  const std::string name = prefix + "usage";
  const std::vector<int64_t> usage =
      ReadIntegers(file, name, {static_cast<int64_t>(rows), kUsageFields});
  CheckRange(name, usage.data(), usage.size());
  bytes->assign(reinterpret_cast<const char*>(usage.data()), rows * sizeof(Usage));
}

std::optional<SavedPolicy> SavedPolicy::Find(TensorReader& file, const std::string& prefix) {
  const std::string name = prefix + "policy";
  if (!file.Find(name)) return std::nullopt;
  std::vector<int64_t> fields = ReadIntegers(file, name, {kFields});
  CheckRange(name, fields.data(), kGlobalStep);
  return SavedPolicy(file, prefix, std::move(fields));
}

PolicyState SavedPolicy::Merge(const std::vector<SavedPolicy>& sources, const ShardSpec& spec) {
  PolicyState state;
  for (const SavedPolicy& source : sources) {
    const auto raise = [&](int64_t& value, PolicyField field) {
      value = std::max(value, source.fields_[field]);
    };
    raise(state.now.order, kOrder);
    raise(state.now.step, kStep);
    raise(state.now.level, kLevel);
    raise(state.global_step, kGlobalStep);
    raise(state.steps_since_aging, kStepsSinceAging);
    raise(state.evictions_since_aging, kEvictionsSinceAging);
    for (const int generation : {0, 1}) source.AddWaiting(generation, spec, state);
  }
  return state;
}

void SavedPolicy::AddWaiting(int generation, const ShardSpec& spec, PolicyState& state) const {
  for (int64_t chunk = 0; chunk < fields_[kOlderChunks + generation]; ++chunk) {
    const std::vector<int64_t> pairs =
        ReadIntegers(*file_, WaitingName(prefix_, generation, chunk), {-1, 2});
    for (size_t i = 0; i < pairs.size(); i += 2) {
      const Geometry::Location at = spec.geometry.Locate(pairs[i]);
      if (at.shard == spec.shard) state.waiting[generation].push_back({at.index, pairs[i + 1]});
    }
  }
}

void SavedPolicy::ForEachWaitingChunk(
    const std::function<void(const std::string&, const std::vector<int64_t>&)>& visit) const {
  for (const int generation : {0, 1}) {
    for (int64_t chunk = 0; chunk < fields_[kOlderChunks + generation]; ++chunk) {
      const std::string name = WaitingName(prefix_, generation, chunk);
      visit(name, ReadIntegers(*file_, name, {-1, 2}));
    }
  }
}

bool SavedPolicy::has_usage() const { return fields_[kHasUsage]; }

Usage SavedPolicy::Shifted(const Usage& usage, const Usage& now) const {
  return {usage.order + (now.order - fields_[kOrder]), usage.step + (now.step - fields_[kStep]),
          usage.level + (now.level - fields_[kLevel])};
}

}  // namespace tfra_compat
