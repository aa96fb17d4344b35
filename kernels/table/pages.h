// Zeroed pages from the kernel, huge ones wherever it has them.
//
// Rows are read in random order, so without huge pages most reads would also miss the TLB. A model
// of many tables has few blocks that fill one, so smaller blocks share them, across all tables. A
// huge page goes back to the kernel when its last block does.

#ifndef KERNELS_TABLE_PAGES_H_
#define KERNELS_TABLE_PAGES_H_

#include <cstddef>

namespace tfra_compat {

constexpr size_t kHugePage = 2 << 20;

size_t PageSize();

// `bytes` is a multiple of PageSize(). Null if there is no memory.
char* TakePages(size_t bytes) noexcept;
void ReturnPages(char* start, size_t bytes) noexcept;
// The end of what TakePages gave, of which at least kHugePage stays. Returns whether it went back.
bool ReturnLastPages(char* start, size_t bytes) noexcept;

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_PAGES_H_
