// Policies on tables that are too large to be ranked whole, and on tables that jobs share.

#include <atomic>
#include <set>

#include "kernels/redis/tests/tables.h"
#include "kernels/tests/float_table.h"
#include "kernels/tests/testing.h"

namespace tfra_compat::testing {
namespace {

// Its rows count their updates.
struct Trainee {
  Trainee(const std::string& name, Policy policy, const std::string& mode = "share") {
    ShardSpec spec = Unsharded(1000, 1);
    spec.policy = policy;
    table = OpenInRedis(name, spec, mode);
    Initialize(*table, "weights", {0});
  }

  void Train(const Ids& ids) {
    const Floats ones(ids.size(), 1);
    table->SetGlobalStep(global_step++);
    Find(*table, 0, ids);
    table->Update({{Rule::kAdd}, {0}, KeysOf(ids), BytesOf(ones), 4, 1, nullptr, false, ++runs},
                  {});
  }

  std::set<int64_t> Saved() const {
    table->SetGlobalStep(global_step);
    table->RemoveExpired();
    std::set<int64_t> keys;
    table->Scan({0}, 1000, [&](const RowChunk& chunk) {
      if (chunk.level == Level::kOwn) keys.insert(chunk.keys.begin(), chunk.keys.end());
    });
    return keys;
  }

  size_t rows() const { return table->Stats().own_rows; }

