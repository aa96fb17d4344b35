// Tables whose pages are so small that they branch out all the time.

#include <atomic>
#include <map>

#include "kernels/redis/live_rows.h"
#include "kernels/redis/tests/tables.h"
#include "kernels/tests/float_table.h"
#include "kernels/tests/testing.h"

namespace tfra_compat::testing {
namespace {

// The rows of each page of the live table.
std::vector<int64_t> RowsByPage(const std::string& name, const ShardSpec& spec) {
  const redis::Head head(redis::Client::For(redis::Url::Parse(RequestFor(name, spec).location)),
                         name, 0);
  redis::Head::State state = head.Read();
  const auto live = head.OpenLive(state, spec);
  std::vector<int64_t> rows;
  for (const auto& [page, count] : live->Census(0, live->name.roots())) rows.push_back(count.rows);
  return rows;
}

int64_t Largest(const std::vector<int64_t>& rows) {
  return *std::max_element(rows.begin(), rows.end());
}

}  // namespace

TEST(RedisGrowsUnderWritersReadersAndScans) {
  constexpr int kSteps = 25, kNewPerStep = 40, kWriters = 2;
  const SmallPages small(1000);
  const ShardSpec spec = Unsharded(1, 1, /*wide=*/true);
  const std::string name = redis::RandomId();
  const auto reader = OpenInRedis(name, spec, "share");
  Initialize(*reader, "weights", {0});
  const std::unique_ptr<LiveRows> live(TfraCompatOpenLiveRows(RequestFor(name, spec)));
  std::atomic<int> steps_done[kWriters] = {}, writing{kWriters};
  const auto rows_done = [&] { return kNewPerStep * std::min<int>(steps_done[0], steps_done[1]); };
  std::string errors[4];
  OnFourThreads(4, [&](size_t thread) {
    const auto write = [&] {
      const auto table = OpenInRedis(name, spec, "share");
      const ColumnId weights = table->Attach("weights");
      for (int step = 0; step < kSteps; ++step, ++steps_done[thread]) {
        const Ids ids = Run(step * kNewPerStep, kNewPerStep);
        Find(*table, weights, ids);
        Update(*table, {Rule::kAdd}, {weights}, ids, Floats(kNewPerStep, 1));
      }
    };
    const auto serve = [&] {
      Floats rows(rows_done());
      live->Find(KeysOf(Range(rows.size())), reinterpret_cast<char*>(rows.data()));
      EXPECT(rows == Floats(rows.size(), kWriters));
    };
    const auto scan = [&] {
      const Ids before = Range(rows_done());
      std::map<int64_t, int> seen;
      reader->Scan({0}, 500, [&](const RowChunk& chunk) {
        for (const int64_t key : chunk.keys) EXPECT(++seen[key] == 1);
      });
      for (const int64_t key : before) EXPECT(seen.count(key));
    };
    errors[thread] = ErrorOf([&] {
      if (thread < kWriters) return write();
      while (writing > 0) thread == kWriters ? serve() : scan();
    });
    writing -= thread < kWriters;
  });
  for (const std::string& error : errors) Expect(error == "no error", __FILE__, __LINE__, error);
  EXPECT(Find(*reader, 0, Range(rows_done())) == Floats(kSteps * kNewPerStep, kWriters));
  EXPECT(reader->Stats().own_rows == kSteps * kNewPerStep);
  const std::vector<int64_t> pages = RowsByPage(name, spec);
  EXPECT(Largest(pages) == redis::Generation::RowsPerPage(spec, 1) && pages.size() > 150);
}

TEST(RedisScalesEachRowOnceWhilePagesBranch) {
  const SmallPages small(300);
  const std::string name = redis::RandomId();
  const auto first = OpenInRedis(name, Unsharded(1, 1), "share");
  const auto second = OpenInRedis(name, Unsharded(1, 1), "share");
  for (Storage* table : {first.get(), second.get()}) Initialize(*table, "weights", {1});
  OnFourThreads(2, [&](size_t thread) {
    for (int step = 0; step < 20; ++step) {
      thread == 0 ? first->Scale(0, 2)
                  : Update(*second, {Rule::kAdd}, {0}, Run(step * 15, 15), Floats(15, 0));
    }
  });
  EXPECT(Near(Find(*first, 0, Range(400)), Floats(400, 1 << 20), 1e-5));
}

TEST(RedisAKeyThatMovesDownDuringAScanComesOnce) {
  const SmallPages small(300);
  const auto table = OpenInRedis(redis::RandomId(), Unsharded(1, 1, /*wide=*/true));
  Initialize(*table, "weights", {0});
  Update(*table, {Rule::kAdd}, {0}, Range(200), Floats(200, 1));
  std::map<int64_t, int> seen;
  table->Scan({0}, 20, [&](const RowChunk& chunk) {
    const Ids ids(chunk.keys.begin(), chunk.keys.end());
    for (const int64_t key : ids) EXPECT(++seen[key] == 1);
    table->Remove(chunk.keys);
    Update(*table, {Rule::kAdd}, {0}, ids, Floats(ids.size(), 1));
  });
  EXPECT(seen.size() == 200 && Find(*table, 0, Range(200)) == Floats(200, 1));
}

TEST(RedisLaysALoadOutFlatAndRebuildsForManySlots) {
  const SmallPages small(20'000);
  const ShardSpec spec = Unsharded(6000, 16);
  const std::string name = redis::RandomId();
  const auto table = OpenInRedis(name, spec, "share");
  std::mt19937_64 random(0);
  const Floats rows = RandomFloats(random, 6000 * 16);
  Assign(*table, table->Attach("weights"), rows);
  // A row of one column takes 80 bytes, and each slot adds 64.
  EXPECT(Largest(RowsByPage(name, spec)) * 80 < 20'000);
  for (int slots = 1; slots < 12; ++slots) Initialize(*table, "slot" + std::to_string(slots), {0});
  EXPECT(Largest(RowsByPage(name, spec)) * (16 + 12 * 64) < 2 * 20'000);
  EXPECT(Find(*table, 0, Range(6000)) == rows);
}

}  // namespace tfra_compat::testing
