// Ops that only save time: each does the work of several stock ops.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/ops/gradient_slice.h"
#include "kernels/ops/router.h"
#include "kernels/ops/signatures.h"
#include "kernels/ops/support.h"
#include "kernels/table/key_index.h"

namespace tfra_compat {
namespace {

absl::Status Vectors(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->UnknownShapeOfRank(1));
  return absl::Status();
}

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
      return absl::Status();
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

// What a safe sparse lookup does to its ids: drops the negative ones, gives each empty row the
// default, and finds the distinct ones.
REGISTER_OP("TfraCompatPrepareSparse")
    .Input("indices: int64")
    .Input("ids: int64")
    .Input("dense_shape: int64")
    .Input("default_id: int64")
    .Output("unique: int64")
    .Output("positions: int32")
    .Output("segments: int64")
    .Output("is_empty: bool")
    .SetShapeFn(Vectors);

template <typename T>
T* Vector(tf::OpKernelContext* context, int index, int64_t size) {
  return reinterpret_cast<T*>(BytesOf(Output(context, index, {size})));
}

void RequireInt32Positions(size_t count) {
  if (count > INT32_MAX) Fail(ErrorCode::kInvalidArgument, "a lookup has too many ids: ", count);
}

// Moves the distinct ids to the front, in order of first use. Returns their number.
size_t KeepFirstOfEach(std::vector<int64_t>& ids, int32_t* positions) {
  size_t mask = 1;
  while (mask < 4 * ids.size()) mask = 2 * mask + 1;
  std::vector<int32_t> slots(mask + 1, -1);
  size_t distinct = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    size_t slot = Mix(ids[i]) & mask;
    while (slots[slot] >= 0 && ids[slots[slot]] != ids[i]) slot = (slot + 1) & mask;
    if (slots[slot] < 0) {
      slots[slot] = distinct;
      ids[distinct++] = ids[i];
    }
    positions[i] = slots[slot];
  }
  return distinct;
}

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
    char* out =
        BytesOf(Output(context, 0, DimsOfRows(context->input(0).NumElements(), row_shape_)));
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
      auto out = Output(context, part, DimsOfRows(count, row_shape_))->unaligned_flat<T>();
      std::fill_n(out.data(), out.size(), T{0});
      for (int64_t row = 0; row < count; ++row) sums.push_back(out.data() + row * width);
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

class PrepareSparseKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Subject&) override {
    const tf::Tensor& indices = context->input(0);
    const Keys ids = KeysOf(context->input(1)), dense_shape = KeysOf(context->input(2));
    const Keys default_id = KeysOf(context->input(3));
    if (indices.dims() != 2 || indices.dim_size(1) < 1 || context->input(1).dims() != 1 ||
        indices.dim_size(0) != static_cast<int64_t>(ids.size) ||
        indices.dim_size(1) != static_cast<int64_t>(dense_shape.size) || default_id.size != 1) {
      Fail(ErrorCode::kInvalidArgument, "the indices, ids and shape of a sparse lookup disagree");
    }
    const int64_t rows = dense_shape.data[0];
    bool* is_empty = Vector<bool>(context, 3, rows);
    const auto row_of = [index = KeysOf(indices).data, rank = dense_shape.size](size_t i) {
      return index[i * rank];
    };

    // A counting sort by row, which keeps the order within a row.
    std::vector<int64_t> next(rows);
    for (size_t i = 0; i < ids.size; ++i) {
      if (ids.data[i] < 0) continue;
      if (row_of(i) < 0 || row_of(i) >= rows) {
        Fail(ErrorCode::kInvalidArgument, "a sparse lookup has an id in row ", row_of(i),
             ", which is not in [0, ", rows, ")");
      }
      ++next[row_of(i)];
    }
    int64_t count = 0;
    for (int64_t row = 0; row < rows; ++row) {
      is_empty[row] = next[row] == 0;
      count += std::max<int64_t>(std::exchange(next[row], count), 1);
    }
    RequireInt32Positions(count);
    int64_t* segments = Vector<int64_t>(context, 2, count);
    std::vector<int64_t> sorted(count, default_id.data[0]);
    for (int64_t row = 0; row < rows; ++row) segments[next[row]] = row;
    for (size_t i = 0; i < ids.size; ++i) {
      if (ids.data[i] < 0) continue;
      const int64_t at = next[row_of(i)]++;
      segments[at] = row_of(i);
      sorted[at] = ids.data[i];
    }

    const size_t distinct = KeepFirstOfEach(sorted, Vector<int32_t>(context, 1, count));
    std::copy_n(sorted.begin(), distinct, Vector<int64_t>(context, 0, distinct));
  }

  static Keys KeysOf(const tf::Tensor& tensor) {
    return {reinterpret_cast<const int64_t*>(BytesOf(tensor)),
            static_cast<size_t>(tensor.NumElements())};
  }
};

TFRA_COMPAT_REGISTER(Partition);
TFRA_COMPAT_REGISTER(PrepareSparse);
TFRA_COMPAT_REGISTER(PartitionDistinct);
TFRA_COMPAT_REGISTER(Spread);
TFRA_COMPAT_REGISTER(Collect);

}  // namespace
}  // namespace tfra_compat
