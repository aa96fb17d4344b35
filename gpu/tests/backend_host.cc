// The backend on host threads, for machines with no GPU. It is as awkward as CUDA may be: work
// waits until somebody waits for it, items run out of order and at once, and new memory is dirty.

#include "gpu/tests/backend_host.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "gpu/backend.h"
#include "gpu/kernels/all.h"

namespace tfra_compat::gpu::backend {
namespace {

struct Machine {
  std::mutex mutex;
  std::map<Stream, std::vector<std::function<void()>>> queues;
  std::map<void*, std::pair<Place, size_t>> blocks;
  size_t device_bytes = 0, pinned_bytes = 0, device_limit = SIZE_MAX;
  std::atomic<long> launches_before_failure{-1};
  std::atomic<size_t> waits{0};
  std::optional<Opening> opening;
  bool loses_updates = false;

  size_t& BytesIn(Place place) { return place == Place::kDevice ? device_bytes : pinned_bytes; }
};

Machine& machine = *new Machine;

Result Enqueue(Stream stream, std::function<void()> work) {
  const std::lock_guard lock(machine.mutex);
  machine.queues[stream].push_back(std::move(work));
  return {};
}

template <typename Kernel>
void Run(size_t items, const Kernel& kernel) {
  const size_t thread_count = items < 256 ? 1 : 3;
  const auto share = [&](size_t thread) {
    for (size_t i = thread; i < items; i += thread_count) {
      if constexpr (std::is_base_of_v<PerGroup, Kernel>) {
        kernel(Group(), items - 1 - i);
      } else {
        kernel(items - 1 - i);
      }
    }
  };
  std::vector<std::thread> threads;
  for (size_t thread = 1; thread < thread_count; ++thread) threads.emplace_back(share, thread);
  share(0);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

const char kDeviceType[] = "STAND_IN";

void FailLaunchAfter(int launches) { machine.launches_before_failure = launches; }

void PretendOpening(std::optional<Opening> opening) { machine.opening = opening; }
void LoseUpdates(bool loses) { machine.loses_updates = loses; }

void LimitDeviceMemory(size_t bytes) {
  const std::lock_guard lock(machine.mutex);
  machine.device_limit = bytes;
}

size_t BytesInUse() {
  const std::lock_guard lock(machine.mutex);
  return machine.device_bytes + machine.pinned_bytes;
}

Opening Open(int device) {
  const Status status = device == 0 ? kSuccess : kInvalidDevice;
  return machine.opening.value_or(Opening{status, "", 13000, 13000, 90, 75, 1, true});
}

Result UseDevice(int device) { return {device == 0 ? nullptr : "invalid device ordinal"}; }

Result Allocate(Place place, size_t bytes, void** memory) {
  const std::lock_guard lock(machine.mutex);
  const bool fits = place != Place::kDevice || machine.device_bytes + bytes <= machine.device_limit;
  if (!fits || posix_memalign(memory, 256, bytes) != 0) {
    *memory = nullptr;
    return {};
  }
  std::memset(*memory, 0xA5, bytes);
  machine.blocks[*memory] = {place, bytes};
  machine.BytesIn(place) += bytes;
  return {};
}

Result Free(Place place, void* memory) {
  const std::lock_guard lock(machine.mutex);
  const auto block = machine.blocks.extract(memory);
  if (!block || block.mapped().first != place) return {"invalid argument"};
  machine.BytesIn(place) -= block.mapped().second;
  std::free(memory);
  return {};
}

Result Copy(Stream stream, void* to, const void* from, size_t bytes) {
  return Enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

Result Fill(Stream stream, void* memory, uint8_t byte, size_t bytes) {
  return Enqueue(stream, [=] { std::memset(memory, byte, bytes); });
}

template <typename Kernel>
Result Launch(Stream stream, size_t items, const Kernel& kernel) {
  static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) < 4000, "CUDA's limits");
  if (items == 0) return {"invalid configuration argument"};
  if (machine.launches_before_failure-- == 0) return {"unspecified launch failure"};
  if (std::is_same_v<Kernel, ApplyRule> && machine.loses_updates) return {};
  return Enqueue(stream, [=] { Run(items, kernel); });
}

#define TFRA_GPU_INSTANTIATE(Kernel) template Result Launch(Stream, size_t, const Kernel&);
TFRA_GPU_KERNELS(TFRA_GPU_INSTANTIATE)

Result SortScratchBytes(size_t count, size_t* bytes) {
  *bytes = count * sizeof(uint64_t);
  return {};
}

Result Sort(Stream stream, const SortJob& job, void* scratch, size_t scratch_bytes) {
  if (scratch_bytes < job.count * sizeof(uint64_t)) return {"invalid argument"};
  return Enqueue(stream, [=] {
    auto* const items = static_cast<uint64_t*>(scratch);
    const uint64_t mask = (uint64_t{1} << job.bits) - 1;
    for (size_t i = 0; i < job.count; ++i) items[i] = (job.keys[i] & mask) << 32 | i;
    std::sort(items, items + job.count);
    for (size_t i = 0; i < job.count; ++i) {
      job.sorted_keys[i] = job.keys[static_cast<uint32_t>(items[i])];
      job.sorted_values[i] = job.values[static_cast<uint32_t>(items[i])];
    }
  });
}

Result NewStream(Stream* stream) {
  static std::atomic<uintptr_t> count{0};
  *stream = reinterpret_cast<Stream>(++count);
  return {};
}

Result WaitForStream(Stream stream) {
  ++machine.waits;
  const std::lock_guard lock(machine.mutex);
  for (const auto& work : std::exchange(machine.queues[stream], {})) work();
  return {};
}

void RunQueuedWork() {
  const std::lock_guard lock(machine.mutex);
  for (const auto& [stream, queue] : std::exchange(machine.queues, {})) {
    for (const auto& work : queue) work();
  }
}

Result WaitForDevice() {
  ++machine.waits;
  RunQueuedWork();
  return {};
}

}  // namespace tfra_compat::gpu::backend

size_t TfraCompatWaitsForDevice() { return tfra_compat::gpu::backend::machine.waits; }
