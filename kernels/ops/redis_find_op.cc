// How an export reads a table in Redis. SavedModels hold this op, so its definition is permanent:
// it may only gain attributes that have defaults.

#include <memory>

#include "kernels/ops/signatures.h"
#include "kernels/ops/support.h"
#include "kernels/redis/live_rows.h"

namespace tfra_compat {
namespace {

REGISTER_OP("TfraCompatRedisFind")
    .Input("keys: int64")
    .Output("rows: dtype")
    .Attr("url: string")
    .Attr("table_name: string")
    .Attr("dtype: {float, double, half, bfloat16}")
    .Attr("row_shape: shape")
    .Attr("declared_rows: int >= 1")
    .Attr("wide: bool")
    .SetIsStateful()
    .SetShapeFn(RowsOfFirstInput);

class RedisFindKernel : public Kernel {
 public:
  explicit RedisFindKernel(tf::OpKernelConstruction* c)
      : Kernel(c, /*is_remote=*/true),
        table_name_(Attr<std::string>(c, "table_name")),
        row_shape_(Attr<tf::TensorShape>(c, "row_shape")) {
    c->SetStatus(Catching({table_name_, ""}, [&] {
      const auto url = Attr<std::string>(c, "url");
      // The ops before this one refuse or clear the ids out of range, where the model does.
      const ShardSpec spec{Geometry(Attr<int64_t>(c, "declared_rows"), 1, Strategy::kDiv),
                           0,
                           ValueTypeOf(output_type(0)),
                           static_cast<size_t>(row_shape_.num_elements()),
                           Attr<bool>(c, "wide"),
                           true,
                           {},
                           !Attr<bool>(c, "wide")};
      const auto open = reinterpret_cast<decltype(&TfraCompatOpenLiveRows)>(
          StorageFunction(url, "TfraCompatOpenLiveRows"));
      rows_.reset(open({url, spec, table_name_, ""}));
    }));
  }

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    subject.table = table_name_;
    std::vector<int64_t> shape = DimsOf(context->input(0).shape());
    for (const int64_t size : DimsOf(row_shape_)) shape.push_back(size);
    rows_->Find(Ids(context->input(0)).keys(), BytesOf(Output(context, 0, shape)));
  }

  const std::string table_name_;
  const tf::TensorShape row_shape_;
  std::unique_ptr<LiveRows> rows_;
};

TFRA_COMPAT_REGISTER(RedisFind);

}  // namespace
}  // namespace tfra_compat
