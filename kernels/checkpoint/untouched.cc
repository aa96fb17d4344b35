#include "kernels/checkpoint/untouched.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <list>
#include <utility>

#include "kernels/checkpoint/save.h"
#include "kernels/checkpoint/saved_policy.h"

namespace tfra_compat {

// Whether rows are what an initializer gives. Slots cannot show that a row was pretrained, or was
// trained before they were last reset.
class InitialValues {
 public:
  InitialValues(ValueType type, const Pool& pool, size_t width)
      : type_(type), width_(width), samples_(pool.samples().size() / SizeOf(type)) {
    const char* samples = pool.samples().data();
    for (size_t i = 0; i < samples_; ++i) {
      const double value = At(samples, i);
      mean_ += value / samples_;
      least_ = std::min(least_, value);
      most_ = std::max(most_, value);
    }
    for (size_t i = 0; i < samples_; ++i) {
      const double square = std::pow(At(samples, i) - mean_, 2);
      variance_ += square / samples_;
      fourth_moment_ += square * square / samples_;
    }
  }

  // Notes the row for AllLookDrawn.
  bool CouldBeDrawn(const char* row) {
    // A quarter more is beyond six deviations of a normal distribution.
    const double margin = (most_ - least_) / 4;
    double sum = 0, squares = 0;
    bool fits = true, is_zero = true;
    for (size_t j = 0; j < width_; ++j) {
      const double value = At(row, j);
      fits &= value >= least_ - margin && value <= most_ + margin;
      is_zero &= value == 0;
      sum += value - mean_;
      squares += (value - mean_) * (value - mean_);
    }
    // Padding is often set to zero, and FTRL gives zeros to a row whose gradient is.
    if (is_zero && margin > 0) return false;
    if (!fits) return ++misfits_, false;
    ++rows_;
    sum_ += sum;
    squares_ += squares;
    return true;
  }

  // Allows for six standard errors, and for a difference that is too small to matter.
  bool AllLookDrawn() const {
    if (least_ == most_ || rows_ == 0) return true;
    const double count = static_cast<double>(rows_) * width_;
    const double errors = 6 * std::sqrt(1 / count + 1.0 / samples_);
    const double spread_of_squares =
        std::sqrt(std::max(fourth_moment_ - variance_ * variance_, 0.));
    return misfits_ <= rows_ / 10 + 10 &&
           std::fabs(sum_ / count) <= (errors + 0.02) * std::sqrt(variance_) &&
           std::fabs(squares_ / count - variance_) <= errors * spread_of_squares + 0.05 * variance_;
  }

 private:
  double At(const char* values, size_t i) const {
    const auto load = [&](auto value) -> double {
      std::memcpy(&value, values + i * sizeof(value), sizeof(value));
      return value;
    };
    return type_ == ValueType::kFloat64 ? load(0.) : load(0.f);
  }

  const ValueType type_;
  const size_t width_, samples_;
  double least_ = INFINITY, most_ = -INFINITY, mean_ = 0, variance_ = 0, fourth_moment_ = 0;
  // Of the rows that were noted, and about mean_.
  int64_t rows_ = 0, misfits_ = 0;
  double sum_ = 0, squares_ = 0;
};

// One shard of the file, be it of a static variable or of a saved table.
class UntouchedRows::Shard {
 public:
  Shard(const UntouchedRows& table, int number)
      : file_(table.file_),
        names_(table.shards_[number].names),
        shape_(table.shape_),
        spec_{table.geometry_, number,
              table.type_,     RowBytes(table.type_, shape_) / SizeOf(table.type_),
              false,           true} {
    if (!IsSavedAsTable(file_, names_.front())) {
      pools_ = table.shards_[number].pools;
      return;
    }
    for (const std::string& name : names_) {
      saved_.push_back(&tables_.emplace_back(file_, name, spec_.type, shape_).Shard(number));
      if (saved_.back()->keys_from != names_.front()) {
        Fail(ErrorCode::kFailedPrecondition, name, " was not saved as a slot of ", names_.front());
      }
      pools_.push_back(saved_.back()->pool);
    }
    spec_.wide = saved_.front()->header.wide;
  }

