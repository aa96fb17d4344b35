// An update whose gradient is a piece of a larger one.

#include "kernels/ops/piece.h"
#include "kernels/ops/signatures.h"
#include "kernels/ops/update_arguments.h"

namespace tfra_compat {
namespace {

// As TfraCompatUpdate, on whole rows.
TFRA_COMPAT_REGISTER_UPDATE_OP("TfraCompatUpdateFromPiece")
    .Input("piece: P * int32")
    .Attr("P: int >= 2")
    .Attr("piece_index: int");

class UpdateFromPieceKernel : public Kernel {
 public:
  explicit UpdateFromPieceKernel(tf::OpKernelConstruction* c)
      : Kernel(c), arguments_(c), piece_(c) {}

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    auto [weights, request] = arguments_.Read(context, subject, ColumnInput);
    const Ids ids(arguments_.ids(context));
    request.keys = ids.keys();
    std::string copy;
    const PieceReader::Rows rows = piece_.Read(context, arguments_.operands(context),
                                               request.keys.size, request.operand_width, copy);
    request.operands = rows.data;
    request.operand_stride = rows.stride;
    weights.Update(request, ThreadsOf(context));
  }

  const UpdateArguments arguments_;
  const PieceReader piece_;
};

TFRA_COMPAT_REGISTER(UpdateFromPiece);

}  // namespace
}  // namespace tfra_compat
