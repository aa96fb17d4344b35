// A safe sparse lookup, which is behind every feature column, in three ops around its table's.
//
// A *bag* holds the ids of one example, and an *entry* is one id in a bag. PrepareBags lists the
// entries bag by bag, CombineBags makes one row of each bag, and BagGradient is the gradient of
// that. They add and scale in the order of TensorFlow's kernels, and refuse what those refuse.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/ops/fused_ops.h"
#include "kernels/ops/gradient_slice.h"

namespace tfra_compat {
namespace {

// Drops negative ids, gives each empty bag the default id at weight 1, and finds the distinct ids.
//
// `layout` is the indices and the dense shape of a sparse tensor, or else a dense feature with a
// line for each bag. That has an id for each of its values, of which '' and -1 stand for none.
// `weights` are those of the other values, unless they are a dense feature too, in which 0 stands
// for none. `needs_bags` refuses an empty batch, as a reshape to [batch size, -1] does.
// `bag_count`, unless it is -1, is the number of bags whatever the lines of a dense feature.
REGISTER_OP("TfraCompatPrepareBags")
    .Input("ids: int64")
    .Input("default_id: int64")
    .Input("layout: Tlayout")
    .Input("weights: W * float")
    .Output("distinct: int64")
    .Output("positions: int32")
    .Output("bags: int64")
    .Output("is_empty: bool")
    .Output("kept_weights: W * float")
    .Attr("Tlayout: list({string, int32, int64}) >= 1")
    .Attr("W: int >= 0")
    .Attr("bag_count: int >= -1 = -1")
    .Attr("dense_weights: bool = false")
    .Attr("only_positive_weights: bool = false")
    .Attr("needs_bags: bool = false")
    .SetShapeFn(Vectors);

// The inputs that PrepareBags gives. With `places`, the rows of the distinct ids are in parts, and
// each of `places` says whose rows one part holds.
#define TFRA_COMPAT_REGISTER_BAG_OP(name)         \
  REGISTER_OP(name)                               \
      .Input("distinct: int64")                   \
      .Input("positions: int32")                  \
      .Input("bags: int64")                       \
      .Input("is_empty: bool")                    \
      .Input("weights: W * float")                \
      .Input("places: S * int32")                 \
      .Attr("W: int >= 0")                        \
      .Attr("S: int >= 0")                        \
      .Attr("N: int >= 1")                        \
      .Attr("width: int >= 1")                    \
      .Attr("combiner: {'sum', 'mean', 'sqrtn'}") \
      .Attr("clears_empty_bags: bool")

Status RowsOfWidth(InferenceContext* c) {
  int64_t width;
  TF_RETURN_IF_ERROR(c->GetAttr("width", &width));
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Matrix(c->UnknownDim(), width));
  return Status();
}

TFRA_COMPAT_REGISTER_BAG_OP("TfraCompatCombineBags")
    .Input("parts: N * float")
    .Output("combined: float")
    .Attr("needs_bags: bool = false")
    .SetShapeFn(RowsOfWidth);

// It takes `combined` only to run after the lookup, and to fail with it.
TFRA_COMPAT_REGISTER_BAG_OP("TfraCompatBagGradient")
    .Input("combined: float")
    .Input("gradient: float")
    .Input("slice: P * int32")
    .Output("parts: N * float")
    .Attr("P: int >= 0 = 0")
    .Attr("slice_index: int = 0")
    .SetShapeFn(RowsOfWidth);

template <typename T>
absl::Span<const T> ElementsOf(const tf::Tensor& tensor) {
  return absl::Span<const T>(reinterpret_cast<const T*>(BytesOf(tensor)), tensor.NumElements());
}

void RequireAgreement(bool holds, const char* what) {
  if (!holds) Fail(ErrorCode::kInvalidArgument, "the ", what, " of a sparse lookup disagree");
}

void RequireBags(bool needs_bags, size_t bags) {
  if (!needs_bags || bags > 0) return;
  Fail(ErrorCode::kInvalidArgument, "a linear model cannot reshape the ids of an empty batch");
}

class PrepareBagsKernel : public Kernel {
 public:
  explicit PrepareBagsKernel(tf::OpKernelConstruction* c)
      : Kernel(c),
        layout_inputs_(Attr<tf::DataTypeVector>(c, "Tlayout").size()),
        bag_count_(Attr<int64_t>(c, "bag_count")),
        is_weighted_(Attr<int>(c, "W") > 0),
        dense_weights_(Attr<bool>(c, "dense_weights")),
        only_positive_weights_(Attr<bool>(c, "only_positive_weights")),
        needs_bags_(Attr<bool>(c, "needs_bags")) {}

