// An update whose gradient is a slice of a larger one.

#include "kernels/ops/gradient_slice.h"
#include "kernels/ops/signatures.h"
#include "kernels/ops/update_arguments.h"

namespace tfra_compat {
namespace {

// As TfraCompatUpdate, on whole rows.
TFRA_COMPAT_REGISTER_UPDATE_OP("TfraCompatUpdateFromSlice")
    .Input("slice: P * int32")
    .Attr("P: int >= 2")
    .Attr("slice_index: int");

class UpdateFromSliceKernel : public Kernel {
 public:
  explicit UpdateFromSliceKernel(tf::OpKernelConstruction* c)
      : Kernel(c), arguments_(c), slice_(c) {}

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    auto [weights, request] = arguments_.Read(context, subject, ColumnInput);
    const Ids ids(arguments_.ids(context));
    request.keys = ids.keys();
    std::string copy;
    const SliceReader::Rows rows = slice_.Read(context, arguments_.operands(context),
                                               request.keys.size, request.operand_width, copy);
    request.operands = rows.data;
    request.operand_stride = rows.stride;
    weights.Update(request, ThreadsOf(context));
  }

  const UpdateArguments arguments_;
  const SliceReader slice_;
};

TFRA_COMPAT_REGISTER(UpdateFromSlice);

}  // namespace
}  // namespace tfra_compat
