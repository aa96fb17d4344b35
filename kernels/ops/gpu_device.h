// Opens a shard on one of TensorFlow's GPUs.

#ifndef KERNELS_OPS_GPU_DEVICE_H_
#define KERNELS_OPS_GPU_DEVICE_H_

#include <memory>

#include "kernels/ops/support.h"

namespace tfra_compat {

// Whether the Session, or the server, in which the op runs has a GPU to place ops on.
bool HasGpu(tf::OpKernelContext* context);

// The shard takes its memory from the allocator of that device, which by default has reserved
// nearly all there is, and works on its stream. With `gpu_bytes` 0 it shares a default budget.
std::unique_ptr<Storage> OpenOnGpu(tf::OpKernelContext* context, const ShardSpec& spec,
                                   int gpu_index, size_t gpu_bytes);

}  // namespace tfra_compat

#endif  // KERNELS_OPS_GPU_DEVICE_H_