  // Marks the rows that stay, and adds to the counts or the objection of `table`.
  void Survey(UntouchedRows& table, std::vector<bool>& stays) const {
    // A table that was never static may declare far more rows than there are bits.
    if (!saved_.empty() && saved_.front()->header.base.rows == 0) return;
    stays.assign(spec_.rows(), holds_initial_rows());
    if (holds_initial_rows()) return;
    const size_t bytes = spec_.row_bytes();
    std::string constant(bytes, '\0');
    for (size_t c = 1; c < names_.size(); ++c) {
      if (pools_[c].bits() > 0) {
        table.objection_ = "its slot " + names_[c] + " does not start from a constant";
        return;
      }
      pools_[c].Draw(0, spec_.width, constant.data());
      ForEachBaseRow(c, [&](int64_t index, const char* row) {
        if (std::memcmp(row, constant.data(), bytes) != 0) stays[index] = true;
      });
    }
    InitialValues initial(spec_.type, pools_.front(), spec_.width);
    ForEachBaseRow(0, [&](int64_t index, const char* row) {
      if (!stays[index] && !initial.CouldBeDrawn(row)) stays[index] = true;
      ++table.base_rows_;
      table.untouched_rows_ += !stays[index];
    });
    if (initial.AllLookDrawn()) return;
    table.objection_ =
        "the rows that its slots call untrained are not spread as its initializer spreads them, so "
        "they were pretrained, warm-started or decayed";
  }

  void Write(const std::vector<bool>& stays, TensorWriter& out) {
    const std::string prefix = ShardPrefix(names_.front(), spec_.shard);
    std::optional<PolicyState> state;
    if (const auto policy = SavedPolicy::Find(file_, prefix)) {
      state = SavedPolicy::Merge({*policy}, spec_);
      if (policy->has_usage()) spec_.policy.evict = Eviction::kLru;
    }
    const auto stream = [&](size_t c, const ChunkVisitor& visit) {
      // As when a policy is turned on, the rows count as updated once, just now.
      std::optional<Usage> usage;
      if (c == 0 && spec_.policy.RanksRows()) {
        usage = Usage{state->now.order, state->now.step, state->now.level + 1};
      }
      StreamBaseRowsThatStay(c, stays, usage, visit);
      if (!saved_.empty()) StreamOwnRows(c, usage.has_value(), visit);
    };
    SaveVariables(spec_, {shape_.begin() + 1, shape_.end()}, names_, pools_, state, stream, out);
    CopyOtherFacts(prefix, out);
  }

 private:
  using Sink = std::function<void(Keys indices, const std::vector<const char*>& values)>;

  bool holds_initial_rows() const {
    return !saved_.empty() && saved_[0]->header.base_rows_are_initial;
  }

  void StreamSaved(size_t c, bool own, bool usage, const Sink& sink) const {
    std::vector<int64_t> indices;
    const auto by_index = [&](Keys keys, const std::vector<const char*>& values) {
      indices.clear();
      for (const int64_t key : keys) indices.push_back(spec_.geometry.Locate(key).index);
      if (keys.size > 0) sink({indices.data(), indices.size()}, values);
    };
    std::next(tables_.begin(), c)->Stream({saved_[c]}, own, by_index, usage);
  }

  void StreamStatic(const std::string& name, const Sink& sink) const {
    // A Keras optimizer saves the slot of each partition as a whole tensor.
    Shape own_shape = shape_;
    own_shape[0] = spec_.rows();
    const std::optional<TensorInfo> info = file_.Find(name);
    if (!info) Fail(ErrorCode::kNotFound, "Key ", name, " not found in checkpoint");
    const RowRange wanted{info->shape == shape_ ? spec_.geometry.OffsetOf(spec_.shard) : 0,
                          spec_.rows()};
    const std::vector<RowRange> ranges = file_.StoredRanges(name);
    const auto is_wanted = [&](RowRange range) {
      return range.start == wanted.start && range.count == wanted.count;
    };
    if (info->dtype != NameOf(spec_.type) || (info->shape != shape_ && info->shape != own_shape) ||
        std::none_of(ranges.begin(), ranges.end(), is_wanted)) {
      Fail(ErrorCode::kFailedPrecondition, name, " does not have the type, the shape or the ",
           "partitions that the .meta file gives it");
    }
    std::vector<int64_t> indices;
    const auto visit = [&](RowRange chunk, const char* values) {
      indices.resize(chunk.count);
      for (int64_t i = 0; i < chunk.count; ++i) indices[i] = chunk.start - wanted.start + i;
      sink({indices.data(), indices.size()}, {values});
    };
    file_.Stream(name, wanted, RowsPerChunk(spec_.row_bytes()), visit);
  }

  // All variables come in the same chunks.
  void StreamBaseRows(size_t c, const Sink& sink) const {
    saved_.empty() ? StreamStatic(names_[c], sink) : StreamSaved(c, false, false, sink);
  }

