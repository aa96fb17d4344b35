// The ops that write a checkpoint from another, as `tfra-compat convert --to dynamic` does.

#include "kernels/checkpoint/stock_save.h"
#include "kernels/checkpoint/untouched.h"
#include "kernels/ops/bundle_writer.h"
#include "kernels/ops/checkpoint_files.h"
#include "kernels/ops/support.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace tfra_compat {
namespace {

// Writes one table of `source` as the bundle `target`, unless there is an objection. `names` has
// a row for each shard, and `pools` a vector for each name.
REGISTER_OP("TfraCompatDropUntouched")
    .Input("source: string")
    .Input("target: string")
    .Input("names: string")
    .Input("pools: N * T")
    .Output("base_rows: int64")
    .Output("dropped_rows: int64")
    .Output("objection: string")
    .Attr("N: int >= 1")
    .Attr("T: {half, bfloat16, float, double}")
    .Attr("shape: list(int) >= 1")
    .Attr("strategy: {'mod', 'div'}")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::UnknownShape);

class DropUntouchedKernel : public Kernel {
 public:
  explicit DropUntouchedKernel(tf::OpKernelConstruction* c)
      : Kernel(c),
        shape_(Attr<std::vector<int64_t>>(c, "shape")),
        strategy_(StrategyNamed(Attr<std::string>(c, "strategy"))) {}

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const tf::Tensor& names = context->input(2);
    if (context->input(0).dims() != 0 || context->input(1).dims() != 0 || names.dims() != 2 ||
        names.NumElements() != num_inputs() - 3 || ShapeOf(shape_).num_elements() == 0) {
      Fail(ErrorCode::kInvalidArgument, "it takes two paths, and one pool for each name");
    }
    const ValueType type = ValueTypeOf(input_type(3));
    std::vector<UntouchedRows::Variables> shards(names.dim_size(0));
    for (int64_t i = 0; i < names.NumElements(); ++i) {
      const tf::Tensor& samples = context->input(3 + i);
      UntouchedRows::Variables& shard = shards[i / names.dim_size(1)];
      shard.names.push_back(names.unaligned_flat<tf::tstring>()(i));
      shard.pools.emplace_back(type, std::string(samples.tensor_data()));
    }
    subject.table = shards.front().names.front();
    subject.checkpoint = context->input(0).unaligned_flat<tf::tstring>()(0);
    const std::unique_ptr<TensorReader> file = OpenCheckpoint(subject.checkpoint);
    const UntouchedRows rows(*file, type, shape_, strategy_, std::move(shards));
    if (rows.objection().empty()) {
      BundleTensorWriter out(context->input(1).unaligned_flat<tf::tstring>()(0));
      rows.WriteTheRest(out);
      out.Finish();
    }
    Output(context, 0, {})->scalar<int64_t>()() = rows.base_rows();
    Output(context, 1, {})->scalar<int64_t>()() = rows.untouched_rows();
    Output(context, 2, {})->scalar<tf::tstring>()() = rows.objection();
  }

  const Shape shape_;
  const Strategy strategy_;
};

// Writes the saved tables and slots `names` of `source`, unchanged, as the bundle `target`.
REGISTER_OP("TfraCompatCopyTables")
    .Input("source: string")
    .Input("target: string")
    .Attr("names: list(string) >= 1")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

class CopyTablesKernel : public Kernel {
 public:
  explicit CopyTablesKernel(tf::OpKernelConstruction* c)
      : Kernel(c), names_(Attr<std::vector<std::string>>(c, "names")) {}

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    if (context->input(0).dims() != 0 || context->input(1).dims() != 0) {
      Fail(ErrorCode::kInvalidArgument, "it takes two paths");
    }
    subject.checkpoint = context->input(0).unaligned_flat<tf::tstring>()(0);
    const std::unique_ptr<TensorReader> file = OpenCheckpoint(subject.checkpoint);
    BundleTensorWriter out(context->input(1).unaligned_flat<tf::tstring>()(0));
    for (const std::string& name : names_) CopyTable(*file, subject.table = name, out);
    out.Finish();
  }

  const std::vector<std::string> names_;
};

TFRA_COMPAT_REGISTER(DropUntouched);
TFRA_COMPAT_REGISTER(CopyTables);

}  // namespace
}  // namespace tfra_compat
