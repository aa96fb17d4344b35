// The keys of one call, grouped by the segment that holds them.

#ifndef KERNELS_TABLE_BATCH_H_
#define KERNELS_TABLE_BATCH_H_

#include <array>
#include <cstdint>
#include <memory>

#include "kernels/table/geometry.h"
#include "kernels/table/storage.h"

namespace tfra_compat {

constexpr int kSegmentBits = 4;
constexpr size_t kSegments = 1 << kSegmentBits;

// A key shares a segment with its base row, so one lock covers all that it can read.
inline size_t SegmentOf(int64_t base_row) {
  return (static_cast<uint64_t>(base_row) * 0x9FB21C651E98DF25u) >> (64 - kSegmentBits);
}

class Batch {
 public:
  struct Entry {
    int64_t key;
    uint32_t position;  // In the caller's keys.
    uint32_t row;       // For the table to fill in.
  };

  struct Range {
    Entry* first;
    Entry* last;
    Entry* begin() const { return first; }
    Entry* end() const { return last; }
    size_t size() const { return last - first; }
  };

  Batch(Keys keys, int64_t base_rows, bool will_merge = false);

  // In the caller's order.
  Range segment(size_t segment) const { return ranges_[segment]; }

  // Leaves one entry per key, at its first position, and links the later positions in next().
  // Different segments may be merged concurrently.
  void MergeDuplicates(size_t segment);
  const uint32_t* next() const { return next_.get(); }

 private:
  std::unique_ptr<Entry[]> entries_;
  std::unique_ptr<uint32_t[]> next_;
  std::array<Range, kSegments> ranges_;
};

// Runs the tasks on `parallel` if `bytes` of work repay waking other threads, and otherwise on
// this one. Rethrows the first exception, after all of them have ended.
void RunTasks(const ParallelFor& parallel, size_t tasks, size_t bytes,
              const std::function<void(size_t)>& task);

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_BATCH_H_
