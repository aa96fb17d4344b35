// The values of one column by row, and the stamps of their decay.
//
// Most rows of a static table were never trained, so their slots still hold the initializer's
// constant. A *packed* column does not store those cells. Each row of its run has a 4-byte place
// instead, and place 0 is one shared *blank* cell, with stamp 0. Every row can be read, but a row
// must be stored before it is written. Issued rows always are.
//
// A load cannot know how many cells are blank, and must not run out of memory half way. So it
// reserves a block for all of them, and fills it from the front: pages that it does not reach cost
// nothing. At its end it gives the rest back or, if too few were blank to pay for the places,
// *spreads* the cells to where an unpacked column has them. Both happen within the block.

#ifndef KERNELS_TABLE_CELLS_H_
#define KERNELS_TABLE_CELLS_H_

#include <memory>
#include <optional>

#include "kernels/table/row_array.h"

namespace tfra_compat {

class Cells {
 public:
  Cells(MemoryBudget* budget, size_t row_bytes)
      : values_(budget, row_bytes), row_bytes_(row_bytes), budget_(budget) {}

  const char* At(Row row) const { return values_.At(row); }
  // The row must be stored. In a column that is not packed, the cells of the run are contiguous.
  char* Writable(Row row) const { return values_.At(row); }

  bool is_packed() const { return places() != nullptr; }
  bool IsStored(Row row) const { return !is_packed() || row < start() || PlaceOf(row) != 0; }
  void PrefetchPlace(Row row) const {
    if (is_packed() && row >= start() && row != kNoRow) PrefetchLine(&PlaceOf(row));
  }
  // These two change no value. Store needs the row's segment and allocation_, and moves no other
  // cell. StoreAll needs an exclusive structure_, and leaves the column unpacked.
  void Store(Row row);
  void StoreAll();

  // Null until AddStamps. A double by row, which may be written where the cell may.
  const RowArray* stamps() const { return stamps_.get(); }
  void AddStamps(size_t issued_rows);
  void DropStamps() noexcept { stamps_.reset(); }

  // Of the issued rows.
  void Reserve(size_t rows);
  void Trim(size_t rows) noexcept;
  Prefaulter::Spans SpansOf(size_t rows) const { return values_.SpansOf(rows); }

  // A load takes these steps in turn. It opens the run with BeginRun, or with Reopen if its values
  // stay. Only a column that is open, or not packed, may be given rows of the run.
  struct Run {
    Row start;
    Block values, stamps, places;
  };
  // `has_constant` says that BeginRun will bring one.
  Run ReserveRun(Row start, bool has_constant, bool with_stamps) const;
  // Hands over the memory of the present run, where ReserveRun counted on it.
  void Recycle(Run& run) noexcept;
  // If the column is then packed, all rows of the run read `constant`. Otherwise they need a Put.
  void BeginRun(Run run, const char* constant) noexcept;
  void Reopen();
  // Before a batch of calls to Put for rows of the run.
  void PrefaultAhead() noexcept;
  void Put(Row row, const char* value, double stamp = 0) noexcept;
  // As Put, for the rows at `indices` of the run.
  void PutInRun(const int64_t* indices, size_t count, const char* values) noexcept;
  void EndLoad() noexcept;

  void DropRun() noexcept;

 private:
  Row start() const { return values_.run_start_; }
  size_t run_rows() const { return kNoRow - start(); }
  Row* places() const { return reinterpret_cast<Row*>(places_.data()); }
  Row& PlaceOf(Row row) const { return places()[row - start()]; }

  template <typename Visitor>
  void ForEachArray(Visitor&& visit) {
    visit(values_);
    if (stamps_) visit(*stamps_);
  }

  bool PaysToPack(size_t stored, size_t rows) const;
  void SetPlaces(Block places) noexcept;
  Row NextPlace(Row row) const { return is_spread_ ? row - start() + 1 : stored_ + 1; }
  bool IsBlank(const char* value) const;
  void GivePlace(Row row) noexcept;
  void CopyPlace(Row to, Row from) noexcept;
  void Spread() noexcept;
  void Gather() noexcept;
  void Unpack() noexcept;

  RowArray values_;
  std::unique_ptr<RowArray> stamps_;
  Block places_;
  const size_t row_bytes_;
  MemoryBudget* const budget_;

  // Of a packed column.
  size_t stored_ = 0;
  bool is_spread_ = false;  // Row `i` of the run has place 0 or `i + 1`.

  // Of a load.
  bool is_open_ = false;
  bool came_in_order_ = true;
  Row last_stored_ = 0;
  size_t prefaulted_bytes_ = 0;
  std::optional<Prefaulter> prefaulter_;
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_CELLS_H_
