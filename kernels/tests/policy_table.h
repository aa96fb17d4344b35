// A table under a policy, whose rows show how often they were updated.

#ifndef KERNELS_TESTS_POLICY_TABLE_H_
#define KERNELS_TESTS_POLICY_TABLE_H_

#include <atomic>
#include <map>

#include "kernels/checkpoint/restore.h"
#include "kernels/tests/map_file.h"

namespace tfra_compat::testing {

struct PolicyTable {
  static constexpr size_t kWidth = 32;
  using Updates = std::map<int64_t, float>;

  explicit PolicyTable(Policy policy, size_t max_bytes = PhysicalMemoryBytes())
      : storage(SpecWith(policy), max_bytes) {
    for (const NamedColumn& column : columns) Initialize(storage, column.name, {0});
  }

  static ShardSpec SpecWith(Policy policy) {
    ShardSpec spec = Unsharded(1000, kWidth);
    spec.policy = policy;
    return spec;
  }

  // Adds 1 to the weights of each distinct key, and writes the key into its slot.
  void Train(Ids ids, std::optional<uint64_t> step = std::nullopt) {
    std::sort(ids.begin(), ids.end());
    ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
    Floats gradients;
    for (const int64_t id : ids) {
      gradients.push_back(1);
      gradients.insert(gradients.end(), kWidth - 1, id);
    }
    Apply({Rule::kMomentum, {-1, 0}}, {0, 1}, ids, gradients, step);
  }

  void Apply(RuleSettings settings, std::vector<ColumnId> ids, const Ids& keys,
             const Floats& operands, std::optional<uint64_t> step = std::nullopt) {
    storage.Update({settings, std::move(ids), KeysOf(keys), BytesOf(operands),
                    kWidth * sizeof(float), kWidth, nullptr, false, step ? *step : --own_steps},
                   OnFourThreads);
  }

  // Checks that each key comes once, and with its own weights and slot.
  static void Collect(const RowChunk& chunk, Updates& updates) {
    for (size_t i = 0; i < chunk.keys.size; ++i) {
      const float key = chunk.keys.data[i];
      const auto* weights = reinterpret_cast<const float*>(chunk.values[0]) + i * kWidth;
      const auto* slot = reinterpret_cast<const float*>(chunk.values[1]) + i * kWidth;
      EXPECT(slot[1] == key && Near({weights[1]}, {weights[0] * key}, 1e-2));
      EXPECT(updates.emplace(chunk.keys.data[i], weights[0]).second);
    }
  }

  Updates Rows() const {
    Updates updates;
    storage.Scan({0, 1}, 7, [&](const RowChunk& chunk) { Collect(chunk, updates); });
    return updates;
  }

  MapFile Save(bool incremental = false) {
    MapFile file;
    file.bases = &bases.files;
    storage.RemoveExpired();
    if (incremental) {
      saver.Save(storage, {kWidth}, columns, file, bases);
    } else {
      SaveShard(storage, {kWidth}, columns, file);
    }
    return file;
  }

  void Restore(MapFile file) {
    TableRestore restore(file, {{"weights", &storage, 0, {}}, {"slot", &storage, 1, {}}}, {kWidth});
    restore.Verify();
    restore.Run();
  }

  const std::vector<NamedColumn> columns = {{"weights", 0}, {"slot", 1}};
  MemoryTable storage;
  IncrementalSaver saver;
  MapBases bases;
  std::atomic<uint64_t> own_steps{0};
};

// Small keys are the frequent ones.
inline Ids SkewedIds(std::mt19937_64& random, size_t count, int64_t keys) {
  Ids ids(count);
  for (int64_t& id : ids) id = random() % (1 + random() % keys);
  return ids;
}

}  // namespace tfra_compat::testing

#endif  // KERNELS_TESTS_POLICY_TABLE_H_
