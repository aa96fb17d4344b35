// Replaces columns of a MemoryTable, level by level, and leaves the others reading as they did.

#include <algorithm>

#include "kernels/table/memory_table_policy.h"

namespace tfra_compat {

class MemoryTable::Load final : public Loader {
 public:
  Load(MemoryTable& table, LoadPlan plan)
      : table_(table),
        removal_(table.removal_),
        structure_(table.structure_),
        scratch_(new char[table.row_bytes_]) {
    bool dense = false;
    for (const LoadPlan::Column& column : plan.columns) {
      loading_.push_back(table.columns_[column.id].get());
      dense |= column.every_base_row;
    }
    auto others_hold = Column::Content::kPool;
    table.ForEachColumn([&](Column& column) {
      if (!column.initialized || std::count(loading_.begin(), loading_.end(), &column)) return;
      others_.push_back(&column);
      others_hold = std::max(others_hold, column.content.load());
    });
    all_ = loading_;
    all_.insert(all_.end(), others_.begin(), others_.end());

    const bool keeps_run = others_hold != Column::Content::kPool && table.run_start_ != kNoRow;
    // A few gaps cost less than storing every slot.
    const size_t nearly_all = table.rows_ - table.rows_ / 8;
    const bool has_run = keeps_run || dense || plan.sparse_base_rows >= nearly_all;
    std::vector<Cells::Run> runs;  // For the first of all_.
    if (has_run) runs = ReserveRuns(plan, keeps_run);
    Indexes fresh = Reserve(plan, dense, has_run, others_hold);
    // With rows that stay, the plan may count some twice, and their pages would never be used.
    if (others_hold == Column::Content::kPool) prefaulter_.emplace(SpansToFill());
    // Nothing below can fail.
    table.changes_.reset();
    for (size_t c = 0; c < runs.size(); ++c) all_[c]->cells.Recycle(runs[c]);
    DropRowsThatNobodyNeeds(others_hold, std::move(fresh));
    for (size_t c = 0; c < loading_.size(); ++c) Reset(*loading_[c], plan.columns[c]);
    for (Column* column : others_) column->moving.reset();
    for (size_t c = 0; c < runs.size(); ++c) BeginRun(*all_[c], std::move(runs[c]));
    if (dense && !table.dense_start_) MakeBaseRunDense(!keeps_run);
    for (size_t c = 0; c < loading_.size(); ++c) {
      if (!plan.columns[c].every_base_row) RedrawBaseRows(*loading_[c]);
    }
    table.has_base_data_ |= plan.has_base_data;
  }

  ~Load() override {
    prefaulter_.reset();
    if (!committed_) {
      RebaseOwnRows();
      for (Column* column : loading_) column->initialized = false;
    }
    for (Column* column : all_) column->cells.EndLoad();
    if (!committed_ && others_.empty()) table_.DropAllRows();
    table_.TrimRows();
  }

  void Put(const std::vector<ColumnId>& ids, const RowChunk& chunk) override {
    const bool own = chunk.level == Level::kOwn;
    if (own) {
      RebaseOwnRows();
    } else if (rebased_ || !std::all_of(chunk.keys.begin(), chunk.keys.end(),
                                        [&](int64_t key) { return table_.IsDeclared(key); })) {
      Fail(ErrorCode::kInvalidArgument, "base rows must be in range, and come before own rows");
    }
    std::vector<Column*> given, rest = all_;
    for (const ColumnId id : ids) {
      given.push_back(table_.columns_[id].get());
      rest.erase(std::remove(rest.begin(), rest.end(), given.back()), rest.end());
    }
    const auto segment_of = [&](size_t i) -> Segment& {
      return table_.segments_[table_.SegmentOfKey(chunk.keys.data[i])];
    };
    for (size_t c = 0; !own && c < given.size(); ++c) given[c]->cells.PrefaultAhead();
    const size_t bytes = table_.row_bytes_;
    // A static checkpoint comes this way, and needs no index.
    if (!own && table_.dense_start_) {
      for (size_t c = 0; c < given.size(); ++c) {
        given[c]->cells.PutInRun(chunk.keys.data, chunk.keys.size, chunk.values[c]);
      }
      return;
    }
    constexpr size_t kLookAhead = 16;
    for (size_t i = 0; i < chunk.keys.size; ++i) {
      if (own && i + kLookAhead < chunk.keys.size) {
        segment_of(i + kLookAhead).own.Prefetch(chunk.keys.data[i + kLookAhead]);
      }
      const Usage* usage = chunk.usage ? chunk.usage + i : nullptr;
      const Row row = own ? OwnRow(segment_of(i), chunk.keys.data[i], usage, rest)
                          : BaseRow(segment_of(i), chunk.keys.data[i], rest);
      for (size_t c = 0; c < given.size(); ++c) {
        given[c]->cells.Put(row, chunk.values[c] + i * bytes);
      }
    }
  }

