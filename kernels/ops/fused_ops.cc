// Ops that only save time: each does the work of several stock ops.

#include "kernels/ops/fused_ops.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/ops/gradient_slice.h"
#include "kernels/ops/reused_outputs.h"
#include "kernels/ops/router.h"
#include "kernels/ops/signatures.h"
#include "kernels/ops/support.h"

namespace tfra_compat {
namespace {

// Each shard's indices of `ids`, and where in `ids` they were.
TFRA_COMPAT_REGISTER_ROUTING_OP("TfraCompatPartition")
    .Output("indices: shards * Tids")
    .Output("positions: shards * int32")
    .SetShapeFn(Vectors);

// Each shard's distinct indices, and for each id its place in the concatenation of those.
TFRA_COMPAT_REGISTER_ROUTING_OP("TfraCompatPartitionDistinct")
    .Output("indices: shards * Tids")
    .Output("places: int32")
    .SetShapeFn([](InferenceContext* c) {
      TF_RETURN_IF_ERROR(Vectors(c));
      c->set_output(c->num_outputs() - 1, c->Vector(c->NumElements(c->input(0))));
      return Status();
    });

// The rows at `places` in the concatenation of `parts`.
REGISTER_OP("TfraCompatSpread")
    .Input("places: int32")
    .Input("parts: N * dtype")
    .Output("rows: dtype")
    .Attr("N: int >= 1")
    .Attr(kDtype)
    .Attr("row_shape: shape")
    .SetShapeFn(RowsOfFirstInput);

// The gradient of that: for each of `indices`, the sum of its rows, in their order.
REGISTER_OP("TfraCompatCollect")
    .Input("places: int32")
    .Input("rows: dtype")
    .Input("indices: N * Tids")
    .Input("slice: P * int32")
    .Output("parts: N * dtype")
    .Attr("row_shape: shape")
    .Attr("P: int >= 0 = 0")
    .Attr("slice_index: int = 0")
    .Attr("N: int >= 1")
    .Attr("dtype: {float, double}")
    .Attr(kIdType)
    .SetShapeFn(UnknownShape);

class SplittingKernel : public RoutingKernel {
 public:
  using RoutingKernel::RoutingKernel;

 protected:
  // Outputs each shard's indices. Returns the place of each id in the concatenation of those.
  std::vector<int32_t> Split(tf::OpKernelContext* context, Keys ids) const {
    return input_type(0) == tf::DT_INT64 ? SplitAs<int64_t>(context, ids)
                                         : SplitAs<int32_t>(context, ids);
  }

  int shards() const { return geometry().shards(); }

 private:
  template <typename Id>
  std::vector<int32_t> SplitAs(tf::OpKernelContext* context, Keys ids) const {
    std::vector<Geometry::Location> locations(ids.size);
    std::vector<int32_t> places(ids.size), starts(shards() + 1);
    for (size_t i = 0; i < ids.size; ++i) {
      locations[i] = geometry().Locate(ids.data[i]);
      places[i] = starts[locations[i].shard + 1]++;
    }
    std::vector<Id*> indices(shards());
    for (int shard = 0; shard < shards(); ++shard) {
      indices[shard] = Vector<Id>(context, shard, starts[shard + 1]);
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (size_t i = 0; i < ids.size; ++i) {
      indices[locations[i].shard][places[i]] = locations[i].index;
      places[i] += starts[locations[i].shard];
    }
    return places;
  }
};

class PartitionKernel : public SplittingKernel {
  using SplittingKernel::SplittingKernel;

  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const Ids ids(context->input(0));
    CheckRange(ids.keys(), subject);
    RequireInt32Positions(ids.keys().size);
    const std::vector<int32_t> places = Split(context, ids.keys());
    std::vector<int32_t> positions(places.size());
    for (size_t i = 0; i < places.size(); ++i) positions[places[i]] = i;
    const int32_t* next = positions.data();
    for (int shard = 0; shard < shards(); ++shard) {
      const int64_t count = context->mutable_output(shard)->NumElements();
      std::copy_n(next, count, Vector<int32_t>(context, shards() + shard, count));
      next += count;
    }
  }
};

class PartitionDistinctKernel : public SplittingKernel {
  using SplittingKernel::SplittingKernel;

  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const Ids given(context->input(0));
    CheckRange(given.keys(), subject);
    RequireInt32Positions(given.keys().size);
    std::vector<int64_t> ids(given.keys().begin(), given.keys().end());
    int32_t* out = Vector<int32_t>(context, shards(), ids.size());
    const size_t distinct = KeepFirstOfEach(ids, out);
    const std::vector<int32_t> places = Split(context, {ids.data(), distinct});
    for (size_t i = 0; i < ids.size(); ++i) out[i] = places[out[i]];
  }
};

std::vector<int64_t> DimsOfRows(int64_t count, const tf::TensorShape& row_shape) {
  std::vector<int64_t> dims = DimsOf(row_shape);
  dims.insert(dims.begin(), count);
  return dims;
}

// Calls `visit(i, row)` with the row at each of the places that input 0 holds.
template <typename Row, typename Visitor>
void ForEachPlace(tf::OpKernelContext* context, const std::vector<Row>& rows, Visitor&& visit) {
  const auto places = context->input(0).unaligned_flat<int32_t>();
  for (int64_t i = 0; i < places.size(); ++i) {
    if (static_cast<size_t>(places(i)) >= rows.size()) {
      Fail(ErrorCode::kInvalidArgument, "the ids and the rows of a lookup disagree");
    }
    visit(i, rows[places(i)]);
  }
}

class SpreadKernel : public Kernel {
 public:
  explicit SpreadKernel(tf::OpKernelConstruction* c)
      : Kernel(c), row_shape_(Attr<tf::TensorShape>(c, "row_shape")) {}

