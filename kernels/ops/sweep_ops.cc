// The ops that run a Program on a shard: see kernels/table/program.h. Only lowering makes them.

#include <algorithm>
#include <deque>

#include "kernels/ops/resources.h"
#include "kernels/ops/signatures.h"
#include "kernels/ops/update_arguments.h"
#include "kernels/table/sweep.h"

namespace tfra_compat {
namespace {

// Each pair of `ids` and `gradients` is a sparse gradient. Each of `scalars` has one element.
#define TFRA_COMPAT_REGISTER_PROGRAM_OP(name)  \
  REGISTER_OP(name)                            \
      .Input("columns: N * resource")          \
      .Input("ids: Tids")                      \
      .Input("gradients: M * dtype")           \
      .Input("scalars: Tscalars")              \
      .Attr("N: int >= 1")                     \
      .Attr("M: int >= 0")                     \
      .Attr(kDtype)                            \
      .Attr("Tids: list({int32, int64}) >= 0") \
      .Attr("Tscalars: list(type) >= 0")       \
      .Attr("program: list(string)")           \
      .Attr("remote: bool = false")

// Writes all rows, and the pools.
TFRA_COMPAT_REGISTER_PROGRAM_OP("TfraCompatSweep").SetShapeFn(NoOutputs);

// The program's last value, summed over the shard as kernels/table/sweep.h says.
TFRA_COMPAT_REGISTER_PROGRAM_OP("TfraCompatSum")
    .Output("sum: T")
    .Attr("T: {float, double, half, bfloat16}")
    .Attr("divisor: int >= 1 = 1")
    .SetShapeFn(ScalarShape);

// The program's last value, for each distinct id.
TFRA_COMPAT_REGISTER_PROGRAM_OP("TfraCompatEvaluate")
    .Output("rows: dtype")
    .SetShapeFn(UnknownShape);

double OnlyElementOf(const tf::Tensor& tensor) {
  tf::Tensor scalar;
  if (!scalar.CopyFrom(tensor, {})) {
    Fail(ErrorCode::kInvalidArgument, "expected one value, not shape ",
         tensor.shape().DebugString());
  }
  if (scalar.dtype() == tf::DT_BOOL) return scalar.unaligned_flat<bool>()(0);
  return ScalarOf(scalar);
}

class ProgramKernel : public Kernel {
 public:
  ProgramKernel(tf::OpKernelConstruction* c, bool writes)
      : Kernel(c), columns_(Attr<int>(c, "N")), gradients_(Attr<int>(c, "M")) {
    c->SetStatus(Catching({}, [&] {
      program_.emplace(Attr<std::vector<std::string>>(c, "program"), columns_,
                       Attr<tf::DataTypeVector>(c, "Tscalars").size(), gradients_);
      if (program_->IsReadOnly() == writes ||
          Attr<tf::DataTypeVector>(c, "Tids").size() != static_cast<size_t>(gradients_)) {
        Fail(ErrorCode::kInvalidArgument, "the program or its inputs do not suit this op");
      }
    }));
  }

 protected:
  virtual void RunOn(tf::OpKernelContext* context, const ColumnRef& first,
                     const SweepRequest& request) = 0;

 private:
  struct KeptRows {
    std::vector<int64_t> keys;
    std::string rows;
  };

  void Run(tf::OpKernelContext* context, Subject& subject) final {
    const ColumnRef first = ColumnInput(context, 0, subject);
    SweepRequest request{*program_, {}};
    request.training_step = first.TrainingStep(context, Rule::kAdd);
    for (int c = 0; c < columns_; ++c) {
      const ColumnRef column = ColumnInput(context, c, subject);
      if (column.shard != first.shard ||
          std::count(request.columns.begin(), request.columns.end(), column.id)) {
        Fail(ErrorCode::kInvalidArgument, "a program runs on distinct variables of one partition");
      }
      request.columns.push_back(column.id);
    }
    std::deque<Ids> ids;
    std::deque<KeptRows> kept;
    for (int g = 0; g < gradients_; ++g) {
      const tf::Tensor &keys = context->input(columns_ + g),
                       &rows = context->input(columns_ + gradients_ + g);
      CheckGradient(first, keys, rows);
      const SparseGradient given{ids.emplace_back(keys).keys(), BytesOf(rows)};
      request.gradients.push_back(InRange(first, given, kept.emplace_back()));
    }
    for (int i = columns_ + 2 * gradients_; i < context->num_inputs(); ++i) {
      request.scalars.push_back(OnlyElementOf(context->input(i)));
    }
    RunOn(context, first, request);
  }