  void PutPolicyState(const PolicyState& state) override {
    if (!table_.enforcer_) return;
    table_.enforcer_->PutState(state);
    // Even with no row yet, so that loading a slot afterwards does not drop the counts.
    if (state.waiting[0].empty() && state.waiting[1].empty()) return;
    for (Column* column : loading_) column->content = Column::Content::kData;
  }

  void Commit() override {
    RebaseOwnRows();
    if (table_.enforcer_) table_.enforcer_->FinishLoad();
    for (Column* column : loading_) column->initialized = true;
    committed_ = true;
  }

 private:
  struct Indexes {
    std::array<KeyIndex, kSegments> own, base;
  };

  std::vector<Cells::Run> ReserveRuns(const LoadPlan& plan, bool others_keep_theirs) {
    CheckRowCount(table_.rows_);
    std::vector<Cells::Run> runs;
    for (size_t c = 0; c < (others_keep_theirs ? loading_ : all_).size(); ++c) {
      const bool is_loading = c < loading_.size();
      const Pool& pool = is_loading && plan.columns[c].pool ? *plan.columns[c].pool : all_[c]->pool;
      runs.push_back(
          all_[c]->cells.ReserveRun(kNoRow - table_.rows_, pool.bits() == 0, !is_loading));
    }
    // The load may fill gaps in their run, or move own rows into it.
    if (others_keep_theirs && !(table_.dense_start_ && table_.has_base_data_)) {
      for (Column* column : others_) column->cells.Reopen();
    }
    return runs;
  }

  // Returns empty indexes to take the place of those that will be dropped.
  Indexes Reserve(const LoadPlan& plan, bool dense, bool has_run, Column::Content others_hold) {
    const bool keeps_base = others_hold != Column::Content::kPool;
    const bool keeps_own = others_hold == Column::Content::kData;
    const bool has_all = dense || (keeps_base && table_.dense_start_);
    const size_t sparse_base_rows = has_all ? 0 : plan.sparse_base_rows;
    const auto share = [](size_t rows) { return rows / kSegments + rows / kSegments / 16; };
    Indexes fresh;
    for (size_t s = 0; s < kSegments; ++s) {
      KeyIndex& own = keeps_own ? table_.segments_[s].own : fresh.own[s];
      KeyIndex& base = keeps_base ? table_.segments_[s].base : fresh.base[s];
      own.Reserve(&table_.budget_, share(plan.own_rows), table_.segments_[s].ladder);
      base.Reserve(&table_.budget_, share(sparse_base_rows), table_.segments_[s].ladder);
    }
    const size_t rows =
        (keeps_base ? table_.rows_issued_ : 0) + plan.own_rows + (has_run ? 0 : sparse_base_rows);
    CheckRowCount(rows + (has_run ? table_.rows_ : 0));
    table_.ReserveRows(rows, loading_);
    reserved_rows_ = rows;
    return fresh;
  }

  // In the order of rows.
  Prefaulter::Spans SpansToFill() const {
    std::vector<Prefaulter::Spans> by_column;
    for (const Column* column : all_) by_column.push_back(column->cells.SpansOf(reserved_rows_));
    Prefaulter::Spans spans;
    for (size_t chunk = 0; !all_.empty() && chunk < by_column.front().size(); ++chunk) {
      for (const Prefaulter::Spans& column : by_column) spans.push_back(column[chunk]);
    }
    return spans;
  }

  void DropRowsThatNobodyNeeds(Column::Content others_hold, Indexes fresh) noexcept {
    if (others_hold == Column::Content::kData) return;
    const bool keeps_base = others_hold == Column::Content::kInitialRows;
    if (keeps_base) {
      table_.DropOwnRows();
      table_.has_base_data_ = !table_.dense_start_;
    } else {
      table_.DropAllRows();
    }
    for (size_t s = 0; s < kSegments; ++s) {
      table_.segments_[s].own = std::move(fresh.own[s]);
      if (!keeps_base) table_.segments_[s].base = std::move(fresh.base[s]);
    }
  }

  static void Reset(Column& column, LoadPlan::Column& plan) noexcept {
    if (plan.pool) column.pool = std::move(*plan.pool);
    column.cells.DropStamps();
    column.clocks = {};
    column.moving.reset();
    column.content = !plan.initial_only    ? Column::Content::kData
                     : plan.every_base_row ? Column::Content::kInitialRows
                                           : Column::Content::kPool;
  }

  void BeginRun(Column& column, Cells::Run run) noexcept {
    table_.run_start_ = run.start;
    column.pool.Draw(0, table_.spec_.width, scratch_.get());
    column.cells.BeginRun(std::move(run), scratch_.get());
  }