  std::unique_ptr<Storage> table;
  int64_t global_step = 0;
  uint64_t runs = 0;
};

using KeySet = std::set<int64_t>;

}  // namespace

TEST(RedisSamplesKeepTheLimitAndTheHotRows) {
  const SmallPages small(40'000);
  for (const Eviction evict : {Eviction::kLru, Eviction::kLfu}) {
    Trainee job(redis::RandomId(), {1, 0, 4000, evict});
    for (int step = 0; step < 80; ++step) {
      Ids ids = Run(1000 + step * 100, 100);
      for (const int64_t hot : Run(step % 5 * 10, 10)) ids.push_back(hot);
      job.Train(ids);
      EXPECT(job.rows() == std::min<size_t>(4000, 100 * (step + 1) + 10 * std::min(step + 1, 5)));
    }
    EXPECT(job.table->Stats().evicted_rows == 8050 - 4000);
    EXPECT(Find(*job.table, 0, Range(50)) == Floats(50, 16));
    // The newer half of the table, of which an exact order would not have evicted any either.
    EXPECT(Find(*job.table, 0, Run(7000, 2000)) == Floats(2000, 1));
  }
}

TEST(RedisSamplesFindExpiredRowsAsFastAsTheyCome) {
  Trainee job(redis::RandomId(), {1, 20, 0, Eviction::kNone});
  for (int step = 0; step < 70; ++step) job.Train(Run(step * 200, 200));
  EXPECT(job.rows() > 20 * 200 && job.rows() < 25 * 200);
  const KeySet saved = job.Saved();
  EXPECT(saved.size() == 20 * 200 && *saved.begin() == 50 * 200);
}

TEST(RedisJobsThatEvictTogetherRemoveJustTheExcess) {
  const std::string name = redis::RandomId();
  const Policy policy{1, 0, 300, Eviction::kLfu};
  Trainee first(name, policy);
  for (int step = 0; step < 5; ++step) first.Train(Range(8));
  std::atomic<uint64_t> evicted{0};
  OnFourThreads(4, [&](size_t number) {
    Trainee job(name, policy);
    for (int step = 0; step < 20; ++step) {
      Ids ids = Run(100 + (number * 20 + step) * 25, 25);
      for (const int64_t hot : Range(8)) ids.push_back(hot);
      job.Train(ids);
    }
    evicted += job.table->Stats().evicted_rows;
  });
  EXPECT(first.rows() == 300 && evicted == 8 + 80 * 25 - 300);
  EXPECT(Find(*first.table, 0, Range(8)) == Floats(8, 85));
}

TEST(RedisLfuLetsNewKeysInAndForgetsOldOnes) {
  Trainee job(redis::RandomId(), {1, 0, 10, Eviction::kLfu});
  for (int step = 0; step < 2; ++step) job.Train(Range(10));
  for (int step = 1; step <= 2; ++step) {
    job.Train({50});
    EXPECT(job.Saved().count(50) == (step == 2));
  }
  for (int step = 0; step < 1020; ++step) {
    job.Train({100 + step});
    if (step == 900) EXPECT(job.Saved().count(50));
  }
  EXPECT(*job.Saved().begin() > 100);
}

TEST(RedisRowsAgeByStepsTakenAndNotByAJobsGlobalStep) {
  const std::string name = redis::RandomId();
  const Policy policy{1, 10, 0, Eviction::kNone};
  Trainee young(name, policy), old(name, policy);
  old.global_step = 1'000'000;
  young.Train({1});
  // Side by side, two jobs age the rows no faster than one.
  for (int step = 0; step < 9; ++step) old.Train({2}), young.Train({3});
  EXPECT(young.Saved() == KeySet{1, 2, 3} && old.Saved() == KeySet{1, 2, 3});
  // It starts again, from a checkpoint that is far ahead.
  Initialize(*old.table, "weights", {0});
  old.global_step = 5'000'000;
  EXPECT(old.Saved() == KeySet{1, 2, 3});
  // And time goes on when the job that was ahead has stopped.
  for (int step = 0; step < 2; ++step) young.Train({3});
  EXPECT(young.Saved() == KeySet{2, 3});
  for (int step = 0; step < 9; ++step) young.Train({3});
  EXPECT(young.Saved() == KeySet{3});
}

TEST(RedisJobsThatOvertakeEachOtherAgeRowsNoFasterThanOne) {
  const std::string name = redis::RandomId();
  const Policy policy{1, 40, 0, Eviction::kNone};
  Trainee jobs[] = {{name, policy}, {name, policy}, {name, policy}};
  for (Trainee& job : jobs) job.Train({1});
  for (int turn = 0; turn < 8; ++turn) {
    EXPECT(Find(*jobs[0].table, 0, {1}) == Floats{3});
    for (Trainee& job : jobs) {
      for (int step = 0; step < 5; ++step) job.Train({2});
    }
  }
  EXPECT(jobs[0].Saved() == KeySet{2});
}

TEST(RedisForgetsTheCountOfAKeyThatIsRemoved) {
  Trainee job(redis::RandomId(), {1, 0, 2, Eviction::kLfu});
  for (const Ids& ids : {Range(2), Range(2), Ids{50, 51}}) job.Train(ids);
  job.table->Remove(KeysOf({50}));
  const auto waiting = job.table->GetPolicyState()->waiting.back();
  EXPECT(waiting.size() == 1 && waiting[0].key == 51);
}

// Under the limit a step has one key, so that no two rows tie.
TEST(RedisRemovesWhatMemoryRemovesUnderAdamAndOverBaseRows) {
  const SmallPages small(300);
  for (int variant = 0; variant < 4; ++variant) {
    const bool expires = variant & 1;
    ShardSpec spec = Unsharded(30, 1, /*wide=*/variant & 2);
    spec.policy = expires ? Policy{1, 6, 0, Eviction::kNone} : Policy{1, 0, 20, Eviction::kLru};
    const std::unique_ptr<Storage> tables[] = {std::make_unique<MemoryTable>(spec),
                                               OpenInRedis(redis::RandomId(), spec)};
    std::mt19937_64 random(variant);
    const Floats base = RandomFloats(random, 30);
    for (const auto& table : tables) {
      for (const char* name : {"weights", "m", "v"}) Initialize(*table, name, {0});
      Assign(*table, 0, base);
    }
    for (uint64_t step = 0; step < 60; ++step) {
      Ids ids(expires ? random() % 16 : 1);
      for (int64_t& id : ids) id = random() % 120;
      const Floats gradients = RandomFloats(random, ids.size());
      const Ids removed(step % 7 == 0, random() % 120);
      const RuleSettings adam{Rule::kAdam, {0.01f, 0.9f, 0.999f, 0.1f, 0.001f, 1e-8f}};
      for (const auto& table : tables) {
        table->SetGlobalStep(step);
        table->Update({adam, {0, 1, 2}, KeysOf(ids), BytesOf(gradients), 4, 1, nullptr, true, step},
                      OnFourThreads);
        table->Remove(KeysOf(removed));
      }
      EXPECT(Near(Find(*tables[1], 0, Range(120)), Find(*tables[0], 0, Range(120)), 1e-5));
    }
    const ShardStats expected = tables[0]->Stats(), stats = tables[1]->Stats();
    EXPECT(stats.evicted_rows == expected.evicted_rows && stats.own_rows == expected.own_rows);
    EXPECT(stats.expired_rows == expected.expired_rows);
    EXPECT(stats.evicted_rows + stats.expired_rows > 0);
  }
}

TEST(RedisAJobWithAnotherPolicyRemovesNothing) {
  const std::string name = redis::RandomId();
  Trainee job(name, {1, 100, 50, Eviction::kLru});
  for (int step = 0; step < 10; ++step) job.Train(Run(step * 5, 5));
  for (const Policy& policy :
       {Policy(), Policy{1, 2, 50, Eviction::kLru}, Policy{1, 100, 5, Eviction::kLru},
        Policy{1, 100, 50, Eviction::kLfu}}) {
    Trainee other(name, policy);
    EXPECT_ERROR("with (expire_after_steps=100, max_rows=50), but", other.Train({1}));
    other.global_step = 1000;
    EXPECT(other.Saved().size() == 50);
    // This copies the table, which keeps its policy and its ranks.
    const ColumnId slot = other.table->Attach("slot" + redis::RandomId());
    Assign(*other.table, slot, Floats(1000, 1), Level::kInitial);
  }
  job.Train(Run(50, 20));
  EXPECT(job.Saved().size() == 50 && *job.Saved().begin() == 20);
}

}  // namespace tfra_compat::testing
