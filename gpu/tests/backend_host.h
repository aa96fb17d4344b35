// What tests can ask of the backend on host threads.

#ifndef GPU_TESTS_BACKEND_HOST_H_
#define GPU_TESTS_BACKEND_HOST_H_

#include <cstddef>
#include <optional>

#include "gpu/backend.h"

namespace tfra_compat::gpu::backend {

// Makes the launch after the next `launches` fail.
void FailLaunchAfter(int launches);
// Makes Open give this, as another machine would.
void PretendOpening(std::optional<Opening> opening);
// Makes the kernel that applies updates do nothing, and report no error.
void LoseUpdates(bool loses);
// Makes device memory run out at that many bytes in use.
void LimitDeviceMemory(size_t bytes);
size_t BytesInUse();
// Does the work of all streams, as a GPU does while the host is busy. It is no wait.
void RunQueuedWork();

}  // namespace tfra_compat::gpu::backend

// How often the host has waited for the device.
extern "C" size_t TfraCompatWaitsForDevice();

#endif  // GPU_TESTS_BACKEND_HOST_H_
