// Takes the state of a policy out of a MemoryTable for a checkpoint, and puts it back.

#include <algorithm>
#include <new>
#include <thread>

#include "kernels/table/memory_table_policy.h"

namespace tfra_compat {

Usage MemoryTable::PolicyEnforcer::UsageOf(Row row) const {
  return {ranking_[row].order, static_cast<int64_t>(ranking_[row].step), epoch_ + UsesOf(row)};
}

void MemoryTable::PolicyEnforcer::AddTo(PolicyState& state, size_t segment) const {
  state.now = {clock_.order(), clock_.now(), epoch_};
  state.global_step = clock_.global_step();
  state.steps_since_aging = steps_since_aging_;
  state.evictions_since_aging = evictions_since_aging_;
  for (const auto generation : {WaitingKeys::kOlder, WaitingKeys::kNewer}) {
    std::vector<PolicyState::Waiting>& keys = state.waiting[generation];
    if (segment == 0) keys.reserve(waiting_.size(generation) * 9 / 8);
    waiting_.ForEach(segment, generation,
                     [&](int64_t key, int count) { keys.push_back({key, count}); });
  }
}

std::optional<PolicyState> MemoryTable::GetPolicyState() const {
  if (!enforcer_) return std::nullopt;
  PolicyState state;
  // Updates go on between the segments.
  for (size_t s = 0; s < kSegments; ++s, std::this_thread::yield()) {
    const std::shared_lock structure(structure_);
    const auto turn = enforcer_->Lock();
    enforcer_->AddTo(state, s);
  }
  return state;
}

void MemoryTable::PolicyEnforcer::PutState(const PolicyState& state) {
  clock_ = PolicyClock(state.now.order, state.now.step, state.global_step);
  earliest_step_ = {};
  epoch_ = state.now.level;
  steps_since_aging_ = state.steps_since_aging;
  evictions_since_aging_ = state.evictions_since_aging;
  // Rows that other columns keep alive were stamped by the old clocks.
  ranking_.ForEach([&](Row row) { Adopt(ranking_[row].key, row, &state.now); });

  waiting_.Clear();
  if (policy_.admit_after == 1 && !CountsUses()) return;
  for (const auto generation : {WaitingKeys::kOlder, WaitingKeys::kNewer}) {
    for (const auto& [key, count] : state.waiting[generation]) {
      const size_t s = table_.SegmentOfKey(key);
      const uint16_t kept = std::clamp<int64_t>(count, 1, WaitingKeys::kMaxCount);
      waiting_.Reserve(s, 1, generation);
      waiting_.Take(s, key);
      waiting_.Put(s, key, {kept, clock_.short_tick()}, generation);
    }
  }
}

void MemoryTable::PolicyEnforcer::Adopt(int64_t key, Row row, const Usage* usage) noexcept {
  if (!policy_.RanksRows() || (!usage && ranking_[row].is_ranked)) return;
  Forget(row);
  const size_t segment = table_.SegmentOfKey(key);
  if (!usage) {
    const int64_t step = std::max(clock_.now(), clock_.stamp());
    return ranking_.Append(segment, row, key, clock_.TakeOrders(1), step, LevelFor(1));
  }
  const int64_t step = std::clamp<int64_t>(usage->step, 0, clock_.now() + 1);
  clock_.RaiseStamp(step);
  ranking_.Append(segment, row, key, std::min(usage->order, clock_.order()), step,
                  LevelFor(usage->level - epoch_));
  needs_sort_ = true;
}

void MemoryTable::PolicyEnforcer::FinishLoad() {
  if (needs_sort_) ranking_.Sort();
  needs_sort_ = false;
  earliest_step_ = {};
}

void MemoryTable::PolicyEnforcer::Forget(Row row) noexcept {
  if (policy_.RanksRows() && ranking_[row].is_ranked) ranking_.Remove(row);
}

void MemoryTable::PolicyEnforcer::ForgetAll() noexcept {
  ranking_.Clear();
  waiting_.Clear();
  clock_ = PolicyClock();
  earliest_step_ = {};
  epoch_ = steps_since_aging_ = evictions_since_aging_ = 0;
}

MemoryTable::RankedScan::RankedScan(const MemoryTable& table, std::vector<const Column*> columns,
                                    bool only_written)
    : table_(table),
      enforcer_(*table.enforcer_),
      columns_(std::move(columns)),
      only_written_(only_written) {
  copies_.values.resize(columns_.size());
  const std::shared_lock structure(table_.structure_);
  const auto turn = enforcer_.Lock();
  settled_.resize(table_.rows_issued_);
  for (size_t i = 0; i < table_.free_count_; ++i) settled_[table_.free_rows_.As<Row>(i)] = true;
  if (only_written_) rest_.removed = table_.changes_->removed_own;
  enforcer_.scan_ = this;
}

MemoryTable::RankedScan::~RankedScan() {
  const std::shared_lock structure(table_.structure_);
  const auto turn = enforcer_.Lock();
  enforcer_.scan_ = nullptr;
}

Changes::OnLevel MemoryTable::RankedScan::Run(size_t rows_per_chunk, const ChunkVisitor& visit) {
  Copies full{{}, {}, std::vector<std::vector<char>>(columns_.size())};
  size_t row = 0;
  for (bool is_done = false; !is_done; Visit(full, rows_per_chunk, visit)) {
    const std::shared_lock structure(table_.structure_);
    const auto turn = enforcer_.Lock();
    if (lost_a_row_) throw std::bad_alloc();
    std::array<std::shared_lock<SharedMutex>, kSegments> locks;
    for (size_t s = 0; s < kSegments; ++s) locks[s] = std::shared_lock(table_.segments_[s].mutex);
    const size_t end = std::min(row + rows_per_chunk, settled_.size());
    for (; row < end && copies_.keys.size() < rows_per_chunk; ++row) {
      if (enforcer_.ranking()[row].is_ranked) Settle(row);
      settled_[row] = true;
    }
    is_done = row == settled_.size();
    if (is_done || copies_.keys.size() >= rows_per_chunk) std::swap(full, copies_);
  }
  return std::move(rest_);
}

void MemoryTable::RankedScan::OnRemoval(Row row) noexcept {
  try {
    if (row < settled_.size()) Settle(row);
  } catch (const std::bad_alloc&) {
    lost_a_row_ = true;
  }
}

void MemoryTable::RankedScan::Settle(Row row) {
  if (settled_[row]) return;
  settled_[row] = true;
  if (only_written_ && !table_.changes_->written.As<bool>(row)) {
    ++rest_.unchanged_rows;
    return;
  }
  const int64_t key = enforcer_.ranking()[row].key;
  copies_.keys.push_back(key);
  copies_.usage.push_back(enforcer_.UsageOf(row));
  for (size_t c = 0; c < columns_.size(); ++c) {
    std::vector<char>& values = copies_.values[c];
    values.resize(values.size() + table_.row_bytes_);
    table_.Read(*columns_[c], table_.SegmentOfKey(key), key, row,
                &values[values.size() - table_.row_bytes_]);
  }
}

// Called with no lock that training needs. Leaves `copies` empty.
void MemoryTable::RankedScan::Visit(Copies& copies, size_t rows_per_chunk,
                                    const ChunkVisitor& visit) const {
  for (size_t first = 0; first < copies.keys.size(); first += rows_per_chunk) {
    const Keys keys{&copies.keys[first], std::min(rows_per_chunk, copies.keys.size() - first)};
    RowChunk chunk{Level::kOwn, keys, {}, &copies.usage[first]};
    for (const std::vector<char>& values : copies.values) {
      chunk.values.push_back(&values[first * table_.row_bytes_]);
    }
    visit(chunk);
  }
  copies.keys.clear();
  copies.usage.clear();
  for (std::vector<char>& values : copies.values) values.clear();
}

}  // namespace tfra_compat
