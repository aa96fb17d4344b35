// The owner of a shard's row numbers: their keys, their index, and how they were used. It knows
// nothing of columns. Not thread-safe.

#ifndef GPU_TABLE_ROWS_H_
#define GPU_TABLE_ROWS_H_

#include "gpu/kernels/eviction_kernels.h"
#include "gpu/kernels/index_kernels.h"
#include "gpu/table/workspace.h"
#include "kernels/table/storage.h"

namespace tfra_compat::gpu {

struct DeviceKeys {
  const int64_t* data;
  size_t size;
  bool are_checked;
};

class Rows {
 public:
  Rows(const ShardSpec& spec, Device& device, Workspace& work);

  // Once, in the first call that has a stream.
  void Open();

  TableView view() const;
  UsageView usage() const {
    return {orders_.data(), levels_.data(), clock.now.order, clock.now.level};
  }
  const Counters& counts() const { return counts_; }
  bool is_ranked() const { return spec_.policy.evict != Eviction::kNone; }
  // All row numbers are below this, once Settle has run.
  size_t end() const { return end_; }

  // Brackets a launch that checks `keys` or sets a counter. Throws for the first bad key.
  void ResetFlags();
  void ReadCounters(const int64_t* keys = nullptr);

  // Fills `work.rows`, and returns whether every key has a row.
  bool Probe(DeviceKeys keys, RowState level);
  // After Probe: lists in `work.positions` where each distinct key first is, of those that have a
  // row or those that have none. Returns their number. With a `modulus`, only remainders count.
  size_t ListDistinct(DeviceKeys keys, bool present, int64_t modulus = 0);
  // Lists in `work.positions` the items that the kernel selects, and returns their number.
  template <typename Kernel>
  size_t Select(size_t items, Kernel kernel) {
    StartSelect(items, kernel);
    return ReadSelectedCount();
  }
  // After Probe, when every key has a row.
  Runs SortByRow(size_t count);

  // What end() would be after adding `count` rows.
  size_t EndAfter(size_t count) const { return end_ + count - ReusableOf(count); }
  // Makes room for the row numbers below `end`, and for `keys` in all. Changes no row.
  void Reserve(size_t end, size_t keys);
  // Gives rows to the first `count` keys of `work.positions`, and lists them in `work.sorted`.
  void Add(const int64_t* keys, size_t count, RowState level);
  // Frees `rows[work.positions[i]]` for the first `count` positions.
  void Free(RowList rows, size_t count);
  void DropOwn();
  // Keeps what was reserved.
  void DropAll();
  void ReleaseIfEmpty() noexcept;

  // While a scan runs no row number is reused, and an evicted row stays readable.
  void BeginScan();
  void EndScan() { is_scanned_ = false; }

  // rows_unread.cc. Until Settle has run, only these, view and SortByRow may be used.
  size_t MostEnd() const { return end_ + MostUnreadRows(); }
  // Whether AddMissing can take that many keys, if the columns can.
  bool HasRoomFor(size_t keys) const;
  // Gives own rows to the keys that lack one, and fills `work.rows`, without waiting. Lists the
  // new rows in `work.sorted`, followed by kNoRow up to the number of keys.
  void AddMissing(DeviceKeys keys);
  // Waits, if the host does not know how many rows AddMissing added.
  void Settle();
  uint64_t added_unread() const { return added_unread_; }

  // rows_eviction.cc
  void NoteUse(const Runs& runs, uint64_t step);
  // How large a workspace lets EvictDownTo choose well, once `added` more rows are there.
  size_t SampleSize(size_t limit, size_t added) const;
  void EvictDownTo(size_t limit);
  uint64_t evicted() const { return evicted_; }

  // Base rows hold data, and not the initial value of a small table.
  bool has_base_data = false;
  tfra_gpu_clock clock{};

 private:
  size_t ReusableOf(size_t count) const { return is_scanned_ ? 0 : std::min(count, free_count_); }
  template <typename Kernel>
  void StartSelect(size_t items, Kernel kernel) {
    kernel.selection = {work_.ranks.data(), counters_.data()};
    ResetFlags();
    device_.Launch(items, kernel);
    work_.Sort(work_.ranks.data(), items, 1);
  }
  void StartListingDistinct(DeviceKeys keys, bool present, int64_t modulus);
  size_t ReadSelectedCount();
  uint32_t* mailbox() const { return reinterpret_cast<uint32_t*>(mailbox_.get()); }
  size_t MostUnreadRows() const;
  void TakeInUnreadRows();
  bool IndexHolds(size_t entries) const { return entries * 4 <= buckets_ * kLanes * 3; }
  void ReserveIndex(size_t keys);
  void RebuildIndex();

  const ShardSpec& spec_;
  Device& device_;
  Workspace& work_;
  int64_t least_key_, greatest_key_;

  Buffer<Counters> counters_;
  Counters counts_{};  // As last read, which is after every change but AddMissing.
  Buffer<Word> entries_;
  size_t buckets_ = 0;
  size_t used_entries_ = 0;  // At least the keys and tombstones.

  // By row.
  Buffer<int64_t> keys_, orders_, levels_;
  Buffer<RowState> states_;
  Buffer<Row> free_;  // A stack.
  size_t free_count_ = 0;
  size_t end_ = 0;
  size_t base_end_ = 0;  // No base row is at or past it.
  bool is_scanned_ = false;

  Block mailbox_;
  uint32_t offered_ = 0;
  uint64_t added_unread_ = 0;

  uint64_t last_step_ = 0, evicted_ = 0;
};

}  // namespace tfra_compat::gpu

#endif  // GPU_TABLE_ROWS_H_
