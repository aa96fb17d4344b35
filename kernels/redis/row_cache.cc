#include "kernels/redis/row_cache.h"

#include <algorithm>
#include <cstring>

#include "kernels/table/key_index.h"

namespace tfra_compat::redis {
namespace {

constexpr size_t kWord = 8;
constexpr size_t kBytesPerBucket = 1024;  // Of the whole cache: a slot for each 128 bytes.
constexpr int kPositionBits = 56;

uint64_t HashOf(uint64_t epoch, int64_t key) { return Mix(Mix(epoch) + key); }
uint64_t TagOf(uint64_t hash) { return hash >> 24 & 0xFF; }
uint64_t PositionIn(uint64_t slot) { return slot % (uint64_t{1} << kPositionBits) * kWord; }

}  // namespace

struct RowCache::Entry {
  uint64_t epoch;
  int64_t key;
  uint64_t size;
  char* record() { return reinterpret_cast<char*>(this + 1); }
};

RowCache::RowCache(size_t bytes)
    : buckets_(bytes / kBytesPerBucket),
      ring_bytes_(buckets_ * (kBytesPerBucket - kSlotsPerBucket * sizeof(Slot))),
      // So that a slot of zeros points to what has been overwritten.
      end_(2 * ring_bytes_) {}

RowCache::Known RowCache::Find(const Page& page, const std::vector<int64_t>& keys) const {
  Known known;
  Reply& records = known.records;
  records.values.resize(keys.size(), {Reply::Type::kNil, 0, 0});
  const std::lock_guard lock(mutex_);
  known.version = page.version_;
  if (!page.has_records_) return known;
  PrefetchEntries(page.epoch_, keys.size(), [&](size_t i) { return keys[i]; });
  std::vector<Entry*> entries;
  entries.reserve(keys.size());
  size_t bytes = 0;
  for (const int64_t key : keys) {
    const Slot* slot = SlotOf(page.epoch_, key);
    Entry* entry = entries.emplace_back(slot ? EntryAt(*slot) : nullptr);
    if (entry) Prefetch(entry->record(), entry->size), bytes += entry->size;
  }
  records.bytes.reserve(bytes);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (!entries[i]) continue;
    const int64_t size = entries[i]->size;
    records.values[i] = {Reply::Type::kText, records.bytes.size(), size};
    records.bytes.append(entries[i]->record(), size);
  }
  return known;
}

void RowCache::Saw(Page& page, const Version& expected, const Version& seen,
                   const Records& records) {
  const std::lock_guard lock(mutex_);
  if (!(page.version_ == expected)) return;  // Another thread has newer news.
  if (seen == expected) return Put(page, records);
  page.has_records_ = false;
  page.version_ = seen;
}

void RowCache::Wrote(Page& page, const std::string& from, const std::string& to,
                     const Records& records) {
  const std::lock_guard lock(mutex_);
  if (page.version_.token != from) return;
  page.version_.token = to;
  Put(page, records);
}

// It must not throw: the page would keep old records under its new version.
void RowCache::Put(Page& page, const Records& records) {
  if (records.empty() || !Allocate()) return;
  if (!std::exchange(page.has_records_, true)) page.epoch_ = ++epochs_;
  PrefetchEntries(page.epoch_, records.size(), [&](size_t i) { return records[i].first; });
  for (const auto& [key, record] : records) PutOne(page.epoch_, key, record);
}

void RowCache::PutOne(uint64_t epoch, int64_t key, std::string_view record) {
  Slot* slot = SlotOf(epoch, key);
  if (!slot || EntryAt(*slot)->size != record.size()) {
    if (slot) *slot = 0;
    const size_t bytes = sizeof(Entry) + (record.size() + kWord - 1) / kWord * kWord;
    if (bytes > ring_bytes_) return;
    if (const size_t room = ring_bytes_ - end_ % ring_bytes_; room < bytes) end_ += room;
    const uint64_t hash = HashOf(epoch, key);
    Slot* bucket = BucketOf(hash);
    slot = std::min_element(bucket, bucket + kSlotsPerBucket,
                            [](Slot a, Slot b) { return PositionIn(a) < PositionIn(b); });
    *slot = TagOf(hash) << kPositionBits | end_ / kWord;
    end_ += bytes;
    *EntryAt(*slot) = {epoch, key, record.size()};
  }
  std::copy(record.begin(), record.end(), EntryAt(*slot)->record());
}

// Lookups go on without a cache for which there is no memory.
bool RowCache::Allocate() {
  if (ring_.data() || buckets_ == 0) return buckets_ > 0;
  try {
    index_ = Block(&budget_, buckets_ * kSlotsPerBucket * sizeof(Slot));
    ring_ = Block(&budget_, ring_bytes_);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

RowCache::Slot* RowCache::BucketOf(uint64_t hash) const {
  return reinterpret_cast<Slot*>(index_.data()) + ((hash >> 32) * buckets_ >> 32) * kSlotsPerBucket;
}

RowCache::Entry* RowCache::EntryAt(Slot slot) const {
  const uint64_t position = PositionIn(slot);
  if (position + ring_bytes_ < end_) return nullptr;
  return reinterpret_cast<Entry*>(ring_.data() + position % ring_bytes_);
}

RowCache::Slot* RowCache::SlotOf(uint64_t epoch, int64_t key) const {
  const uint64_t hash = HashOf(epoch, key);
  Slot* bucket = BucketOf(hash);
  for (Slot* slot = bucket; slot < bucket + kSlotsPerBucket; ++slot) {
    if (*slot >> kPositionBits != TagOf(hash)) continue;
    const Entry* entry = EntryAt(*slot);
    if (entry && entry->key == key && entry->epoch == epoch) return slot;
  }
  return nullptr;
}

template <typename KeyAt>
void RowCache::PrefetchEntries(uint64_t epoch, size_t count, KeyAt key_at) const {
  for (size_t i = 0; i < count; ++i) PrefetchLine(BucketOf(HashOf(epoch, key_at(i))));
  for (size_t i = 0; i < count; ++i) {
    const uint64_t hash = HashOf(epoch, key_at(i));
    const Slot* bucket = BucketOf(hash);
    for (const Slot* slot = bucket; slot < bucket + kSlotsPerBucket; ++slot) {
      if (*slot >> kPositionBits == TagOf(hash)) PrefetchLine(EntryAt(*slot));
    }
  }
}

}  // namespace tfra_compat::redis