 private:
  static constexpr int kIds = 0, kDefaultId = 1, kLayout = 2;

  struct Entries {
    int64_t bag_count;
    std::vector<int64_t> ids, bags;
    std::vector<float> weights;
  };

  void Run(tf::OpKernelContext* context, Subject&) override {
    RequireAgreement(layout_inputs_ <= 2 && num_outputs() <= 5, "inputs");
    RequireAgreement(context->input(kDefaultId).dims() == 0, "default id and the ids");
    Entries entries = layout_inputs_ == 1 ? FromDense(context) : FromSparse(context);
    if (bag_count_ >= 0) entries.bag_count = bag_count_;
    RequireBags(needs_bags_, entries.bag_count);
    RequireInt32Positions(entries.bag_count);
    Prune(context, entries);
    Fill(context, entries);
    const size_t count = entries.ids.size();
    const size_t distinct = KeepFirstOfEach(entries.ids, Vector<int32_t>(context, 1, count));
    std::copy_n(entries.ids.begin(), distinct, Vector<int64_t>(context, 0, distinct));
    std::copy_n(entries.bags.begin(), count, Vector<int64_t>(context, 2, count));
    if (is_weighted_) std::copy_n(entries.weights.begin(), count, Vector<float>(context, 4, count));
  }

  static Entries FromDense(tf::OpKernelContext* context) {
    const tf::Tensor& values = context->input(kLayout);
    RequireAgreement(values.dims() >= 1 && values.dims() <= 2, "rank and the values");
    RequireAgreement(values.shape() == context->input(kIds).shape(), "values and the ids");
    if (values.dtype() == tf::DT_INT64) return Present<int64_t>(context);
    if (values.dtype() == tf::DT_INT32) return Present<int32_t>(context);
    return Present<tf::tstring>(context);
  }

  static bool IsMissing(const tf::tstring& value) { return value.empty(); }
  static bool IsMissing(int64_t value) { return value == -1; }

  template <typename T>
  static Entries Present(tf::OpKernelContext* context) {
    const auto ids = ElementsOf<int64_t>(context->input(kIds));
    const auto values = ElementsOf<T>(context->input(kLayout));
    Entries entries{context->input(kLayout).dim_size(0), std::vector<int64_t>(ids.size()),
                    std::vector<int64_t>(ids.size())};
    const size_t line = ids.empty() ? 0 : ids.size() / entries.bag_count;
    size_t count = 0;
    for (size_t i = 0, bag = 0; i < ids.size(); ++bag) {
      for (const size_t end = i + line; i < end; ++i) {
        entries.ids[count] = ids[i];
        entries.bags[count] = bag;
        count += !IsMissing(values[i]);
      }
    }
    entries.ids.resize(count);
    entries.bags.resize(count);
    return entries;
  }

  static Entries FromSparse(tf::OpKernelContext* context) {
    const tf::Tensor &indices = context->input(kLayout), &shape = context->input(kLayout + 1);
    RequireAgreement(indices.dtype() == tf::DT_INT64 && shape.dtype() == tf::DT_INT64 &&
                         indices.dims() == 2 && shape.dims() == 1 && shape.NumElements() >= 1 &&
                         indices.dim_size(1) == shape.NumElements() &&
                         context->input(kIds).dims() == 1,
                     "indices, the ids and the shape");
    const auto ids = ElementsOf<int64_t>(context->input(kIds));
    const auto dims = ElementsOf<int64_t>(shape), index = ElementsOf<int64_t>(indices);
    Entries entries{ShapeOf({dims.begin(), dims.end()}).dim_size(0),
                    {ids.begin(), ids.end()},
                    std::vector<int64_t>(indices.dim_size(0))};
    for (size_t i = 0; i < entries.bags.size(); ++i) entries.bags[i] = index[i * dims.size()];
    return entries;
  }

