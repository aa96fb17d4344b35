#include "kernels/table/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "kernels/table/error.h"
#include "kernels/table/pages.h"

namespace tfra_compat {
namespace {

constexpr size_t kCacheLine = 64;

size_t RoundUp(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

char* Allocate(size_t bytes) {
  if (bytes >= PageSize()) return TakePages(bytes);
  void* data = std::aligned_alloc(kCacheLine, bytes);
  return data ? static_cast<char*>(std::memset(data, 0, bytes)) : nullptr;
}

}  // namespace

size_t PhysicalMemoryBytes() { return sysconf(_SC_PHYS_PAGES) * PageSize(); }

Block::Block(MemoryBudget* budget, size_t bytes) : budget_(budget) {
  bytes_ = RoundUp(bytes, kCacheLine);
  if (bytes_ >= PageSize()) bytes_ = RoundUp(bytes_, PageSize());
  const size_t held = budget->used_.fetch_add(bytes_);
  if (held + bytes_ <= budget->limit_) data_ = Allocate(bytes_);
  if (data_ == nullptr) {
    budget->used_ -= bytes_;
    Fail(ErrorCode::kResourceExhausted, "out of memory: could not add ", bytes_, " bytes to the ",
         held, " that it holds");
  }
}

Block::~Block() {
  if (data_ == nullptr) return;
  budget_->used_ -= bytes_;
  if (bytes_ >= PageSize()) {
    ReturnPages(data_, bytes_);
  } else {
    std::free(data_);
  }
}

void Block::Shrink(size_t bytes) noexcept {
  const size_t in_pages = RoundUp(bytes, PageSize());
  if (in_pages >= kHugePage) {
    if (in_pages >= bytes_ || !ReturnLastPages(data_ + in_pages, bytes_ - in_pages)) return;
    budget_->used_ -= std::exchange(bytes_, in_pages) - in_pages;
    return;
  }
  try {
    Block smaller(budget_, bytes);
    std::memcpy(smaller.data_, data_, bytes);
    Swap(smaller);
  } catch (const std::exception&) {
    // The rest is only wasted.
  }
}

Prefaulter::Prefaulter([[maybe_unused]] Spans spans) noexcept {
#ifdef MADV_POPULATE_WRITE
  const auto is_small = [](const auto& span) { return span.second < kHugePage; };
  spans.erase(std::remove_if(spans.begin(), spans.end(), is_small), spans.end());
  if (spans.empty()) return;
  try {
    thread_ = std::thread([this, spans = std::move(spans)] {
      for (const auto& [start, bytes] : spans) {
        // In steps, because other threads cannot map memory during one. From the end, because a
        // filler that had caught up would zero every page a second time, side by side with this.
        for (size_t page = bytes / kHugePage; page-- > 0 && !stop_;) {
          if (madvise(start + page * kHugePage, kHugePage, MADV_POPULATE_WRITE) != 0) return;
        }
      }
    });
  } catch (const std::exception&) {
  }
#endif
}

Prefaulter::~Prefaulter() {
  stop_ = true;
  if (thread_.joinable()) thread_.join();
}

}  // namespace tfra_compat
