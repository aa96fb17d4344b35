// All that differs between the headers of TensorFlow's versions. The newer ones do not say which
// version they are, so the compiler finds out what they offer.

#ifndef KERNELS_OPS_TENSORFLOW_VERSIONS_H_
#define KERNELS_OPS_TENSORFLOW_VERSIONS_H_

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace tfra_compat {

template <typename File, typename = void>
inline constexpr bool kReadsIntoSpan = false;
template <typename File>
inline constexpr bool kReadsIntoSpan<
    File, std::void_t<decltype(std::declval<const File&>().Read(
              uint64_t{}, std::declval<absl::string_view&>(), absl::Span<char>()))>> = true;

// RandomAccessFile::Read. `result` need not point into `scratch`.
template <typename File>
absl::Status ReadAt(const File& file, uint64_t offset, size_t bytes, absl::string_view* result,
                    char* scratch) {
  if constexpr (kReadsIntoSpan<File>) {
    return file.Read(offset, *result, absl::MakeSpan(scratch, bytes));
  } else {
    return file.Read(offset, bytes, result, scratch);
  }
}

template <typename Schedule, typename = void>
inline constexpr bool kHasAdaptive = false;
template <typename Schedule>
inline constexpr bool kHasAdaptive<Schedule, std::void_t<decltype(Schedule::Adaptive(0))>> = true;

// For ThreadPool::ParallelFor.
template <typename Pool, typename Schedule = typename Pool::SchedulingParams>
Schedule AdaptiveSchedule(int64_t cycles_per_task) {
  if constexpr (kHasAdaptive<Schedule>) {
    return Schedule::Adaptive(cycles_per_task);
  } else {
    return Schedule(Pool::SchedulingStrategy::kAdaptive, cycles_per_task, {});
  }
}

}  // namespace tfra_compat

#endif  // KERNELS_OPS_TENSORFLOW_VERSIONS_H_
