// The ops that tell a table the time, and ask how it is doing.

#include <algorithm>

#include "kernels/ops/resources.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace tfra_compat {
namespace {

constexpr int kCounters = 8;

REGISTER_OP("TfraCompatSetGlobalStep")
    .Input("column: resource")
    .Input("step: int64")
    .SetShapeFn(tf::shape_inference::NoOutputs);

// In the order of COUNTS in tfra_compat/records.py, and then the recent hits and lookups.
REGISTER_OP("TfraCompatCounters")
    .Input("column: resource")
    .Output("counters: double")
    .SetShapeFn([](tf::shape_inference::InferenceContext* c) {
      c->set_output(0, c->Vector(kCounters));
      return Status();
    });

class SetGlobalStepKernel : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const ColumnRef column = ColumnInput(context, 0, subject);
    const tf::Tensor& step = context->input(1);
    if (step.NumElements() != 1) {
      Fail(ErrorCode::kInvalidArgument, "the global step is not one number");
    }
    column.storage().SetGlobalStep(step.unaligned_flat<int64_t>()(0));
  }
};

class CountersKernel : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const ColumnRef column = ColumnInput(context, 0, subject);
    const ShardStats stats = column.storage().Stats();
    const HitRate::Counts recent = column.shard->hit_rate->counts();
    const uint64_t counters[kCounters] = {
        stats.own_rows + (column.spec().wide ? 0 : stats.base_rows),
        stats.bytes,
        stats.new_keys,
        stats.refused_keys,
        stats.evicted_rows,
        stats.expired_rows,
        recent.hits,
        recent.lookups};
    std::copy_n(counters, kCounters, Output(context, 0, {kCounters})->flat<double>().data());
  }
};

TFRA_COMPAT_REGISTER(SetGlobalStep);
TFRA_COMPAT_REGISTER(Counters);

}  // namespace
}  // namespace tfra_compat