  // As MemoryTable::CopyCell, to any row.
  void CopyCell(Column& column, int64_t key, Row from, Row to) noexcept {
    if (to < table_.run_start_) return table_.CopyCell(column, key, from, to);
    const size_t segment = table_.SegmentOfKey(key);
    table_.Read(column, segment, key, from, scratch_.get());
    column.cells.Put(to, scratch_.get(), column.clocks[segment].now());
  }

  void MakeBaseRunDense(bool is_new) noexcept {
    const Row start = table_.run_start_;
    for (Column* column : others_) {
      const auto copy = [&](int64_t key, Row from) {
        if (from != start + key) CopyCell(*column, key, from, start + key);
      };
      if (is_new && column->cells.is_packed()) {
        for (const Segment& segment : table_.segments_) segment.base.ForEach(copy);
        continue;
      }
      for (int64_t key = 0; key < table_.rows_; ++key) {
        copy(key, table_.segments_[SegmentOf(key)].base.Find(key));
      }
    }
    for (Segment& segment : table_.segments_) {
      segment.base.ForEach([&](int64_t, Row row) { table_.FreeRow(row); });
      segment.base = KeyIndex();
    }
    table_.dense_start_ = start;
  }

  void RedrawBaseRows(Column& column) noexcept {
    const auto redraw = [&](int64_t key, Row row) { CopyCell(column, key, kNoRow, row); };
    for (const Segment& segment : table_.segments_) segment.base.ForEach(redraw);
    if (!table_.dense_start_ || column.cells.is_packed()) return;
    for (int64_t key = 0; key < table_.rows_; ++key) redraw(key, *table_.dense_start_ + key);
  }

  // Once the base level is complete, the own rows that other columns keep alive take their
  // cells in the loaded columns from it. A declared id whose base row now holds data moves there.
  void RebaseOwnRows() noexcept {
    if (std::exchange(rebased_, true)) return;
    for (Segment& segment : table_.segments_) {
      segment.own.ForEach([&](int64_t key, Row row) {
        const Row base = table_.BaseRowOf(segment, key);
        if (base != kNoRow && table_.UpdatesBaseRow(key)) {
          for (Column* column : others_) CopyCell(*column, key, row, base);
          if (table_.enforcer_) table_.enforcer_->Forget(row);
          table_.FreeRow(table_.EraseOwn(segment, key));
        } else {
          for (Column* column : loading_) table_.CopyCell(*column, key, base, row);
        }
      });
    }
  }

  // A row for a new key of `index`, which reads like `base` in the columns `rest`.
  Row NewRow(const Segment& segment, KeyIndex& index, int64_t key, Row base,
             const std::vector<Column*>& rest) {
    index.Reserve(&table_.budget_, index.size() + 1, segment.ladder);
    if (table_.free_count_ == 0 && table_.rows_issued_ >= reserved_rows_) {
      prefaulter_.reset();
      table_.ReserveRows(table_.rows_issued_ + 1, loading_);
    }
    const Row row = table_.NextRow();
    for (Column* column : rest) table_.CopyCell(*column, key, base, row);
    return row;
  }

  Row BaseRow(Segment& segment, int64_t key, const std::vector<Column*>& rest) {
    Row row = table_.BaseRowOf(segment, key);
    if (row != kNoRow) return row;
    if (table_.run_start_ == kNoRow) {
      row = NewRow(segment, segment.base, key, kNoRow, rest);
    } else {
      segment.base.Reserve(&table_.budget_, segment.base.size() + 1, segment.ladder);
      row = table_.run_start_ + key;
      for (Column* column : rest) CopyCell(*column, key, kNoRow, row);
    }
    segment.base.Insert(key, row);
    return row;
  }

  Row OwnRow(Segment& segment, int64_t key, const Usage* usage, const std::vector<Column*>& rest) {
    Row row = table_.WritableRowOf(segment, key);
    if (row == kNoRow) {
      row = NewRow(segment, segment.own, key, table_.BaseRowOf(segment, key), rest);
      table_.InsertOwn(segment, key, row);
    }
    if (table_.enforcer_ && segment.own.Find(key) == row) table_.enforcer_->Adopt(key, row, usage);
    return row;
  }

  MemoryTable& table_;
  const std::lock_guard<std::mutex> removal_;
  const std::lock_guard<SharedMutex> structure_;
  const std::unique_ptr<char[]> scratch_;  // For one cell.
  std::vector<Column*> loading_, others_, all_;
  size_t reserved_rows_ = 0;
  std::optional<Prefaulter> prefaulter_;
  bool rebased_ = false;
  bool committed_ = false;
};

std::unique_ptr<Loader> MemoryTable::BeginLoad(LoadPlan plan) {
  return std::make_unique<Load>(*this, std::move(plan));
}

}  // namespace tfra_compat
