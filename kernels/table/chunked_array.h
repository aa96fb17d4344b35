// An array that grows without moving its items.
//
// Chunk sizes double every fourth chunk, so at most a fifth of the array is spare, and a fixed
// directory covers every row number. Growing is safe while other threads use existing items.

#ifndef KERNELS_TABLE_CHUNKED_ARRAY_H_
#define KERNELS_TABLE_CHUNKED_ARRAY_H_

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/table/memory.h"

namespace tfra_compat {

using Row = uint32_t;
constexpr Row kNoRow = UINT32_MAX;

class ChunkedArray {
 public:
  ChunkedArray(MemoryBudget* budget, size_t item_bytes)
      : budget_(budget), item_bytes_(item_bytes) {}

  char* At(Row row) const {
    const uint64_t position = uint64_t{row} + (4 << kFirstChunkBits);
    const int size_bits = 61 - __builtin_clzll(position);
    const size_t chunk = (size_bits - kFirstChunkBits) * 4 + ((position >> size_bits) & 3);
    return starts_[chunk] + (position & ((uint64_t{1} << size_bits) - 1)) * item_bytes_;
  }

  template <typename T>
  T& As(Row row) const {
    return *reinterpret_cast<T*>(At(row));
  }

  // How many items lie one after another from `row` on.
  static size_t AdjacentFrom(Row row) {
    const uint64_t position = uint64_t{row} + (4 << kFirstChunkBits);
    const uint64_t size = uint64_t{1} << (61 - __builtin_clzll(position));
    return size - (position & (size - 1));
  }

  // New items are zero.
  void Reserve(size_t items) {
    while (capacity_ < items) {
      blocks_[chunks_] = Block(budget_, ItemsIn(chunks_) * item_bytes_);
      starts_[chunks_] = blocks_[chunks_].data();
      capacity_ += ItemsIn(chunks_++);
    }
  }

  // Frees the chunks that the first `items` do not need.
  void Trim(size_t items) noexcept {
    while (chunks_ > 0 && capacity_ - ItemsIn(chunks_ - 1) >= items) {
      capacity_ -= ItemsIn(--chunks_);
      blocks_[chunks_] = Block();
    }
  }

  // The memory of the first `items`, which must be reserved.
  Prefaulter::Spans SpansOf(size_t items) const {
    Prefaulter::Spans spans;
    for (size_t chunk = 0; items > 0; ++chunk) {
      const size_t count = std::min(items, ItemsIn(chunk));
      spans.emplace_back(starts_[chunk], count * item_bytes_);
      items -= count;
    }
    return spans;
  }

 private:
  static constexpr int kFirstChunkBits = 4;
  static constexpr size_t kMaxChunks = (31 - kFirstChunkBits) * 4;

  static size_t ItemsIn(size_t chunk) { return size_t{1} << (kFirstChunkBits + chunk / 4); }

  MemoryBudget* budget_;
  size_t item_bytes_;
  std::array<char*, kMaxChunks> starts_{};  // Apart from blocks_, to span few cache lines.
  std::array<Block, kMaxChunks> blocks_;
  size_t chunks_ = 0;
  size_t capacity_ = 0;
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_CHUNKED_ARRAY_H_
