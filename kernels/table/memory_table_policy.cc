// Admission, ranking and removal. The design is in memory_table_policy.h.

#include "kernels/table/memory_table_policy.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace tfra_compat {
namespace {

constexpr int kMaxUses = RowRanking::kLevels - 1;
// How many expired rows an update removes beyond twice its own size.
constexpr size_t kSpareExpiries = 4096;
constexpr size_t kLookAhead = 12;

const Policy& CheckedPolicy(const ShardSpec& spec) {
  const Policy& policy = spec.policy;
  if (policy.admit_after < 1 || policy.admit_after > WaitingKeys::kMaxCount + 1 ||
      policy.expire_after_steps < 0 || policy.max_rows < 0 ||
      (policy.max_rows > 0 && policy.evict == Eviction::kNone)) {
    Fail(ErrorCode::kInvalidArgument, "its policy is out of range", policy.Describe());
  }
  if (policy.max_rows > 0 && policy.max_rows < spec.geometry.shards()) {
    Fail(ErrorCode::kInvalidArgument, "max_rows=", policy.max_rows, " leaves some of its ",
         spec.geometry.shards(), " partitions no row. Raise it, or use fewer partitions");
  }
  return policy;
}

}  // namespace

MemoryTable::PolicyEnforcer::PolicyEnforcer(MemoryTable& table)
    : table_(table),
      policy_(CheckedPolicy(table.spec_)),
      ranking_(&table.budget_),
      waiting_(&table.budget_) {}

void MemoryTable::PolicyEnforcer::AddTo(ShardStats& stats) const {
  for (const Arrivals& arrivals : arrivals_) stats.refused_keys += arrivals.refused_keys;
  stats.evicted_rows = evicted_rows_;
  stats.expired_rows = expired_rows_;
}

void MemoryTable::PolicyEnforcer::Reserve(size_t rows) {
  if (policy_.RanksRows()) ranking_.Reserve(rows);
}

uint8_t MemoryTable::PolicyEnforcer::LevelFor(int64_t uses) const {
  return epoch_ + (CountsUses() ? std::clamp<int64_t>(uses, 0, kMaxUses) : 1);
}

int MemoryTable::PolicyEnforcer::CountWithThisStep(WaitingKeys::Tally tally) const {
  return tally.count + (tally.count == 0 || !clock_.HasCountedTick(tally.tick));
}

// The two generations remember about as many keys as the table has room for.
size_t MemoryTable::PolicyEnforcer::KeysPerGeneration() const {
  const size_t shards = table_.spec_.geometry.shards();
  if (policy_.max_rows > 0) return std::max<size_t>(policy_.max_rows, 1 << 16) / shards / 2 + 1;
  size_t rows = 0;
  for (const Segment& segment : table_.segments_) rows += segment.own.size();
  return std::max<size_t>(rows, (1 << 20) / shards) / 2;
}

void MemoryTable::PolicyEnforcer::Begin(const UpdateRequest& request) {
  is_new_step_ = clock_.Begin(request.training_step);
  needs_admission_ = policy_.admit_after > 1 && request.training_step;
  has_kept_counts_ =
      CountsUses() && waiting_.size(WaitingKeys::kOlder) + waiting_.size(WaitingKeys::kNewer) > 0;
  keys_ = request.keys.size;
  first_order_ = clock_.TakeOrders(keys_);
}

size_t MemoryTable::PolicyEnforcer::Admit(size_t s, Batch::Range& entries) {
  if (!needs_admission_) return 0;
  std::vector<int64_t>&admitted = arrivals_[s].admitted, &refused = arrivals_[s].refused;
  admitted.clear();
  refused.clear();
  Batch::Entry* kept = entries.first;
  for (const Batch::Entry& entry : entries) {
    if (entries.last - &entry > static_cast<ptrdiff_t>(kLookAhead)) {
      const Batch::Entry& ahead = (&entry)[kLookAhead];
      if (ahead.row == kNoRow) waiting_.Prefetch(s, ahead.key);
    }
    if (entry.row == kNoRow) {
      const bool admits = CountWithThisStep(waiting_.Find(s, entry.key)) >= policy_.admit_after;
      (admits ? admitted : refused).push_back(entry.key);
      if (!admits) continue;
    }
    *kept++ = entry;
  }
  waiting_.Reserve(s, refused.size());
  entries.last = kept;
  return refused.size();
}

void MemoryTable::PolicyEnforcer::Record(size_t s, Batch::Range entries) noexcept {
  if (policy_.RanksRows()) Rank(s, entries);
  if (needs_admission_) CountArrivals(s);
}

void MemoryTable::PolicyEnforcer::Finish() noexcept {
  // As of the step's start, because its other ops may still update rows.
  ExpireAsOf(clock_.stamp() - 1, 2 * keys_ + kSpareExpiries);
  if (policy_.max_rows > 0) EvictOverLimit();
  if (needs_admission_ || CountsUses()) waiting_.AgeIfFull(KeysPerGeneration());
  if (is_new_step_ && CountsUses()) AgeUses();
}

