// Counted, zeroed, cache-aligned memory. Large blocks come straight from the kernel (see pages.h),
// so untouched pages cost nothing and freed ones go back at once.

#ifndef KERNELS_TABLE_MEMORY_H_
#define KERNELS_TABLE_MEMORY_H_

#include <atomic>
#include <cstddef>
#include <cstring>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

namespace tfra_compat {

size_t PhysicalMemoryBytes();

class MemoryBudget {
 public:
  explicit MemoryBudget(size_t limit) : limit_(limit) {}
  size_t used() const { return used_.load(std::memory_order_relaxed); }

 private:
  friend class Block;
  const size_t limit_;
  std::atomic<size_t> used_{0};
};

class Block {
 public:
  Block() = default;
  // Throws kResourceExhausted. `budget` must outlive the block.
  Block(MemoryBudget* budget, size_t bytes);
  Block(Block&& other) noexcept { Swap(other); }
  Block& operator=(Block other) noexcept {
    Swap(other);
    return *this;
  }
  ~Block();

  char* data() const { return data_; }
  // Keeps the first `bytes`, which may move, and gives back the rest if it can.
  void Shrink(size_t bytes) noexcept;

 private:
  void Swap(Block& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    std::swap(budget_, other.budget_);
  }

  char* data_ = nullptr;
  size_t bytes_ = 0;
  MemoryBudget* budget_ = nullptr;
};

// Has the kernel zero the pages of blocks on a thread of its own, while another fills them.
// That is most of the work of a large load. It changes no byte, and failing costs only time.
class Prefaulter {
 public:
  using Spans = std::vector<std::pair<char*, size_t>>;

  explicit Prefaulter(Spans spans) noexcept;
  ~Prefaulter();

 private:
  std::atomic<bool> stop_{false};
  std::thread thread_;
};

inline void PrefetchLine(const void* address) {
  __builtin_prefetch(address);
  // GCC takes a function that only prefetches to have no effect, and deletes the calls to it.
  asm volatile("");
}

// A call to memcpy costs more than copying a short row.
inline void CopyRow(char* __restrict to, const char* __restrict from, size_t bytes) {
  if (bytes % 16 != 0 || bytes > 256) return (void)std::memcpy(to, from, bytes);
  for (size_t at = 0; at < bytes; at += 16) {
    std::memcpy(to + at, from + at, 16);
    asm volatile("");  // Or GCC turns the loop back into that call.
  }
}

// Starts loading the first cache lines of a row. The hardware follows on from there.
inline void Prefetch(const char* row, size_t bytes) {
  const size_t ahead = bytes < 256 ? bytes : 256;
  for (size_t at = 0; at < ahead; at += 64) PrefetchLine(row + at);
}

// Reads `bytes` into the cache, if so many `reads` would fetch a good part of them in random order,
// which is slower. Prefetches in place of these loads gained nothing.
inline void ExpectRandomReads(std::string_view bytes, size_t reads) {
  if (reads * 4 * 64 < bytes.size()) return;
  const volatile char* data = bytes.data();
  for (size_t at = 0; at < bytes.size(); at += 64) static_cast<void>(+data[at]);
}

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_MEMORY_H_
