// Packs the tensors that go from one task to another into one, so that they take one remote call.

#include <cstring>

#include "kernels/ops/support.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace tfra_compat {
namespace {

// Many tensors as one. Each is its rank, its sizes and its bytes, padded to whole words.
REGISTER_OP("TfraCompatPackMessage")
    .Input("tensors: T")
    .Output("packed: int64")
    .Attr("T: list({float, double, half, bfloat16, int32, int64})")
    .SetShapeFn(tf::shape_inference::UnknownShape);

REGISTER_OP("TfraCompatUnpackMessage")
    .Input("packed: int64")
    .Output("tensors: T")
    .Attr("T: list({float, double, half, bfloat16, int32, int64})")
    .SetShapeFn(tf::shape_inference::UnknownShape);

class PackMessageKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Subject&) override {
    int64_t words = 0;
    for (int i = 0; i < num_inputs(); ++i) {
      words += 1 + context->input(i).dims() + WordsFor(context->input(i).tensor_data().size());
    }
    int64_t* out = Output(context, 0, {words})->flat<int64_t>().data();
    for (int i = 0; i < num_inputs(); ++i) {
      const tf::Tensor& tensor = context->input(i);
      *out++ = tensor.dims();
      for (const int64_t size : tensor.shape().dim_sizes()) *out++ = size;
      if (const size_t bytes = tensor.tensor_data().size()) {
        out[WordsFor(bytes) - 1] = 0;
        std::memcpy(out, BytesOf(tensor), bytes);
        out += WordsFor(bytes);
      }
    }
  }
};

class UnpackMessageKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Subject&) override {
    const auto* next = reinterpret_cast<const int64_t*>(BytesOf(context->input(0)));
    const int64_t* const end = next + context->input(0).NumElements();
    const auto take = [&](int64_t words) {
      if (words < 0 || words > end - next) Fail(ErrorCode::kDataLoss, "a message is cut short");
      return std::exchange(next, next + words);
    };
    for (int i = 0; i < num_outputs(); ++i) {
      const int64_t rank = *take(1);
      const int64_t* sizes = take(rank);
      const std::vector<int64_t> dims(sizes, sizes + rank);
      const size_t bytes = ShapeOf(dims).num_elements() * tf::DataTypeSize(output_type(i));
      const int64_t* data = take(WordsFor(bytes));
      tf::Tensor* output = Output(context, i, dims);
      if (bytes > 0) std::memcpy(BytesOf(output), data, bytes);
    }
  }
};

TFRA_COMPAT_REGISTER(PackMessage);
TFRA_COMPAT_REGISTER(UnpackMessage);

}  // namespace
}  // namespace tfra_compat
