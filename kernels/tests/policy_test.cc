// What only long runs and threads show of policies. tests/policies/ compares them with a model.

#include <thread>

#include "kernels/tests/policy_table.h"

namespace tfra_compat::testing {
namespace {

constexpr auto kLru = Eviction::kLru, kLfu = Eviction::kLfu;
constexpr size_t kWidth = PolicyTable::kWidth;

bool SameContents(const MapFile& a, const MapFile& b) {
  const auto same = [](const auto& x, const auto& y) {
    return x.first == y.first && x.second.second == y.second.second;
  };
  return std::equal(a.tensors.begin(), a.tensors.end(), b.tensors.begin(), b.tensors.end(), same);
}

}  // namespace

TEST(MemoryStaysFlatAndHotKeysKeepTheirRows) {
  for (const Eviction evict : {kLru, kLfu}) {
    PolicyTable table({1, 0, 2000, evict});
    size_t bytes_when_full = 0;
    for (int step = 0; step < 600; ++step) {
      Ids ids = Run(100 + step * 300, 300);
      ids.push_back(step % 5);
      table.Train(ids);
      EXPECT(table.storage.Stats().own_rows <= 2000);
      if (step == 50) bytes_when_full = table.storage.Stats().bytes;
    }
    const ShardStats stats = table.storage.Stats();
    EXPECT(stats.bytes <= bytes_when_full * 1.02);
    EXPECT(stats.new_keys == 600 * 300 + 5 && stats.evicted_rows == stats.new_keys - 2000);
    for (int64_t hot = 0; hot < 5; ++hot) EXPECT(table.Rows().at(hot) == 120);
  }
}

TEST(TheSketchIsBoundedAdmitsNoStrangerAndForgetsTheIdle) {
  PolicyTable table({3, 0, 1000, kLru});
  table.Train({1, 2});
  for (int step = 0; step < 100; ++step) {
    table.Train(Run(100 + step * 3000, 3000));
    if (step == 9) table.Train({1});
    if (step == 18) table.Train({1});
  }
  table.Train({2});
  table.Train({2});
  EXPECT(table.Rows() == PolicyTable::Updates{{1, 1}});
  EXPECT(table.storage.Stats().bytes < 3 << 20);
}

TEST(AKeyThatKeepsComingGetsIntoAFullLfuTable) {
  PolicyTable table({1, 0, 10, kLfu});
  for (int step = 0; step < 3; ++step) table.Train(Range(10));
  for (int step = 1; step <= 3; ++step) {
    table.Train({50});
    EXPECT(table.Rows().count(50) == (step == 3));
  }
}

TEST(LfuForgetsWhatWasFrequentLongAgo) {
  PolicyTable table({1, 0, 10, kLfu});
  for (int step = 0; step < 3; ++step) table.Train({0});
  for (int step = 0; step < 2100; ++step) {
    table.Train({100 + step});
    if (step == 1900) EXPECT(table.Rows().count(0));
  }
  EXPECT(!table.Rows().count(0));
}

TEST(StepsOfWorkersThatInterleaveCountOnceEach) {
  PolicyTable table({3, 0, 0, Eviction::kNone});
  for (const uint64_t step : {1, 2, 1, 2, 1}) table.Train({7}, step);
  EXPECT(table.Rows().empty() && table.storage.Stats().refused_keys == 2);
  table.Train({7}, 3);
  EXPECT(table.Rows().count(7));
}

TEST(ManyExpiredRowsGoAFewAtATime) {
  PolicyTable table({1, 10, 0, Eviction::kNone});
  table.storage.SetGlobalStep(0);
  table.Train(Range(10'000));
  table.storage.SetGlobalStep(500);
  table.storage.SetGlobalStep(3);  // From a slow worker.
  table.Train({20'000});
  const size_t rows = table.storage.Stats().own_rows;
  EXPECT(rows > 5000 && rows < 10'000);
  table.storage.RemoveExpired();
  EXPECT(table.Rows() == PolicyTable::Updates{{20'000, 1}});
}

TEST(AnUpdateThatFailsCountsNothing) {
  PolicyTable table({2, 0, 0, kLfu}, 4 << 20);
  table.Train(Range(20'000));
  Ids ids = Range(20'000);
  ids.push_back(-1);
  EXPECT_ERROR("out of memory", table.Train(ids));
  table.Train({-1, 5});
  EXPECT(table.Rows() == PolicyTable::Updates{{5, 1}});
}

// Removing the same keys from a table without a policy must leave the same numbers.
TEST(AdamMovesTheRowsThatStayAndNoOthers) {
  PolicyTable bounded({1, 0, 40, kLru}), plain({});
  std::mt19937_64 random(0);
  for (PolicyTable* table : {&bounded, &plain}) Initialize(table->storage, "v", {0});
  for (int step = 0; step < 200; ++step) {
    const Ids ids = Run(random() % 100, 10), all = Range(110);
    const Floats gradients = RandomFloats(random, ids.size() * kWidth);
    for (PolicyTable* table : {&bounded, &plain}) {
      table->Apply({Rule::kAdam, {0.1, 0.9, 0.99, 0.1, 0.01, 1e-8}}, {0, 1, 2}, ids, gradients);
    }
    Ids evicted = all;
    bounded.storage.Scan({0}, 100, [&](const RowChunk& chunk) {
      for (const int64_t key : chunk.keys) evicted[key] = 999;
    });
    plain.storage.Remove(KeysOf(evicted));
    for (const ColumnId id : {0, 1, 2}) {
      EXPECT(Near(Find(bounded.storage, id, all), Find(plain.storage, id, all), 1e-6));
    }
  }
  EXPECT(bounded.storage.Stats().evicted_rows > 500);
}

TEST(AScanHasTheRowsOfItsStartThoughAllAreEvictedMeanwhile) {
  PolicyTable table({1, 0, 100, kLru});
  table.Train(Range(100));
  const PolicyTable::Updates before = table.Rows();
  PolicyTable::Updates seen;
  int64_t next = 100;
  table.storage.Scan({0, 1}, 8, [&](const RowChunk& chunk) {
    EXPECT(chunk.keys.size <= 8);
    PolicyTable::Collect(chunk, seen);
    table.Train(Run(next += 30, 30));
    EXPECT(table.storage.Stats().own_rows == 100);
  });
  EXPECT(seen == before && table.Rows().begin()->first > 100);
}

TEST(RowsDoNotAgeInASlowSave) {
  struct SlowFile : MapFile {
    void Write(const std::string& name, const TensorInfo& info, const void* data) override {
      for (int step = 0; step < 5; ++step) table->Train({1});
      MapFile::Write(name, info, data);
    }
    PolicyTable* table;
  } file;
  PolicyTable table({1, 3, 0, Eviction::kNone}), restored({1, 3, 0, Eviction::kNone});
  file.table = &table;
  table.Train({1});
  SaveShard(table.storage, {kWidth}, table.columns, file);
  restored.Restore(file);
  restored.storage.RemoveExpired();
  EXPECT(restored.Rows().count(1));
}

TEST(UpdatesLookupsAndSavesRunTogether) {
  for (const bool incremental : {false, true}) {
    const Policy policy{2, 400, 600, incremental ? kLru : kLfu};
    PolicyTable table(policy);
    std::atomic<int> working{3};
    std::vector<std::thread> workers;
    for (uint64_t seed = 0; seed < 3; ++seed) {
      workers.emplace_back([&, seed] {
        std::mt19937_64 random(seed);
        for (int step = 0; step < 400; ++step) {
          Ids ids = SkewedIds(random, 30, 3000);
          ids.push_back(-1);
          Find(table.storage, 0, ids);
          table.Train(ids);
        }
        --working;
      });
    }
    std::vector<MapFile> files;
    while (working > 0 && files.size() < 40) files.push_back(table.Save(incremental));
    for (std::thread& worker : workers) worker.join();
    files.push_back(table.Save(incremental));
    PolicyTable restored(policy);
    for (const MapFile& file : files) {
      restored.Restore(file);
      EXPECT(restored.Rows().size() <= 600);
    }
    const ShardStats stats = table.storage.Stats();
    EXPECT(restored.Rows() == table.Rows() && table.Rows().at(-1) == 1199);
    EXPECT(stats.evicted_rows > 0);
    EXPECT(stats.own_rows == stats.new_keys - stats.evicted_rows - stats.expired_rows);
  }
}

TEST(ARestoredPolicyGoesOnAsIfItHadNeverStopped) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    const Policy policy{1 + static_cast<int64_t>(seed % 3), 60, 400, seed % 2 ? kLru : kLfu};
    PolicyTable table(policy), resumed(policy);
    std::mt19937_64 random(seed);
    for (int step = 0; step < 200; ++step) {
      const Ids ids = SkewedIds(random, step < 30 ? 100 : 20, 2000);
      const Ids removed = SkewedIds(random, 2, 500);
      for (PolicyTable* each : {&table, &resumed}) {
        each->Train(ids);
        each->storage.Remove(KeysOf(removed));
      }
      if (step % 3 > 0) continue;
      const MapFile file = table.Save(true);
      resumed.storage.RemoveExpired();
      EXPECT(resumed.Rows() == table.Rows());
      resumed.Restore(file);
      const MapFile full = resumed.Save();
      resumed.Restore(full);
      EXPECT(SameContents(resumed.Save(), full));
    }
    EXPECT(table.bases.files.size() > 0 && table.bases.files.size() < 30);
  }
}

TEST(ADamagedPolicyIsRefusedOrKeepsItsLimit) {
  const Policy policy{2, 5, 20, kLfu};
  PolicyTable table(policy);
  std::mt19937_64 random(0);
  for (int step = 0; step < 10; ++step) table.Train(SkewedIds(random, 30, 100));
  int refused = 0;
  for (int trial = 0; trial < 1500; ++trial) {
    MapFile file = table.Save();
    file.Damage(random);
    PolicyTable restored(policy);
    if (ErrorOf([&] { restored.Restore(file); }) != "no error") {
      ++refused;
      continue;
    }
    for (int step = 0; step < 3; ++step) restored.Train(Run(200, 30));
    EXPECT(restored.storage.Stats().own_rows == 20);
  }
  EXPECT(refused > 500 && refused < 1500);
}

}  // namespace tfra_compat::testing