  // TensorFlow compares the lengths only by broadcasting a mask, and by gathering what that keeps.
  // So one id without a weight is no error: it is what a dense weight of zero leaves.
  void Prune(tf::OpKernelContext* context, Entries& entries) const {
    std::vector<float>& weights = entries.weights;
    std::vector<int64_t>&ids = entries.ids, &bags = entries.bags;
    size_t count = ids.size(), kept = 0;
    if (is_weighted_) {
      const tf::Tensor& given = context->input(kLayout + layout_inputs_);
      weights.resize(given.NumElements());
      size_t present = 0;
      for (const float weight : ElementsOf<float>(given)) {
        weights[present] = weight;
        present += !dense_weights_ || weight != 0;
      }
      weights.resize(present);
      const bool broadcasts = weights.size() == count || weights.size() == 1 || count == 1;
      RequireAgreement((dense_weights_ || given.dims() == 1) && broadcasts, "ids and the weights");
      if (count == 1) count = ids[0] < 0 ? 0 : weights.size();
    }
    for (size_t i = 0; i < count; ++i) {
      RequireAgreement(i < ids.size(), "ids and the weights");
      if (ids[i] < 0) continue;
      RequireAgreement(i < bags.size(), "indices and the ids");
      if (is_weighted_) {
        RequireAgreement(i < weights.size(), "ids and the weights");
        if (only_positive_weights_ && !(weights[i] > 0)) continue;
        weights[kept] = weights[i];
      }
      if (bags[i] < 0 || bags[i] >= entries.bag_count) {
        Fail(ErrorCode::kInvalidArgument, "a sparse lookup has an id in row ", bags[i],
             ", which is not in [0, ", entries.bag_count, ")");
      }
      ids[kept] = ids[i];
      bags[kept++] = bags[i];
    }
    ids.resize(kept);
    bags.resize(kept);
  }

  static bool AreSortedWithNoGap(const std::vector<int64_t>& bags, int64_t bag_count) {
    uint64_t steps = 0;
    for (size_t i = 1; i < bags.size(); ++i) steps |= bags[i] - bags[i - 1];
    return steps <= 1 && !bags.empty() && bags.front() == 0 && bags.back() == bag_count - 1;
  }

  // Sorts the entries by bag, keeping their order within each, and fills the empty bags.
  void Fill(tf::OpKernelContext* context, Entries& entries) const {
    const int64_t bag_count = entries.bag_count;
    RequireInt32Positions(entries.ids.size() + bag_count);
    bool* is_empty = Vector<bool>(context, 3, bag_count);
    if (AreSortedWithNoGap(entries.bags, bag_count)) {
      std::fill_n(is_empty, bag_count, false);
      return;
    }
    std::vector<int32_t> next(bag_count);
    for (const int64_t bag : entries.bags) ++next[bag];
    size_t count = 0;
    for (int64_t bag = 0; bag < bag_count; ++bag) {
      is_empty[bag] = next[bag] == 0;
      count += std::max(std::exchange(next[bag], count), 1);
    }
    const int64_t default_id = ElementsOf<int64_t>(context->input(kDefaultId))[0];
    Entries filled{bag_count, std::vector<int64_t>(count, default_id), std::vector<int64_t>(count),
                   std::vector<float>(is_weighted_ ? count : 0, 1)};
    for (int64_t bag = 0; bag < bag_count; ++bag) filled.bags[next[bag]] = bag;
    for (size_t i = 0; i < entries.ids.size(); ++i) {
      const int32_t at = next[entries.bags[i]]++;
      filled.ids[at] = entries.ids[i];
      filled.bags[at] = entries.bags[i];
      if (is_weighted_) filled.weights[at] = entries.weights[i];
    }
    entries = std::move(filled);
  }

  const int layout_inputs_;
  const int64_t bag_count_;
  const bool is_weighted_, dense_weights_, only_positive_weights_, needs_bags_;
};

// Reads and checks the inputs of TFRA_COMPAT_REGISTER_BAG_OP.
class BagKernel : public Kernel {
 public:
  explicit BagKernel(tf::OpKernelConstruction* c)
      : Kernel(c),
        width_(Attr<int64_t>(c, "width")),
        first_place_(kWeights + Attr<int>(c, "W")),
        places_(Attr<int>(c, "S")),
        parts_(Attr<int>(c, "N")),
        first_own_input_(first_place_ + places_),
        is_mean_(Attr<std::string>(c, "combiner") == "mean"),
        is_sum_(Attr<std::string>(c, "combiner") == "sum"),
        clears_empty_bags_(Attr<bool>(c, "clears_empty_bags")) {}

 protected:
  static constexpr int kDistinct = 0, kPositions = 1, kBags = 2, kIsEmpty = 3, kWeights = 4;

  struct Bag {
    size_t number, size;
    const int32_t* positions;
    const float* weights;  // Null without weights.
    bool is_cleared;
  };

  static int64_t BagCount(tf::OpKernelContext* context) {
    return context->input(kIsEmpty).NumElements();
  }

