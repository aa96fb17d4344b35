// Records that this process has read or written, so that a lookup asks Redis only for the others.
//
// It is never stale. Every write gives its page a new version, and the cache holds a page's
// records for one version only. A lookup asks for the version together with the rows that it lacks,
// and uses the cached ones only if that is still the same. Records are kept only once a version has
// been seen twice, so a page that others keep writing costs no memory and no second round trip.
//
// Entries lie in a ring, where the newest overwrite the oldest. They are found through an index
// with a cache line per bucket, by their key and their page's epoch. A new epoch forgets a page at
// once.

#ifndef KERNELS_REDIS_ROW_CACHE_H_
#define KERNELS_REDIS_ROW_CACHE_H_

#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/redis/command.h"
#include "kernels/table/memory.h"

namespace tfra_compat::redis {

// Thread-safe.
class RowCache {
 public:
  // An empty record says that the key has no row.
  using Records = std::vector<std::pair<int64_t, std::string_view>>;

  struct Version {
    std::string token;
    // A write that is sent again after a failover may give one token to two different pages.
    uint64_t server = 0;
    bool operator==(const Version& other) const {
      return server == other.server && token == other.token;
    }
  };

  // What the cache knows of one page of one generation.
  class Page {
    friend class RowCache;
    Version version_;
    uint64_t epoch_ = 0;
    bool has_records_ = false;
  };

  struct Known {
    Version version;
    Reply records;  // One value per key, which is nil if the cache lacks it.
  };

  // Takes no memory until the first record. With no bytes, it never knows a key.
  explicit RowCache(size_t bytes);

  Known Find(const Page& page, const std::vector<int64_t>& keys) const;
  // Redis gave these records at version `seen`, when Find had given `expected`.
  void Saw(Page& page, const Version& expected, const Version& seen, const Records& records);
  // Writing these records, and nothing else, took the page from one token to another.
  void Wrote(Page& page, const std::string& from, const std::string& to, const Records& records);

 private:
  struct Entry;           // Its record follows it.
  using Slot = uint64_t;  // A byte of the hash, then the entry's position in words.
  static constexpr size_t kSlotsPerBucket = 8;

  void Put(Page& page, const Records& records);
  void PutOne(uint64_t epoch, int64_t key, std::string_view record);
  bool Allocate();
  Slot* BucketOf(uint64_t hash) const;
  // Null if the ring has overwritten it.
  Entry* EntryAt(Slot slot) const;
  Slot* SlotOf(uint64_t epoch, int64_t key) const;
  template <typename KeyAt>
  void PrefetchEntries(uint64_t epoch, size_t count, KeyAt key_at) const;

  const size_t buckets_, ring_bytes_;
  mutable std::mutex mutex_;
  MemoryBudget budget_{SIZE_MAX};
  Block index_, ring_;
  uint64_t end_;  // Of the newest entry. Positions only grow, and are taken modulo ring_bytes_.
  uint64_t epochs_ = 0;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_ROW_CACHE_H_
