// Streams the rows of a MemoryTable while it goes on training.

#include <algorithm>
#include <utility>

#include "kernels/table/memory_table_policy.h"

namespace tfra_compat {

class MemoryTable::Scanner {
 public:
  enum class Mode { kAll, kAllAndTrack, kChanged };

  Scanner(const MemoryTable& table, Mode mode, const std::vector<ColumnId>& ids,
          size_t rows_per_chunk, const ChunkVisitor& visit)
      : table_(table), mode_(mode), capacity_(std::max<size_t>(rows_per_chunk, 1)), visit_(visit) {
    for (const ColumnId id : ids) {
      columns_.push_back(&table.Initialized(id));
      buffers_.emplace_back(new char[capacity_ * table.row_bytes_]);
    }
    if (table.spec_.policy.RanksRows()) ranked_.emplace(table, columns_, mode == Mode::kChanged);
  }

  // Needs removal_.
  Changes Run() {
    Changes rest;
    rest.base.unchanged_rows =
        table_.dense_start_ ? VisitBaseRun(table_.has_base_data_ ? Level::kBase : Level::kInitial)
                            : VisitIndexed(Level::kBase, &Segment::base);
    if (mode_ == Mode::kChanged) rest.base.removed = table_.changes_->removed_base;
    if (ranked_) {
      rest.own = ranked_->Run(capacity_, visit_);
    } else {
      rest.own.unchanged_rows = VisitIndexed(Level::kOwn, &Segment::own);
      if (mode_ == Mode::kChanged) rest.own.removed = table_.changes_->removed_own;
    }
    rest.pools = table_.CurrentPools(columns_);
    return rest;
  }

 private:
  static constexpr size_t kLeastWindow = 1 << 10;

  bool Skips(Row row) const {
    return mode_ == Mode::kChanged && !table_.changes_->written.As<bool>(row);
  }

  // These three return how many rows they skipped.
  size_t VisitBaseRun(Level level) {
    size_t skipped = 0;
    const Row start = *table_.dense_start_;
    VisitRows(level, start, table_.rows_, [&](size_t i) -> std::optional<int64_t> {
      if (!Skips(start + i)) return i;
      ++skipped;
      return std::nullopt;
    });
    Flush(level);
    return skipped;
  }

  // In the order of rows. That reads memory in sequence, and makes a table that was just restored
  // save the same bytes again, so that Estimator's save over that checkpoint cannot tear it.
  size_t VisitIndexed(Level level, KeyIndex Segment::* index) {
    std::unique_lock allocation(table_.allocation_);
    const size_t issued = table_.rows_issued_;
    allocation.unlock();
    size_t skipped = VisitIndexedAmong(level, index, 0, issued);
    if (level != Level::kOwn) skipped += VisitIndexedAmong(level, index, table_.run_start_, kNoRow);
    Flush(level);
    return skipped;
  }

  size_t VisitIndexedAmong(Level level, KeyIndex Segment::* index, size_t begin, size_t end) {
    const size_t rows = end - begin;
    // The keys of a window take 8 bytes a row, and each window a pass over the index.
    const size_t window = std::min(rows, std::max<size_t>(rows / 4 + 1, kLeastWindow));
    const std::unique_ptr<int64_t[]> keys(new int64_t[window]);
    size_t skipped = 0;
    for (size_t first = begin; first < end; first += window) {
      std::vector<bool> present(std::min(window, end - first));
      bool any = false;
      for (const Segment& segment : table_.segments_) {
        const std::shared_lock structure(table_.structure_);
        const std::shared_lock lock(segment.mutex);
        (segment.*index).ForEach([&](int64_t key, Row row) {
          if (row - first >= present.size()) return;
          if (Skips(row)) {
            ++skipped;
          } else {
            keys[row - first] = key;
            present[row - first] = any = true;
          }
        });
      }
      if (!any) continue;
      VisitRows(level, first, present.size(),
                [&](size_t i) { return present[i] ? std::optional(keys[i]) : std::nullopt; });
    }
    return skipped;
  }

