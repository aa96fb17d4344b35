// All that the table asks of CUDA. backend_cuda.cu implements it, and tests/backend_host.cc does so
// on host threads. The same object files of the table link with either.

#ifndef GPU_BACKEND_H_
#define GPU_BACKEND_H_

#include <cstddef>
#include <cstdint>

namespace tfra_compat::gpu::backend {

using Stream = void*;

struct [[nodiscard]] Result {
  const char* error = nullptr;  // Static text, or null for success.
};

// The type of the TensorFlow devices that can run these kernels.
extern const char kDeviceType[];

// Values of cudaError_t, which backend_cuda.cu checks against CUDA's header.
enum Status : int {
  kSuccess = 0,
  kMemoryAllocation = 2,
  kStubLibrary = 34,
  kInsufficientDriver = 35,
  kCallRequiresNewerDriver = 36,
  kDevicesUnavailable = 46,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kJitCompilerNotFound = 221,
  kUnsupportedPtxVersion = 222,
  kJitCompilationDisabled = 223,
  kSystemDriverMismatch = 803,
  kCompatNotSupportedOnDevice = 804,
};

// What opening a device and loading the kernels has shown. What was not reached stays 0.
struct Opening {
  Status status = kSuccess;  // Of the first call that failed.
  const char* error = "";
  int driver_cuda = 0, library_cuda = 0;     // 12.4 is 12040.
  int capability = 0, least_capability = 0;  // 7.5 is 75.
  int devices = 0;
  bool shares_addresses = false;
};

Opening Open(int device);

// For the calls that follow on this thread.
Result UseDevice(int device);

enum class Place { kDevice, kPinnedHost };

// Kernels can use memory of either place. Running out is no error, and gives null.
Result Allocate(Place place, size_t bytes, void** memory);
Result Free(Place place, void* memory);

// These only enqueue work.
Result Copy(Stream stream, void* to, const void* from, size_t bytes);
Result Fill(Stream stream, void* memory, uint8_t byte, size_t bytes);
// Runs `kernel` on the items 0 to `items` - 1, of which there is at least one.
template <typename Kernel>
Result Launch(Stream stream, size_t items, const Kernel& kernel);

// A stable sort of pairs, by the low `bits` of their keys.
struct SortJob {
  const uint32_t *keys, *values;
  uint32_t *sorted_keys, *sorted_values;
  size_t count;
  int bits;
};

// Enough for any job of up to `count` pairs.
Result SortScratchBytes(size_t count, size_t* bytes);
Result Sort(Stream stream, const SortJob& job, void* scratch, size_t scratch_bytes);

// For programs that have no stream of their own. It does not wait for the default stream.
Result NewStream(Stream* stream);
Result WaitForStream(Stream stream);
Result WaitForDevice();

}  // namespace tfra_compat::gpu::backend

#endif  // GPU_BACKEND_H_
