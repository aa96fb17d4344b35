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
#include "tensorflow/core/platform/env.h"

// XLA moved in 2.15.
#if __has_include("xla/stream_executor/stream.h")
#include "xla/stream_executor/stream.h"
#else
#include "tensorflow/compiler/xla/stream_executor/stream.h"
#endif

// The headers of 2.19 and 2.20 log integers with this function. Their libraries have it under the
// name that Clang 18 gives it, and GCC asks for another, so the ops bring their own.
#if defined(ABSL_LOG_INTERNAL_LOG_MESSAGE_H_) && ABSL_LTS_RELEASE_VERSION >= 20230802 && \
    ABSL_LTS_RELEASE_VERSION <= 20250127
template absl::log_internal::LogMessage& absl::log_internal::LogMessage::operator<<(const int&);
#endif

namespace tfra_compat {

// Abseil's from 2.13 on. Before that a class of TensorFlow's own, with the same numbers for codes.
using Status = decltype(tensorflow::Env::Default()->FileExists(""));

inline Status ErrorStatus(absl::StatusCode code, absl::string_view message) {
  return Status(static_cast<decltype(Status().code())>(code), message);
}

inline absl::StatusCode CodeOf(const Status& status) {
  return static_cast<absl::StatusCode>(status.code());
}

template <typename AnyStatus>
absl::string_view MessageOf(const AnyStatus& status) {
  if constexpr (std::is_same_v<AnyStatus, absl::Status>) {
    return status.message();
  } else {
    return status.error_message();
  }
}

template <typename Stream, typename = void>
inline constexpr bool kHasHandle = false;
template <typename Stream>
inline constexpr bool kHasHandle<Stream, std::void_t<decltype(&Stream::platform_specific_handle)>> =
    true;

// The cudaStream_t behind a stream of XLA's.
template <typename Stream>
void* NativeStream(Stream& stream) {
  if constexpr (kHasHandle<Stream>) {
    return stream.platform_specific_handle().stream;
  } else {
    return stream.implementation()->GpuStreamHack();
  }
}

template <typename File, typename = void>
inline constexpr bool kReadsIntoSpan = false;
template <typename File>
inline constexpr bool kReadsIntoSpan<
    File, std::void_t<decltype(std::declval<const File&>().Read(
              uint64_t{}, std::declval<absl::string_view&>(), absl::Span<char>()))>> = true;

// RandomAccessFile::Read. `result` need not point into `scratch`.
template <typename File>
Status ReadAt(const File& file, uint64_t offset, size_t bytes, absl::string_view* result,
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
