// A map from any int64 to a row number. Not thread-safe.
//
// Layout: an array of buckets of one cache line, each with five keys and their rows. A bit mask
// says which are in use, so no key is reserved.
// Probing: linear, over buckets. A bucket counts the keys that had to go past it, and a search
// stops at the first bucket whose count is zero.
// Deletion: lowers those counts again. There are no tombstones, and no other entry moves.
// Growth: by half, and only in Reserve, so that Insert cannot fail. Each index has a ladder of
// sizes of its own, so indexes that fill at one pace do not all grow in one step.
// A large index would stall a step if it moved all its keys at once. So it keeps the old array for
// a while, and each Reserve moves some, in the order of their hashes. A hash thus tells which array
// has its key. The move is over before the old array holds 2% more keys than it was made for.

#ifndef KERNELS_TABLE_KEY_INDEX_H_
#define KERNELS_TABLE_KEY_INDEX_H_

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>

#include "kernels/table/chunked_array.h"
#include "kernels/table/memory.h"

namespace tfra_compat {

inline uint64_t Mix(uint64_t value) {
  value *= 0x9E3779B97F4A7C15u;
  return (value ^ (value >> 32)) * 0xD6E8FEB86659FD93u;
}

class KeyIndex {
 public:
  static constexpr int kSlots = 5;

  struct Bucket {
    int64_t keys[kSlots];
    Row rows[kSlots];
    uint16_t used;
    uint16_t passed;
  };
  static_assert(sizeof(Bucket) == 64);

  size_t size() const { return size_; }

  // Where a search for the key starts, until the next Reserve.
  const Bucket* HomeOf(int64_t key) const {
    if (size_ == 0) return &kEmpty;
    const uint64_t hash = Hash(key);
    return &ArrayOf(hash)[ArrayOf(hash).Home(hash)];
  }

  const Bucket* Prefetch(int64_t key) const {
    const Bucket* home = HomeOf(key);
    PrefetchLine(home);
    return home;
  }

  // For a bucket that has arrived: the next one, if a search may go on to it.
  static void PrefetchOverflow(const Bucket* home) { PrefetchLine(home + (home->passed != 0)); }

  Row Find(int64_t key) const { return Find(key, HomeOf(key)); }

  Row Find(int64_t key, const Bucket* home) const {
    if (const unsigned matches = Matches(*home, key)) return home->rows[__builtin_ctz(matches)];
    if (home->passed == 0) return kNoRow;
    const uint64_t hash = Hash(key);
    const auto [bucket, slot] = ArrayOf(hash).Search(hash, key);
    return bucket ? bucket->rows[slot] : kNoRow;
  }

  // Makes room for `keys` in all. On failure nothing changes. `ladder` chooses the sizes. Without
  // it they depend on how many indexes the process has filled before.
  void Reserve(MemoryBudget* budget, size_t keys, std::optional<uint64_t> ladder = std::nullopt) {
    if (keys > array_.capacity()) {
      if (array_.count == 0) salt_ = NextSalt();
      const size_t count = BucketsFor(keys, ladder.value_or(salt_));
      Array larger{Block(budget, count * sizeof(Bucket)), count};
      MoveKeysBelow(kHashes);
      old_ = std::exchange(array_, std::move(larger));
      moved_ = 0;
    }
    if (moved_ == kHashes || keys <= old_.capacity()) return;
    const size_t due = (keys - old_.capacity()) * kMovedBucketsPerKey + kMovedBucketsAtOnce;
    MoveKeysBelow(due >= old_.count ? kHashes : (uint64_t{due} << 32) / old_.count);
  }

  // The key must be absent, and room must be reserved.
  void Insert(int64_t key, Row row) noexcept {
    const uint64_t hash = Hash(key);
    ArrayOf(hash).Insert(hash, key, row);
    ++size_;
  }

  // Returns the row that the key had, or kNoRow. May be called from ForEach.
  Row Erase(int64_t key) noexcept {
    const uint64_t hash = Hash(key);
    const Array& array = ArrayOf(hash);
    const auto [bucket, slot] = array.Search(hash, key);
    if (bucket == nullptr) return kNoRow;
    for (size_t at = array.Home(hash); &array[at] != bucket; at = array.Next(at)) {
      if (array[at].passed < kSaturated) --array[at].passed;
    }
    bucket->used &= ~(1 << slot);
    --size_;
    return bucket->rows[slot];
  }

