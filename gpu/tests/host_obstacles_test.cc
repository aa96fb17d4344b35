// What a table and the doctor's trial say on machines that cannot run the kernels.

#include "gpu/tests/backend_host.h"
#include "gpu/tests/on_device.h"
#include "gpu/trial.h"
#include "kernels/tests/float_table.h"
#include "kernels/tests/testing.h"

namespace tfra_compat::testing {
namespace {

void ExpectIn(const std::string& text, const char* part) {
  Expect(text.find(part) != std::string::npos, __FILE__, __LINE__, "expected", part, "in:", text);
}

}  // namespace

TEST(GpuNamesTheSameCauseAndRemedyToATableAndToTheDoctor) {
  using namespace backend;
  const struct {
    int status, driver_cuda, capability;
    const char *cause, *remedy;
  } machines[] = {
      {kInsufficientDriver, 0, 0, "no NVIDIA driver", "supports CUDA 13.0"},
      {kStubLibrary, 0, 0, "stub", "LD_LIBRARY_PATH"},
      {kInsufficientDriver, 12020, 0,
       "supports CUDA 12.2, and the library was built with CUDA 13.0",
       "set NVCC to the nvcc of CUDA 12.2"},
      {kCallRequiresNewerDriver, 12020, 80, "too old", "Upgrade the driver"},
      {209, 13000, 70, "capability 7.0, and the kernels need 7.5", "newer GPU"},
      {kUnsupportedPtxVersion, 12080, 61, "capability 6.1", "newer GPU"},
      {kUnsupportedPtxVersion, 12080, 120, "PTX is too new", "NVCC"},
      {kJitCompilationDisabled, 13000, 120, "cannot compile the kernels' PTX", "DISABLE_PTX_JIT"},
      {kSystemDriverMismatch, 0, 0, "does not fit", "Restart"},
      {kNoDevice, 13000, 0, "no GPU 0 among the 0", "CUDA_VISIBLE_DEVICES"},
      {kMemoryAllocation, 13000, 90, "no free memory", "nvidia-smi lists"},
      {kDevicesUnavailable, 13000, 90, "busy", "compute mode"},
      {999, 13000, 90, "CUDA's words (CUDA error 999)", "dmesg"},
      {kSuccess, 13000, 90, "address space", "storage='memory'"},
  };
  for (const auto& machine : machines) {
    PretendOpening(Opening{static_cast<Status>(machine.status), "CUDA's words", machine.driver_cuda,
                           13000, machine.capability, 75});
    const std::string report = TfraCompatTryGpu(0);
    const std::string error = ErrorOf([] { gpu::GpuStorage(Unsharded(10, 2), {}); });
    PretendOpening(std::nullopt);
    const size_t end = report.find('\n');
    const std::string cause = report.substr(0, end), remedy = report.substr(end + 1);
    ExpectIn(cause, machine.cause);
    ExpectIn(remedy, machine.remedy);
    EXPECT(error == "GPU storage cannot be used: " + cause + ". " + remedy);
  }
}

TEST(GpuTrialNoticesWhatOpeningTheDeviceDoesNot) {
  backend::LoseUpdates(true);
  const std::string wrong = TfraCompatTryGpu(0);
  backend::LoseUpdates(false);
  backend::FailLaunchAfter(3);
  const std::string failed = TfraCompatTryGpu(0);
  backend::FailLaunchAfter(-1);
  backend::LimitDeviceMemory(1000);
  const std::string full = TfraCompatTryGpu(0);
  backend::LimitDeviceMemory(SIZE_MAX);
  ExpectIn(wrong, "GPU 0 gives wrong rows\n");
  ExpectIn(failed, "GPU 0 fails: CUDA failed to launch a kernel: unspecified launch failure\n");
  ExpectIn(full, "GPU 0 has no free memory\n");
  EXPECT(backend::BytesInUse() == 0);
}

}  // namespace tfra_compat::testing
