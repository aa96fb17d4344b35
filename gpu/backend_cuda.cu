// The backend on CUDA. With the device halves of atomics.h and group.h, it is all the code that
// cannot run without a GPU.

#include <cuda_runtime.h>

#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <type_traits>

#include "gpu/backend.h"
#include "gpu/kernels/all.h"

namespace tfra_compat::gpu::backend {
namespace {

constexpr unsigned kThreadsPerBlock = 256;

template <typename Kernel>
constexpr size_t kThreadsPerItem = std::is_base_of_v<PerGroup, Kernel> ? kLanes : 1;

// The lanes of a group share their item, so they leave together.
template <typename Kernel>
__global__ void __launch_bounds__(kThreadsPerBlock) Run(const Kernel kernel, size_t items) {
  const size_t item =
      (size_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x) / kThreadsPerItem<Kernel>;
  if constexpr (std::is_base_of_v<PerGroup, Kernel>) {
    const Group group;
    if (item < items) kernel(group, item);
  } else {
    if (item < items) kernel(item);
  }
}

Result ResultOf(cudaError_t error) {
  if (error == cudaSuccess) return {};
  // The runtime also keeps the error for this thread, and would report it for the next launch.
  static_cast<void>(cudaGetLastError());
  return {cudaGetErrorString(error)};
}

cudaStream_t StreamOf(Stream stream) { return static_cast<cudaStream_t>(stream); }

static_assert(kSuccess == int{cudaSuccess});
static_assert(kMemoryAllocation == int{cudaErrorMemoryAllocation});
static_assert(kStubLibrary == int{cudaErrorStubLibrary});
static_assert(kInsufficientDriver == int{cudaErrorInsufficientDriver});
static_assert(kCallRequiresNewerDriver == int{cudaErrorCallRequiresNewerDriver});
static_assert(kDevicesUnavailable == int{cudaErrorDevicesUnavailable});
static_assert(kNoDevice == int{cudaErrorNoDevice});
static_assert(kInvalidDevice == int{cudaErrorInvalidDevice});
static_assert(kJitCompilerNotFound == int{cudaErrorJitCompilerNotFound});
static_assert(kUnsupportedPtxVersion == int{cudaErrorUnsupportedPtxVersion});
static_assert(kJitCompilationDisabled == int{cudaErrorJitCompilationDisabled});
static_assert(kSystemDriverMismatch == int{cudaErrorSystemDriverMismatch});
static_assert(kCompatNotSupportedOnDevice == int{cudaErrorCompatNotSupportedOnDevice});

Result SortPairs(Stream stream, const SortJob& job, void* scratch, size_t& scratch_bytes) {
  return ResultOf(cub::DeviceRadixSort::SortPairs(
      scratch, scratch_bytes, job.keys, job.sorted_keys, job.values, job.sorted_values,
      static_cast<int>(job.count), 0, job.bits, StreamOf(stream)));
}

}  // namespace

const char kDeviceType[] = "GPU";

Opening Open(int device) {
  Opening found;
  found.library_cuda = CUDART_VERSION;
  found.least_capability = std::min({__CUDA_ARCH_LIST__}) / 10;
  const auto passes = [&](cudaError_t error) {
    found.status = static_cast<Status>(error);
    if (error != cudaSuccess) found.error = ResultOf(error).error;
    return error == cudaSuccess;
  };
  int major = 0, minor = 0, unified = 0;
  if (passes(cudaDriverGetVersion(&found.driver_cuda)) &&
      passes(cudaGetDeviceCount(&found.devices)) &&
      passes(device >= 0 && device < found.devices ? cudaSuccess : cudaErrorInvalidDevice) &&
      passes(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device)) &&
      passes(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device)) &&
      passes(cudaDeviceGetAttribute(&unified, cudaDevAttrUnifiedAddressing, device))) {
    found.capability = 10 * major + minor;
    found.shares_addresses = unified;
    // The first makes a context, and the second makes the driver load or compile the kernels.
    cudaFuncAttributes attributes;
    if (passes(cudaSetDevice(device))) passes(cudaFuncGetAttributes(&attributes, Run<Iota>));
  }
  return found;
}

Result UseDevice(int device) { return ResultOf(cudaSetDevice(device)); }

Result Allocate(Place place, size_t bytes, void** memory) {
  const cudaError_t error =
      place == Place::kDevice
          ? cudaMalloc(memory, bytes)
          : cudaHostAlloc(memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
  const Result result = ResultOf(error);
  if (result.error) *memory = nullptr;
  return error == cudaErrorMemoryAllocation ? Result{} : result;
}

Result Free(Place place, void* memory) {
  return ResultOf(place == Place::kDevice ? cudaFree(memory) : cudaFreeHost(memory));
}

Result Copy(Stream stream, void* to, const void* from, size_t bytes) {
  return ResultOf(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, StreamOf(stream)));
}

Result Fill(Stream stream, void* memory, uint8_t byte, size_t bytes) {
  return ResultOf(cudaMemsetAsync(memory, byte, bytes, StreamOf(stream)));
}

template <typename Kernel>
Result Launch(Stream stream, size_t items, const Kernel& kernel) {
  // With fewer than 2^32 items, that is far below the limit of 2^31 blocks.
  const unsigned blocks =
      (items * kThreadsPerItem<Kernel> + kThreadsPerBlock - 1) / kThreadsPerBlock;
  Run<<<blocks, kThreadsPerBlock, 0, StreamOf(stream)>>>(kernel, items);
  return ResultOf(cudaGetLastError());
}

#define TFRA_GPU_INSTANTIATE(Kernel) template Result Launch(Stream, size_t, const Kernel&);
TFRA_GPU_KERNELS(TFRA_GPU_INSTANTIATE)

Result SortScratchBytes(size_t count, size_t* bytes) {
  return SortPairs(nullptr, {nullptr, nullptr, nullptr, nullptr, count, 32}, nullptr, *bytes);
}

Result Sort(Stream stream, const SortJob& job, void* scratch, size_t scratch_bytes) {
  return SortPairs(stream, job, scratch, scratch_bytes);
}

Result NewStream(Stream* stream) {
  cudaStream_t made = nullptr;
  const Result result = ResultOf(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
  *stream = made;
  return result;
}

Result WaitForStream(Stream stream) { return ResultOf(cudaStreamSynchronize(StreamOf(stream))); }
Result WaitForDevice() { return ResultOf(cudaDeviceSynchronize()); }

}  // namespace tfra_compat::gpu::backend
