#include "gpu/table/device.h"

#include "gpu/table/obstacles.h"
#include "kernels/table/error.h"

namespace tfra_compat::gpu {

using backend::Place;

namespace {

bool IsCounted(Purpose purpose) { return purpose == Purpose::kCells || purpose == Purpose::kIndex; }

}  // namespace

void Device::Require(int ordinal) {
  if (const auto obstacle = FindObstacle(ordinal, backend::Open(ordinal))) {
    Fail(ErrorCode::kUnimplemented, "GPU storage cannot be used: ", obstacle->cause, ". ",
         obstacle->remedy);
  }
}

Device::Device(const tfra_gpu_config& config)
    : ordinal_(config.device),
      allocator_(config.allocator),
      cell_budget_(config.gpu_bytes ? config.gpu_bytes : SIZE_MAX),
      max_bytes_(config.max_bytes ? config.max_bytes : SIZE_MAX) {
  if (!allocator_.allocate != !allocator_.release) {
    Fail(ErrorCode::kInvalidArgument, "an allocator needs both of its functions");
  }
  Require(ordinal_);
}

void Device::Break(const std::string& cause) {
  if (failure_.empty()) failure_ = cause;
  Fail(ErrorCode::kInternal, failure_,
       ". The rows on the GPU are lost: start again from a checkpoint");
}

void Device::CheckUnbroken() const {
  if (failure_.empty()) return;
  Fail(ErrorCode::kInternal, "its rows on the GPU were lost earlier: ", failure_);
}

void Device::Check(backend::Result result, const char* action) {
  if (result.error) Break(std::string("CUDA failed to ") + action + ": " + result.error);
}

void Device::Enter(backend::Stream stream) {
  CheckUnbroken();
  Check(backend::UseDevice(ordinal_), "select the GPU");
  if (was_entered_ && stream != stream_) Check(backend::WaitForDevice(), "finish its work");
  stream_ = stream;
  was_entered_ = true;
}

char* Device::TryAllocate(size_t bytes, Purpose purpose, Place place) {
  void* memory = nullptr;
  if (place == Place::kDevice && allocator_.allocate) {
    memory = allocator_.allocate(allocator_.context, bytes, purpose == Purpose::kCells);
  } else {
    Check(backend::Allocate(place, bytes, &memory), "allocate memory");
  }
  return static_cast<char*>(memory);
}

Block Device::Allocate(size_t bytes, Purpose purpose) {
  if (IsCounted(purpose) && bytes > max_bytes_ - bytes_) {
    Fail(ErrorCode::kResourceExhausted, "out of memory: it holds ", bytes_, " bytes, needs ", bytes,
         " more, and may hold ", max_bytes_, ". Set max_rows");
  }
  const bool may_spill = purpose == Purpose::kCells;
  Release release{this, bytes, purpose,
                  purpose == Purpose::kMailbox ? Place::kPinnedHost : Place::kDevice};
  char* memory = nullptr;
  if (!may_spill || bytes <= cell_budget_ - cell_bytes_)
    memory = TryAllocate(bytes, purpose, release.place);
  if (!memory && may_spill)
    memory = TryAllocate(bytes, purpose, release.place = Place::kPinnedHost);
  if (!memory) {
    Fail(ErrorCode::kResourceExhausted, "out of memory on the ",
         may_spill ? "GPU and the host" : "GPU", ": it holds ", bytes_, " bytes, and needs ", bytes,
         " more. Set max_rows", may_spill ? "" : ", or a lower gpu_memory_bytes");
  }
  Count(release, 1);
  return Block(memory, release);
}

void Device::Count(const Release& block, int sign) {
  if (IsCounted(block.purpose)) bytes_ += sign * block.bytes;
  if (block.purpose != Purpose::kCells) return;
  (block.place == Place::kDevice ? cell_bytes_ : spilled_bytes_) += sign * block.bytes;
}

// It cannot throw, so it leaves a failure for the next call to report.
void Release::operator()(char* memory) const noexcept {
  const auto note = [&](backend::Result result) {
    if (result.error && device->failure_.empty()) device->failure_ = result.error;
  };
  note(backend::UseDevice(device->ordinal_));
  note(backend::WaitForStream(device->stream_));
  const tfra_gpu_allocator& allocator = device->allocator_;
  if (place == Place::kDevice && allocator.release) {
    allocator.release(allocator.context, memory, bytes, purpose == Purpose::kCells);
  } else {
    note(backend::Free(place, memory));
  }
  device->Count(*this, -1);
}

size_t Device::SortScratchBytes(size_t count) {
  size_t bytes = 0;
  Check(backend::SortScratchBytes(count, &bytes), "plan a sort");
  return bytes;
}

void Device::Sort(const backend::SortJob& job, void* scratch, size_t scratch_bytes) {
  if (job.count > 0) Check(backend::Sort(stream_, job, scratch, scratch_bytes), "sort");
}

void Device::Fill(void* memory, uint8_t byte, size_t bytes) {
  if (bytes > 0) Check(backend::Fill(stream_, memory, byte, bytes), "fill memory");
}

void Device::CopyWithin(void* to, const void* from, size_t bytes) {
  if (bytes > 0) Check(backend::Copy(stream_, to, from, bytes), "copy memory");
}

void Device::Transfer(void* to, const void* from, size_t bytes) {
  CopyWithin(to, from, bytes);
  Check(backend::WaitForStream(stream_), "finish its work");
}

}  // namespace tfra_compat::gpu
