// The kernels that copy cells, bit for bit.

#ifndef GPU_KERNELS_COPY_KERNELS_H_
#define GPU_KERNELS_COPY_KERNELS_H_

#include "gpu/kernels/table_view.h"

namespace tfra_compat::gpu {

// What each key reads: its own row, its base row, or the pool.
struct FindRows : PerGroup {
  TableView table;
  ColumnView column;
  const int64_t* keys;
  char* out;

  IN_KERNEL void operator()(const Group& group, size_t i) const {
    const int64_t key = keys[i];
    table.CheckKey(group, key, i);
    Row row = table.WritableRowOf(group, key);
    if (row == kNoRow) row = table.BaseRowOf(group, key);
    table.Read(group, column, key, row, out + i * column.row_bytes);
  }
};

// Makes the cells of the rows on `level` read what the levels below them do.
struct ResetCells : PerGroup {
  TableView table;
  ColumnView column;
  RowList rows;
  RowState level;

  IN_KERNEL void operator()(const Group& group, size_t i) const {
    const Row row = rows[i];
    if (!table.IsInUse(row) || table.states[row] != level) return;
    const int64_t key = table.index.keys[row];
    const Row base = level == RowState::kOwn ? table.BaseRowOf(group, key) : kNoRow;
    table.Read(group, column, key, base, column.Cell(row));
  }
};

// Copies the own rows `first + positions[i]` over the base rows of their keys.
struct CopyToBaseRows : PerGroup {
  TableView table;
  ColumnView column;
  Row first;
  const uint32_t* positions;

  IN_KERNEL void operator()(const Group& group, size_t i) const {
    const Row row = first + positions[i];
    const Row base = table.BaseRowOf(group, table.index.keys[row]);
    CopyRow(group, column.Cell(base), column.Cell(row), column.row_bytes);
  }
};

// A batch after a stable sort by row. The positions of one row form a run, in the caller's order.
struct Runs {
  const Row* rows;
  const uint32_t* positions;
  size_t size;

  IN_KERNEL bool Starts(size_t i) const { return i == 0 || rows[i - 1] != rows[i]; }
  IN_KERNEL bool Ends(size_t i) const { return i + 1 == size || rows[i + 1] != rows[i]; }

  // One past the last item of the run of item `i`.
  IN_KERNEL size_t End(size_t i) const {
    const auto in_run = [&](size_t other) { return other < size && rows[other] == rows[i]; };
    size_t last = i, stride = 1;
    for (; in_run(last + stride); stride *= 2) last += stride;
    for (stride /= 2; stride > 0; stride /= 2) last += in_run(last + stride) ? stride : 0;
    return last + 1;
  }
};

// Of equal keys, the last one wins.
struct WriteCells : PerGroup {
  ColumnView column;
  Runs runs;
  const char* values;

  IN_KERNEL void operator()(const Group& group, size_t i) const {
    if (!runs.Ends(i)) return;
    const size_t bytes = column.row_bytes;
    CopyRow(group, column.Cell(runs.rows[i]), values + runs.positions[i] * bytes, bytes);
  }
};

// The cells of the rows `first + positions[i]`.
struct GatherCells : PerGroup {
  ColumnView column;
  Row first;
  const uint32_t* positions;
  char* out;

  IN_KERNEL void operator()(const Group& group, size_t i) const {
    const size_t bytes = column.row_bytes;
    CopyRow(group, out + i * bytes, column.Cell(first + positions[i]), bytes);
  }
};

// The same for a plain array of rows, which is what the benchmark measures a find against.
struct GatherDense : PerGroup {
  const char* rows;
  size_t row_bytes;
  const int64_t* ids;
  char* out;

  IN_KERNEL void operator()(const Group& group, size_t i) const {
    CopyRow(group, out + i * row_bytes, rows + ids[i] * row_bytes, row_bytes);
  }
};

// The same for an array of 64-bit words by row.
struct GatherWords : PerThread {
  const int64_t* words;
  const uint32_t* positions;
  int64_t* out;

  IN_KERNEL void operator()(size_t i) const { out[i] = words[positions[i]]; }
};

}  // namespace tfra_compat::gpu

#endif  // GPU_KERNELS_COPY_KERNELS_H_
