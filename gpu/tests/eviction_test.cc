// max_rows on the GPU: exact in a small table, sampled in a large one.

#include <map>
#include <set>

#include "gpu/tests/on_device.h"
#include "kernels/tests/float_table.h"
#include "kernels/tests/testing.h"

namespace tfra_compat::testing {
namespace {

std::unique_ptr<gpu::GpuStorage> Limited(int64_t max_rows, Eviction evict, int64_t declared = 10) {
  ShardSpec spec = Unsharded(declared, 1, true);
  spec.policy.max_rows = max_rows;
  spec.policy.evict = evict;
  auto storage = OnGpu(spec);
  Initialize(*storage, "w", {0});
  return storage;
}

void Touch(Storage& table, const Ids& ids, std::optional<uint64_t> step = std::nullopt) {
  const float one = 1;
  table.Update({{Rule::kAdd},
                {0},
                KeysOf(ids),
                reinterpret_cast<const char*>(&one),
                0,
                1,
                nullptr,
                false,
                step},
               nullptr);
}

Ids From(int64_t first, int64_t count) {
  Ids ids = Range(count);
  for (int64_t& id : ids) id += first;
  return ids;
}

std::map<int64_t, float> OwnRows(const Storage& table) {
  std::map<int64_t, float> rows;
  table.Scan({0}, 1000, [&](const RowChunk& chunk) {
    for (size_t i = 0; chunk.level == Level::kOwn && i < chunk.keys.size; ++i) {
      EXPECT(rows.emplace(chunk.keys.data[i], reinterpret_cast<const float*>(chunk.values[0])[i])
                 .second);
    }
  });
  return rows;
}

void Restore(const Storage& from, Storage& to) {
  const auto loader = to.BeginLoad({{{0, std::nullopt, false, false}}});
  loader->PutPolicyState(*from.GetPolicyState());
  from.Scan({0}, 7, [&](const RowChunk& chunk) { loader->Put({0}, chunk); });
  loader->Commit();
}

}  // namespace

// One key a step, so that no two rows tie.
TEST(GpuEvictsAsAPlainModelAlsoAfterARestore) {
  constexpr size_t kLimit = 12;
  struct Entry {
    int count = 0, step = 0;
    float value = 0;
  };
  for (const Eviction evict : {Eviction::kLru, Eviction::kLfu}) {
    std::mt19937_64 random(6);
    auto table = Limited(kLimit, evict);
    std::map<int64_t, Entry> model;
    size_t evictions = 0;
    for (int step = 1; step < 3300; ++step) {
      const int64_t key = step / 1100 * 20 + random() % (1 + random() % 60);
      // Repeats within a step are one use.
      Touch(*table, {key, key}, step);
      for (auto& [unused, other] : model) other.count -= step % 1000 == 0 && other.count > 0;
      Entry& entry = model[key];
      entry = {std::min(entry.count + 1, 255), step, entry.value + 2};
      if (model.size() > kLimit) {
        const auto rank = [&](const Entry& of) {
          return std::pair(evict == Eviction::kLfu ? of.count : 0, of.step);
        };
        model.erase(std::min_element(model.begin(), model.end(), [&](const auto& a, const auto& b) {
          return rank(a.second) < rank(b.second);
        }));
        ++evictions;
      }
      if (step % 150 == 0) {
        auto restored = Limited(kLimit, evict);
        Restore(*table, *restored);
        table = std::move(restored);
      }
      std::map<int64_t, float> expected;
      for (const auto& [id, each] : model) expected[id] = each.value;
      Expect(OwnRows(*table) == expected, __FILE__, __LINE__, "step", step);
    }
    EXPECT(evictions > 500 && table->GetPolicyState()->now.level == 3);
  }
}

TEST(GpuCountsTheUpdatesOfOneStepOnce) {
  const auto table = Limited(2, Eviction::kLfu);
  for (const uint64_t step : {0, 1}) Touch(*table, {1, 2}, step);
  for (int repeat = 0; repeat < 5; ++repeat) Touch(*table, {1}, 2);
  for (const uint64_t step : {3, 4}) Touch(*table, {2}, step);
  const auto smaller = Limited(1, Eviction::kLfu);
  Restore(*table, *smaller);
  EXPECT(OwnRows(*smaller) == std::map<int64_t, float>{{2, 4}});
}

TEST(GpuKeepsHotKeysAndItsSizeInAStreamOfNewOnes) {
  constexpr int kLimit = 20000, kHot = 100, kNew = 400, kSteps = 150;
  for (const Eviction evict : {Eviction::kLru, Eviction::kLfu}) {
    const auto table = Limited(kLimit, evict, 5000);
    Assign(*table, 0, Floats(5000));
    size_t settled_bytes = 0;
    for (int step = 1; step <= kSteps; ++step) {
      Ids ids = From(step * kNew, kNew);
      for (int hot = 0; hot < kHot; ++hot) ids.push_back(hot);
      Touch(*table, ids);
      EXPECT(table->Stats().own_rows == std::min<size_t>(kLimit, kHot + step * kNew));
      if (step == 100) settled_bytes = table->Stats().bytes;
    }
    const ShardStats stats = table->Stats();
    EXPECT(stats.bytes == settled_bytes && stats.base_rows == 5000);
    EXPECT(stats.new_keys == kHot + kSteps * kNew && stats.evicted_rows == stats.new_keys - kLimit);
    EXPECT(Find(*table, 0, Range(kHot)) == Floats(kHot, kSteps));
    // A sample spares the newer half of the rows.
    EXPECT(Find(*table, 0, From((kSteps - 24) * kNew, 25 * kNew)) == Floats(25 * kNew, 1));
  }
}

TEST(GpuScansTheRowsOfItsStartWhileTrainingEvictsThem) {
  const auto table = Limited(100, Eviction::kLru);
  for (const int first : {1000, 0}) Touch(*table, From(first, 100));
  std::multiset<int64_t> seen;
  table->Scan({0}, 10, [&](const RowChunk& chunk) {
    EXPECT(std::memcmp(chunk.values[0], Floats(10, 1).data(), 10 * sizeof(float)) == 0);
    seen.insert(chunk.keys.begin(), chunk.keys.end());
    Touch(*table, From(seen.size() * 100, 100));
    Touch(*table, Range(50));
    EXPECT(table->Stats().own_rows == 100);
  });
  EXPECT(Ids(seen.begin(), seen.end()) == Range(100));
  EXPECT(OwnRows(*table).size() == 100);
}

TEST(GpuHoldsItsLimitAfterALargerBatchOrCheckpoint) {
  const auto large = Limited(50, Eviction::kLru), small = Limited(5, Eviction::kLru);
  Touch(*large, Range(9000));
  EXPECT(large->Stats().own_rows == 50);
  Touch(*large, From(-5, 5));
  Restore(*large, *small);
  EXPECT(small->Stats().own_rows == 5 && Find(*small, 0, From(-5, 5)) == Floats(5, 1));
}

}  // namespace tfra_compat::testing
