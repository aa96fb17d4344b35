// Updates, in the two phases that memory_table.h describes.

#include <algorithm>
#include <cstring>
#include <iostream>

#include "kernels/table/memory_table_policy.h"
#include "kernels/table/memory_table_probe.h"
#include "kernels/table/program.h"
#include "kernels/table/requests.h"

namespace tfra_compat {
namespace {

// Adam's step on every row and on the pools, for the momentum that a dense step left in those. It
// ends a momentum that no longer moves anything, so that later steps are sparse again.
void SweepAdam(Storage& storage, const UpdateRequest& request, const ParallelFor& parallel) {
  const char* apply = request.settings.rule == Rule::kAdam
                          ? "apply lazy_adam 0 0 0 1 2 0 1 2 3 4 5"
                          : "apply lazy_amsgrad 0 0 0 1 2 3 0 1 2 3 4 5";
  const auto& scalars = request.settings.scalars;
  const Program program({"scattered 0", apply, "load 1", "Abs 2", "number 1e-30", "Greater 4 3",
                         "number 0", "Select 5 6 2", "store 1 7"},
                        request.columns.size(), scalars.size(), 1);
  storage.Sweep({program,
                 request.columns,
                 {scalars.begin(), scalars.end()},
                 {{request.keys, request.operands}},
                 request.training_step},
                parallel);
}

}  // namespace

class MemoryTable::Updater {
 public:
  Updater(MemoryTable& table, const UpdateRequest& request)
      : table_(table),
        request_(request),
        batch_(request.keys, table.rows_, request.sum_duplicates),
        operands_{request.operands, request.operand_stride, request.operand_width, batch_.next()} {
    for (const ColumnId id : request.columns) columns_.push_back(&table.Initialized(id));
    for (Column* column : columns_) {
      if (column->cells.is_packed()) packed_.push_back(column);
    }
    if (!MovesAbsentRows(request.settings.rule)) return;
    if (!table.dense_start_ && !columns_[1]->pool.IsZero()) RefuseMovingPool(columns_[1]->name);
    moving_ = columns_[1]->moving.get();
    step_ = std::unique_lock(moving_->step);
    // If this step fails half way, no set of columns has stored the rows of every segment.
    if (moving_->stored_in != request.columns) moving_->stored_in.clear();
  }

  // Hands back what was reserved and not used.
  ~Updater() {
    bool has_spare_rows = false;
    for (size_t s = 0; s < kSegments; ++s) {
      has_spare_rows |= shares_[s].next_row != shares_[s].end_row;
      if (shares_[s].promised == 0) continue;
      const std::lock_guard lock(table_.segments_[s].mutex);
      table_.segments_[s].promised -= shares_[s].promised;
    }
    if (!has_spare_rows) return;
    const std::lock_guard lock(table_.allocation_);
    for (Share& share : shares_) {
      while (share.end_row != share.next_row) table_.FreeRow(*--share.end_row);
    }
  }

  void Run(const ParallelFor& parallel) {
    if (table_.enforcer_) table_.enforcer_->Begin(request_);
    const std::unique_ptr<Row[]> rows = FindRows(parallel);
    RunTasks(parallel, kSegments, request_.keys.size * 64,
             [&](size_t s) { Prepare(s, rows.get()); });
    if (moving_) moving_->stored_in = request_.columns;
    size_t missing = 0, rows_to_touch = request_.keys.size;
    for (const Share& share : shares_) {
      missing += share.promised;
      rows_to_touch += share.moving;
    }
    if (missing > 0) new_rows_ = table_.TakeRows(missing);
    ExpectRandomReads(columns_[0]->pool.samples(), missing * table_.spec_.width);
    const Row* next = new_rows_.data();
    for (Share& share : shares_) {
      share.next_row = next;
      share.end_row = next += share.promised;
    }
    for (Column* column : columns_) column->content = Column::Content::kData;
    if (moving_ && table_.changes_) table_.changes_->complete = false;
    const size_t bytes =
        rows_to_touch * (columns_.size() + 1) * std::max<size_t>(table_.row_bytes_, 32);
    RunTasks(parallel, kSegments, bytes, [this](size_t s) {
      Write(s);
      if (table_.enforcer_) table_.enforcer_->Record(s, entries_[s]);
    });
    if (table_.enforcer_) table_.enforcer_->Finish();
  }

 private:
  // What the first phase reserved for one segment.
  struct alignas(64) Share {
    size_t promised = 0;
    size_t moving = 0;
    const Row* next_row = nullptr;
    const Row* end_row = nullptr;
  };

  // By position in the request.
  std::unique_ptr<Row[]> FindRows(const ParallelFor& parallel) const {
    std::unique_ptr<Row[]> rows(new Row[request_.keys.size]);
    // Nothing else fetches the operands of repeated keys ahead.
    const bool stay_cached = request_.keys.size * table_.row_bytes_ <= 256 << 10;
    const auto found = [this, stay_cached, out = rows.get()](Prober::Hit& hit) {
      out[hit.position] = hit.row;
      for (const Column* column : packed_) column->cells.PrefetchPlace(hit.row);
      if (stay_cached) PrefetchOperand(hit.position);
    };
    Prober::Run(table_, request_.keys, parallel, 64, found, [](const Prober::Hit&) {});
    return rows;
  }

