// The storage suite on Redis, and what only a table with several users must do.

#include <atomic>

#include "kernels/redis/live_rows.h"
#include "kernels/redis/tests/tables.h"
#include "kernels/tests/float_table.h"
#include "kernels/tests/storage_suite.h"

namespace tfra_compat::testing {
namespace {

using redis::RandomId;

const bool registered =
    RegisterStorage("redis", [](const ShardSpec& spec) { return OpenInRedis(RandomId(), spec); });

const ShardSpec kSpec = Unsharded(100, 1);

void Add(Storage& table, const Ids& ids, float amount, ColumnId column = 0) {
  Update(table, {Rule::kAdd}, {column}, ids, Floats(ids.size(), amount));
}

void Restore(Storage& table, const std::string& folder, const Ids& ids, const Floats& rows) {
  const ColumnId column = table.Attach("weights");
  LoadPlan plan{{{column, PoolOf({0}), false, false}}};
  plan.checkpoint_folder = folder;
  const auto loader = table.BeginLoad(plan);
  loader->Put({column}, {Level::kOwn, KeysOf(ids), {BytesOf(rows)}});
  loader->Commit();
}

Floats Serve(const std::string& name, const Ids& ids) {
  const std::unique_ptr<LiveRows> live(TfraCompatOpenLiveRows(RequestFor(name, kSpec)));
  Floats rows(ids.size());
  live->Find(KeysOf(ids), reinterpret_cast<char*>(rows.data()));
  return rows;
}

// It has saved to /a, and rows 1 and 2 hold 5.
std::unique_ptr<Storage> Trainer(const std::string& name) {
  auto table = OpenInRedis(name, kSpec);
  Initialize(*table, "weights", {0});
  table->WillSaveTo("/a");
  Add(*table, {1, 2}, 5);
  return table;
}

}  // namespace

TEST(RedisJobsThatStartTogetherLoseNoUpdateOnHotKeys) {
  constexpr int kSteps = 60;
  const std::string name = RandomId();
  OnFourThreads(4, [&](size_t job) {
    const auto table = OpenInRedis(name, kSpec, "share");
    // Each brings a slot of its own, and one that all share, while the others already write.
    const ColumnId weights = Initialize(*table, "weights", {0});
    const ColumnId slot = table->Attach("slot" + std::to_string(job));
    Assign(*table, slot, Floats(100, 0), Level::kInitial);
    const ColumnId common = Initialize(*table, "common", {0});
    for (int step = 0; step < kSteps; ++step) {
      Find(*table, weights, Range(16));
      for (const ColumnId column : {weights, slot, common}) Add(*table, Range(16), 1, column);
    }
    EXPECT(Find(*table, slot, Range(16)) == Floats(16, kSteps));
  });
  const auto reader = OpenInRedis(name, kSpec, "read");
  for (const char* column : {"weights", "common"}) {
    EXPECT(Find(*reader, reader->Attach(column), Range(16)) == Floats(16, 4 * kSteps));
  }
}

TEST(RedisUpdateSeesWhatAnotherJobWroteAfterTheLookup) {
  const std::string name = RandomId();
  const auto first = Trainer(name), second = OpenInRedis(name, kSpec, "share");
  Find(*first, 0, {1, 2, 3});
  Add(*second, {1, 3}, 10, second->Attach("weights"));
  second->Remove(KeysOf({2}));
  Add(*first, {1, 2, 3}, 1);
  EXPECT(Serve(name, {1, 2, 3}) == Floats{16, 1, 11});
  for (const float expected : {9.0f, 5.5f}) {
    Find(*first, 0, {1});
    second->Scale(0, 0.5);
    Add(*first, {1}, 1);
    EXPECT(Serve(name, {1}) == Floats{expected});
  }
}

TEST(RedisReadersWithCachedRowsSeeEveryKindOfWrite) {
  const std::string name = RandomId();
  const auto trainer = Trainer(name), other = OpenInRedis(name, kSpec, "share");
  const std::unique_ptr<LiveRows> live(TfraCompatOpenLiveRows(RequestFor(name, kSpec)));
  // The third lookup comes from the cache.
  const auto all_read = [&](const Floats& expected) {
    Floats served(3);
    for (int time = 0; time < 3; ++time) {
      live->Find(KeysOf({1, 2, 3}), reinterpret_cast<char*>(served.data()));
      if (served != expected || Find(*trainer, 0, {1, 2, 3}) != expected) return false;
    }
    return true;
  };
  EXPECT(all_read({5, 5, 0}));
  Add(*trainer, {1}, 1);
  EXPECT(all_read({6, 5, 0}));
  Add(*other, {2, 3}, 3, other->Attach("weights"));
  EXPECT(all_read({6, 8, 3}));
  other->Remove(KeysOf({3}));
  EXPECT(all_read({6, 8, 0}));
  other->Scale(0, 0.5);
  EXPECT(all_read({3, 4, 0}));
  Restore(*trainer, "/a", {3}, {7});
  EXPECT(all_read({0, 0, 7}));
  trainer->Clear();
  EXPECT(all_read({0, 0, 0}));
}

TEST(RedisLookupsSeeEveryWriteThatFinishedBeforeThem) {
  const std::string name = RandomId();
  const auto trainer = Trainer(name), other = OpenInRedis(name, kSpec, "share");
  const ColumnId weights = other->Attach("weights");
  std::atomic<int> finished{0};
  OnFourThreads(4, [&](size_t thread) {
    for (int step = 0; step < 400; ++step) {
      const int at_least = finished;
      for (const float row : Find(*trainer, 0, {3, 4, 5, 6})) EXPECT(row >= at_least);
      if (step % 8 != 0 || thread > 1) continue;
      thread == 0 ? Add(*trainer, {3, 4, 5, 6}, 1) : Add(*other, {3, 4, 5, 6}, 1, weights);
      ++finished;
    }
  });
  EXPECT(Find(*trainer, 0, {3, 4, 5, 6}) == Floats(4, 100));
}

TEST(RedisRestoreRollsBackOnlyOnceTheSessionWrites) {
  const std::string name = RandomId();
  const auto old_chief = Trainer(name), helper = OpenInRedis(name, kSpec, "share");
  const auto chief = OpenInRedis(name, kSpec);
  Add(*helper, {3}, 1, helper->Attach("weights"));
  Initialize(*chief, "weights", {9});
  EXPECT_ERROR("already has the table", Find(*chief, 0, {1, 4}));
  Restore(*chief, "/a", {1}, {2});
  EXPECT(Find(*chief, 0, {1, 2}) == Floats{2, 0});
  EXPECT(Serve(name, {1, 2, 3}) == Floats{5, 5, 1});
  Add(*chief, {}, 0);
  Add(*helper, {1}, 1);
  EXPECT(Serve(name, {1, 2, 3}) == Floats{3, 0, 0});
  EXPECT_ERROR("taken it over", Add(*old_chief, {1}, 1));
}

TEST(RedisKeepsAnotherModelOffTheTable) {
  const std::string name = RandomId();
  const auto trainer = Trainer(name), fresh = OpenInRedis(name, kSpec);
  const auto resumed = OpenInRedis(name, kSpec);
  Initialize(*fresh, "weights", {9});
  EXPECT_ERROR("already has the table", fresh->WillSaveTo("/b"));
  Restore(*resumed, "/b", {1}, {2});
  for (Storage* other : {fresh.get(), resumed.get()}) {
    EXPECT_ERROR("already has the table", Add(*other, {1}, 1));
    EXPECT_ERROR("already has the table", other->Clear());
  }
  EXPECT(Find(*trainer, 0, {1, 2}) == Floats{5, 5});

  const auto successor = OpenInRedis(name, kSpec, "replace");
  Initialize(*successor, "weights", {9});
  EXPECT(Find(*successor, 0, {1}) == Floats{9} && Serve(name, {1}) == Floats{5});
  Add(*successor, {1}, 1);
  EXPECT(Serve(name, {1, 2}) == Floats{10, 9});
}

TEST(RedisRanksReplaceOnlyTheCopiesOfTheirOwnJob) {
  const auto broadcast = [](Storage& root, const std::string& name) {
    auto rank = OpenInRedis(name, kSpec);
    LoadPlan plan{{{Initialize(*rank, "weights", {9}), PoolOf({0})}}};
    plan.checkpoint_position = root.Position();
    rank->BeginLoad(plan)->Commit();
    return rank;
  };
  const std::string name = RandomId(), copy = RandomId(), other_name = RandomId();
  Add(*broadcast(*Trainer(name), copy), {1}, 1);

  const auto tomorrow = OpenInRedis(name, kSpec), other = Trainer(other_name);
  Restore(*tomorrow, "/a", {1}, {2});
  tomorrow->WillSaveTo("/b");
  EXPECT_ERROR("for each rank", Add(*broadcast(*other, copy), {1}, 7));
  EXPECT_ERROR("for each rank", Add(*broadcast(*tomorrow, name), {1}, 7));
  EXPECT_ERROR("for each rank", Add(*broadcast(*tomorrow, other_name), {1}, 7));
  EXPECT(Serve(copy, {1}) == Floats{1});

  // Two ranks with one namespace.
  const auto second = broadcast(*tomorrow, copy), third = broadcast(*tomorrow, copy);
  Add(*second, {1}, 2), Add(*third, {1}, 2);
  EXPECT_ERROR("taken it over", Add(*second, {1}, 2));
  EXPECT(Serve(copy, {1}) == Floats{2});
}

TEST(RedisModelsThatWarmStartFromOneFolderStayApart) {
  const std::string name = RandomId();
  const auto first = OpenInRedis(name, kSpec), second = OpenInRedis(name, kSpec);
  Restore(*first, "/pretrained", {1}, {2});
  EXPECT(Serve(name, {1}) == Floats{2});
  first->WillSaveTo("/a");
  Restore(*second, "/pretrained", {1}, {2});
  EXPECT_ERROR("already has the table", Add(*second, {1}, 1));
}

TEST(RedisSharersAndReadersLeaveTheRowsAlone) {
  const std::string name = RandomId();
  const auto early = OpenInRedis(name, kSpec, "read");
  Initialize(*early, "weights", {9});
  EXPECT_ERROR("has no table", Find(*early, 0, {1}));
  const auto trainer = Trainer(name);
  EXPECT(Find(*early, 0, {1}) == Floats{5});
  EXPECT_ERROR("mode=read", Add(*early, {1}, 1));
  EXPECT_ERROR("mode=read", Assign(*early, 0, Floats(100)));
  for (const char* mode : {"share", "read"}) {
    const auto other = OpenInRedis(name, kSpec, mode);
    Initialize(*other, "weights", {9});
    Restore(*other, "/a", {1}, {2});
    EXPECT(Find(*other, 0, {1, 3}) == Floats{5, 0});
    const auto wider = OpenInRedis(name, Unsharded(100, 2), mode);
    EXPECT_ERROR("float 100 x 1", Find(*wider, wider->Attach("weights"), {1}));
  }
}

TEST(RedisReadersSeeOneGenerationOrTheNextWhileItIsRestored) {
  const std::string name = RandomId();
  const auto trainer = Trainer(name);
  const std::unique_ptr<LiveRows> live(TfraCompatOpenLiveRows(RequestFor(name, kSpec)));
  std::atomic<bool> done{false};
  std::string error;
  bool mixed = false;
  std::thread server([&] {
    error = ErrorOf([&] {
      for (Floats rows(2); !done; mixed |= rows[0] != rows[1] || rows[0] == 0) {
        live->Find(KeysOf({1, 2}), reinterpret_cast<char*>(rows.data()));
      }
    });
  });
  for (float value = 1; value < 20; ++value) Restore(*trainer, "/a", {1, 2}, {value, value});
  done = true;
  server.join();
  Expect(error == "no error" && !mixed, __FILE__, __LINE__, error);
}

TEST(RedisReadersWaitUntilAllPartitionsAreOfOneRestore) {
  // Each shard of such a job replaces the live one with its own first write.
  const auto resumed = [](const std::string& name, int shards, int shard, float value) {
    ShardSpec spec = kSpec;
    spec.geometry = Geometry(100, shards, Strategy::kMod), spec.shard = shard;
    const auto table = OpenInRedis(name, spec, "replace");
    Restore(*table, "/a", {0}, {value});
    table->Remove({});
  };
  for (const int before : {1, 3}) {
    const std::string name = RandomId();
    const std::unique_ptr<LiveRows> live(TfraCompatOpenLiveRows(RequestFor(name, kSpec)));
    Floats rows(2);
    const auto serve = [&] { live->Find(KeysOf({0, 1}), reinterpret_cast<char*>(rows.data())); };
    for (int shard = 0; shard < before; ++shard) resumed(name, before, shard, 1);
    serve();
    resumed(name, 2, 0, 2);
    std::string error;
    std::thread server([&] { error = ErrorOf(serve); });
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    resumed(name, 2, 1, 2);
    server.join();
    Expect(error == "no error" && rows == Floats{2, 2}, __FILE__, __LINE__, error);
  }
}

TEST(RedisRefusesPoliciesByName) {
  ShardSpec spec = kSpec;
  spec.policy.admit_after = 3;
  EXPECT_ERROR("cannot honour admit_after", OpenInRedis("t", spec));
}

TEST(RedisTlsIsRefusedByABuildWithoutIt) {
  EXPECT_ERROR("built without it", redis::Tls::Start({}, "localhost"));
}

TEST(RedisSlotsAreThoseOfTheClusterSpecification) {
  EXPECT(redis::SlotOf("123456789") == 0x31C3);
  EXPECT(redis::SlotOf("a{123456789}b{c}") == 0x31C3);
  EXPECT(redis::SlotOf("{}123456789") != 0x31C3);
}

}  // namespace tfra_compat::testing