  template <typename Visitor>
  void ForEach(Visitor&& visit) const {
    for (const Array* array : {&array_, &old_}) {
      for (size_t at = 0; at < array->count; ++at) {
        const Bucket& bucket = (*array)[at];
        for (unsigned left = bucket.used; left != 0; left &= left - 1) {
          const int slot = __builtin_ctz(left);
          visit(bucket.keys[slot], bucket.rows[slot]);
        }
      }
    }
  }

 private:
  static constexpr size_t kKeysPerBucket = 4;
  static constexpr double kGrowth = 1.5;
  static constexpr uint16_t kAllUsed = (1 << kSlots) - 1;
  static constexpr uint16_t kSaturated = UINT16_MAX;
  static constexpr Bucket kEmpty{};
  static constexpr uint64_t kHashes = uint64_t{1} << 32;
  static constexpr size_t kMovedBucketsAtOnce = 1 << 13, kMovedBucketsPerKey = 16;

  struct Array {
    size_t capacity() const { return count * kKeysPerBucket; }
    Bucket& operator[](size_t at) const { return reinterpret_cast<Bucket*>(block.data())[at]; }
    size_t Next(size_t at) const { return at + 1 == count ? 0 : at + 1; }
    size_t Home(uint64_t hash) const { return (hash * count) >> 32; }

    void Insert(uint64_t hash, int64_t key, Row row) const noexcept {
      size_t at = Home(hash);
      for (; (*this)[at].used == kAllUsed; at = Next(at)) {
        if ((*this)[at].passed < kSaturated) ++(*this)[at].passed;
      }
      Bucket& bucket = (*this)[at];
      const int slot = __builtin_ctz(~bucket.used);
      bucket.keys[slot] = key;
      bucket.rows[slot] = row;
      bucket.used |= 1 << slot;
    }

    std::pair<Bucket*, int> Search(uint64_t hash, int64_t key) const {
      // After enough deletions every count can be above zero, so one lap is the limit.
      for (size_t at = Home(hash), left = count; left > 0; at = Next(at), --left) {
        Bucket& bucket = (*this)[at];
        if (const unsigned matches = Matches(bucket, key)) return {&bucket, __builtin_ctz(matches)};
        if (bucket.passed == 0) break;
      }
      return {nullptr, 0};
    }

    Block block;
    size_t count = 0;
  };

  // Keys often arrive in another index's order, from a checkpoint or an export. Under the same
  // hash they would all crowd into the first buckets of a smaller index.
  static uint64_t NextSalt() {
    static std::atomic<uint64_t> indexes{0};
    return Mix(++indexes);
  }

  static size_t BucketsFor(size_t keys, uint64_t ladder) {
    double count = std::pow(kGrowth, std::ldexp(ladder >> 32, -32));
    while (static_cast<size_t>(count) * kKeysPerBucket < keys) count *= kGrowth;
    return static_cast<size_t>(count);
  }

  uint64_t Hash(int64_t key) const { return Mix(key ^ salt_) >> 32; }
  const Array& ArrayOf(uint64_t hash) const { return hash < moved_ ? array_ : old_; }

  // A bit for the slot that holds the key, if any.
  static unsigned Matches(const Bucket& bucket, int64_t key) {
    unsigned matches = 0;
    for (int slot = kSlots; slot-- > 0;) matches = 2 * matches + (bucket.keys[slot] == key);
    return matches & bucket.used;
  }

  // The counts of the old array stay too high, which only makes a search longer.
  void MoveKeysBelow(uint64_t end) noexcept {
    if (end <= moved_) return;
    const size_t first = old_.Home(moved_), homes = old_.Home(end - 1) - first + 1;
    for (size_t at = first, seen = 1; seen <= old_.count; at = old_.Next(at), ++seen) {
      Bucket& bucket = old_[at];
      for (unsigned left = bucket.used; left != 0; left &= left - 1) {
        const int slot = __builtin_ctz(left);
        if (const uint64_t hash = Hash(bucket.keys[slot]); hash < end) {
          array_.Insert(hash, bucket.keys[slot], bucket.rows[slot]);
          bucket.used &= ~(1 << slot);
        }
      }
      if (seen >= homes && bucket.passed == 0) break;
    }
    moved_ = end;
    if (end == kHashes) old_ = Array();
  }

  Array array_, old_;
  uint64_t moved_ = kHashes;  // The keys whose hashes are not below this are still in old_.
  size_t size_ = 0;
  uint64_t salt_ = 0;
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_KEY_INDEX_H_
