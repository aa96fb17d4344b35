// The kernels of a training step: lookups, updates, and the routing of ids.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/ops/resources.h"
#include "kernels/ops/reused_outputs.h"
#include "kernels/ops/router.h"
#include "kernels/ops/update_arguments.h"

namespace tfra_compat {
namespace {

// What a tensor of ids addresses: rows, or with `nd` a part of each row.
class Selection {
 public:
  Selection(const tf::Tensor& ids, const ColumnRef& column, bool nd)
      : ids_(ids), keys(ids_.keys()), shape(DimsOf(ids.shape())), width(column.spec().width) {
    const Shape& row_shape = column.shard->row_shape;
    int64_t depth = 1;
    if (nd) {
      depth = shape.empty() ? 0 : shape.back();
      if (depth < 1 || depth > static_cast<int64_t>(row_shape.size()) + 1) {
        Fail(ErrorCode::kInvalidArgument, "indices of shape ", ids.shape().DebugString(),
             " do not address its rows");
      }
      shape.pop_back();
    }
    shape.insert(shape.end(), row_shape.begin() + depth - 1, row_shape.end());
    if (depth > 1) SplitIndices(row_shape, depth);
  }

 private:
  void SplitIndices(const Shape& row_shape, int64_t depth) {
    for (int64_t axis = 1; axis < depth; ++axis) width /= row_shape[axis - 1];
    for (const int64_t* index = keys.begin(); index != keys.end(); index += depth) {
      size_t offset = 0;
      for (int64_t axis = 1; axis < depth; ++axis) {
        if (index[axis] < 0 || index[axis] >= row_shape[axis - 1]) {
          Fail(ErrorCode::kInvalidArgument, "index ", index[axis], " on axis ", axis,
               " is not in [0, ", row_shape[axis - 1], ")");
        }
        offset = offset * row_shape[axis - 1] + index[axis];
      }
      rows_.push_back(index[0]);
      offsets.push_back(offset * width);
    }
    keys = {rows_.data(), rows_.size()};
  }

  const Ids ids_;
  std::vector<int64_t> rows_;

 public:
  Keys keys;
  Shape shape;  // Of all that is selected.
  size_t width;
  std::vector<size_t> offsets;  // Empty for whole rows.
};

class FindKernel : public Kernel {
 public:
  explicit FindKernel(tf::OpKernelConstruction* c) : Kernel(c), nd_(Attr<bool>(c, "nd")) {}

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const ColumnRef column = ColumnInput(context, 0, subject);
    column.CheckType(output_type(0));
    const Selection selection(context->input(1), column, nd_);
    char* out = ReusedOutput(context, 0, selection.shape);
    if (selection.offsets.empty()) {
      return column.Lookup(selection.keys, out, ThreadsOf(context));
    }
    const size_t row_bytes = column.spec().row_bytes(), size = SizeOf(column.spec().type);
    std::string rows(selection.keys.size * row_bytes, '\0');
    column.Lookup(selection.keys, rows.data(), ThreadsOf(context));
    for (size_t i = 0; i < selection.keys.size; ++i) {
      std::memcpy(out + i * selection.width * size,
                  rows.data() + i * row_bytes + selection.offsets[i] * size,
                  selection.width * size);
    }
  }

  const bool nd_;
};

class UpdateKernel : public Kernel {
 public:
  explicit UpdateKernel(tf::OpKernelConstruction* c)
      : Kernel(c), arguments_(c), nd_(Attr<bool>(c, "nd")) {}

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    auto [weights, request] = arguments_.Read(context, subject, ColumnInput);
    const Selection selection(arguments_.ids(context), weights, nd_);
    request.keys = selection.keys;
    request.operand_stride = selection.width * SizeOf(weights.spec().type);
    request.operand_width = selection.width;
    request.offsets = selection.offsets.empty() ? nullptr : selection.offsets.data();
    std::string broadcast;
    if (arguments_.OperandIsScalar(context, selection.shape)) {
      const size_t size = SizeOf(weights.spec().type);
      for (size_t i = 0; i < selection.width; ++i) broadcast.append(request.operands, size);
      request.operands = broadcast.data();
      request.operand_stride = 0;
    }
    if (selection.keys.size == 0) request.operand_width = weights.spec().width;
    weights.Update(request, ThreadsOf(context));
  }

  const UpdateArguments arguments_;
  const bool nd_;
};

class ScaleKernel : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const ColumnRef column = ColumnInput(context, 0, subject);
    column.storage().Scale(column.id, ScalarOf(context->input(1)));
  }
};

