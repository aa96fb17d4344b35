// The cache may forget a record at any time, but never gives one that the page no longer has.

#include "kernels/redis/row_cache.h"

#include <map>
#include <random>

#include "kernels/tests/testing.h"

namespace tfra_compat::testing {
namespace {

using redis::RowCache;

// A page of Redis, and what the cache knows of it.
struct Page {
  std::map<int64_t, std::string> records;
  RowCache::Version version{"new"};
  RowCache::Page cached;

  RowCache::Records Of(const std::vector<int64_t>& keys) {
    RowCache::Records found;
    for (const int64_t key : keys) found.emplace_back(key, records[key]);
    return found;
  }

  // Returns how many keys the cache served.
  size_t Look(RowCache& cache, const std::vector<int64_t>& keys) {
    const RowCache::Known known = cache.Find(cached, keys);
    std::vector<int64_t> missing;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (known.records.IsNil(i) || !(known.version == version)) {
        missing.push_back(keys[i]);
      } else {
        EXPECT(known.records.Text(i) == records[keys[i]]);
      }
    }
    cache.Saw(cached, known.version, version, Of(missing));
    return keys.size() - missing.size();
  }
};

}  // namespace

TEST(RedisCacheNeverGivesAnOldRecord) {
  for (const size_t bytes : {0, 1 << 10, 1 << 13, 1 << 20}) {
    std::mt19937_64 random(bytes);
    RowCache cache(bytes);
    Page pages[3];
    size_t served = 0;
    for (int step = 0; step < 20000; ++step) {
      Page& page = pages[random() % 3];
      const int64_t first = random() % 40;
      const std::vector<int64_t> keys = {first, -first - 1, INT64_MIN + first};
      const int action = random() % 100;
      if (action < 70) {
        served += page.Look(cache, keys);
        continue;
      }
      for (const int64_t key : keys) {
        const size_t sizes[] = {0, 13, 40, 40, 40, 40, 40, 1500};
        page.records[key].assign(sizes[random() % 8], static_cast<char>(random()));
      }
      // The others are a failover that keeps the token, and a write by another job.
      if (action == 70) {
        ++page.version.server;
        continue;
      }
      const std::string from = std::exchange(page.version.token, std::to_string(step));
      if (action > 71) cache.Wrote(page.cached, from, page.version.token, page.Of(keys));
    }
    EXPECT((served > 100) == (bytes > 0));
  }
}

TEST(RedisCacheKeepsOnlyPagesThatStayTheSame) {
  RowCache cache(1 << 20);
  Page page;
  for (const char* token : {"a", "b", "c"}) {
    page.version.token = token;
    page.Look(cache, {1, 2});
    EXPECT(cache.Find(page.cached, {1}).records.IsNil());
  }
  EXPECT(page.Look(cache, {1, 2}) == 0 && page.Look(cache, {1, 2, 3}) == 2);
}

TEST(RedisCacheIgnoresAReadThatAWriteOvertook) {
  RowCache cache(1 << 20);
  Page page;
  page.Look(cache, {1});
  const RowCache::Version before = cache.Find(page.cached, {1}).version;
  cache.Wrote(page.cached, before.token, "later", {{1, "written"}});
  cache.Saw(page.cached, before, before, {{1, "read"}});
  EXPECT(cache.Find(page.cached, {1}).records.Text() == "written");
}

}  // namespace tfra_compat::testing
