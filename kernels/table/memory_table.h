// A shard in host memory.
//
// Layout. A row is a number. Each column has its Cells by row number, so one probe finds the
// weights and every slot, a column can join at any time, and growth copies no rows.
// Keys are split over 16 segments, each with its own lock and its own KeyIndex for own rows.
// Where all or nearly all base rows are present, they are the *run*: the highest row numbers,
// in the order of their keys. Any other row is issued its number. Unless all base rows are
// present, a second KeyIndex per segment lists them. Without wide keys, a declared id that has
// base data is updated there, and never has an own row as well.
//
// A column need not store the cells of the run that hold its initial constant: see cells.h. So all
// rows, in the order of memory, are [0, rows_issued_) and then [run_start_, kNoRow), which is
// contiguous after Cells::StoreAll. Free rows and the gaps of the run are among them.
//
// Batches. The time goes to waiting for memory, so a call probes its keys in a pipeline (Prober).
// An update then sorts them by segment, and writes one segment at a time. Large batches run on
// several threads. The indexes grow one at a time, and a large one over many steps.
//
// Updates run in two phases. The first probes, and reserves all the memory that the batch needs.
// The second inserts and writes, and cannot fail. So a failed update changes nothing.
//
// Decay. Scaling a column only advances its DecayClock. A cell catches up when it is next used.
// Adam thus touches only the rows in its batch and those that its first moment still moves.
//
// Changes. Once an incremental save asks for it, a ChangeLog flags the rows that are written and
// lists the keys that are removed. Until then it costs nothing.
//
// Policies. A PolicyEnforcer admits, ranks and removes own rows: see memory_table_policy.h.
//
// Locks, in the order in which they are taken:
//   removal_     Held by a scan, and by whatever frees rows. Scans thus see stable row numbers, and
//                a removal that waits for a scan does not hold up training.
//   structure_   Shared by reads and updates. Exclusive to free rows, to change a column itself,
//                or to sweep.
//   PolicyEnforcer::Lock
//   MovingRows::step
//   Segment::mutex  Guards the indexes, clocks and cells of the segment. Ascending, if several.
//   allocation_  Guards the supply of row numbers, and the growth of the arrays.
// No cell pointer outlives the lock of its segment, and no row number outlives structure_ or
// removal_. Under a policy, which frees rows without those two, it does not outlive
// PolicyEnforcer::Lock or the lock of its segment.

#ifndef KERNELS_TABLE_MEMORY_TABLE_H_
#define KERNELS_TABLE_MEMORY_TABLE_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "kernels/table/batch.h"
#include "kernels/table/column.h"
#include "kernels/table/key_index.h"
#include "kernels/table/memory.h"
#include "kernels/table/memory_watch.h"
#include "kernels/table/row_kernels.h"
#include "kernels/table/shared_mutex.h"
#include "kernels/table/storage.h"

namespace tfra_compat {

class MemoryTable final : public Storage {
 public:
  static constexpr int kMaxColumns = 64;
  static constexpr size_t kMaxRowBytes = 1 << 28;

  // `name` is for the warning that memory is running out.
  explicit MemoryTable(const ShardSpec& spec, size_t max_bytes = PhysicalMemoryBytes(),
                       const std::string& name = "");
  ~MemoryTable() override;