  template <typename Visitor>
  void ForEachBaseRow(size_t c, Visitor&& visit) const {
    StreamBaseRows(c, [&](Keys indices, const std::vector<const char*>& values) {
      const size_t bytes = spec_.row_bytes();
      for (size_t i = 0; i < indices.size; ++i) visit(indices.data[i], values[0] + i * bytes);
    });
  }

  void StreamBaseRowsThatStay(size_t c, const std::vector<bool>& stays, std::optional<Usage> usage,
                              const ChunkVisitor& visit) const {
    const Level level = holds_initial_rows() ? Level::kInitial
                        : spec_.wide         ? Level::kBase
                                             : Level::kOwn;
    const size_t bytes = spec_.row_bytes(), rows_per_chunk = RowsPerChunk(bytes);
    std::vector<int64_t> indices;
    std::string rows;
    const auto flush = [&] {
      const std::vector<Usage> usages(usage && level == Level::kOwn ? indices.size() : 0,
                                      usage.value_or(Usage{}));
      visit({level,
             {indices.data(), indices.size()},
             {rows.data()},
             usages.empty() ? nullptr : usages.data()});
      indices.clear();
      rows.clear();
    };
    ForEachBaseRow(c, [&](int64_t index, const char* row) {
      if (!stays[index]) return;
      indices.push_back(index);
      rows.append(row, bytes);
      if (indices.size() == rows_per_chunk) flush();
    });
    if (!indices.empty()) flush();
  }

  void StreamOwnRows(size_t c, bool with_usage, const ChunkVisitor& visit) const {
    StreamSaved(c, true, with_usage, [&](Keys indices, const std::vector<const char*>& values) {
      std::vector<Usage> usages(with_usage ? indices.size : 0);
      if (with_usage) std::memcpy(usages.data(), values.back(), usages.size() * sizeof(Usage));
      visit({Level::kOwn, indices, {values.front()}, with_usage ? usages.data() : nullptr});
    });
  }

  // What the shard records about the meaning of its keys, which stays as it was.
  void CopyOtherFacts(const std::string& prefix, TensorWriter& out) const {
    std::string bytes;
    for (const std::string& name : file_.NamesStartingWith(prefix, SIZE_MAX)) {
      const std::string fact = name.substr(prefix.size());
      const bool is_written = fact.find('/') != std::string::npos || fact == "header" ||
                              fact == "keys_from" || fact == "policy" || fact.rfind("pool", 0) == 0;
      // No rows in Redis are these any more.
      if (is_written || fact == "position") continue;
      if (name == StockRowsName(names_.front(), spec_.shard)) continue;
      file_.Read(name, &bytes);
      out.Write(name, file_.Find(name).value(), bytes.data());
    }
  }

  TensorReader& file_;
  const std::vector<std::string>& names_;
  const Shape& shape_;
  ShardSpec spec_;
  std::vector<Pool> pools_;
  std::list<SavedTable> tables_;
  std::vector<const SavedShard*> saved_;  // Empty for a static variable.
};

UntouchedRows::UntouchedRows(TensorReader& file, ValueType type, Shape shape, Strategy strategy,
                             std::vector<Variables> shards)
    : file_(file),
      type_(type),
      shape_(std::move(shape)),
      geometry_(IsSavedAsTable(file, shards.at(0).names.at(0))
                    ? SavedTable(file, shards[0].names[0], type, shape_).geometry()
                    : Geometry(shape_.at(0), shards.size(), strategy)),
      shards_(std::move(shards)),
      stays_(shards_.size()) {
  if (type != ValueType::kFloat32 && type != ValueType::kFloat64) {
    objection_ = "slots of 16 bits round small gradients away";
  } else if (static_cast<size_t>(geometry_.shards()) != shards_.size()) {
    Fail(ErrorCode::kFailedPrecondition, "it was saved from ", geometry_.shards(),
         " partitions, and the .meta file has ", shards_.size());
  }
  for (int shard = 0; shard < geometry_.shards() && objection_.empty(); ++shard) {
    Shard(*this, shard).Survey(*this, stays_[shard]);
  }
  if (objection_.empty() && base_rows_ == 0) objection_ = "it has no rows from a static checkpoint";
}

void UntouchedRows::WriteTheRest(TensorWriter& out) const {
  for (int shard = 0; shard < geometry_.shards(); ++shard) {
    Shard(*this, shard).Write(stays_[shard], out);
  }
}

}  // namespace tfra_compat
