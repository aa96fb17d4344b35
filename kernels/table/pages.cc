#include "kernels/table/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <new>
#include <set>
#include <utility>

namespace tfra_compat {
namespace {

size_t IntoHugePage(const char* address) {
  return reinterpret_cast<uintptr_t>(address) % kHugePage;
}

// Starts on a huge page.
char* Map(size_t bytes) {
  void* mapped =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  char* start = static_cast<char*>(mapped);
  const size_t lead = (kHugePage - IntoHugePage(start)) % kHugePage;
  if (lead > 0) munmap(start, lead);
  munmap(start + lead + bytes, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(start + lead, bytes, MADV_HUGEPAGE);
#endif
  return start + lead;
}

// The unused parts of shared huge pages. They hold zeros. A block gets the smallest that fits.
class Gaps {
 public:
  static Gaps& OfProcess() {
    static Gaps* const gaps = new Gaps;  // Tables may outlive static objects.
    return *gaps;
  }

  char* Take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto fit = by_size_.lower_bound({bytes, nullptr});
    const auto [size, start] = fit != by_size_.end() ? *fit : Gap{kHugePage, Map(kHugePage)};
    if (start == nullptr) return nullptr;
    Forget(start);
    if (size > bytes) Note(start + bytes, size - bytes);
    return start;
  }

  void Return(char* start, size_t bytes) {
    std::memset(start, 0, bytes);
    const std::lock_guard lock(mutex_);
    if (IntoHugePage(start + bytes) != 0) bytes += Forget(start + bytes);
    if (auto at = by_start_.lower_bound(start);
        IntoHugePage(start) != 0 && at != by_start_.begin()) {
      if (const auto [before, size] = *--at; before + size == start) {
        bytes += Forget(start = before);
      }
    }
    if (bytes == kHugePage) {
      munmap(start, bytes);
    } else {
      Note(start, bytes);
    }
  }

 private:
  using Gap = std::pair<size_t, char*>;

  void Note(char* start, size_t bytes) {
    try {
      by_start_.emplace(start, bytes);
      by_size_.emplace(bytes, start);
    } catch (const std::bad_alloc&) {
      // The gap is only wasted.
    }
  }

  // The size of the gap that started there, or 0.
  size_t Forget(char* start) {
    const auto gap = by_start_.extract(start);
    if (!gap) return 0;
    by_size_.erase({gap.mapped(), start});
    return gap.mapped();
  }

  std::mutex mutex_;
  std::map<char*, size_t> by_start_;
  std::set<Gap> by_size_;
};

bool IsShared(size_t bytes) { return bytes < kHugePage; }

}  // namespace

size_t PageSize() {
  static const size_t size = sysconf(_SC_PAGESIZE);
  return size;
}

char* TakePages(size_t bytes) noexcept {
  try {
    return IsShared(bytes) ? Gaps::OfProcess().Take(bytes) : Map(bytes);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

void ReturnPages(char* start, size_t bytes) noexcept {
  if (IsShared(bytes)) {
    Gaps::OfProcess().Return(start, bytes);
  } else {
    munmap(start, bytes);
  }
}

bool ReturnLastPages(char* start, size_t bytes) noexcept { return munmap(start, bytes) == 0; }

}  // namespace tfra_compat
