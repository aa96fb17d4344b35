// Reads a MemoryTable that holds just its declared rows in their order, while it goes on training.

#include <cstring>

#include "kernels/table/memory_table.h"

namespace tfra_compat {

class MemoryTable::HeldRows final : public DeclaredRows {
 public:
  explicit HeldRows(const MemoryTable& table)
      : table_(table),
        removal_(table.removal_),
        writes_ended_(table.writes_ended_),
        stats_(table.Stats()) {}

  // An id with base data has no own row as well, so the counts tell. Once every id has a row, it
  // keeps that row for as long as removal_ is held, unless a policy may evict it.
  bool AreAll() const {
    const bool has_initial_rows = table_.dense_start_ && !table_.has_base_data_;
    return !table_.spec_.wide && !has_initial_rows && stats_.undeclared_rows == 0 &&
           (stats_.base_rows == 0 || table_.has_base_data_) &&
           stats_.own_rows + stats_.base_rows == static_cast<size_t>(table_.rows_) &&
           (stats_.own_rows == 0 || !table_.spec_.policy.RanksRows());
  }

  size_t own_rows() const override { return stats_.own_rows; }

  std::vector<int64_t> OwnAmong(int64_t first, int64_t count) const override {
    const Locks locks(table_);
    std::vector<int64_t> keys;
    for (int64_t key = first; key < first + count; ++key) {
      if (table_.segments_[SegmentOf(key)].own.Find(key) != kNoRow) keys.push_back(key);
    }
    return keys;
  }

  void Read(const std::vector<ColumnId>& ids, int64_t first, int64_t count,
            const std::vector<char*>& out) const override {
    const Locks locks(table_);
    const std::vector<Row> rows = table_.dense_start_ ? std::vector<Row>() : RowsOf(first, count);
    const size_t bytes = table_.row_bytes_;
    for (size_t c = 0; c < ids.size(); ++c) {
      const Column& column = table_.Initialized(ids[c]);
      const bool decays = column.cells.stamps();
      if (rows.empty() && !decays && !column.cells.is_packed()) {
        std::memcpy(out[c], column.cells.At(*table_.dense_start_ + first), count * bytes);
        continue;
      }
      for (int64_t i = 0, key = first; i < count; ++i, ++key) {
        const Row row = rows.empty() ? *table_.dense_start_ + key : rows[i];
        if (decays) {
          table_.Read(column, SegmentOf(key), key, row, out[c] + i * bytes);
        } else {
          CopyRow(out[c] + i * bytes, column.cells.At(row), bytes);
        }
      }
    }
  }

  bool MeetsWrites() override {
    return table_.was_written_while_held_ |= table_.writes_begun_ != writes_ended_;
  }

  std::vector<Pool> Pools(const std::vector<ColumnId>& ids) const override {
    std::vector<const Column*> columns;
    for (const ColumnId id : ids) columns.push_back(&table_.Initialized(id));
    return table_.CurrentPools(columns);
  }

 private:
  struct Locks {
    explicit Locks(const MemoryTable& table) : structure(table.structure_) {
      for (size_t s = 0; s < kSegments; ++s)
        segments[s] = std::shared_lock(table.segments_[s].mutex);
    }
    std::shared_lock<SharedMutex> structure;
    std::array<std::shared_lock<SharedMutex>, kSegments> segments;
  };

  std::vector<Row> RowsOf(int64_t first, int64_t count) const {
    constexpr int64_t kLookAhead = 16;
    std::vector<Row> rows;
    for (int64_t key = first; key < first + count; ++key) {
      const Segment& later = table_.segments_[SegmentOf(key + kLookAhead)];
      (stats_.own_rows > stats_.base_rows ? later.own : later.base).Prefetch(key + kLookAhead);
      rows.push_back(table_.WritableRowOf(table_.segments_[SegmentOf(key)], key));
      if (rows.back() == kNoRow) Fail(ErrorCode::kInternal, "it has lost the row of id ", key);
    }
    return rows;
  }

  const MemoryTable& table_;
  const std::lock_guard<std::mutex> removal_;
  const uint64_t writes_ended_;
  const ShardStats stats_;
};

std::unique_ptr<DeclaredRows> MemoryTable::HoldDeclaredRows() const {
  auto held = std::make_unique<HeldRows>(*this);
  return held->AreAll() ? std::move(held) : nullptr;
}

}  // namespace tfra_compat