  void Prepare(size_t s, const Row* rows) {
    if (request_.sum_duplicates) batch_.MergeDuplicates(s);
    Batch::Range& entries = entries_[s] = batch_.segment(s);
    Segment& segment = table_.segments_[s];
    size_t missing = 0;
    for (Batch::Entry& entry : entries) {
      entry.row = rows[entry.position];
      missing += entry.row == kNoRow;
    }
    if (table_.enforcer_) missing -= table_.enforcer_->Admit(s, entries);
    const bool may_be_blank = !packed_.empty() && !table_.spec_.wide && entries.size() > 0;
    if (missing == 0 && !moving_ && !may_be_blank) return;
    const std::lock_guard lock(segment.mutex);
    if (may_be_blank) {
      for (const Batch::Entry& entry : entries) {
        if (entry.row != kNoRow) table_.StoreCells(packed_, entry.row);
      }
    }
    if (missing == 0 && !moving_) return;
    const size_t keys = segment.own.size() + segment.promised + missing;
    // While keys keep coming and going, they drift from their buckets unless there is room to
    // spare.
    segment.own.Reserve(&table_.budget_, keys + (table_.spec_.policy.RanksRows() ? keys / 3 : 0),
                        segment.ladder);
    segment.promised += shares_[s].promised = missing;
    if (moving_) ReserveMovingRows(s, entries.size());
  }

  void ReserveMovingRows(size_t s, size_t more) {
    std::vector<Row>& rows = moving_->rows[s];
    if (moving_->stored_in != request_.columns) moving_->stale[s] = true;
    if (moving_->stale[s]) {
      rows.clear();
      const auto list_if_moving = [&](int64_t, Row row) {
        const char* cell = columns_[1]->cells.At(row);
        const bool moves =
            std::any_of(cell, cell + table_.row_bytes_, [](char byte) { return byte; });
        if (moves) {
          table_.StoreCells(packed_, row);
          rows.push_back(row);
        }
        moving_->listed.As<bool>(row) = moves;
      };
      table_.ForEachBaseRow(s, list_if_moving);
      table_.segments_[s].own.ForEach(list_if_moving);
      moving_->stale[s] = false;
    }
    if (rows.capacity() < rows.size() + more) rows.reserve(rows.size() * 3 / 2 + more);
    shares_[s].moving = rows.size();
  }

  void Write(size_t s) noexcept {
    const Batch::Range entries = entries_[s];
    if (entries.size() == 0 && !moving_) return;
    Segment& segment = table_.segments_[s];
    const std::lock_guard lock(segment.mutex);
    if (moving_) {
      columns_[1]->clocks[s].Advance(request_.settings.scalars[kBeta1]);
      columns_[2]->clocks[s].Advance(request_.settings.scalars[kBeta2]);
    }
    // A new key starts from what it read before the batch, which may also update its base row.
    if (shares_[s].promised > 0 && table_.has_base_data_ && !table_.spec_.wide) {
      for (Batch::Entry& entry : entries) {
        if (entry.row == kNoRow) entry.row = FindOrInsert(s, entry.key);
      }
    }
    const auto group_at = [&](Batch::Entry* first) {
      return Batch::Range{first, first + std::min<size_t>(kWriteGroup, entries.last - first)};
    };
    for (Batch::Range group = group_at(entries.first); group.size() > 0;) {
      if (group.first == entries.first) PrefetchGroup(segment, group);
      const Batch::Range next = group_at(group.last);
      PrefetchGroup(segment, next);
      WriteGroup(s, group);
      group = next;
    }
    for (Column* column : columns_) {
      if (column->moving && column->moving.get() != moving_) column->moving->stale[s] = true;
    }
    segment.promised -= std::exchange(shares_[s].promised, 0);
    if (moving_) MoveRows(s);
  }

  void PrefetchGroup(const Segment& segment, Batch::Range group) const {
    for (const Batch::Entry& entry : group) {
      PrefetchOperand(entry.position);
      if (entry.row == kNoRow) {
        segment.own.Prefetch(entry.key);
      } else {
        PrefetchRow(entry.row);
      }
    }
  }

  void PrefetchOperand(size_t position) const {
    Prefetch(operands_.data + position * operands_.stride,
             std::min(operands_.stride, table_.row_bytes_));
  }

  void PrefetchRow(Row row) const {
    for (const Column* column : columns_) {
      Prefetch(column->cells.At(row), table_.row_bytes_);
      if (const RowArray* stamps = column->cells.stamps()) PrefetchLine(stamps->At(row));
    }
  }

