#include "kernels/checkpoint/static_table.h"

#include <utility>

namespace tfra_compat {

StaticTable::StaticTable(TensorReader& file, std::string name, ValueType type, const Shape& shape,
                         const Geometry& reader, Reshard reshard, bool reshape)
    : file_(file), name_(std::move(name)), row_bytes_(RowBytes(type, shape)), layout_(reader) {
  const std::optional<TensorInfo> info = file.Find(name_);
  if (!info) Fail(ErrorCode::kNotFound, "Key ", name_, " not found in checkpoint");
  if (reshape && info->dtype == NameOf(type) && info->shape != shape && !info->shape.empty() &&
      info->shape[0] * RowBytes(type, info->shape) == shape[0] * row_bytes_) {
    saved_row_bytes_ = RowBytes(type, info->shape);
    ranges_ = {{0, shape[0]}};
    return;
  }
  if (info->dtype != NameOf(type) || info->shape != shape) {
    Fail(ErrorCode::kInvalidArgument, name_, " was saved as ", Describe(*info),
         ", but the variable is ", Describe({NameOf(type), shape}));
  }
  ranges_ = file.StoredRanges(name_);
  const std::optional<Strategy> strategy = StrategyOfTensor(reshard);
  if (!strategy) return;
  const Geometry saved(shape[0], ranges_.size(), *strategy);
  for (size_t i = 0; i < ranges_.size(); ++i) {
    if (ranges_[i].count == saved.RowsIn(i)) continue;
    RequireRowsToStay(reshard, name_, reader);
    return;
  }
  layout_ = saved;
}

void StaticTable::Stream(RowRange range, const RowSink& sink) const {
  if (saved_row_bytes_ > 0) return StreamReshaped(sink);
  std::vector<int64_t> keys;
  file_.Stream(name_, range, RowsPerChunk(row_bytes_), [&](RowRange chunk, const char* values) {
    keys.resize(chunk.count);
    Geometry::Location at = layout_.AtOffset(chunk.start);
    for (int64_t& key : keys) {
      if (at.index == layout_.RowsIn(at.shard)) at = {at.shard + 1, 0};
      key = layout_.BaseRow(at.shard, at.index++);
    }
    sink({keys.data(), keys.size()}, {values});
  });
}

void StaticTable::StreamReshaped(const RowSink& sink) const {
  std::string pending;
  int64_t next = 0;
  const auto visit = [&](RowRange chunk, const char* values) {
    pending.append(values, chunk.count * saved_row_bytes_);
    std::vector<int64_t> keys(pending.size() / row_bytes_);
    for (int64_t& key : keys) key = next++;
    sink({keys.data(), keys.size()}, {pending.data()});
    pending.erase(0, keys.size() * row_bytes_);
  };
  for (const RowRange range : file_.StoredRanges(name_)) {
    file_.Stream(name_, range, RowsPerChunk(saved_row_bytes_), visit);
  }
  if (next != ranges_.front().count) {
    Fail(ErrorCode::kDataLoss, "partitions of ", name_, " are missing");
  }
}

}  // namespace tfra_compat