  // The row of each distinct id. `part(number, rows)` gives the start of a part of so many rows.
  template <typename Float, typename Part>
  std::vector<Float*> Rows(tf::OpKernelContext* context, Part&& part) const {
    std::vector<Float*> rows(context->input(kDistinct).NumElements());
    RequireAgreement(parts_ == std::max(places_, 1), "parts and their places");
    if (places_ == 0) {
      Float* first = part(0, rows.size());
      for (size_t i = 0; i < rows.size(); ++i) rows[i] = first + i * width_;
      return rows;
    }
    size_t placed = 0;
    for (int number = 0; number < places_; ++number) {
      const auto places = ElementsOf<int32_t>(context->input(first_place_ + number));
      Float* row = part(number, places.size());
      for (const size_t place : places) {
        RequireAgreement(place < rows.size() && !rows[place], "parts and their places");
        rows[place] = row;
        row += width_;
      }
      placed += places.size();
    }
    RequireAgreement(placed == rows.size(), "parts and their places");
    return rows;
  }

  // Calls `visit(bag, width)` for each. The usual widths are constants, so that loops unroll.
  template <typename Visitor>
  void ForEachBag(tf::OpKernelContext* context, Visitor&& visit) const {
    const auto positions = ElementsOf<int32_t>(context->input(kPositions));
    const auto bags = ElementsOf<int64_t>(context->input(kBags));
    const auto is_empty = ElementsOf<bool>(context->input(kIsEmpty));
    const bool is_weighted = first_place_ > kWeights;
    const auto weights =
        is_weighted ? ElementsOf<float>(context->input(kWeights)) : absl::Span<const float>();
    const size_t count = positions.size(), distinct = context->input(kDistinct).NumElements();
    RequireAgreement(bags.size() == count && (!is_weighted || weights.size() == count), "entries");
    const auto run = [&](auto width) {
      size_t end = 0;
      for (size_t bag = 0; bag < is_empty.size(); ++bag) {
        const size_t first = end;
        for (; end < count && static_cast<size_t>(bags[end]) == bag; ++end) {
          RequireAgreement(static_cast<size_t>(positions[end]) < distinct, "entries and the ids");
        }
        RequireAgreement(end > first, "entries and the bags");
        visit(Bag{bag, end - first, &positions[first], is_weighted ? &weights[first] : nullptr,
                  clears_empty_bags_ && is_empty[bag]},
              width);
      }
      RequireAgreement(end == count, "entries and the bags");
    };
    if (width_ == 1) return run(std::integral_constant<size_t, 1>());
    if (width_ == 8) return run(std::integral_constant<size_t, 8>());
    if (width_ == 16) return run(std::integral_constant<size_t, 16>());
    run(width_);
  }

  // What a weighted bag is divided by, unless that is 0.
  float Divisor(const Bag& bag) const {
    float sum = 0;
    for (size_t i = 0; i < bag.size; ++i) sum += bag.weights[i] * (is_mean_ ? 1 : bag.weights[i]);
    return is_mean_ ? sum : std::sqrt(sum);
  }

  const size_t width_;
  const int first_place_, places_, parts_, first_own_input_;
  const bool is_mean_, is_sum_, clears_empty_bags_;
};

class CombineBagsKernel : public BagKernel {
 public:
  explicit CombineBagsKernel(tf::OpKernelConstruction* c)
      : BagKernel(c), needs_bags_(Attr<bool>(c, "needs_bags")) {}

 private:
  void Run(tf::OpKernelContext* context, Subject&) override {
    RequireBags(needs_bags_, BagCount(context));
    const auto rows = Rows<const float>(context, [&](int number, int64_t count) {
      const tf::Tensor& part = context->input(first_own_input_ + number);
      RequireAgreement(part.shape() == ShapeOf({count, static_cast<int64_t>(width_)}),
                       "ids and the rows");
      return ElementsOf<float>(part).data();
    });
    tf::Tensor* combined = Output(context, 0, {BagCount(context), static_cast<int64_t>(width_)});
    float* first = reinterpret_cast<float*>(BytesOf(combined));
    std::vector<float> group(width_);
    ForEachBag(context, [&](const Bag& bag, auto width) {
      float* out = first + bag.number * width;
      if (bag.is_cleared) {
        std::fill_n(out, size_t{width}, 0.0f);
      } else if (bag.weights) {
        Weigh(bag, rows.data(), width, out);
      } else {
        Reduce(bag, rows.data(), width, out, group.data());
      }
    });
  }

