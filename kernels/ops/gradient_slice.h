// The gradient of one lookup, read where it lies in the gradient of a concatenation.

#ifndef KERNELS_OPS_GRADIENT_SLICE_H_
#define KERNELS_OPS_GRADIENT_SLICE_H_

#include <string>

#include "kernels/ops/support.h"

namespace tfra_compat {

// An op that takes slices ends with the inputs `slice: P * int32`. They are none, or two vectors
// whose elements at the attribute `slice_index` are a start and a size on the last axis of its
// rows.
class SliceReader {
 public:
  struct Rows {
    const char* data;
    size_t stride;  // In bytes.
  };

  explicit SliceReader(tf::OpKernelConstruction* c)
      : inputs_(Attr<int>(c, "P")), index_(Attr<int>(c, "slice_index")) {}

  int inputs() const { return inputs_; }

  // The slice of `whole`, as `count` rows of `width` values. It is gathered into `copy` if the rows
  // are not evenly spaced.
  Rows Read(tf::OpKernelContext* context, const tf::Tensor& whole, int64_t count, int64_t width,
            std::string& copy) const {
    const int64_t start = Element(context, 2), size = Element(context, 1);
    const int64_t line = whole.dims() > 0 ? whole.dim_size(whole.dims() - 1) : 0;
    const int64_t lines = line > 0 ? whole.NumElements() / line : 0;
    if (start < 0 || size < 0 || start + size > line || lines * size != count * width) {
      Fail(ErrorCode::kInvalidArgument, "a lookup of ", count, " ids has no gradient at ", start,
           " in one of shape ", whole.shape().DebugString());
    }
    const size_t bytes = tf::DataTypeSize(whole.dtype());
    if (count == 0) return {nullptr, width * bytes};
    const char* first = BytesOf(whole) + start * bytes;
    if (size == width) return {first, line * bytes};
    copy.reserve(lines * size * bytes);
    for (int64_t i = 0; i < lines; ++i) copy.append(first + i * line * bytes, size * bytes);
    return {copy.data(), width * bytes};
  }

 private:
  // -1 if there is none.
  int64_t Element(tf::OpKernelContext* context, int from_end) const {
    if (inputs_ != 2) return -1;
    const auto vector = context->input(context->num_inputs() - from_end).unaligned_flat<int32_t>();
    return index_ >= 0 && index_ < vector.size() ? vector(index_) : -1;
  }

  const int inputs_, index_;
};

}  // namespace tfra_compat

#endif  // KERNELS_OPS_GRADIENT_SLICE_H_
