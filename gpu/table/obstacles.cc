#include "gpu/table/obstacles.h"

namespace tfra_compat::gpu {
namespace {

std::string GpuName(int device) { return "GPU " + std::to_string(device); }

std::string CapabilityName(int capability) {
  return std::to_string(capability / 10) + "." + std::to_string(capability % 10);
}

std::string CudaName(int version) {
  return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

Obstacle OldDriver(const std::string& consequence, const backend::Opening& opening) {
  const std::string driver = CudaName(opening.driver_cuda);
  return {consequence + ": the NVIDIA driver supports " + driver +
              ", and the library was built with " + CudaName(opening.library_cuda),
          "Upgrade the driver. Or set NVCC to the nvcc of " + driver +
              " or earlier, and run `tfra-compat doctor gpu`, which builds the library with it"};
}

}  // namespace

Obstacle NoFreeMemory(int device) {
  return {GpuName(device) + " has no free memory",
          "nvidia-smi lists the processes that hold it. A TensorFlow job takes nearly all of it, "
          "unless TF_FORCE_GPU_ALLOW_GROWTH=true"};
}

Obstacle Malfunction(int device, const std::string& what) {
  return {GpuName(device) + " " + what,
          "Check the driver with nvidia-smi, and look for Xid errors in dmesg. Until it is mended, "
          "use another GPU or storage='memory'"};
}

std::optional<Obstacle> FindObstacle(int device, const backend::Opening& opening) {
  using namespace backend;
  const std::string gpu = GpuName(device), error = opening.error;
  const char* const other_card = "Use a newer GPU, or storage='memory'";
  if (opening.status == kStubLibrary) {
    return Obstacle{"libcuda.so.1 is the CUDA toolkit's stub, and not an NVIDIA driver",
                    "Take the toolkit's stubs folder off LD_LIBRARY_PATH"};
  }
  // CUDA calls a missing driver insufficient, as it does an old one.
  if (opening.driver_cuda == 0 && (!opening.status || opening.status == kInsufficientDriver)) {
    return Obstacle{"this machine has no NVIDIA driver (libcuda.so.1)",
                    "Install one that supports " + CudaName(opening.library_cuda) +
                        ". A container needs the host's, as `docker run --gpus all` gives it"};
  }
  // Whatever else went wrong with such a card, mending that would not help.
  if (opening.capability > 0 && opening.capability < opening.least_capability) {
    return Obstacle{gpu + " has compute capability " + CapabilityName(opening.capability) +
                        ", and the kernels need " + CapabilityName(opening.least_capability),
                    other_card};
  }
  switch (opening.status) {
    case kSuccess:
      // Copy and pinned memory rely on it.
      if (opening.shares_addresses) return std::nullopt;
      return Obstacle{gpu + " does not share an address space with the host", other_card};
    case kInsufficientDriver:
    case kCallRequiresNewerDriver:
      return OldDriver("the driver is too old", opening);
    case kUnsupportedPtxVersion:
      return OldDriver("the kernels' PTX is too new to be compiled for " + gpu, opening);
    case kJitCompilerNotFound:
    case kJitCompilationDisabled:
      return Obstacle{"the driver cannot compile the kernels' PTX for " + gpu + ": " + error,
                      "Install the driver's libnvidia-ptxjitcompiler, and unset "
                      "CUDA_DISABLE_PTX_JIT"};
    case kSystemDriverMismatch:
    case kCompatNotSupportedOnDevice:
      return Obstacle{"libcuda.so.1 does not fit the NVIDIA driver in the kernel: " + error,
                      "Restart the machine if the driver was upgraded. Otherwise take CUDA's "
                      "compat folder off the library path"};
    case kNoDevice:
    case kInvalidDevice:
      return Obstacle{"there is no " + gpu + " among the " + std::to_string(opening.devices) +
                          " that CUDA sees",
                      "Compare CUDA_VISIBLE_DEVICES with what nvidia-smi lists"};
    case kMemoryAllocation:
      return NoFreeMemory(device);
    case kDevicesUnavailable:
      return Obstacle{gpu + " is busy or unavailable",
                      "nvidia-smi shows its compute mode, and the processes that hold it"};
    default:
      break;
  }
  return Malfunction(
      device, "does not open: " + error + " (CUDA error " + std::to_string(opening.status) + ")");
}

}  // namespace tfra_compat::gpu
