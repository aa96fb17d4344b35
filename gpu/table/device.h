// One table's use of the backend: every call checked, every byte counted. Not thread-safe.

#ifndef GPU_TABLE_DEVICE_H_
#define GPU_TABLE_DEVICE_H_

#include <algorithm>
#include <memory>
#include <string>

#include "gpu/backend.h"
#include "gpu/tfra_gpu.h"

namespace tfra_compat::gpu {

class Device;

enum class Purpose {
  kCells,    // Goes to pinned host memory past the budget.
  kIndex,    // And all else that lasts as long as the rows do.
  kScratch,  // Follows the size of a batch, and is not counted as the table's.
  kMailbox,  // Pinned host memory, in which kernels leave word for the host. Not counted either.
};

struct Release {
  Device* device;
  size_t bytes;
  Purpose purpose;
  backend::Place place;

  void operator()(char* memory) const noexcept;
};

using Block = std::unique_ptr<char, Release>;

class Device {
 public:
  // Throws kUnimplemented, and says what is missing.
  static void Require(int ordinal);

  explicit Device(const tfra_gpu_config& config);
  Device(const Device&) = delete;

  // Starts a call on this thread. What follows goes to `stream`, after all earlier work.
  void Enter(backend::Stream stream);
  backend::Stream stream() const { return stream_; }

  // Throws kResourceExhausted.
  Block Allocate(size_t bytes, Purpose purpose);
  size_t bytes() const { return bytes_; }
  size_t spilled_bytes() const { return spilled_bytes_; }

  template <typename Kernel>
  void Launch(size_t items, const Kernel& kernel) {
    if (items > 0) Check(backend::Launch(stream_, items, kernel), "launch a kernel");
  }
  size_t SortScratchBytes(size_t count);
  void Sort(const backend::SortJob& job, void* scratch, size_t scratch_bytes);
  void Fill(void* memory, uint8_t byte, size_t bytes);
  void CopyWithin(void* to, const void* from, size_t bytes);
  // To or from the host. It is done when this returns.
  void Transfer(void* to, const void* from, size_t bytes);

  // Work may have been left half done, so from now on Enter throws.
  [[noreturn]] void Break(const std::string& cause);
  void CheckUnbroken() const;

 private:
  friend Release;

  void Check(backend::Result result, const char* action);
  char* TryAllocate(size_t bytes, Purpose purpose, backend::Place place);
  void Count(const Release& block, int sign);

  const int ordinal_;
  const tfra_gpu_allocator allocator_;
  const size_t cell_budget_, max_bytes_;
  backend::Stream stream_ = nullptr;
  bool was_entered_ = false;
  size_t bytes_ = 0, cell_bytes_ = 0, spilled_bytes_ = 0;
  std::string failure_;
};

// An array in device memory.
template <typename T>
class Buffer {
 public:
  T* data() const { return reinterpret_cast<T*>(block_.get()); }
  size_t capacity() const { return block_ ? block_.get_deleter().bytes / sizeof(T) : 0; }

  // Keeps the first `kept` items. On failure nothing changes.
  void Reserve(Device& device, size_t count, size_t kept, Purpose purpose = Purpose::kIndex) {
    if (count <= capacity()) return;
    Block larger = device.Allocate(std::max(count, capacity() * 3 / 2) * sizeof(T), purpose);
    device.CopyWithin(larger.get(), data(), kept * sizeof(T));
    block_ = std::move(larger);
  }

  T* ReserveScratch(Device& device, size_t count) {
    Reserve(device, count, 0, Purpose::kScratch);
    return data();
  }

 private:
  Block block_;
};

}  // namespace tfra_compat::gpu

#endif  // GPU_TABLE_DEVICE_H_
