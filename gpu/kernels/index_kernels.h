// The kernels that find, add and free rows. None of them touches a cell.

#ifndef GPU_KERNELS_INDEX_KERNELS_H_
#define GPU_KERNELS_INDEX_KERNELS_H_

#include "gpu/kernels/table_view.h"

namespace tfra_compat::gpu {

struct Iota : PerThread {
  uint32_t* out;

  IN_KERNEL void operator()(size_t i) const { out[i] = i; }
};

// The row of each key on the base level, or else the one that an update would change.
struct Probe : PerGroup {
  TableView table;
  const int64_t* keys;
  bool base_level;
  Row* rows;
  bool follows_selection = false;  // `rows` is still right, unless some keys were selected.

  IN_KERNEL void operator()(const Group& group, size_t i) const {
    if (follows_selection && table.Selected() == 0) return;
    const int64_t key = keys[i];
    table.CheckKey(group, key, i);
    const Row row = base_level ? table.BaseRowOf(group, key) : table.WritableRowOf(group, key);
    group.Once([&] {
      rows[i] = row;
      // Read first, because a million stores to one word would queue up.
      uint32_t* flag = &table.counters->all_present;
      if (row == kNoRow && AtomicLoad(flag)) AtomicStore(flag, 0u);
    });
  }
};

// Finds the first position of each distinct key, among those that have a row or those that lack
// one. The seats are a hash set of positions, at most half full.
struct Election {
  static constexpr uint32_t kVacant = UINT32_MAX;

  const int64_t* keys;
  const Row* rows;
  bool present;
  uint32_t* seats;
  size_t seat_count;
  int64_t modulus;  // 0 for none.

  IN_KERNEL int64_t KeyAt(size_t i) const { return modulus ? FloorMod(keys[i], modulus) : keys[i]; }
  IN_KERNEL bool Stands(size_t i) const { return (rows[i] != kNoRow) == present; }

  // Claims the seat if it is vacant.
  IN_KERNEL uint32_t* SeatOf(uint32_t i) const {
    const int64_t key = KeyAt(i);
    for (size_t seat = Reduce(HashOf(key), seat_count);;
         seat = seat + 1 == seat_count ? 0 : seat + 1) {
      uint32_t holder = AtomicLoad(seats + seat);
      if (holder == kVacant) holder = CompareAndSwap(seats + seat, kVacant, i);
      if (holder == kVacant || KeyAt(holder) == key) return seats + seat;
    }
  }
};

struct Elect : PerThread {
  Election election;

  IN_KERNEL void operator()(size_t i) const {
    if (election.Stands(i)) AtomicMin(election.SeatOf(i), i);
  }
};

struct SelectElected : PerThread {
  Election election;
  Selection selection;

  IN_KERNEL void operator()(size_t i) const {
    selection.Set(i, election.Stands(i) && *election.SeatOf(i) == i);
  }
};

// Selects the rows from `first` on whose state is `one` or `other`.
struct SelectByState : PerThread {
  TableView table;
  Row first;
  RowState one, other;
  Selection selection;

  IN_KERNEL void operator()(size_t i) const {
    const RowState state = table.states[first + i];
    selection.Set(i, state == one || state == other);
  }
};

// Selects the own rows from `first` on whose keys are now updated in their base rows.
struct SelectSuperseded : PerGroup {
  TableView table;
  Row first;
  Selection selection;

  IN_KERNEL void operator()(const Group& group, size_t i) const {
    const Row row = first + i;
    const bool selected = table.states[row] == RowState::kOwn &&
                          table.WritableRowOf(group, table.index.keys[row]) != row;
    group.Once([&] { selection.Set(i, selected); });
  }
};

// Gives the selected key at `positions[i]` a row: one of `reused` free ones, or else a new number.
// Past the selected ones, it lists kNoRow.
struct AddRows : PerThread {
  TableView table;
  const int64_t* keys;
  const uint32_t* positions;
  RowState level;
  const Row* reusable;
  size_t reused;
  Row* added;

  IN_KERNEL void operator()(size_t i) const {
    added[i] = kNoRow;
    if (i >= table.Selected()) return;
    const Row row = i < reused ? reusable[i] : table.NextRow() + static_cast<Row>(i - reused);
    const int64_t key = keys[positions[i]];
    table.index.keys[row] = key;
    table.states[row] = level;
    table.Count(key, level, 1);
    added[i] = row;
  }
};

// One item, after an AddRows whose number the host has not read. See rows_unread.cc.
struct CountUnreadRows : PerThread {
  TableView table;
  uint32_t offered;
  uint32_t* mailbox;

  IN_KERNEL void operator()(size_t) const {
    table.counters->unread_rows += table.Selected();
    AtomicStore(mailbox, offered - table.counters->unread_rows);
  }
};

struct IndexRows : PerGroup {
  TableView table;
  RowList rows;

  IN_KERNEL void operator()(const Group& group, size_t i) const {
    const Row row = rows[i];
    if (table.IsInUse(row))
      table.index.Insert(group, table.index.keys[row], table.states[row], row);
  }
};

// Takes `rows[positions[i]]` out of the index, and lists it in `freed`.
struct UnindexRows : PerGroup {
  TableView table;
  RowList rows;
  const uint32_t* positions;
  Row* freed;

  IN_KERNEL void operator()(const Group& group, size_t i) const {
    const Row row = rows[positions[i]];
    table.index.Erase(group, table.index.keys[row], table.states[row], row);
    group.Once([&] { freed[i] = row; });
  }
};

struct MarkFreed : PerThread {
  TableView table;
  const Row* freed;

  IN_KERNEL void operator()(size_t i) const {
    const Row row = freed[i];
    table.Count(table.index.keys[row], table.states[row], -1);
    table.states[row] = RowState::kFreed;
  }
};

struct ForgetFreed : PerThread {
  RowState* states;

  IN_KERNEL void operator()(size_t row) const {
    if (states[row] == RowState::kFreed) states[row] = RowState::kUnused;
  }
};

}  // namespace tfra_compat::gpu

#endif  // GPU_KERNELS_INDEX_KERNELS_H_
