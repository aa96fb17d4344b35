// Ops that only save time: each does the work of several stock ops, or of several messages.

#include <algorithm>
#include <cstring>

#include "kernels/ops/support.h"
#include "kernels/table/key_index.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace tfra_compat {
namespace {

using tf::shape_inference::InferenceContext;

tf::Status Vectors(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->UnknownShapeOfRank(1));
  return tf::Status();
}

// Each shard's indices of `ids`, and where in `ids` they were.
REGISTER_OP("TfraCompatPartition")
    .Input("ids: Tids")
    .Output("indices: shards * Tids")
    .Output("positions: shards * int32")
    .Attr("Tids: {int32, int64}")
    .Attr("declared_rows: int >= 1")
    .Attr("shards: int >= 1")
    .Attr("strategy: {'mod', 'div'}")
    .SetShapeFn(Vectors);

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

// Many tensors as one. Each is its rank, its sizes and its bytes, padded to whole words.
REGISTER_OP("TfraCompatPackMessage")
    .Input("tensors: T")
    .Output("packed: int64")
    .Attr("T: list({float, double, half, bfloat16, int32, int64})")
    .SetShapeFn(Vectors);

REGISTER_OP("TfraCompatUnpackMessage")
    .Input("packed: int64")
    .Output("tensors: T")
    .Attr("T: list({float, double, half, bfloat16, int32, int64})")
    .SetShapeFn(tf::shape_inference::UnknownShape);

template <typename T>
T* Vector(tf::OpKernelContext* context, int index, int64_t size) {
  return reinterpret_cast<T*>(BytesOf(Output(context, index, {size})));
}

void RequireInt32Positions(size_t count) {
  if (count > INT32_MAX) Fail(ErrorCode::kInvalidArgument, "a lookup has too many ids: ", count);
}

class PartitionKernel : public Kernel {
 public:
  explicit PartitionKernel(tf::OpKernelConstruction* c) : Kernel(c) {
    c->SetStatus(Catching({}, [&] {
      geometry_.emplace(Attr<int64_t>(c, "declared_rows"), Attr<int64_t>(c, "shards"),
                        StrategyNamed(Attr<std::string>(c, "strategy")));
    }));
  }

 private:
  void Run(tf::OpKernelContext* context, Subject&) override {
    if (input_type(0) == tf::DT_INT64) return Split<int64_t>(context);
    Split<int32_t>(context);
  }

  template <typename Id>
  void Split(tf::OpKernelContext* context) const {
    const auto ids = context->input(0).unaligned_flat<Id>();
    RequireInt32Positions(ids.size());
    const int shards = geometry_->shards();
    std::vector<Geometry::Location> locations(ids.size());
    std::vector<int64_t> counts(shards);
    for (int64_t i = 0; i < ids.size(); ++i) {
      locations[i] = geometry_->Locate(ids(i));
      ++counts[locations[i].shard];
    }
    std::vector<Id*> indices(shards);
    std::vector<int32_t*> positions(shards);
    for (int shard = 0; shard < shards; ++shard) {
      indices[shard] = Vector<Id>(context, shard, counts[shard]);
      positions[shard] = Vector<int32_t>(context, shards + shard, counts[shard]);
    }
    for (size_t i = 0; i < locations.size(); ++i) {
      *indices[locations[i].shard]++ = locations[i].index;
      *positions[locations[i].shard]++ = i;
    }
  }

  std::optional<Geometry> geometry_;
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

  // Moves the distinct ids to the front, in order of first use. Returns their number.
  static size_t KeepFirstOfEach(std::vector<int64_t>& ids, int32_t* positions) {
    size_t mask = 1;
    while (mask < 2 * ids.size()) mask = 2 * mask + 1;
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
};

int64_t WordsFor(size_t bytes) { return (bytes + sizeof(int64_t) - 1) / sizeof(int64_t); }

class PackMessageKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Subject&) override {
    int64_t words = 0;
    for (int i = 0; i < num_inputs(); ++i) {
      words += 1 + context->input(i).dims() + WordsFor(context->input(i).tensor_data().size());
    }
    int64_t* out = Vector<int64_t>(context, 0, words);
    for (int i = 0; i < num_inputs(); ++i) {
      const tf::Tensor& tensor = context->input(i);
      *out++ = tensor.dims();
      for (const int64_t size : tensor.shape().dim_sizes()) *out++ = size;
      if (const size_t bytes = tensor.tensor_data().size()) {
        out[WordsFor(bytes) - 1] = 0;
        std::memcpy(out, BytesOf(tensor), bytes);
        out += WordsFor(bytes);
      }
    }
  }
};

class UnpackMessageKernel : public Kernel {
  using Kernel::Kernel;

  void Run(tf::OpKernelContext* context, Subject&) override {
    const auto* next = reinterpret_cast<const int64_t*>(BytesOf(context->input(0)));
    const int64_t* const end = next + context->input(0).NumElements();
    const auto take = [&](int64_t words) {
      if (words < 0 || words > end - next) Fail(ErrorCode::kDataLoss, "a message is cut short");
      return std::exchange(next, next + words);
    };
    for (int i = 0; i < num_outputs(); ++i) {
      const int64_t rank = *take(1);
      const int64_t* sizes = take(rank);
      const std::vector<int64_t> dims(sizes, sizes + rank);
      const size_t bytes = ShapeOf(dims).num_elements() * tf::DataTypeSize(output_type(i));
      const int64_t* data = take(WordsFor(bytes));
      tf::Tensor* output = Output(context, i, dims);
      if (bytes > 0) std::memcpy(BytesOf(output), data, bytes);
    }
  }
};

TFRA_COMPAT_REGISTER(Partition);
TFRA_COMPAT_REGISTER(PrepareSparse);
TFRA_COMPAT_REGISTER(PackMessage);
TFRA_COMPAT_REGISTER(UnpackMessage);

}  // namespace
}  // namespace tfra_compat
