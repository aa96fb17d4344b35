// An item for each row of a MemoryTable.
//
// Rows that are issued one by one count up from 0. The run of base rows has the highest numbers,
// and a block of just its size. Item `i + 1` of that block belongs to row `i` of the run, unless
// the array is given a list of places, through which rows can share item 0: see cells.h.

#ifndef KERNELS_TABLE_ROW_ARRAY_H_
#define KERNELS_TABLE_ROW_ARRAY_H_

#include <algorithm>
#include <utility>

#include "kernels/table/chunked_array.h"

namespace tfra_compat {

class RowArray {
 public:
  RowArray(MemoryBudget* budget, size_t item_bytes)
      : item_bytes_(item_bytes),
        budget_(budget),
        issued_(budget, item_bytes),
        later_places_(budget, item_bytes) {}

  // Zeros for `issued` rows, and for the run from `run_start` on, which is empty at kNoRow.
  RowArray(MemoryBudget* budget, size_t item_bytes, size_t issued, Row run_start)
      : RowArray(budget, item_bytes) {
    Reserve(issued);
    const size_t places = kNoRow - run_start + size_t{1};
    if (run_start != kNoRow) SetRun(run_start, NewBlock(places), places);
  }

  char* At(Row row) const {
    if (row < run_start_) return issued_.At(row);
    return AtPlace(places_ ? places_[row - run_start_] : row - run_start_ + 1);
  }

  template <typename T>
  T& As(Row row) const {
    return *reinterpret_cast<T*>(At(row));
  }

  // Of the issued rows. New items are zero.
  void Reserve(size_t rows) { issued_.Reserve(rows); }
  void Trim(size_t rows) noexcept { issued_.Trim(rows); }
  Prefaulter::Spans SpansOf(size_t rows) const { return issued_.SpansOf(rows); }

 private:
  friend class Cells;

  char* AtPlace(Row place) const {
    return place < block_places_ ? block_.data() + place * item_bytes_
                                 : later_places_.At(place - block_places_);
  }

  Block NewBlock(size_t places) const { return Block(budget_, places * item_bytes_); }

  // Returns the block that it had.
  Block SetRun(Row start, Block block, size_t places) noexcept {
    run_start_ = start;
    block_places_ = places;
    later_places_.Trim(0);
    return std::exchange(block_, std::move(block));
  }

  void ReservePlaces(size_t places) {
    later_places_.Reserve(places - std::min(places, block_places_));
  }

  void ShrinkBlock(size_t places) noexcept {
    block_.Shrink(places * item_bytes_);
    block_places_ = places;
  }

  Row run_start_ = kNoRow;
  const Row* places_ = nullptr;
  size_t block_places_ = 0;
  const size_t item_bytes_;
  Block block_;
  MemoryBudget* const budget_;
  ChunkedArray issued_;
  ChunkedArray later_places_;  // Those after the block's.
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_ROW_ARRAY_H_