  // Copies row `first + i` wherever `key_at(i)` gives a key. Updates wait for one chunk at a time.
  template <typename KeyAt>
  void VisitRows(Level level, Row first, size_t count, KeyAt&& key_at) {
    for (size_t i = 0; i < count;) {
      if (keys_.size() == capacity_) Flush(level);
      const size_t end = std::min(i + capacity_, count);
      const std::shared_lock structure(table_.structure_);
      std::array<std::shared_lock<SharedMutex>, kSegments> locks;
      for (size_t s = 0; s < kSegments; ++s) locks[s] = std::shared_lock(table_.segments_[s].mutex);
      for (; i < end && keys_.size() < capacity_; ++i) {
        if (const std::optional<int64_t> key = key_at(i)) Append(*key, first + i);
      }
    }
  }

  void Append(int64_t key, Row row) {
    const size_t segment = table_.SegmentOfKey(key);
    const size_t offset = keys_.size() * table_.row_bytes_;
    for (size_t c = 0; c < columns_.size(); ++c) {
      table_.Read(*columns_[c], segment, key, row, buffers_[c].get() + offset);
    }
    keys_.push_back(key);
    // A shared lock is enough: it keeps writers out, and only one scan runs at a time.
    if (mode_ == Mode::kAllAndTrack) table_.changes_->written.As<bool>(row) = false;
  }

  // Called with no lock that training needs: the visitor may be writing to a slow file system.
  void Flush(Level level) {
    if (keys_.empty()) return;
    RowChunk chunk{level, {keys_.data(), keys_.size()}, {}};
    for (const auto& buffer : buffers_) chunk.values.push_back(buffer.get());
    visit_(chunk);
    keys_.clear();
  }

  const MemoryTable& table_;
  const Mode mode_;
  const size_t capacity_;
  const ChunkVisitor& visit_;
  std::vector<const Column*> columns_;
  std::vector<std::unique_ptr<char[]>> buffers_;
  std::vector<int64_t> keys_;
  std::optional<RankedScan> ranked_;
};

std::vector<Pool> MemoryTable::CurrentPools(const std::vector<const Column*>& columns) const {
  const std::shared_lock structure(structure_);
  const std::shared_lock lock(segments_[0].mutex);
  std::vector<Pool> pools;
  for (const Column* column : columns) {
    std::string samples = column->pool.samples();
    const double decay = column->OwedDecay(0, kNoRow);
    if (decay != 1) kernels_.scale(samples.data(), samples.size() / SizeOf(spec_.type), decay);
    pools.emplace_back(spec_.type, std::move(samples));
    if (decay != 1 || column->pool.is_trained()) pools.back().MarkTrained();
  }
  return pools;
}

std::vector<Pool> MemoryTable::Scan(const std::vector<ColumnId>& columns, size_t rows_per_chunk,
                                    const ChunkVisitor& visit) const {
  const std::lock_guard removal(removal_);
  return Scanner(*this, Scanner::Mode::kAll, columns, rows_per_chunk, visit).Run().pools;
}

std::vector<Pool> MemoryTable::ScanAndTrack(const std::vector<ColumnId>& columns,
                                            size_t rows_per_chunk, const ChunkVisitor& visit) {
  const std::lock_guard removal(removal_);
  {
    const std::lock_guard structure(structure_);
    changes_.reset();
    changes_ = std::make_unique<ChangeLog>(&budget_, rows_issued_, run_start_);
  }
  return Scanner(*this, Scanner::Mode::kAllAndTrack, columns, rows_per_chunk, visit).Run().pools;
}

std::optional<Changes> MemoryTable::ScanChanges(const std::vector<ColumnId>& columns,
                                                size_t rows_per_chunk,
                                                const ChunkVisitor& visit) const {
  const std::lock_guard removal(removal_);
  if (!changes_) return std::nullopt;
  Scanner scanner(*this, Scanner::Mode::kChanged, columns, rows_per_chunk, visit);
  // Only now, because eviction can overflow the log until the scanner has taken its copy.
  if (!changes_->complete) return std::nullopt;
  return scanner.Run();
}

}  // namespace tfra_compat