  const ShardSpec& spec() const override { return spec_; }
  ShardStats Stats() const override;
  ColumnId Attach(const std::string& name) override;
  bool IsInitialized(ColumnId column) const override { return columns_[column]->initialized; }
  std::unique_ptr<Loader> BeginLoad(LoadPlan plan) override;
  void Find(ColumnId column, Keys keys, char* rows, const ParallelFor& parallel) const override {
    FindAndCount(column, keys, rows, parallel);
  }
  std::optional<size_t> FindAndCount(ColumnId column, Keys keys, char* rows,
                                     const ParallelFor& parallel) const override;
  void Update(const UpdateRequest& request, const ParallelFor& parallel) override;
  void Scale(ColumnId column, double factor) override;
  void Sweep(const SweepRequest& request, const ParallelFor& parallel) override;
  std::optional<double> Sum(const SweepRequest& request, const ParallelFor& parallel) override;
  void Remove(Keys keys) override;
  void Clear() override;
  std::vector<Pool> Scan(const std::vector<ColumnId>& columns, size_t rows_per_chunk,
                         const ChunkVisitor& visit) const override;
  std::unique_ptr<DeclaredRows> HoldDeclaredRows() const override;
  std::vector<Pool> ScanAndTrack(const std::vector<ColumnId>& columns, size_t rows_per_chunk,
                                 const ChunkVisitor& visit) override;
  std::optional<Changes> ScanChanges(const std::vector<ColumnId>& columns, size_t rows_per_chunk,
                                     const ChunkVisitor& visit) const override;
  void SetGlobalStep(int64_t step) override;
  void RemoveExpired() override;
  std::optional<PolicyState> GetPolicyState() const override;
  void Contains(Keys keys, bool* found) const override;
  void LevelsOf(ColumnId column, Keys keys, Level* levels) const override;
  std::vector<int64_t> PickRows(ColumnId column, RowPicker& picker,
                                const ParallelFor& parallel) const override;

 private:
  class PolicyEnforcer;  // memory_table_policy.h
  class RankedScan;      // memory_table_policy.h
  class HeldRows;        // memory_table_declared.cc
  class Load;            // memory_table_load.cc
  class Prober;          // memory_table_probe.h
  class Scanner;         // memory_table_scan.cc
  class Sweeper;         // memory_table_sweep.cc
  class Updater;         // memory_table_update.cc

  struct alignas(64) Segment {
    mutable SharedMutex mutex;
    KeyIndex own;
    KeyIndex base;
    uint64_t ladder = 0;  // Of both. The same in every run, and so is the table's size in bytes.
    size_t undeclared = 0;
    uint64_t new_keys = 0;
    size_t promised = 0;  // Room in `own` that updates in their first phase count on.
  };

  struct ChangeLog {
    ChangeLog(MemoryBudget* budget, size_t issued_rows, Row run_start)
        : written(budget, sizeof(bool), issued_rows, run_start) {}

    RowArray written;  // By row, under the lock of its segment.
    std::vector<int64_t> removed_base, removed_own;
    std::atomic<bool> complete{true};  // False once every row has changed.
  };

  // Lives for as long as a call may change values, so that a reader can tell that none has.
  struct Writing {
    explicit Writing(MemoryTable& table) : table(table) { ++table.writes_begun_; }
    ~Writing() { ++table.writes_ended_; }
    MemoryTable& table;
  };

  size_t SegmentOfKey(int64_t key) const { return SegmentOf(FloorMod(key, rows_)); }
  bool IsDeclared(int64_t key) const { return key >= 0 && key < rows_; }
  bool IsUndeclaredWhenOwn(int64_t key) const { return spec_.wide || !IsDeclared(key); }
  bool UpdatesBaseRow(int64_t key) const {
    return has_base_data_ && !spec_.wide && IsDeclared(key);
  }

  Row BaseRowOf(const Segment& segment, int64_t key) const {
    if (!dense_start_ && segment.base.size() == 0) return kNoRow;
    if (spec_.fresh_ids && !IsDeclared(key)) return kNoRow;
    const int64_t local_row = FloorMod(key, rows_);
    return dense_start_ ? *dense_start_ + local_row : segment.base.Find(local_row);
  }

  // The row that an update of `key` changes, if it exists.
  Row WritableRowOf(const Segment& segment, int64_t key, const KeyIndex::Bucket* home) const {
    const Row row = UpdatesBaseRow(key) ? BaseRowOf(segment, key) : kNoRow;
    return row != kNoRow ? row : segment.own.Find(key, home);
  }
  Row WritableRowOf(const Segment& segment, int64_t key) const {
    return WritableRowOf(segment, key, segment.own.HomeOf(key));
  }

