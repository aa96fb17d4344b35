// What the TensorFlow kernels know of the GPU library, which they load only when it is asked for.

#ifndef GPU_DEVICE_STORAGE_H_
#define GPU_DEVICE_STORAGE_H_

#include "gpu/tfra_gpu.h"
#include "kernels/table/storage.h"

namespace tfra_compat::gpu {

struct Placement {
  int device = 0;
  void* stream = nullptr;  // For the methods of Storage. It must outlive the storage.
  tfra_gpu_allocator allocator{};
  size_t gpu_bytes = 0, max_bytes = 0;  // As in tfra_gpu_config.
};

// Where the arguments of one call are. Its keys are on the host, where they are checked.
struct Call {
  void* stream;
  const int64_t* device_keys;  // The same keys, or null to have them copied, which waits.
  tfra_gpu_place values;
  bool zeros_out_of_range = false;  // For a find.
};

// A Storage that also takes and gives device memory.
class DeviceStorage : public Storage {
 public:
  virtual const Placement& placement() const = 0;
  virtual void FindAt(const Call& call, ColumnId column, Keys keys, char* rows) const = 0;
  // With `operand_is_scalar`, one element stands for all of an operand.
  virtual void UpdateAt(const Call& call, const UpdateRequest& request, bool operand_is_scalar) = 0;
};

}  // namespace tfra_compat::gpu

// What TensorFlow calls the devices that the library runs on.
extern "C" const char* TfraCompatGpuDeviceType();
// Throws a TableError that says what this machine lacks, if it has no usable GPU.
extern "C" void TfraCompatRequireGpu();
// May throw TableError. The caller owns the result.
extern "C" tfra_compat::gpu::DeviceStorage* TfraCompatOpenGpuStorage(
    const tfra_compat::ShardSpec& spec, const tfra_compat::gpu::Placement& placement);

#endif  // GPU_DEVICE_STORAGE_H_
