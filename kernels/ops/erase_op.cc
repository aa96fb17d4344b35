// The op behind `tfra-compat forget`.

#include "kernels/checkpoint/erasure.h"
#include "kernels/ops/bundle_copy.h"
#include "kernels/ops/checkpoint_files.h"
#include "kernels/ops/support.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace tfra_compat {
namespace {

// Finds what the bundle `source` holds of some keys. Unless `target` is empty, it also writes a
// copy there that holds none of it. `variables` are stored as a table, and `tensors` as ordinary
// tensors, in which the rows at `positions` are to be `rows`.
REGISTER_OP("TfraCompatErase")
    .Input("source: string")
    .Input("target: string")
    .Input("keys: int64")
    .Input("positions: N * int64")
    .Input("rows: N * uint8")
    .Output("changes: bool")
    .Output("own_keys: int64")
    .Output("base_rows: int64")
    .Output("waiting_keys: int64")
    .Output("neighbours: int64")
    .Output("differed: N * bool")
    .Attr("N: int >= 0")
    .Attr("variables: list(string)")
    .Attr("tensors: list(string)")
    .Attr("old_bases: list(string)")
    .Attr("new_bases: list(string)")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::UnknownShape);

class EraseKernel : public Kernel {
 public:
  explicit EraseKernel(tf::OpKernelConstruction* c)
      : Kernel(c),
        variables_(Attr<std::vector<std::string>>(c, "variables")),
        tensors_(Attr<std::vector<std::string>>(c, "tensors")) {
    const auto from = Attr<std::vector<std::string>>(c, "old_bases");
    const auto to = Attr<std::vector<std::string>>(c, "new_bases");
    for (size_t i = 0; i < std::min(from.size(), to.size()); ++i) new_bases_[from[i]] = to[i];
  }

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const size_t count = tensors_.size();
    if (context->input(0).dims() != 0 || context->input(1).dims() != 0 ||
        static_cast<size_t>(num_inputs()) != 3 + 2 * count) {
      Fail(ErrorCode::kInvalidArgument, "it takes two paths, and rows for each tensor");
    }
    subject.checkpoint = context->input(0).unaligned_flat<tf::tstring>()(0);
    const std::string target = context->input(1).unaligned_flat<tf::tstring>()(0);
    const std::unique_ptr<TensorReader> file = OpenCheckpoint(subject.checkpoint);
    Erasure erasure(*file, Ids(context->input(2)).keys(), new_bases_);
    if (!variables_.empty()) subject.table = variables_.front(), erasure.AddTable(variables_);
    for (size_t t = 0; t < count; ++t) {
      const Ids positions(context->input(3 + t));
      const tf::Tensor& rows = context->input(3 + count + t);
      subject.table = tensors_[t];
      const int64_t row_bytes = RowBytesOf(*file, tensors_[t]), size = positions.keys().size;
      if (DimsOf(rows.shape()) != Shape{size, row_bytes}) {
        Fail(ErrorCode::kInvalidArgument, "its rows have another size than those of the table");
      }
      const std::vector<bool> differed =
          erasure.SetRows(tensors_[t], positions.keys(), BytesOf(rows), row_bytes);
      Set<bool>(context, 5 + t, differed);
    }
    subject.table.clear();
    if (!target.empty()) CopyBundle(subject.checkpoint, target, erasure.edits());
    Output(context, 0, {})->scalar<bool>()() = !erasure.edits().empty();
    Set<int64_t>(context, 1, erasure.found.own_keys);
    Set<int64_t>(context, 2, erasure.found.base_rows);
    Set<int64_t>(context, 3, erasure.found.waiting_keys);
    Set<int64_t>(context, 4, erasure.found.neighbours);
  }

  static int64_t RowBytesOf(TensorReader& file, const std::string& name) {
    const std::optional<TensorInfo> info = file.Find(name);
    tf::DataType dtype;
    if (!info || info->shape.empty() || !tf::DataTypeFromString(info->dtype, &dtype)) {
      Fail(ErrorCode::kNotFound, "there is no such tensor with rows");
    }
    return RowBytes(ValueTypeOf(dtype), info->shape);
  }

  template <typename T, typename Values>
  static void Set(tf::OpKernelContext* context, int output, const Values& values) {
    tf::Tensor* tensor = Output(context, output, WithRows(values.size(), {}));
    std::copy(values.begin(), values.end(), tensor->flat<T>().data());
  }

  const std::vector<std::string> variables_, tensors_;
  std::map<std::string, std::string> new_bases_;
};

TFRA_COMPAT_REGISTER(Erase);

}  // namespace
}  // namespace tfra_compat
