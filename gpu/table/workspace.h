// The scratch arrays of a call. They only grow, so a steady training step allocates nothing.

#ifndef GPU_TABLE_WORKSPACE_H_
#define GPU_TABLE_WORKSPACE_H_

#include "gpu/kernels/copy_kernels.h"
#include "gpu/kernels/index_kernels.h"
#include "gpu/table/device.h"
#include "kernels/table/error.h"

namespace tfra_compat::gpu {

class Workspace {
 public:
  static constexpr size_t kMaxItems = 1 << 30;

  explicit Workspace(Device& device) : device_(device) {}

  static void CheckSize(size_t items) {
    if (items <= kMaxItems) return;
    Fail(ErrorCode::kInvalidArgument, "a batch holds at most 2^30 ids on a GPU, not ", items);
  }

  // Loses the contents of the arrays, if they have to grow.
  void Reserve(size_t items) {
    CheckSize(items);
    if (items <= capacity_) return;
    const size_t capacity = std::min(std::max(items, capacity_ * 3 / 2), kMaxItems);
    capacity_ = 0;
    for (Buffer<uint32_t>* each : {&rows, &ranks, &sorted, &positions, &iota_}) {
      each->ReserveScratch(device_, capacity);
    }
    spare.ReserveScratch(device_, 2 * capacity);
    sort_scratch_.ReserveScratch(device_, device_.SortScratchBytes(capacity));
    device_.Launch(capacity, Iota{{}, iota_.data()});
    capacity_ = capacity;
  }

  size_t capacity() const { return capacity_; }

  // Fills `sorted`, and `positions` with where in `keys` each one was.
  void Sort(const uint32_t* keys, size_t count, int bits) {
    device_.Sort({keys, iota_.data(), sorted.data(), positions.data(), count, bits},
                 sort_scratch_.data(), sort_scratch_.capacity());
  }

  // `data` itself if it is on the device, and otherwise a copy in `staging`.
  template <typename T>
  const T* OnDevice(const T* data, size_t count, tfra_gpu_place place, Buffer<T>& staging) {
    if (place != TFRA_GPU_ON_HOST) return data;
    device_.Transfer(staging.ReserveScratch(device_, count), data, count * sizeof(T));
    return staging.data();
  }

  Buffer<uint32_t> rows;  // Of the keys of a batch.
  Buffer<uint32_t> ranks, sorted, positions;
  Buffer<uint32_t> spare;  // Twice as long.
  Buffer<int64_t> keys;
  Buffer<char> values;
  Buffer<float> tile_sums;
  Buffer<size_t> offsets;
  Buffer<Usage> usage;

 private:
  Device& device_;
  Buffer<uint32_t> iota_;
  Buffer<char> sort_scratch_;
  size_t capacity_ = 0;
};

}  // namespace tfra_compat::gpu

#endif  // GPU_TABLE_WORKSPACE_H_