  static void CheckGradient(const ColumnRef& column, const tf::Tensor& ids,
                            const tf::Tensor& rows) {
    column.CheckType(rows.dtype());
    Shape shape = DimsOf(ids.shape());
    shape.insert(shape.end(), column.shard->row_shape.begin(), column.shard->row_shape.end());
    if (DimsOf(rows.shape()) == shape) return;
    Fail(ErrorCode::kInvalidArgument, "the gradient must have shape ", ShapeOf(shape).DebugString(),
         " to match its ids, not ", rows.shape().DebugString());
  }

  // UnsortedSegmentSum, which made the gradient dense, passes over negative ids.
  static SparseGradient InRange(const ColumnRef& column, SparseGradient given, KeptRows& kept) {
    const auto is_dropped = [&](const int64_t& key) {
      return (key < 0 && !column.spec().negative_keys) || column.range().Drops({&key, 1});
    };
    if (std::none_of(given.keys.begin(), given.keys.end(), is_dropped)) return given;
    column.WarnOfDropped(given.keys);
    const size_t bytes = column.spec().row_bytes();
    for (size_t i = 0; i < given.keys.size; ++i) {
      if (is_dropped(given.keys.data[i])) continue;
      kept.keys.push_back(given.keys.data[i]);
      kept.rows.append(given.rows + i * bytes, bytes);
    }
    return {{kept.keys.data(), kept.keys.size()}, kept.rows.data()};
  }

  const int columns_, gradients_;
  std::optional<Program> program_;
};

class SweepKernel : public ProgramKernel {
 public:
  explicit SweepKernel(tf::OpKernelConstruction* c) : ProgramKernel(c, true) {}

 private:
  void RunOn(tf::OpKernelContext* context, const ColumnRef& first,
             const SweepRequest& request) override {
    first.storage().Sweep(request, ThreadsOf(context));
  }
};

class SumKernel : public ProgramKernel {
 public:
  explicit SumKernel(tf::OpKernelConstruction* c)
      : ProgramKernel(c, false), divisor_(Attr<int64_t>(c, "divisor")) {}

 private:
  void RunOn(tf::OpKernelContext* context, const ColumnRef& first,
             const SweepRequest& request) override {
    const std::optional<double> own = first.storage().Sum(request, ThreadsOf(context));
    const double sum = own ? *own : SumByScanning(first.storage(), request);
    char* out = BytesOf(Output(context, 0, {}));
    VisitType(ValueTypeOf(output_type(0)), [&](auto types) {
      using Stored = typename decltype(types)::Stored;
      using T = typename decltype(types)::Computed;
      *reinterpret_cast<Stored*>(out) = static_cast<Stored>(static_cast<T>(sum / divisor_));
    });
  }

  const int64_t divisor_;
};

class EvaluateKernel : public ProgramKernel {
 public:
  explicit EvaluateKernel(tf::OpKernelConstruction* c) : ProgramKernel(c, false) {}

 private:
  void RunOn(tf::OpKernelContext* context, const ColumnRef& first,
             const SweepRequest& request) override {
    first.CheckType(output_type(0));
    LooseRows batch(request, first.spec());
    for (size_t g = 0; g < request.gradients.size(); ++g) {
      for (size_t i = 0; i < request.gradients[g].keys.size; ++i) batch.Add(g, i);
    }
    const Keys keys{batch.keys().data(), batch.keys().size()};
    const auto read = [&](ColumnId column, char* rows) {
      first.storage().Find(column, keys, rows, ThreadsOf(context));
    };
    batch.Run(read, BytesOf(Output(context, 0, WithRows(keys.size, first.shard->row_shape))));
  }
};

TFRA_COMPAT_REGISTER(Sweep);
TFRA_COMPAT_REGISTER(Sum);
TFRA_COMPAT_REGISTER(Evaluate);

}  // namespace
}  // namespace tfra_compat
