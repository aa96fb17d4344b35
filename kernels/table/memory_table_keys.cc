// What a program asks of a MemoryTable directly, beyond rows by key.

#include <unordered_map>

#include "kernels/table/memory_table.h"

namespace tfra_compat {

void MemoryTable::Contains(Keys keys, bool* found) const {
  const std::shared_lock structure(structure_);
  const Batch batch(keys, rows_);
  for (size_t s = 0; s < kSegments; ++s) {
    const std::shared_lock lock(segments_[s].mutex);
    for (const Batch::Entry& entry : batch.segment(s)) {
      found[entry.position] = segments_[s].own.Find(entry.key) != kNoRow;
    }
  }
}

void MemoryTable::LevelsOf(ColumnId id, Keys keys, Level* levels) const {
  const std::shared_lock structure(structure_);
  const Column& column = Initialized(id);
  std::string data(row_bytes_, '\0'), initial = data;
  for (const int64_t key : keys) {
    const size_t s = SegmentOfKey(key);
    const std::shared_lock lock(segments_[s].mutex);
    Read(column, s, key, has_base_data_ ? BaseRowOf(segments_[s], key) : kNoRow, data.data());
    Read(column, s, key, kNoRow, initial.data());
    const bool own = segments_[s].own.Find(key) != kNoRow;
    *levels++ = own ? Level::kOwn : data != initial ? Level::kBase : Level::kInitial;
  }
}

// The tags are row numbers. Reading rows in their order is several times as fast as in the order of
// the index, which is then searched only for the few that were picked.
std::vector<int64_t> MemoryTable::PickRows(ColumnId id, RowPicker& picker,
                                           const ParallelFor& parallel) const {
  std::shared_lock structure(structure_);
  const Column& column = Initialized(id);
  // Cells that owe decay are not current, and under a policy a row may go to another key.
  if (column.cells.stamps() || enforcer_) {
    structure.unlock();
    return Storage::PickRows(id, picker, parallel);
  }
  const auto lock_segments = [this] {
    std::array<std::shared_lock<SharedMutex>, kSegments> locks;
    for (size_t s = 0; s < kSegments; ++s) locks[s] = std::shared_lock(segments_[s].mutex);
    return locks;
  };

  size_t end = 0;
  std::vector<bool> is_own;  // Empty if all below `end` are.
  {
    const auto locks = lock_segments();
    size_t own_rows = 0;
    for (const Segment& segment : segments_) own_rows += segment.own.size();
    {
      const std::lock_guard allocation(allocation_);
      end = rows_issued_;
    }
    if (own_rows < end) {
      is_own.resize(end);
      for (const Segment& segment : segments_) {
        segment.own.ForEach([&](int64_t, Row row) { is_own[row] = true; });
      }
    }
  }

  const size_t share = end / RowPicker::kStreams + 1;
  RunTasks(parallel, RowPicker::kStreams, end * row_bytes_, [&](size_t stream) {
    constexpr size_t kRun = 512;  // Updates wait for one run at a time.
    int64_t tags[kRun];
    const char* cells[kRun];
    const size_t last = std::min((stream + 1) * share, end);
    for (size_t row = stream * share; row < last;) {
      size_t count = 0;
      for (; row < last && count < kRun; ++row) {
        if (!is_own.empty() && !is_own[row]) continue;
        tags[count] = row;
        cells[count++] = column.cells.At(row);
      }
      const auto locks = lock_segments();
      picker.Show(stream, {tags, count}, cells);
    }
  });

  std::vector<int64_t> picked = picker.Pick();
  std::vector<bool> is_picked(end);
  std::unordered_map<Row, int64_t> keys;
  for (const int64_t row : picked) is_picked[row] = true, keys[row] = 0;
  RunTasks(parallel, kSegments, end * sizeof(KeyIndex::Bucket), [&](size_t s) {
    const std::shared_lock lock(segments_[s].mutex);
    segments_[s].own.ForEach([&](int64_t key, Row row) {
      if (row < end && is_picked[row]) keys.at(row) = key;
    });
  });
  for (int64_t& tag : picked) tag = keys.at(tag);
  return picked;
}

}  // namespace tfra_compat
