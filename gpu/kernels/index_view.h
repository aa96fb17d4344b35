// The map from a key and its level to a row number, as kernels see it.
//
// Layout: buckets of eight 64-bit entries, one for each lane of a Group. An entry is a 32-bit
// digest and a row number. The key itself is kept by row, so no key is reserved, and one
// compare-and-swap writes a whole entry.
// Probing: linear, over buckets. The group reads a bucket at once, votes on the digests, and
// compares the key only where they match. A bucket with an empty entry ends the search.
// Deletion: leaves a tombstone, which an insertion may reuse. The owner rebuilds the index from the
// rows before entries and tombstones fill three quarters of it, so every search ends.
// Concurrency: a launch only finds, only inserts, or only erases.

#ifndef GPU_KERNELS_INDEX_VIEW_H_
#define GPU_KERNELS_INDEX_VIEW_H_

#include <cstdint>

#include "gpu/kernels/group.h"

namespace tfra_compat::gpu {

using Row = uint32_t;
constexpr Row kNoRow = UINT32_MAX;

// What a row number holds. kFreed is kUnused, except to a scan that began before it was freed.
enum class RowState : uint8_t { kOwn, kBase, kFreed, kUnused };

// The finaliser of SplitMix64.
HOST_DEVICE inline uint64_t HashOf(int64_t key) {
  uint64_t bits = key;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9u;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBu;
  return bits ^ (bits >> 31);
}

// Maps the high half of a hash to [0, count), for a count of at most 2^32.
HOST_DEVICE inline size_t Reduce(uint64_t hash, uint64_t count) {
  return (hash >> 32) * count >> 32;
}

struct IndexView {
  static constexpr Word kEmpty = ~Word{0};
  static constexpr Word kTombstone = kNoRow;

  Word* entries;
  size_t buckets;
  int64_t* keys;  // By row.

  // The level is the lowest bit of the digest, so the two levels of a key never match each other.
  HOST_DEVICE static uint32_t DigestOf(uint64_t hash, RowState level) {
    return static_cast<uint32_t>(hash) << 1 | static_cast<uint32_t>(level);
  }

  IN_KERNEL Row Find(const Group& group, int64_t key, RowState level) const {
    const uint64_t hash = HashOf(key);
    const uint32_t digest = DigestOf(hash, level);
    const auto matches = [=](Word entry) { return entry >> 32 == digest && !IsVacant(entry); };
    for (size_t bucket = Reduce(hash, buckets);; bucket = After(bucket)) {
      const auto seen = group.Each([&](int lane) { return entries[bucket * kLanes + lane]; });
      for (unsigned lanes = group.Ballot(seen, matches); lanes != 0; lanes &= lanes - 1) {
        const Row row = static_cast<Row>(group.Broadcast(seen, LowestBit(lanes)));
        if (keys[row] == key) return row;
      }
      if (group.Ballot(seen, [](Word entry) { return entry == kEmpty; })) return kNoRow;
    }
  }

  // The key must be absent, and no other group may be inserting it.
  IN_KERNEL void Insert(const Group& group, int64_t key, RowState level, Row row) const {
    const uint64_t hash = HashOf(key);
    Replace(group, hash, [](Word entry) { return IsVacant(entry); }, EntryOf(hash, level, row));
  }

  // The row must be present.
  IN_KERNEL void Erase(const Group& group, int64_t key, RowState level, Row row) const {
    const uint64_t hash = HashOf(key);
    const Word old = EntryOf(hash, level, row);
    Replace(group, hash, [=](Word entry) { return entry == old; }, kTombstone);
  }

 private:
  IN_KERNEL static bool IsVacant(Word entry) { return static_cast<Row>(entry) == kNoRow; }
  IN_KERNEL static Word EntryOf(uint64_t hash, RowState level, Row row) {
    return Word{DigestOf(hash, level)} << 32 | row;
  }
  IN_KERNEL size_t After(size_t bucket) const { return bucket + 1 == buckets ? 0 : bucket + 1; }

  // Writes `entry` over the first one that passes the test, and that no other group takes first.
  template <typename Test>
  IN_KERNEL void Replace(const Group& group, uint64_t hash, Test test, Word entry) const {
    for (size_t bucket = Reduce(hash, buckets);; bucket = After(bucket)) {
      Word* const first = entries + bucket * kLanes;
      const auto seen = group.Each([&](int lane) { return AtomicLoad(first + lane); });
      for (unsigned lanes = group.Ballot(seen, test); lanes != 0; lanes &= lanes - 1) {
        const int lane = LowestBit(lanes);
        const Word old = group.Broadcast(seen, lane);
        if (group.TryOnce([&] { return CompareAndSwap(first + lane, old, entry) == old; })) return;
      }
    }
  }
};

}  // namespace tfra_compat::gpu

#endif  // GPU_KERNELS_INDEX_VIEW_H_