  template <typename Visitor>
  void ForEachColumn(Visitor&& visit) const {
    for (int id = 0, count = column_count_; id < count; ++id) visit(*columns_[id]);
  }

  // Calls `visit(local_row, row)` for the base rows of one segment.
  template <typename Visitor>
  void ForEachBaseRow(size_t segment, Visitor&& visit) const {
    segments_[segment].base.ForEach(visit);
    for (int64_t local_row = 0; dense_start_ && local_row < rows_; ++local_row) {
      if (SegmentOf(local_row) == segment) visit(local_row, Row(*dense_start_ + local_row));
    }
  }

  Column& Initialized(ColumnId column) const;

  // The current value of `row`, or of the pool for kNoRow.
  void Read(const Column& column, size_t segment, int64_t key, Row row, char* out) const;
  std::vector<Pool> CurrentPools(const std::vector<const Column*>& columns) const;
  // Makes the issued row `to` read what `key` reads in row `from`, or in the pool for kNoRow.
  void CopyCell(Column& column, int64_t key, Row from, Row to) const noexcept;
  // Makes `row` writable in the columns, and changes no value. Needs its segment, exclusively.
  void StoreCells(const std::vector<Column*>& columns, Row row);
  void InsertOwn(Segment& segment, int64_t key, Row row) noexcept;
  Row EraseOwn(Segment& segment, int64_t key) noexcept;

  // Returns holding structure_ shared, with the columns ready to decay, and `first_moment`, if
  // given, ready to list its moving rows.
  std::shared_lock<SharedMutex> LockForDecay(const std::vector<ColumnId>& columns,
                                             std::optional<ColumnId> first_moment);
  void MarkMovingRowsStale() noexcept;

  // Makes room for `rows` issued rows in the initialised columns and in `also`. Needs allocation_
  // or an exclusive structure_.
  void ReserveRows(size_t rows, const std::vector<Column*>& also = {});
  static void CheckRowCount(size_t rows);
  void TrimRows() noexcept;
  std::vector<Row> TakeRows(size_t count);
  Row NextRow() noexcept {
    return free_count_ > 0 ? free_rows_.As<Row>(--free_count_) : rows_issued_++;
  }
  // A row of the run is kept for its key.
  void FreeRow(Row row) noexcept {
    if (row < run_start_) free_rows_.As<Row>(free_count_++) = row;
  }
  size_t RowsWithNumbers() const { return rows_issued_ + (kNoRow - run_start_); }
  void DropOwnRows() noexcept;
  void DropAllRows() noexcept;
  void IndexBaseRows();
  void MakeRoomToLogRemovals(size_t count);

  const ShardSpec spec_;
  const int64_t rows_;
  const size_t row_bytes_;
  const RowKernels kernels_;
  MemoryBudget budget_;

  mutable std::mutex removal_;
  mutable SharedMutex structure_;
  std::array<Segment, kSegments> segments_;
  Row run_start_ = kNoRow;          // kNoRow if there is no run.
  std::optional<Row> dense_start_;  // run_start_, if all base rows are present.
  bool has_base_data_ = false;
  std::unique_ptr<ChangeLog> changes_;  // Replaced only under removal_ and an exclusive structure_.
  std::atomic<uint64_t> writes_begun_{0}, writes_ended_{0};
  mutable bool was_written_while_held_ = false;  // Under removal_.

  mutable std::mutex allocation_;
  std::array<std::unique_ptr<Column>, kMaxColumns> columns_;
  std::atomic<int> column_count_{0};
  size_t rows_issued_ = 0;
  ChunkedArray free_rows_;
  size_t free_count_ = 0;

  const std::unique_ptr<PolicyEnforcer> enforcer_;  // Null without a policy.
  MemoryWatch watch_;
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_MEMORY_TABLE_H_
