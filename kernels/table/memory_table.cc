// Reads, removal, and the supply of rows. The design is in memory_table.h.

#include "kernels/table/memory_table.h"

#include <algorithm>
#include <cstring>

#include "kernels/table/memory_table_policy.h"
#include "kernels/table/memory_table_probe.h"
#include "kernels/table/requests.h"

namespace tfra_compat {
namespace {

const ShardSpec& Checked(const ShardSpec& spec) {
  if (spec.shard < 0 || spec.shard >= spec.geometry.shards()) {
    Fail(ErrorCode::kInvalidArgument, "there is no shard ", spec.shard, " among ",
         spec.geometry.shards());
  }
  if (spec.width < 1 || spec.width > MemoryTable::kMaxRowBytes / SizeOf(spec.type)) {
    Fail(ErrorCode::kInvalidArgument, "a row holds from one value to ", MemoryTable::kMaxRowBytes,
         " bytes, not ", spec.width, " values");
  }
  return spec;
}

}  // namespace

MemoryTable::MemoryTable(const ShardSpec& spec, size_t max_bytes, const std::string& name)
    : spec_(Checked(spec)),
      rows_(spec.rows()),
      row_bytes_(spec.row_bytes()),
      kernels_(KernelsFor(spec.type)),
      budget_(max_bytes),
      free_rows_(&budget_, sizeof(Row)),
      enforcer_(spec.policy.IsOn() ? std::make_unique<PolicyEnforcer>(*this) : nullptr),
      watch_(name) {
  uint64_t ladder = std::hash<std::string>()(name) + spec.shard * kSegments;
  for (Segment& segment : segments_) segment.ladder = Mix(ladder++);
}

MemoryTable::~MemoryTable() = default;

ShardStats MemoryTable::Stats() const {
  const std::shared_lock structure(structure_);
  ShardStats stats;
  // Between updates, when the limit holds.
  const auto turn = enforcer_ ? enforcer_->Lock() : std::unique_lock<std::mutex>();
  if (enforcer_) enforcer_->AddTo(stats);
  if (has_base_data_ && dense_start_) stats.base_rows = rows_;
  for (const Segment& segment : segments_) {
    const std::shared_lock lock(segment.mutex);
    stats.own_rows += segment.own.size();
    stats.base_rows += segment.base.size();
    stats.undeclared_rows += segment.undeclared;
    stats.new_keys += segment.new_keys;
  }
  stats.bytes = budget_.used();
  return stats;
}

ColumnId MemoryTable::Attach(const std::string& name) {
  const std::lock_guard lock(allocation_);
  const int count = column_count_;
  for (ColumnId id = 0; id < count; ++id) {
    if (columns_[id]->name == name) return id;
  }
  if (count == kMaxColumns) {
    Fail(ErrorCode::kResourceExhausted, "a table holds at most ", kMaxColumns - 1, " slots");
  }
  columns_[count] = std::make_unique<Column>(name, spec_, &budget_);
  return column_count_++;
}

Column& MemoryTable::Initialized(ColumnId id) const {
  Column& column = *columns_[id];
  if (!column.initialized) RefuseUninitialized(column.name);
  return column;
}

void MemoryTable::Read(const Column& column, size_t segment, int64_t key, Row row,
                       char* out) const {
  if (row == kNoRow) {
    column.pool.Draw(spec_.PoolRow(key), spec_.width, out);
  } else {
    std::memcpy(out, column.cells.At(row), row_bytes_);
  }
  const double decay = column.OwedDecay(segment, row);
  if (decay != 1) kernels_.scale(out, spec_.width, decay);
}

void MemoryTable::CopyCell(Column& column, int64_t key, Row from, Row to) const noexcept {
  const RowArray* stamps = column.cells.stamps();
  const size_t segment = stamps ? SegmentOfKey(key) : 0;
  Read(column, segment, key, from, column.cells.Writable(to));
  if (stamps) stamps->As<double>(to) = column.clocks[segment].now();
  if (column.moving) column.moving->listed.As<bool>(to) = false;
}

void MemoryTable::StoreCells(const std::vector<Column*>& columns, Row row) {
  const auto has_it = [row](const Column* column) { return column->cells.IsStored(row); };
  if (std::all_of(columns.begin(), columns.end(), has_it)) return;
  const std::lock_guard allocation(allocation_);
  for (Column* column : columns) column->cells.Store(row);
}

std::optional<size_t> MemoryTable::FindAndCount(ColumnId id, Keys keys, char* rows,
                                                const ParallelFor& parallel) const {
  CheckKeys(spec_, keys);
  const std::shared_lock structure(structure_);
  const Column& column = Initialized(id);
  const size_t row_bytes = row_bytes_;
  constexpr size_t kEnoughToJudge = 16;
  const auto found = [=, &column, drawn = size_t{0}](Prober::Hit& hit) mutable {
    if (hit.row == kNoRow) hit.row = BaseRowOf(segments_[hit.segment], keys.data[hit.position]);
    if (hit.row != kNoRow) {
      Prefetch(column.cells.At(hit.row), row_bytes);
    } else if (++drawn == kEnoughToJudge) {
      ExpectRandomReads(column.pool.samples(),
                        drawn * spec_.width * keys.size / (hit.position + 1));
    }
  };
  const auto use = [=, &column](const Prober::Hit& hit) {
    char* out = rows + hit.position * row_bytes;
    if (hit.row == kNoRow || column.cells.stamps()) {
      Read(column, hit.segment, keys.data[hit.position], hit.row, out);
    } else {
      CopyRow(out, column.cells.At(hit.row), row_bytes);
    }
  };
  return Prober::Run(*this, keys, parallel, row_bytes + 64, found, use);
}

std::shared_lock<SharedMutex> MemoryTable::LockForDecay(const std::vector<ColumnId>& columns,
                                                        std::optional<ColumnId> first_moment) {
  const auto lacks_stamps = [&](ColumnId id) { return !Initialized(id).cells.stamps(); };
  const auto lacks_list = [&] { return first_moment && !Initialized(*first_moment).moving; };
  while (true) {
    std::shared_lock shared(structure_);
    if (std::none_of(columns.begin(), columns.end(), lacks_stamps) && !lacks_list()) return shared;
    shared.unlock();
    const std::lock_guard exclusive(structure_);
    for (const ColumnId id : columns) {
      if (lacks_stamps(id)) columns_[id]->cells.AddStamps(rows_issued_);
    }
    if (lacks_list()) {
      columns_[*first_moment]->moving =
          std::make_unique<MovingRows>(&budget_, rows_issued_, run_start_);
    }
  }
}

void MemoryTable::Scale(ColumnId id, double factor) {
  CheckScale(factor);
  const Writing writing(*this);
  const std::shared_lock structure = LockForDecay({id}, std::nullopt);
  Column& column = Initialized(id);
  if (changes_) changes_->complete = false;
  for (size_t s = 0; s < kSegments; ++s) {
    const std::lock_guard lock(segments_[s].mutex);
    column.clocks[s].Advance(factor);
    if (column.moving) column.moving->stale[s] = true;
  }
}

void MemoryTable::MarkMovingRowsStale() noexcept {
  ForEachColumn([](Column& column) {
    if (column.moving) column.moving->stale.fill(true);
  });
}

void MemoryTable::InsertOwn(Segment& segment, int64_t key, Row row) noexcept {
  segment.own.Insert(key, row);
  segment.undeclared += IsUndeclaredWhenOwn(key);
}

Row MemoryTable::EraseOwn(Segment& segment, int64_t key) noexcept {
  const Row row = segment.own.Erase(key);
  if (row != kNoRow) segment.undeclared -= IsUndeclaredWhenOwn(key);
  return row;
}

void MemoryTable::Remove(Keys keys) {
  CheckKeys(spec_, keys);
  const std::lock_guard removal(removal_);
  const std::lock_guard structure(structure_);
  const auto reads_base_data = [&](int64_t key) {
    return has_base_data_ && (spec_.wide || IsDeclared(key));
  };
  MakeRoomToLogRemovals(keys.size);
  if (dense_start_ && std::any_of(keys.begin(), keys.end(), reads_base_data)) IndexBaseRows();
  for (const int64_t key : keys) {
    const size_t s = SegmentOfKey(key);
    if (enforcer_) enforcer_->StopWaiting(s, key);
    if (const Row row = EraseOwn(segments_[s], key); row != kNoRow) {
      if (enforcer_) enforcer_->Forget(row);
      FreeRow(row);
      if (changes_) changes_->removed_own.push_back(key);
    }
    if (!reads_base_data(key)) continue;
    const int64_t base_key = FloorMod(key, rows_);
    if (const Row row = segments_[s].base.Erase(base_key); row != kNoRow) {
      FreeRow(row);
      if (changes_) changes_->removed_base.push_back(base_key);
    }
  }
  MarkMovingRowsStale();
}

void MemoryTable::MakeRoomToLogRemovals(size_t count) {
  // Keys that come and go would grow the log without bound. A full save is then no larger.
  if (changes_ && changes_->removed_own.size() > RowsWithNumbers()) changes_.reset();
  if (!changes_) return;
  for (std::vector<int64_t>* keys : {&changes_->removed_own, &changes_->removed_base}) {
    if (keys->capacity() < keys->size() + count) keys->reserve(keys->size() * 3 / 2 + count);
  }
}

// Gives the run of base rows an index, so that it can have gaps. No row moves.
void MemoryTable::IndexBaseRows() {
  std::array<size_t, kSegments> counts{};
  for (int64_t row = 0; row < rows_; ++row) ++counts[SegmentOf(row)];
  std::array<KeyIndex, kSegments> indexes;
  for (size_t s = 0; s < kSegments; ++s)
    indexes[s].Reserve(&budget_, counts[s], segments_[s].ladder);
  for (int64_t row = 0; row < rows_; ++row)
    indexes[SegmentOf(row)].Insert(row, *dense_start_ + row);
  for (size_t s = 0; s < kSegments; ++s) segments_[s].base = std::move(indexes[s]);
  dense_start_.reset();
}

void MemoryTable::Clear() {
  const std::lock_guard removal(removal_);
  const std::lock_guard structure(structure_);
  changes_.reset();
  const bool keeps_initial_rows = dense_start_ && !has_base_data_;
  if (keeps_initial_rows) {
    DropOwnRows();
  } else {
    DropAllRows();
  }
  const auto most = keeps_initial_rows ? Column::Content::kInitialRows : Column::Content::kPool;
  ForEachColumn([&](Column& column) { column.content = std::min(column.content.load(), most); });
  TrimRows();
}

void MemoryTable::DropOwnRows() noexcept {
  if (enforcer_) enforcer_->ForgetAll();
  for (Segment& segment : segments_) {
    segment.own.ForEach([&](int64_t, Row row) { FreeRow(row); });
    segment.own = KeyIndex();
    segment.undeclared = 0;
  }
  if (dense_start_) rows_issued_ = free_count_ = 0;
  MarkMovingRowsStale();
}

void MemoryTable::DropAllRows() noexcept {
  if (enforcer_) enforcer_->ForgetAll();
  for (Segment& segment : segments_) {
    segment.own = KeyIndex();
    segment.base = KeyIndex();
    segment.undeclared = 0;
  }
  run_start_ = kNoRow;
  dense_start_.reset();
  has_base_data_ = false;
  rows_issued_ = free_count_ = 0;
  ForEachColumn([](Column& column) {
    column.cells.DropRun();
    column.moving.reset();
  });
}

void MemoryTable::CheckRowCount(size_t rows) {
  if (rows < kNoRow) return;
  Fail(ErrorCode::kResourceExhausted, "a partition holds fewer than 2^32 rows, not ", rows,
       ". Use more partitions");
}

void MemoryTable::ReserveRows(size_t rows, const std::vector<Column*>& also) {
  CheckRowCount(rows + (kNoRow - run_start_));
  try {
    free_rows_.Reserve(rows);
    if (changes_) changes_->written.Reserve(rows);
    if (enforcer_) enforcer_->Reserve(rows);
    ForEachColumn([&](Column& column) {
      if (column.initialized) column.Reserve(rows);
    });
    for (Column* column : also) column->Reserve(rows);
  } catch (...) {
    TrimRows();
    throw;
  }
}

void MemoryTable::TrimRows() noexcept {
  free_rows_.Trim(rows_issued_);
  if (changes_) changes_->written.Trim(rows_issued_);
  if (enforcer_) enforcer_->Trim(rows_issued_);
  ForEachColumn([&](Column& column) { column.Trim(rows_issued_); });
}

std::vector<Row> MemoryTable::TakeRows(size_t count) {
  std::vector<Row> rows(count);
  const std::lock_guard lock(allocation_);
  if (count > free_count_) ReserveRows(rows_issued_ + count - free_count_);
  for (Row& row : rows) row = NextRow();
  return rows;
}

}  // namespace tfra_compat
