// One column of a MemoryTable: a cell per row, and what it takes to decay them lazily.

#ifndef KERNELS_TABLE_COLUMN_H_
#define KERNELS_TABLE_COLUMN_H_

#include <array>
#include <atomic>
#include <cmath>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "kernels/table/batch.h"
#include "kernels/table/cells.h"
#include "kernels/table/pool.h"

namespace tfra_compat {

// The product of all factors that a column was scaled by, as a logarithm. A cell is stamped with
// the value that this had when the cell was last brought up to date. The pool's stamp is 0.
class DecayClock {
 public:
  double now() const { return now_; }

  void Advance(double factor) {
    constexpr double kLogOfZero = -800;  // Its exponential underflows to exactly 0.
    before_ = now_;
    last_factor_ = factor;
    now_ += factor > 0 ? std::log(factor) : kLogOfZero;
  }

  double FactorSince(double stamp) const {
    return stamp == now_ ? 1 : stamp == before_ ? last_factor_ : std::exp(now_ - stamp);
  }

 private:
  double now_ = 0;
  double before_ = 0;
  double last_factor_ = 1;
};

// On a column that is Adam's first moment: the rows that it still moves.
struct MovingRows {
  MovingRows(MemoryBudget* budget, size_t issued_rows, Row run_start)
      : listed(budget, sizeof(bool), issued_rows, run_start) {
    stale.fill(true);
  }

  std::mutex step;  // One step at a time, so that the room a step reserves stays its own.
  RowArray listed;
  std::vector<ColumnId> stored_in;  // The columns that have stored the listed rows.
  std::array<std::vector<Row>, kSegments> rows;
  std::array<bool, kSegments> stale;  // Something other than Adam changed rows: list them anew.
};

struct Column {
  // What would be lost if the rows were dropped.
  enum class Content { kPool, kInitialRows, kData };

  Column(std::string name, const ShardSpec& spec, MemoryBudget* budget)
      : name(std::move(name)), pool(spec.type), cells(budget, spec.row_bytes()) {}

  void Reserve(size_t rows) {
    cells.Reserve(rows);
    if (moving) moving->listed.Reserve(rows);
  }

  void Trim(size_t rows) noexcept {
    cells.Trim(rows);
    if (moving) moving->listed.Trim(rows);
  }

  // What a cell, or the pool for kNoRow, must be multiplied by to be current.
  double OwedDecay(size_t segment, Row row) const {
    if (!cells.stamps()) return 1;
    return clocks[segment].FactorSince(row == kNoRow ? 0 : cells.stamps()->As<double>(row));
  }

  // As OwedDecay, for a caller that multiplies the cell at once. It must be stored.
  double CollectDecay(size_t segment, Row row) {
    const double factor = OwedDecay(segment, row);
    if (cells.stamps()) cells.stamps()->As<double>(row) = clocks[segment].now();
    return factor;
  }

  const std::string name;
  std::atomic<bool> initialized{false};
  std::atomic<Content> content{Content::kPool};
  Pool pool;
  Cells cells;  // Has stamps once the column has been scaled.
  std::array<DecayClock, kSegments> clocks;
  std::unique_ptr<MovingRows> moving;
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_COLUMN_H_