  void WriteGroup(size_t s, Batch::Range group) {
    RowWork work[kWriteGroup] = {};
    RowWork* item = work;
    for (Batch::Entry& entry : group) {
      if (entry.row == kNoRow) entry.row = FindOrInsert(s, entry.key);
      const Row row = entry.row;
      const size_t offset =
          request_.offsets ? request_.offsets[entry.position] * SizeOf(table_.spec_.type) : 0;
      for (size_t c = 0; c < columns_.size(); ++c) {
        item->cells[c] = CurrentCell(*columns_[c], s, row) + offset;
      }
      (item++)->position = entry.position;
      if (table_.changes_) table_.changes_->written.As<bool>(row) = true;
      if (moving_ && !std::exchange(moving_->listed.As<bool>(row), true)) {
        moving_->rows[s].push_back(row);
      }
    }
    table_.kernels_.apply(request_.settings, operands_, work, group.size());
  }

  char* CurrentCell(Column& column, size_t s, Row row) const {
    char* cell = column.cells.Writable(row);
    const double decay = column.CollectDecay(s, row);
    if (decay != 1) table_.kernels_.scale(cell, table_.spec_.width, decay);
    return cell;
  }

  // The key may have arrived since the first phase, from this batch or from another thread.
  Row FindOrInsert(size_t s, int64_t key) {
    Segment& segment = table_.segments_[s];
    Row row = segment.own.Find(key);
    if (row != kNoRow) return row;
    row = *shares_[s].next_row++;
    // Rows that were freed lie anywhere.
    if (shares_[s].end_row - shares_[s].next_row > ptrdiff_t{kWriteGroup})
      PrefetchRow(shares_[s].next_row[kWriteGroup]);
    const Row base = table_.BaseRowOf(segment, key);
    table_.ForEachColumn([&](Column& column) {
      if (!column.initialized) return;
      table_.CopyCell(column, key, base, row);
      // The new row inherits the momentum of its base row, which only that Adam can list.
      MovingRows* other = column.moving.get();
      if (other && other != moving_ && base != kNoRow && other->listed.As<bool>(base)) {
        other->stale[s] = true;
      }
    });
    table_.InsertOwn(segment, key, row);
    ++segment.new_keys;
    return row;
  }

  // Adam's step for every row with momentum, in the batch or not.
  void MoveRows(size_t s) {
    std::vector<Row>& rows = moving_->rows[s];
    size_t kept = 0;
    for (size_t first = 0; first < rows.size(); first += kWriteGroup) {
      const size_t count = std::min(kWriteGroup, rows.size() - first);
      MovingRow work[kWriteGroup] = {};
      for (size_t i = 0; i < count; ++i) {
        if (first + i + kWriteGroup < rows.size()) PrefetchRow(rows[first + i + kWriteGroup]);
        const Row row = rows[first + i];
        for (size_t c = 0; c < columns_.size(); ++c) {
          const bool is_moment = c == 1 || c == 2;
          if (is_moment) work[i].decay[c - 1] = columns_[c]->CollectDecay(s, row);
          work[i].cells[c] =
              is_moment ? columns_[c]->cells.Writable(row) : CurrentCell(*columns_[c], s, row);
        }
      }
      table_.kernels_.move(request_.settings, table_.spec_.width, work, count);
      for (size_t i = 0; i < count; ++i) {
        const Row row = rows[first + i];
        if (work[i].still_moving) {
          rows[kept++] = row;
        } else {
          moving_->listed.As<bool>(row) = false;
        }
      }
    }
    rows.resize(kept);
  }

  // Smaller than kGroup, because each key brings several rows into the cache.
  static constexpr size_t kWriteGroup = 8;

  MemoryTable& table_;
  const UpdateRequest& request_;
  Batch batch_;
  const Operands operands_;
  std::vector<Column*> columns_;
  std::vector<Column*> packed_;  // Those of them that may have to store a row first.
  MovingRows* moving_ = nullptr;
  std::unique_lock<std::mutex> step_;
  std::array<Batch::Range, kSegments> entries_;  // Those that are admitted.
  std::array<Share, kSegments> shares_;
  std::vector<Row> new_rows_;
};

void MemoryTable::Update(const UpdateRequest& request, const ParallelFor& parallel) {
  CheckUpdate(spec_, request);
  const Writing writing(*this);
  const std::vector<ColumnId>& ids = request.columns;
  const bool is_adam = MovesAbsentRows(request.settings.rule);
  std::shared_lock structure =
      is_adam ? LockForDecay({ids[1], ids[2]}, ids[1]) : std::shared_lock(structure_);
  if (is_adam && !dense_start_ && request.operand_stride == row_bytes_) {
    if (const Pool& momentum = Initialized(ids[1]).pool;
        momentum.is_trained() && !momentum.IsZero()) {
      structure.unlock();
      return SweepAdam(*this, request, parallel);
    }
  }
  const auto turn = enforcer_ ? enforcer_->Lock() : std::unique_lock<std::mutex>();
  Updater(*this, request).Run(parallel);
  if (spec_.policy.max_rows > 0) return;
  // Not through a log, whose level many jobs raise. It is the last word before the process is
  // killed.
  if (const auto warning = watch_.Check(budget_.used())) std::cerr << "WARNING:" + *warning + "\n";
}

}  // namespace tfra_compat
