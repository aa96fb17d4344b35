// Enforces the Policy of a MemoryTable. A table without a policy has no PolicyEnforcer, and pays
// nothing.
//
// Updates of the shard take turns, so each is applied whole and in one order. Lookups go on. An
// update first drops the keys that are not admitted yet, then writes the others, and only then
// counts, ranks and removes. So an update that fails has counted nothing, and a batch that is
// larger than the limit competes with the other rows on equal terms.
//
// An update removes about as many rows as it adds, and the next one reuses their memory.
//
// Eviction cannot wait for a scan, which may be writing to a slow disk. So it shows each row to
// the RankedScan, if there is one, before the row goes.
//
// Locks. All state is guarded by a shared structure_ together with PolicyEnforcer::Lock, or by an
// exclusive structure_. A row is freed under the lock of its segment.

#ifndef KERNELS_TABLE_MEMORY_TABLE_POLICY_H_
#define KERNELS_TABLE_MEMORY_TABLE_POLICY_H_

#include <array>
#include <mutex>
#include <vector>

#include "kernels/table/memory_table.h"
#include "kernels/table/policy_clock.h"
#include "kernels/table/row_ranking.h"
#include "kernels/table/waiting_keys.h"

namespace tfra_compat {

class MemoryTable::PolicyEnforcer {
 public:
  explicit PolicyEnforcer(MemoryTable& table);

  std::unique_lock<std::mutex> Lock() const { return std::unique_lock(mutex_); }
  const RowRanking& ranking() const { return ranking_; }
  Usage UsageOf(Row row) const;
  void AddTo(ShardStats& stats) const;
  void Reserve(size_t rows);
  void Trim(size_t rows) noexcept { ranking_.Trim(rows); }

  // An update, in this order. Segments may run concurrently.
  void Begin(const UpdateRequest& request);
  // Drops the entries that have to wait, and returns how many.
  size_t Admit(size_t segment, Batch::Range& entries);
  // Takes the entries that were written, with their rows.
  void Record(size_t segment, Batch::Range entries) noexcept;
  void Finish() noexcept;

  void SetGlobalStep(int64_t step) { clock_.SetGlobalStep(step); }
  // Removes at most `most` rows, and returns how many it did.
  size_t Expire(size_t most) noexcept { return ExpireAsOf(clock_.now(), most); }

  // For own rows that come and go in other ways than by an update.
  void Adopt(int64_t key, Row row, const Usage* usage) noexcept;
  void Forget(Row row) noexcept;
  void ForgetAll() noexcept;
  void StopWaiting(size_t segment, int64_t key) noexcept { waiting_.Take(segment, key); }

  // Sets the clocks, and adds the waiting keys of one segment.
  void AddTo(PolicyState& state, size_t segment) const;
  void PutState(const PolicyState& state);
  // After the last Adopt.
  void FinishLoad();

 private:
  friend class RankedScan;

  struct alignas(64) Arrivals {
    std::vector<int64_t> admitted, refused;
    uint64_t refused_keys = 0;  // In all updates.
  };

  bool CountsUses() const { return policy_.evict == Eviction::kLfu; }
  int UsesOf(Row row) const { return static_cast<uint8_t>(ranking_[row].level - epoch_); }
  uint8_t LevelFor(int64_t uses) const;
  int CountWithThisStep(WaitingKeys::Tally tally) const;
  size_t KeysPerGeneration() const;

  void Rank(size_t segment, Batch::Range entries) noexcept;
  void RankOne(size_t segment, const Batch::Entry& entry) noexcept;
  void CountArrivals(size_t segment) noexcept;
  void AgeUses() noexcept;
  size_t ExpireAsOf(int64_t now, size_t most) noexcept;
  void EvictOverLimit() noexcept;
  void KeepCountOf(Row row) noexcept;
  // Removes at most `most` of the oldest rows of a level, for as long as `goes(row)`.
  template <typename Goes>
  size_t RemoveOldest(uint8_t level, size_t most, Goes&& goes) noexcept;
  template <typename Field>
  int64_t LeastOfOldest(uint8_t level, int64_t most, Field&& field) const;
  void EraseRemoved() noexcept;
  void FinishRemoving() noexcept;
  void StopMoving(MovingRows& moving) noexcept;
  void LogRemoval(int64_t key) noexcept;

  MemoryTable& table_;
  const Policy policy_;
  mutable std::mutex mutex_;
  PolicyClock clock_;
  RowRanking ranking_;
  WaitingKeys waiting_;
  int64_t epoch_ = 0;  // How often all counts of uses were lowered by one.
  int64_t steps_since_aging_ = 0;
  int64_t evictions_since_aging_ = 0;
  // By level: none of its rows has an earlier step.
  std::array<int64_t, RowRanking::kLevels> earliest_step_{};
  bool needs_sort_ = false;
  RankedScan* scan_ = nullptr;
  uint64_t evicted_rows_ = 0, expired_rows_ = 0;

  // Of the current update.
  bool is_new_step_ = false;
  bool needs_admission_ = false;
  bool has_kept_counts_ = false;
  size_t keys_ = 0;
  int64_t first_order_ = INT64_MAX;
  std::array<Arrivals, kSegments> arrivals_;

  // Rows that have left the ranking and not yet the index. Lookups wait while they are erased.
  std::array<Row, 256> removed_;
  size_t removed_count_ = 0;
  bool has_unlisted_rows_ = false;
};

// The own rows that a shard has when this is made, each exactly once, whatever is evicted
// meanwhile. Needs removal_ throughout.
class MemoryTable::RankedScan {
 public:
  RankedScan(const MemoryTable& table, std::vector<const Column*> columns, bool only_written);
  ~RankedScan();

  // With `only_written`, also says what else happened up to the start.
  Changes::OnLevel Run(size_t rows_per_chunk, const ChunkVisitor& visit);

  // From the PolicyEnforcer, which holds the lock of the row's segment.
  void OnRemoval(Row row) noexcept;

 private:
  struct Copies {
    std::vector<int64_t> keys;
    std::vector<Usage> usage;
    std::vector<std::vector<char>> values;
  };

  void Settle(Row row);
  void Visit(Copies& copies, size_t rows_per_chunk, const ChunkVisitor& visit) const;

  const MemoryTable& table_;
  PolicyEnforcer& enforcer_;
  const std::vector<const Column*> columns_;
  const bool only_written_;
  std::vector<bool> settled_;  // By row: copied, skipped, or free at the start.
  Copies copies_;
  Changes::OnLevel rest_;
  bool lost_a_row_ = false;
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_MEMORY_TABLE_POLICY_H_