// Writes `values` to a new output, as int32 or int64.
template <typename Values>
void SetIds(tf::OpKernelContext* context, int index, const Shape& shape, const Values& values) {
  tf::Tensor* output = Output(context, index, shape);
  if (output->dtype() == tf::DT_INT64) {
    std::copy(values.begin(), values.end(), output->flat<int64_t>().data());
  } else {
    std::copy(values.begin(), values.end(), output->flat<int32_t>().data());
  }
}

// Fills both outputs of a routing op from `locate(id)`.
template <typename Locate>
void Route(tf::OpKernelContext* context, Locate&& locate) {
  const Ids ids(context->input(0));
  const Shape shape = DimsOf(context->input(0).shape());
  int32_t* shard = Output(context, 0, shape)->flat<int32_t>().data();
  std::vector<int64_t> indices;
  indices.reserve(ids.keys().size);
  for (const int64_t id : ids.keys()) {
    const Geometry::Location at = locate(id);
    *shard++ = at.shard;
    indices.push_back(at.index);
  }
  SetIds(context, 1, shape, indices);
}

class RouteKernel : public RoutingKernel {
  using RoutingKernel::RoutingKernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    CheckRange(Ids(context->input(0)).keys(), subject);
    Route(context, [&](int64_t id) { return geometry().Locate(id); });
  }
};

class RouteConcatenatedKernel : public Kernel {
 public:
  explicit RouteConcatenatedKernel(tf::OpKernelConstruction* c)
      : Kernel(c),
        table_name_(Attr<std::string>(c, "table_name")),
        checks_range_(Attr<bool>(c, "checks_range")),
        ends_(Attr<std::vector<int64_t>>(c, "part_rows")) {
    std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
  }

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    subject.table = table_name_;
    Route(context, [&](int64_t id) {
      // TensorFlow's gradient of a concatenation would drop such an id without a word.
      if (id < 0 || id >= ends_.back()) {
        if (!checks_range_) return Geometry::Location{0, -1};
        Fail(ErrorCode::kInvalidArgument, "id ", id, " is not in [0, ", ends_.back(),
             "). A gather from a concatenation keeps that limit, unless all its tables have "
             "out_of_range='zeros'; tf.nn.embedding_lookup does not");
      }
      const int part = std::upper_bound(ends_.begin(), ends_.end(), id) - ends_.begin();
      return Geometry::Location{part, part == 0 ? id : id - ends_[part - 1]};
    });
  }

  const std::string table_name_;
  const bool checks_range_;
  std::vector<int64_t> ends_;
};

class SortedUniqueKernel : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* context, Subject&) override {
    const Ids ids(context->input(0));
    std::vector<std::pair<int64_t, size_t>> sorted;
    for (const int64_t id : ids.keys()) sorted.emplace_back(id, sorted.size());
    std::sort(sorted.begin(), sorted.end());
    int32_t* positions =
        Output(context, 1, DimsOf(context->input(0).shape()))->flat<int32_t>().data();
    std::vector<int64_t> unique;
    for (const auto& [id, position] : sorted) {
      if (unique.empty() || unique.back() != id) unique.push_back(id);
      positions[position] = unique.size() - 1;
    }
    SetIds(context, 0, {static_cast<int64_t>(unique.size())}, unique);
  }
};

class RefuseKernel : public Kernel {
 public:
  explicit RefuseKernel(tf::OpKernelConstruction* c)
      : Kernel(c), message_(Attr<std::string>(c, "message")) {}

 private:
  // Not FailedPrecondition: TensorFlow's recovery code reads that as "not initialised yet".
  void Run(tf::OpKernelContext*, Subject&) override { Fail(ErrorCode::kInvalidArgument, message_); }

  const std::string message_;
};

// Runs only in a Session that does not lower its graph.
class TableCallKernel : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  void Run(tf::OpKernelContext*, Subject&) override {
    Fail(ErrorCode::kInvalidArgument,
         "tfra_compat.table() needs a swapped table. Call install() before the Session is opened");
  }
};

TFRA_COMPAT_REGISTER(Find);
TFRA_COMPAT_REGISTER(Update);
TFRA_COMPAT_REGISTER(Scale);
TFRA_COMPAT_REGISTER(Route);
TFRA_COMPAT_REGISTER(RouteConcatenated);
TFRA_COMPAT_REGISTER(SortedUnique);
TFRA_COMPAT_REGISTER(Refuse);
TFRA_COMPAT_REGISTER(TableCall);

}  // namespace
}  // namespace tfra_compat
