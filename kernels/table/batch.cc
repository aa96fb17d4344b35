#include "kernels/table/batch.h"

#include <exception>
#include <mutex>
#include <vector>

#include "kernels/table/key_index.h"
#include "kernels/table/row_kernels.h"

namespace tfra_compat {

Batch::Batch(Keys keys, int64_t base_rows, bool will_merge) {
  if (keys.size >= kEndOfChain) {
    Fail(ErrorCode::kInvalidArgument, "a batch holds fewer than 2^32 ids, not ", keys.size);
  }
  entries_.reset(new Entry[keys.size]);
  if (will_merge) next_.reset(new uint32_t[keys.size]);
  const std::unique_ptr<uint8_t[]> segments(new uint8_t[keys.size]);
  std::array<uint32_t, kSegments> counts{};
  for (size_t i = 0; i < keys.size; ++i) {
    const size_t segment = SegmentOf(FloorMod(keys.data[i], base_rows));
    segments[i] = segment;
    ++counts[segment];
  }
  Entry* start = entries_.get();
  for (size_t segment = 0; segment < kSegments; start += counts[segment++]) {
    ranges_[segment] = {start, start};
  }
  for (uint32_t i = 0; i < keys.size; ++i) *ranges_[segments[i]].last++ = {keys.data[i], i, kNoRow};
}

void Batch::MergeDuplicates(size_t segment) {
  Range& range = ranges_[segment];
  if (range.size() == 0) return;
  // At most a quarter full, so that nearly every probe ends at its first slot.
  const int bits = 66 - __builtin_clzll(range.size());
  const size_t mask = (size_t{1} << bits) - 1;
  // A slot holds how far from the end its merged entry is, or 0.
  std::vector<uint32_t> slots(mask + 1);
  // Walking backwards leaves each chain in ascending order, which is how TensorFlow sums.
  Entry* merged = range.last;
  for (Entry* at = range.last; at != range.first;) {
    const Entry entry = *--at;
    size_t slot = Mix(entry.key) >> (64 - bits);
    while (slots[slot] != 0 && (range.last - slots[slot])->key != entry.key) {
      slot = (slot + 1) & mask;
    }
    if (slots[slot] == 0) {
      *--merged = entry;
      slots[slot] = range.last - merged;
      next_[entry.position] = kEndOfChain;
    } else {
      Entry& head = *(range.last - slots[slot]);
      next_[entry.position] = head.position;
      head.position = entry.position;
    }
  }
  range.first = merged;
}

void RunTasks(const ParallelFor& parallel, size_t tasks, size_t bytes,
              const std::function<void(size_t)>& task) {
  constexpr size_t kParallelFrom = 1 << 20;
  if (!parallel || tasks < 2 || bytes < kParallelFrom) {
    for (size_t i = 0; i < tasks; ++i) task(i);
    return;
  }
  std::mutex mutex;
  std::exception_ptr failure;
  parallel(tasks, [&](size_t i) {
    try {
      task(i);
    } catch (...) {
      const std::lock_guard<std::mutex> lock(mutex);
      if (!failure) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tfra_compat