  template <typename Width>
  void Weigh(const Bag& bag, const float* const* rows, Width width, float* __restrict out) const {
    for (size_t j = 0; j < width; ++j) out[j] = 0;
    for (size_t i = 0; i < bag.size; ++i) {
      const float *row = rows[bag.positions[i]], weight = bag.weights[i];
      for (size_t j = 0; j < width; ++j) out[j] += row[j] * weight;
    }
    if (is_sum_) return;
    const float divisor = Divisor(bag);
    for (size_t j = 0; j < width; ++j) out[j] = divisor == 0 ? 0 : out[j] / divisor;
  }

  // TensorFlow sums up to nine rows, and then adds the sum of each further eight.
  template <typename Width>
  void Reduce(const Bag& bag, const float* const* rows, Width width, float* __restrict out,
              float* __restrict group) const {
    const auto sum = [&](size_t first, size_t end, float* __restrict to) {
      std::memcpy(to, rows[bag.positions[first]], width * sizeof(float));
      for (size_t i = first + 1; i < end; ++i) {
        const float* row = rows[bag.positions[i]];
        for (size_t j = 0; j < width; ++j) to[j] += row[j];
      }
    };
    if (bag.size == 1) return sum(0, 1, out);
    const size_t head = (bag.size - 2) % 8 + 2;
    sum(0, head, out);
    for (size_t first = head; first < bag.size; first += 8) {
      sum(first, first + 8, group);
      for (size_t j = 0; j < width; ++j) out[j] += group[j];
    }
    if (is_sum_) return;
    const float divisor = is_mean_ ? bag.size : std::sqrt(static_cast<double>(bag.size));
    if (head == bag.size) {
      for (size_t j = 0; j < width; ++j) out[j] *= 1 / divisor;
    } else {
      for (size_t j = 0; j < width; ++j) out[j] /= divisor;
    }
  }

  const bool needs_bags_;
};

class BagGradientKernel : public BagKernel {
 public:
  explicit BagGradientKernel(tf::OpKernelConstruction* c) : BagKernel(c), slice_(c) {}

 private:
  void Run(tf::OpKernelContext* context, Subject&) override {
    const tf::Tensor& gradient = context->input(first_own_input_ + 1);
    const int64_t bags = BagCount(context), width = width_;
    std::string copy;
    SliceReader::Rows given{BytesOf(gradient), width_ * sizeof(float)};
    if (slice_.inputs() > 0) {
      given = slice_.Read(context, gradient, bags, width, copy);
    } else {
      RequireAgreement(gradient.NumElements() == ShapeOf({bags, width}).num_elements(),
                       "result and the gradient");
    }
    const auto sums = Rows<float>(context, [&](int number, int64_t count) {
      float* part = reinterpret_cast<float*>(BytesOf(Output(context, number, {count, width})));
      std::fill_n(part, count * width, 0.0f);
      return part;
    });
    std::vector<float> scaled(width_);
    ForEachBag(context, [&](const Bag& bag, auto width) {
      // Slices lie too far apart for the processor to fetch the next by itself.
      constexpr size_t kAhead = 16;
      if (bag.number + kAhead < static_cast<size_t>(bags)) {
        Prefetch(given.data + (bag.number + kAhead) * given.stride, width * sizeof(float));
      }
      if (bag.is_cleared) return;
      const auto* row = reinterpret_cast<const float*>(given.data + bag.number * given.stride);
      if (!is_sum_ && (bag.weights || bag.size > 1)) row = Scale(bag, row, width, scaled.data());
      for (size_t i = 0; i < bag.size; ++i) {
        AddWeighted(row, bag.weights ? bag.weights[i] : 1, width, sums[bag.positions[i]]);
      }
    });
  }

  template <typename Width>
  const float* Scale(const Bag& bag, const float* row, Width width, float* __restrict out) const {
    if (bag.weights) {
      const float divisor = Divisor(bag);
      for (size_t j = 0; j < width; ++j) out[j] = divisor == 0 ? 0 : row[j] / divisor;
    } else {
      const double size = bag.size;
      const float factor = 1 / (is_mean_ ? size : std::sqrt(size));
      for (size_t j = 0; j < width; ++j) out[j] = row[j] * factor;
    }
    return out;
  }

  template <typename Width>
  static void AddWeighted(const float* row, float weight, Width width, float* __restrict sum) {
    for (size_t j = 0; j < width; ++j) sum[j] += row[j] * weight;
  }

  const SliceReader slice_;
};

TFRA_COMPAT_REGISTER(PrepareBags);
TFRA_COMPAT_REGISTER(CombineBags);
TFRA_COMPAT_REGISTER(BagGradient);

}  // namespace
}  // namespace tfra_compat
