// Why a machine cannot run the kernels, and what to do, for a table's first op and for `doctor`.

#ifndef GPU_TABLE_OBSTACLES_H_
#define GPU_TABLE_OBSTACLES_H_

#include <optional>
#include <string>

#include "gpu/backend.h"

namespace tfra_compat::gpu {

struct Obstacle {
  std::string cause, remedy;
};

std::optional<Obstacle> FindObstacle(int device, const backend::Opening& opening);

Obstacle NoFreeMemory(int device);
// For a fault that has no remedy of its own. `what` follows the name of the GPU.
Obstacle Malfunction(int device, const std::string& what);

}  // namespace tfra_compat::gpu

#endif  // GPU_TABLE_OBSTACLES_H_