void MemoryTable::PolicyEnforcer::Rank(size_t s, Batch::Range entries) noexcept {
  if (table_.has_base_data_ && !table_.spec_.wide) {
    entries.last = std::remove_if(entries.first, entries.last, [&](const Batch::Entry& entry) {
      return table_.IsDeclared(entry.key) &&
             table_.BaseRowOf(table_.segments_[s], entry.key) == entry.row;
    });
  }
  const Batch::Entry* entry = entries.first;
  for (size_t i = 0, count = entries.size(); i < count + 2 * kLookAhead; ++i) {
    if (i < count) ranking_.Prefetch(entry[i].row);
    if (const size_t next = i - kLookAhead; next < count) {
      ranking_.PrefetchNeighbours(entry[next].row);
      if (has_kept_counts_ && !ranking_[entry[next].row].is_ranked) {
        waiting_.Prefetch(s, entry[next].key);
      }
    }
    if (const size_t at = i - 2 * kLookAhead; at < count) RankOne(s, entry[at]);
  }
}

void MemoryTable::PolicyEnforcer::RankOne(size_t s, const Batch::Entry& entry) noexcept {
  const auto [key, position, row] = entry;
  int64_t uses = 1;
  if (ranking_[row].is_ranked) {
    uses = UsesOf(row) + !clock_.HasCountedOrder(ranking_[row].order);
    ranking_.Remove(row);
  } else if (has_kept_counts_) {
    uses = std::max(uses, CountWithThisStep(waiting_.Take(s, key)) - (policy_.admit_after - 1));
  }
  ranking_.Append(s, row, key, first_order_ + position, clock_.stamp(), LevelFor(uses));
}

void MemoryTable::PolicyEnforcer::CountArrivals(size_t s) noexcept {
  const auto for_each = [&](const std::vector<int64_t>& keys, auto&& work) {
    for (size_t i = 0; i < keys.size(); ++i) {
      if (i + kLookAhead < keys.size()) waiting_.Prefetch(s, keys[i + kLookAhead]);
      work(keys[i], waiting_.Take(s, keys[i]));
    }
  };
  for_each(arrivals_[s].admitted, [](int64_t, WaitingKeys::Tally) {});
  for_each(arrivals_[s].refused, [&](int64_t key, WaitingKeys::Tally tally) {
    if (const uint16_t count = CountWithThisStep(tally); count > tally.count) {
      tally = {count, clock_.short_tick()};
      ++arrivals_[s].refused_keys;
    }
    waiting_.Put(s, key, tally);
  });
}

// Without this, keys that were frequent months ago would hold their rows for ever.
void MemoryTable::PolicyEnforcer::AgeUses() noexcept {
  const bool is_due = ++steps_since_aging_ >= kLeastStepsPerAging &&
                      evictions_since_aging_ >= std::max<int64_t>(ranking_.size(), 1);
  if (!is_due || ranking_.HasRowsOn(epoch_)) return;
  ++epoch_;
  steps_since_aging_ = evictions_since_aging_ = 0;
}

// Over the oldest row that each segment has on the level.
template <typename Field>
int64_t MemoryTable::PolicyEnforcer::LeastOfOldest(uint8_t level, int64_t most,
                                                   Field&& field) const {
  for (size_t s = 0; s < kSegments; ++s) {
    const Row row = ranking_.OldestOn(s, level);
    if (row != kNoRow) most = std::min<int64_t>(most, field(ranking_[row]));
  }
  return most;
}

size_t MemoryTable::PolicyEnforcer::ExpireAsOf(int64_t now, size_t most) noexcept {
  if (policy_.expire_after_steps == 0) return 0;
  const int64_t last_due = now - policy_.expire_after_steps;
  const auto step_of = [](const RowRanking::Entry& entry) -> int64_t { return entry.step; };
  const auto is_due = [&](Row row) { return step_of(ranking_[row]) <= last_due; };
  size_t removed = 0;
  for (int uses = 0; uses <= (CountsUses() ? kMaxUses : 1); ++uses) {
    const uint8_t level = epoch_ + uses;
    if (earliest_step_[level] > last_due) continue;
    removed += RemoveOldest(level, most - removed, is_due);
    earliest_step_[level] = LeastOfOldest(level, clock_.stamp(), step_of);
  }
  FinishRemoving();
  expired_rows_ += removed;
  return removed;
}

void MemoryTable::PolicyEnforcer::EvictOverLimit() noexcept {
  const size_t count =
      ranking_.size() - std::min<size_t>(ranking_.size(), table_.spec_.row_limit());
  const auto tick_of = [](const RowRanking::Entry& each) {
    return PolicyClock::TickOf(each.order);
  };
  uint8_t level = epoch_;
  for (size_t left = count; left > 0;) {
    while (!ranking_.HasRowsOn(level)) ++level;
    // The rows of one step rank alike.
    const int64_t tick = LeastOfOldest(level, INT64_MAX, tick_of);
    left -= RemoveOldest(level, left, [&](Row row) {
      if (tick_of(ranking_[row]) != tick) return false;
      if (CountsUses() && ranking_[row].order >= first_order_) KeepCountOf(row);
      return true;
    });
  }
  FinishRemoving();
  evicted_rows_ += count;
  evictions_since_aging_ += count;
}

