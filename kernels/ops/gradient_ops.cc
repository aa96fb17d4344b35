// The op by which the gradient of looked-up rows finds its way to an optimizer.
//
// It is stored in users' graphs and SavedModels, so its signature is permanent.

#include "kernels/ops/support.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tfra_compat {
namespace {

// Passes `rows` and `keys` on. `anchor` is never read, so it needs no initializer: it is only the
// input that the gradient is taken for. With `sum_duplicates` that gradient has each key once.
// See tfra_compat/dynamic_embedding/trainable.py.
REGISTER_OP("TfraCompatAnchorRows")
    .Input("rows: dtype")
    .Input("keys: Tkeys")
    .Input("anchor: resource")
    .Output("same_rows: dtype")
    .Output("same_keys: Tkeys")
    .Attr("dtype: {float, double, half, bfloat16}")
    .Attr("Tkeys: {int32, int64, string}")
    .Attr("dim: int >= 1")
    .Attr("sum_duplicates: bool = false")
    .SetShapeFn([](tf::shape_inference::InferenceContext* c) {
      c->set_output(0, c->input(0));
      c->set_output(1, c->input(1));
      return Status();
    });

class AnchorRowsKernel : public tf::OpKernel {
 public:
  using tf::OpKernel::OpKernel;

  bool IsExpensive() override { return false; }

  void Compute(tf::OpKernelContext* context) override {
    context->set_output(0, context->input(0));
    context->set_output(1, context->input(1));
  }
};
TFRA_COMPAT_REGISTER(AnchorRows);

}  // namespace
}  // namespace tfra_compat
