// Goes through the records of pages in the order that Redis keeps them in, while others write.

#ifndef KERNELS_REDIS_PAGE_SCAN_H_
#define KERNELS_REDIS_PAGE_SCAN_H_

#include <functional>
#include <vector>

#include "kernels/redis/generation.h"

namespace tfra_compat::redis {

struct PageScan {
  static constexpr int64_t kAll = INT64_MAX;

  int page;
  int64_t rows = kAll;  // Otherwise about so many, from `position` on and round the end.
  uint64_t position = 0;
};

using RecordVisitor = std::function<void(int page, int64_t key, std::string_view record)>;

// With kAll, it visits each row that is there throughout. It may visit a row twice, and takes a
// page that is gone for an empty one. Leaves each position where it stopped.
void ScanPages(const Generation& generation, std::vector<PageScan>& scans,
               const RecordVisitor& visit);

// In and below the roots [first, end), sorted. It has every key that is there throughout. Throws
// Stale.
std::vector<int64_t> KeysIn(const Generation& generation, int first, int end);

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_PAGE_SCAN_H_
