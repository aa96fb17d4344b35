// What only the backend on host threads can show: faults on demand, and when the host waits.

#include "gpu/tests/backend_host.h"
#include "gpu/tests/on_device.h"
#include "kernels/tests/float_table.h"
#include "kernels/tests/testing.h"

namespace tfra_compat::testing {

TEST(GpuServesNothingAfterAFailedLaunchAndLeaksNothing) {
  int failures = 0;
  for (bool failed = true; failed; failures += failed) {
    const auto storage = OnGpu(Unsharded(10, 2));
    Initialize(*storage, "w", {1});
    backend::FailLaunchAfter(failures);
    const std::string error = ErrorOf([&] {
      Update(*storage, {Rule::kAdd}, {0}, Range(30), Floats(60, 1));
      Assign(*storage, 0, Floats(20, 4));
    });
    backend::FailLaunchAfter(-1);
    failed = error != "no error";
    if (!failed) continue;
    EXPECT(error.find("CUDA failed to launch a kernel") != std::string::npos);
    EXPECT_ERROR("lost earlier", Find(*storage, 0, {1}));
    EXPECT_ERROR("lost earlier", storage->Scan({0}, 1, [](const RowChunk&) {}));
    EXPECT_ERROR("lost earlier", storage->Stats());
  }
  EXPECT(failures > 10 && backend::BytesInUse() == 0);
}

TEST(GpuChangesNothingWhereverTheDeviceFillsUp) {
  int failures = 0, successes = 0;
  ShardSpec spec = Unsharded(10, 4);
  spec.policy.max_rows = 150;
  spec.policy.evict = Eviction::kLfu;
  for (size_t room = 0; room < 20000; room += 97) {
    const auto storage = OnGpu(spec);
    Initialize(*storage, "w", {1});
    Update(*storage, {Rule::kAdd}, {0}, Range(100), Floats(400, 1));
    const Floats before = Find(*storage, 0, Range(200));
    backend::LimitDeviceMemory(backend::BytesInUse() + room);
    const std::string error =
        ErrorOf([&] { Update(*storage, {Rule::kAdd}, {0}, Range(200), Floats(800, 1)); });
    backend::LimitDeviceMemory(SIZE_MAX);
    if (error != "no error") {
      EXPECT(error.find("out of memory on the GPU") != std::string::npos);
      EXPECT(Find(*storage, 0, Range(200)) == before);
      Update(*storage, {Rule::kAdd}, {0}, Range(200), Floats(800, 1));
    }
    ++(error == "no error" ? successes : failures);
    EXPECT(Find(*storage, 0, Range(100)) == Floats(400, 3) && storage->Stats().own_rows == 150);
  }
  EXPECT(failures > 20 && successes > 20);
}

TEST(GpuMakesTheHostWaitOnlyWhenATableGrows) {
  constexpr size_t kBatch = 50;
  ShardSpec spec = Unsharded(10, 1);
  spec.negative_keys = false;
  const auto storage = OnGpu(spec);
  Initialize(*storage, "w", {1});
  const DeviceArray<float> ones(Floats(kBatch, 1)), out(kBatch);
  const auto* operands = reinterpret_cast<const char*>(ones.data());
  int steps_that_waited = 0;
  // Each batch has 10 new keys, and then none has any.
  for (int step = 0; step < 600; ++step) {
    Ids ids = Range(kBatch);
    for (int64_t& id : ids) id += 10 * std::min(step, 300);
    const DeviceArray<int64_t> keys(ids);
    const gpu::Call call{TestStream(), keys.data(), TFRA_GPU_ON_DEVICE};
    const size_t waits = TfraCompatWaitsForDevice(), bytes = backend::BytesInUse();
    storage->FindAt(call, 0, KeysOf(ids), reinterpret_cast<char*>(out.data()));
    storage->Scale(0, 1);
    EXPECT(TfraCompatWaitsForDevice() == waits);
    storage->UpdateAt(call, {{Rule::kAdd}, {0}, KeysOf(ids), operands, sizeof(float), 1}, false);
    const bool waited = TfraCompatWaitsForDevice() > waits;
    EXPECT(waited == (backend::BytesInUse() > bytes));
    steps_that_waited += waited;
    backend::RunQueuedWork();
  }
  EXPECT(steps_that_waited < 30);
  EXPECT(storage->Stats().new_keys == 3050 && Find(*storage, 0, {1500}) == Floats{6});
}

}  // namespace tfra_compat::testing
