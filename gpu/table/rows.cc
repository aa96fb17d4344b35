#include "gpu/table/rows.h"

#include <cstddef>

#include "kernels/table/requests.h"

namespace tfra_compat::gpu {
namespace {

// The index furthest from 0 towards `bound` that belongs to a key. Keys ascend with their indices,
// so all between do as well.
int64_t LastValidIndex(const ShardSpec& spec, int64_t bound) {
  int64_t valid = 0;
  while (!spec.geometry.KeyAt(spec.shard, bound)) {
    const int64_t middle = valid + (bound - valid) / 2;
    if (middle == valid) return valid;
    (spec.geometry.KeyAt(spec.shard, middle) ? valid : bound) = middle;
  }
  return bound;
}

}  // namespace

Rows::Rows(const ShardSpec& spec, Device& device, Workspace& work)
    : spec_(spec),
      device_(device),
      work_(work),
      least_key_(spec.negative_keys ? LastValidIndex(spec, INT64_MIN) : 0),
      greatest_key_(LastValidIndex(spec, INT64_MAX)) {}

void Rows::Open() {
  if (counters_.data()) return;
  mailbox_ = device_.Allocate(sizeof(uint32_t), Purpose::kMailbox);
  *mailbox() = offered_;
  counters_.Reserve(device_, 1, 0);
  device_.Fill(counters_.data(), 0, sizeof(Counters));
}

TableView Rows::view() const {
  return {{entries_.data(), buckets_, keys_.data()},
          states_.data(),
          counters_.data(),
          static_cast<Row>(end_),
          spec_.geometry,
          spec_.shard,
          spec_.rows(),
          least_key_,
          greatest_key_,
          spec_.type,
          spec_.width,
          spec_.wide,
          counts_.own_rows > 0 || MostUnreadRows() > 0,
          counts_.base_rows > 0,
          has_base_data && !spec_.wide,
          spec_.fresh_ids};
}

void Rows::ResetFlags() {
  constexpr size_t kFrom = offsetof(Counters, first_bad_key);
  device_.Fill(reinterpret_cast<char*>(counters_.data()) + kFrom, 0xFF, sizeof(Counters) - kFrom);
}

void Rows::ReadCounters(const int64_t* keys) {
  device_.Transfer(&counts_, counters_.data(), sizeof(Counters));
  TakeInUnreadRows();
  if (!keys || counts_.first_bad_key == UINT32_MAX) return;
  int64_t key;
  device_.Transfer(&key, keys + counts_.first_bad_key, sizeof(key));
  CheckKeys(spec_, {&key, 1});
  device_.Break("its keys were changed while they were being read");
}

size_t Rows::ReadSelectedCount() {
  ReadCounters();
  return static_cast<uint32_t>(counts_.last_selected + 1);
}

bool Rows::Probe(DeviceKeys keys, RowState level) {
  ResetFlags();
  device_.Launch(keys.size,
                 gpu::Probe{{}, view(), keys.data, level == RowState::kBase, work_.rows.data()});
  ReadCounters(keys.data);
  return counts_.all_present != 0;
}

void Rows::StartListingDistinct(DeviceKeys keys, bool present, int64_t modulus) {
  const Election election{keys.data,          work_.rows.data(), present,
                          work_.spare.data(), 2 * keys.size,     modulus};
  device_.Fill(election.seats, 0xFF, election.seat_count * sizeof(uint32_t));
  device_.Launch(keys.size, Elect{{}, election});
  StartSelect(keys.size, SelectElected{{}, election, {}});
}

size_t Rows::ListDistinct(DeviceKeys keys, bool present, int64_t modulus) {
  StartListingDistinct(keys, present, modulus);
  return ReadSelectedCount();
}

Runs Rows::SortByRow(size_t count) {
  work_.Sort(work_.rows.data(), count, HighestBit(MostEnd() | 1) + 1);
  return {work_.sorted.data(), work_.positions.data(), count};
}

void Rows::Reserve(size_t end, size_t keys) {
  if (end >= kNoRow) {
    Fail(ErrorCode::kResourceExhausted, "a partition holds fewer than 2^32 rows, not ", end,
         ". Use more partitions");
  }
  keys_.Reserve(device_, end, end_);
  states_.Reserve(device_, end, end_);
  free_.Reserve(device_, end, free_count_);
  if (is_ranked()) {
    orders_.Reserve(device_, end, end_);
    levels_.Reserve(device_, end, end_);
  }
  ReserveIndex(keys);
}

// A rebuild leaves the index at most half full, so it pays for a quarter of its size in new keys.
void Rows::ReserveIndex(size_t keys) {
  const size_t tombstones = used_entries_ - counts_.own_rows - counts_.base_rows;
  if (IndexHolds(keys + tombstones)) return;
  entries_.Reserve(device_, (keys * 2 / kLanes + 1) * kLanes, 0);
  buckets_ = entries_.capacity() / kLanes;
  RebuildIndex();
}

void Rows::RebuildIndex() {
  device_.Fill(entries_.data(), 0xFF, buckets_ * kLanes * sizeof(Word));
  device_.Launch(end_, IndexRows{{}, view(), {nullptr, 0}});
  used_entries_ = size_t{counts_.own_rows} + counts_.base_rows;
}

void Rows::Add(const int64_t* keys, size_t count, RowState level) {
  const size_t reused = ReusableOf(count);
  free_count_ -= reused;
  Row* const added = work_.sorted.data();
  device_.Launch(count, AddRows{{},
                                view(),
                                keys,
                                work_.positions.data(),
                                level,
                                free_.data() + free_count_,
                                reused,
                                added});
  end_ += count - reused;
  device_.Launch(count, IndexRows{{}, view(), {added, 0}});
  if (is_ranked()) device_.Launch(count, WriteUsage{{}, usage(), {added, nullptr, count}, nullptr});
  used_entries_ += count;
  if (level == RowState::kBase) base_end_ = end_;
  ReadCounters();
}

void Rows::Free(RowList rows, size_t count) {
  if (count == 0) return;
  Row* const freed = free_.data() + free_count_;
  device_.Launch(count, UnindexRows{{}, view(), rows, work_.positions.data(), freed});
  device_.Launch(count, MarkFreed{{}, view(), freed});
  free_count_ += count;
  ReadCounters();
}

void Rows::DropOwn() {
  for (size_t first = 0; first < end_ && counts_.own_rows > 0; first += work_.capacity()) {
    const SelectByState own{{}, view(), static_cast<Row>(first), RowState::kOwn, RowState::kOwn,
                            {}};
    Free({nullptr, own.first}, Select(std::min(work_.capacity(), end_ - first), own));
  }
  // If the base rows are one run, new rows follow it in order, as in a table that is new.
  if (counts_.base_rows == base_end_) {
    end_ = base_end_;
    free_count_ = 0;
  }
  RebuildIndex();
}

void Rows::DropAll() {
  device_.Fill(counters_.data(), 0, sizeof(Counters));
  counts_ = {};
  end_ = base_end_ = free_count_ = 0;
  has_base_data = false;
  RebuildIndex();
}

void Rows::ReleaseIfEmpty() noexcept {
  if (end_ > 0) return;
  entries_ = {};
  buckets_ = 0;
  for (Buffer<int64_t>* words : {&keys_, &orders_, &levels_}) *words = {};
  states_ = {};
  free_ = {};
}

void Rows::BeginScan() {
  if (free_count_ > 0) device_.Launch(end_, ForgetFreed{{}, states_.data()});
  is_scanned_ = true;
}

}  // namespace tfra_compat::gpu
