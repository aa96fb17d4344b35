// A shard and its columns as kernels see them: plain values and device pointers, owned elsewhere.

#ifndef GPU_KERNELS_TABLE_VIEW_H_
#define GPU_KERNELS_TABLE_VIEW_H_

#include <algorithm>
#include <cstdint>

#include "gpu/kernels/index_view.h"
#include "gpu/kernels/values.h"
#include "kernels/table/geometry.h"
#include "kernels/table/pool.h"

namespace tfra_compat::gpu {

// Cells lie in chunks, which double from 2^least_bits rows to 2^most_bits and then stay that size.
// So a small table is small, growth copies no rows, and each chunk can be on the GPU or the host.
struct ChunkLayout {
  int least_bits, most_bits;

  size_t RowsIn(size_t chunk) const {
    return size_t{1} << std::min<size_t>(least_bits + chunk, most_bits);
  }

  struct Place {
    size_t chunk, row;
  };

  IN_KERNEL Place Locate(Row row) const {
    const uint64_t shifted = row + (uint64_t{1} << least_bits);
    const int bits = shifted >> most_bits ? most_bits : HighestBit(static_cast<unsigned>(shifted));
    return {bits - least_bits + (shifted >> bits) - 1, shifted & ((uint64_t{1} << bits) - 1)};
  }
};

struct ColumnView {
  char* const* chunks;
  ChunkLayout layout;
  size_t row_bytes;
  const char* pool;
  int pool_bits;

  IN_KERNEL char* Cell(Row row) const {
    const ChunkLayout::Place place = layout.Locate(row);
    return chunks[place.chunk] + place.row * row_bytes;
  }
};

// What kernels tell the host.
struct Counters {
  uint32_t own_rows, base_rows, undeclared_rows;
  uint32_t unread_rows;  // Added after TableView::end, and not yet known to the host.
  // The rest is reset before a launch that sets it, to all bits set.
  uint32_t first_bad_key;
  uint32_t all_present;
  uint32_t last_selected;  // One less than the number of selected items.
};

struct TableView {
  IndexView index;
  RowState* states;  // By row.
  Counters* counters;
  Row end;

  Geometry geometry;
  int shard;
  int64_t declared_rows;  // Of this shard.
  int64_t least_key, greatest_key;
  ValueType type;
  size_t width;
  bool wide;
  bool has_own_rows, has_base_rows;
  bool updates_base_rows;
  bool fresh_ids;
  // For a find: a key beyond the declared rows or below `least_key` reads zeros, and is no error.
  bool zeros_out_of_range = false;

  IN_KERNEL bool IsDeclared(int64_t key) const { return key >= 0 && key < declared_rows; }
  IN_KERNEL Row NextRow() const { return end + counters->unread_rows; }
  IN_KERNEL bool IsInUse(Row row) const {
    return row < NextRow() && states[row] < RowState::kFreed;
  }
  IN_KERNEL uint32_t Selected() const { return counters->last_selected + 1; }
  IN_KERNEL bool UpdatesBaseRow(int64_t key) const { return updates_base_rows && IsDeclared(key); }

  IN_KERNEL void CheckKey(const Group& group, int64_t key, size_t position) const {
    if (zeros_out_of_range || (key >= least_key && key <= greatest_key)) return;
    group.Once([&] { AtomicMin(&counters->first_bad_key, position); });
  }

  IN_KERNEL Row BaseRowOf(const Group& group, int64_t key) const {
    if (!has_base_rows || (fresh_ids && !IsDeclared(key))) return kNoRow;
    return index.Find(group, FloorMod(key, declared_rows), RowState::kBase);
  }

  // The row that an update of `key` changes, if it exists.
  IN_KERNEL Row WritableRowOf(const Group& group, int64_t key) const {
    const Row row = UpdatesBaseRow(key) ? BaseRowOf(group, key) : kNoRow;
    return row == kNoRow && has_own_rows ? index.Find(group, key, RowState::kOwn) : row;
  }

  // Copies `row`, or for kNoRow draws the key's row from the pool.
  IN_KERNEL void Read(const Group& group, const ColumnView& column, int64_t key, Row row,
                      char* out) const {
    if (zeros_out_of_range && (key < least_key || key >= declared_rows)) {
      return group.ForLanes([&](int lane) {
        for (size_t i = lane; i < column.row_bytes; i += kLanes) out[i] = 0;
      });
    }
    if (row != kNoRow) return CopyRow(group, out, column.Cell(row), column.row_bytes);
    const PoolWalk walk(column.pool_bits, geometry.PoolRow(shard, key, fresh_ids, width));
    if (type == ValueType::kFloat32) return Draw<Vector<uint32_t, 1>>(group, column, walk, out);
    Draw<Vector<uint16_t, 1>>(group, column, walk, out);
  }

  // `change` is 1 or -1.
  IN_KERNEL void Count(int64_t key, RowState level, int change) const {
    if (level == RowState::kBase) return AtomicAdd(&counters->base_rows, change);
    AtomicAdd(&counters->own_rows, change);
    if (wide || !IsDeclared(key)) AtomicAdd(&counters->undeclared_rows, change);
  }

 private:
  template <typename Element>
  IN_KERNEL void Draw(const Group& group, const ColumnView& column, const PoolWalk& walk,
                      char* out) const {
    const auto* samples = reinterpret_cast<const Element*>(column.pool);
    group.ForLanes([&](int lane) {
      for (size_t i = lane; i < width; i += kLanes) {
        reinterpret_cast<Element*>(out)[i] = samples[walk.SampleAt(i)];
      }
    });
  }
};

// The rows of a launch: a list, or without one those from `first` on.
struct RowList {
  const Row* rows;
  Row first;

  IN_KERNEL Row operator[](size_t i) const { return rows ? rows[i] : first + static_cast<Row>(i); }
};

// The input of a one-bit sort, which then lists the selected items first, in their order.
struct Selection {
  uint32_t* ranks;
  Counters* counters;

  IN_KERNEL void Set(size_t i, bool selected) const {
    ranks[i] = !selected;
    if (selected) AtomicAdd(&counters->last_selected, 1);
  }
};

}  // namespace tfra_compat::gpu

#endif  // GPU_KERNELS_TABLE_VIEW_H_