// For a row that is evicted by its own update. In a table that is full of rows with two uses, a key
// could otherwise come in every step and never get past one.
void MemoryTable::PolicyEnforcer::KeepCountOf(Row row) noexcept {
  const int64_t key = ranking_[row].key;
  const size_t s = ranking_[row].segment;
  try {
    waiting_.Reserve(s, 1);
  } catch (const std::exception&) {
    return;  // Out of memory, so the count is forgotten.
  }
  const uint16_t count =
      std::min<int64_t>(UsesOf(row) + policy_.admit_after - 1, WaitingKeys::kMaxCount);
  waiting_.Take(s, key);
  waiting_.Put(s, key, {count, clock_.short_tick()});
}

// The segments take turns, so that the next row of each has time to reach the cache.
template <typename Goes>
size_t MemoryTable::PolicyEnforcer::RemoveOldest(uint8_t level, size_t most, Goes&& goes) noexcept {
  size_t removed = 0;
  for (unsigned open = (1u << kSegments) - 1; open != 0;) {
    for (unsigned left = open; left != 0; left &= left - 1) {
      if (removed == most) return removed;
      const size_t s = __builtin_ctz(left);
      const Row row = ranking_.OldestOn(s, level);
      if (row == kNoRow || !goes(row)) {
        open &= ~(1u << s);
        continue;
      }
      const RowRanking::Entry& entry = ranking_[row];
      if (entry.after != kNoRow) ranking_.Prefetch(entry.after);
      ranking_.Remove(row);
      table_.segments_[s].own.Prefetch(entry.key);
      removed_[removed_count_++] = row;
      if (removed_count_ == removed_.size()) EraseRemoved();
      ++removed;
    }
  }
  return removed;
}

void MemoryTable::PolicyEnforcer::EraseRemoved() noexcept {
  const Row *first = removed_.data(), *last = first + std::exchange(removed_count_, 0);
  unsigned segments = 0;
  for (const Row* row = first; row != last; ++row) segments |= 1u << ranking_[*row].segment;
  std::array<std::unique_lock<SharedMutex>, kSegments> locks;
  for (size_t s = 0; s < kSegments; ++s) {
    if (segments >> s & 1) locks[s] = std::unique_lock(table_.segments_[s].mutex);
  }
  const std::lock_guard allocation(table_.allocation_);
  for (const Row* row = first; row != last; ++row) {
    const RowRanking::Entry& entry = ranking_[*row];
    if (scan_) scan_->OnRemoval(*row);
    table_.FreeRow(table_.EraseOwn(table_.segments_[entry.segment], entry.key));
    if (table_.changes_) LogRemoval(entry.key);
  }
  table_.ForEachColumn([&](Column& column) {
    for (const Row* row = first; column.moving && row != last; ++row) {
      has_unlisted_rows_ |= std::exchange(column.moving->listed.As<bool>(*row), false);
    }
  });
}

void MemoryTable::PolicyEnforcer::FinishRemoving() noexcept {
  if (removed_count_ > 0) EraseRemoved();
  if (!std::exchange(has_unlisted_rows_, false)) return;
  table_.ForEachColumn([&](Column& column) {
    if (column.moving) StopMoving(*column.moving);
  });
}

// Takes the rows that were erased off Adam's lists, which each of its steps walks anyway.
void MemoryTable::PolicyEnforcer::StopMoving(MovingRows& moving) noexcept {
  const auto is_gone = [&](Row row) { return !moving.listed.As<bool>(row); };
  for (size_t s = 0; s < kSegments; ++s) {
    const std::shared_lock lock(table_.segments_[s].mutex);
    std::vector<Row>& rows = moving.rows[s];
    if (!moving.stale[s]) rows.erase(std::remove_if(rows.begin(), rows.end(), is_gone), rows.end());
  }
}

void MemoryTable::PolicyEnforcer::LogRemoval(int64_t key) noexcept {
  ChangeLog& log = *table_.changes_;
  // Past the size of the table, a full save is no larger than the log.
  if (log.removed_own.size() > table_.RowsWithNumbers()) log.complete = false;
  try {
    if (log.complete) log.removed_own.push_back(key);
  } catch (const std::bad_alloc&) {
    log.complete = false;
  }
}

// What Storage offers for policies.

void MemoryTable::SetGlobalStep(int64_t step) {
  if (!enforcer_) return;
  const std::shared_lock structure(structure_);
  const auto turn = enforcer_->Lock();
  enforcer_->SetGlobalStep(step);
}

void MemoryTable::RemoveExpired() {
  if (!enforcer_) return;
  constexpr size_t kRowsPerTurn = 1 << 14;
  for (size_t removed = kRowsPerTurn; removed == kRowsPerTurn; std::this_thread::yield()) {
    const std::shared_lock structure(structure_);
    const auto turn = enforcer_->Lock();
    removed = enforcer_->Expire(kRowsPerTurn);
  }
}

}  // namespace tfra_compat