 private:
  void Run(tf::OpKernelContext* context, Subject&) override {
    const size_t row_bytes = row_shape_.num_elements() * tf::DataTypeSize(output_type(0));
    std::vector<const char*> rows;
    rows.reserve(context->input(0).NumElements());
    for (int part = 1; part < num_inputs(); ++part) {
      const auto bytes = context->input(part).tensor_data();
      for (size_t end = row_bytes; row_bytes > 0 && end <= bytes.size(); end += row_bytes) {
        rows.push_back(bytes.data() + end - row_bytes);
      }
    }
    char* out = ReusedOutput(context, 0, DimsOfRows(context->input(0).NumElements(), row_shape_));
    ForEachPlace(context, rows,
                 [=](int64_t i, const char* row) { CopyRow(out + i * row_bytes, row, row_bytes); });
  }

  const tf::TensorShape row_shape_;
};

class CollectKernel : public Kernel {
 public:
  explicit CollectKernel(tf::OpKernelConstruction* c)
      : Kernel(c), row_shape_(Attr<tf::TensorShape>(c, "row_shape")), slice_(c) {}

 private:
  void Run(tf::OpKernelContext* context, Subject&) override {
    const tf::Tensor& rows = context->input(1);
    const int64_t count = context->input(0).NumElements(), width = row_shape_.num_elements();
    std::string copy;
    SliceReader::Rows given{BytesOf(rows),
                            static_cast<size_t>(width * tf::DataTypeSize(rows.dtype()))};
    if (slice_.inputs() > 0) {
      given = slice_.Read(context, rows, count, width, copy);
    } else if (rows.NumElements() != count * width) {
      Fail(ErrorCode::kInvalidArgument, "a lookup of ", count, " ids has a gradient of shape ",
           rows.shape().DebugString());
    }
    if (rows.dtype() == tf::DT_FLOAT) return Sum<float>(context, given, width);
    Sum<double>(context, given, width);
  }

  template <typename T>
  void Sum(tf::OpKernelContext* context, SliceReader::Rows given, size_t width) const {
    std::vector<T*> sums;
    sums.reserve(context->input(0).NumElements());
    for (int part = 0; part < num_outputs(); ++part) {
      const int64_t count = context->input(2 + part).NumElements();
      T* out = reinterpret_cast<T*>(ReusedOutput(context, part, DimsOfRows(count, row_shape_)));
      std::fill_n(out, count * width, T{0});
      for (int64_t row = 0; row < count; ++row) sums.push_back(out + row * width);
    }
    const int64_t count = context->input(0).NumElements();
    ForEachPlace(context, sums, [=](int64_t i, T* __restrict sum) {
      // Slices lie too far apart for the processor to fetch the next by itself.
      constexpr int64_t kAhead = 16;
      if (i + kAhead < count) Prefetch(given.data + (i + kAhead) * given.stride, width * sizeof(T));
      const T* values = reinterpret_cast<const T*>(given.data + i * given.stride);
      for (size_t j = 0; j < width; ++j) sum[j] += values[j];
    });
  }

  const tf::TensorShape row_shape_;
  const SliceReader slice_;
};

TFRA_COMPAT_REGISTER(Partition);
TFRA_COMPAT_REGISTER(PartitionDistinct);
TFRA_COMPAT_REGISTER(Spread);
TFRA_COMPAT_REGISTER(Collect);

}  // namespace
}  // namespace tfra_compat
