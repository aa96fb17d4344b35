// Plans a restore into a table that declares more rows than the saved one did.

#include <algorithm>
#include <set>
#include <utility>

#include "kernels/checkpoint/restore.h"
#include "kernels/checkpoint/static_table.h"

namespace tfra_compat {
namespace {

// How many of the ids below `end` the shard holds.
int64_t BaseRowsBelow(int64_t end, const ShardSpec& spec) {
  const Geometry& geometry = spec.geometry;
  if (geometry.strategy() == Strategy::kDiv) {
    return std::clamp<int64_t>(end - geometry.OffsetOf(spec.shard), 0, spec.rows());
  }
  return end / geometry.shards() + (spec.shard < end % geometry.shards());
}

}  // namespace

// The shape that the saved variable must have: the table's, or one of fewer rows if it may grow.
Shape TableRestore::SavedShape(const RestoreTarget& target, const TensorInfo& saved,
                               bool wide) const {
  if (saved.dtype != NameOf(spec_.type) || saved.shape == shape_ || saved.shape.empty() ||
      saved.shape[0] < 1 ||
      WithRows(shape_[0], {saved.shape.begin() + 1, saved.shape.end()}) != shape_) {
    return shape_;
  }
  std::string why = target.why_fixed_size;
  if (wide || spec_.wide) {
    why =
        "Its rows are found by hash, so another number of buckets would give values each other's "
        "rows. It need not grow any more: without hash buckets each value has a row of its own, "
        "whatever size is declared. Declare the saved size again";
  } else if (why.empty() && saved.shape[0] > shape_[0]) {
    why = "A table can grow, but not shrink";
  } else if (why.empty() && !target.pool) {
    why =
        "A table grows only if its initializer is random or constant. To take the new rows from "
        "its initial value, warm-start it with a VocabInfo";
  }
  if (why.empty()) return saved.shape;
  Fail(ErrorCode::kInvalidArgument, target.name, " was saved as ", Describe(saved),
       ", but the variable is ", Describe({NameOf(spec_.type), shape_}), ". ", why);
}

// Its ids are those that this graph would have given its rows, with the saved size declared.
void TableRestore::PlanSmallerStatic(const std::string& name, const Shape& shape,
                                     std::vector<RestoreTarget>& targets) {
  const Geometry& geometry = spec_.geometry;
  const Reshard reshard = targets.front().reshard;
  const Geometry before(shape[0], std::min<int64_t>(geometry.shards(), shape[0]),
                        geometry.strategy());
  const StaticTable saved(file_, name, spec_.type, shape, before, reshard);
  const size_t partitions = saved.ranges().size();
  if (!StrategyOfTensor(reshard) && partitions != static_cast<size_t>(geometry.shards())) {
    Fail(ErrorCode::kFailedPrecondition, name, " was saved from ", partitions, " partitions with ",
         "fewer rows, and nothing says which ids they hold. Give the partition_strategy that it ",
         "was trained with: TableOptions(reshard='mod') or 'div'");
  }
  int64_t found = 0;
  for (const RowRange range : saved.ranges()) {
    found += range.count;
    const auto stream = [saved, range](const RowSink& sink) { saved.Stream(range, sink); };
    streams_.push_back({Level::kBase, {name}, stream});
  }
  if (found != shape[0]) Fail(ErrorCode::kDataLoss, "partitions of ", name, " are missing");
  for (RestoreTarget& target : targets) {
    LoadPlan& plan = AddColumn(target, {target.column, std::move(target.pool), false, false});
    plan.has_base_data = true;
    plan.sparse_base_rows =
        std::max<size_t>(plan.sparse_base_rows, BaseRowsBelow(shape[0], target.storage->spec()));
  }
}

// A table that has grown has no initial value for all its rows, so the saved one becomes base data.
// An id with base data would have no own row for a policy to govern, so trained ids get none.
void TableRestore::PlanInitialRowsAsData(const KeyGroup& group,
                                         const std::vector<std::string>& names) {
  const auto untrained = [&group, bytes = spec_.row_bytes()](const RowSink& sink) {
    const int64_t rows = group.table->geometry().declared_rows();
    std::set<int64_t> trained;
    group.table->Stream({group.shards.front()}, true, [&](Keys keys, const auto&) {
      for (const int64_t key : keys) {
        if (key >= 0 && key < rows) trained.insert(key);
      }
    });
    group.table->Stream(group.shards, false,
                        [&](Keys keys, const std::vector<const char*>& values) {
                          std::vector<int64_t> kept;
                          std::vector<std::string> buffers(values.size());
                          for (size_t i = 0; i < keys.size; ++i) {
                            if (trained.count(keys.data[i])) continue;
                            kept.push_back(keys.data[i]);
                            for (size_t c = 0; c < values.size(); ++c)
                              buffers[c].append(values[c] + i * bytes, bytes);
                          }
                          std::vector<const char*> kept_values;
                          for (const std::string& buffer : buffers)
                            kept_values.push_back(buffer.data());
                          sink({kept.data(), kept.size()}, kept_values);
                        });
  };
  streams_.push_back({Level::kBase, names, untrained});
}

}  // namespace tfra_compat
