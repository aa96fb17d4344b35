#include "kernels/ops/reused_outputs.h"

#include <list>
#include <mutex>

#include "kernels/table/pages.h"

namespace tfra_compat {
namespace {

class OutputPages final : public tf::Allocator {
 public:
  static OutputPages& OfProcess() {
    static OutputPages* const pages = new OutputPages;  // Tensors may outlive static objects.
    return *pages;
  }

  std::string Name() override { return "tfra_compat_outputs"; }

  void* AllocateRaw(size_t, size_t bytes) override {
    bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
    const std::lock_guard lock(mutex_);
    // The sizes of a lookup's batches vary, so a somewhat larger span will do.
    const auto fits = [=](const Span& span) {
      return bytes <= span.bytes && span.bytes <= 2 * bytes;
    };
    if (const auto idle = std::find_if(idle_.begin(), idle_.end(), fits); idle != idle_.end()) {
      idle_bytes_ -= idle->bytes;
      lent_.splice(lent_.begin(), idle_, idle);
      return lent_.front().start;
    }
    Span& span = lent_.emplace_front(Span{nullptr, bytes});
    char* const start = span.start = TakePages(bytes);
    if (start == nullptr) lent_.pop_front();
    return start;
  }

  void DeallocateRaw(void* start) override {
    const std::lock_guard lock(mutex_);
    const auto is_it = [=](const Span& span) { return span.start == start; };
    const auto span = std::find_if(lent_.begin(), lent_.end(), is_it);
    idle_bytes_ += span->bytes;
    idle_.splice(span->bytes > kMostIdleBytes ? idle_.end() : idle_.begin(), lent_, span);
    for (; idle_bytes_ > kMostIdleBytes; idle_.pop_back()) {
      idle_bytes_ -= idle_.back().bytes;
      ReturnPages(idle_.back().start, idle_.back().bytes);
    }
  }

 private:
  // As much as one of malloc's arenas may keep.
  static constexpr size_t kMostIdleBytes = 64 << 20;

  struct Span {
    char* start;
    size_t bytes;
  };

  std::mutex mutex_;
  std::list<Span> lent_, idle_;  // The latest first.
  size_t idle_bytes_ = 0;
};

}  // namespace

char* ReusedOutput(tf::OpKernelContext* context, int index, const std::vector<int64_t>& dims) {
  const tf::TensorShape shape = ShapeOf(dims);
  const tf::DataType dtype = context->expected_output_dtype(index);
  const tf::AllocatorAttributes wanted = context->output_alloc_attr(index);
  const size_t elements = shape.num_elements(), size = tf::DataTypeSize(dtype);
  // Rounding up to huge pages wastes at most a third. TensorFlow refuses sizes that overflow.
  const bool is_large = elements >= 2 * kHugePage / size && elements < SIZE_MAX / 4 / size;
  if (!is_large || wanted.gpu_compatible() || wanted.nic_compatible() || wanted.scope_id > 0) {
    return BytesOf(Output(context, index, dims));
  }
  tf::Tensor output(&OutputPages::OfProcess(), dtype, shape);
  if (!output.IsInitialized()) throw std::bad_alloc();
  context->set_output(index, output);
  return BytesOf(&output);
}

}  // namespace tfra_compat
