#include "kernels/checkpoint/as_tensor.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/checkpoint/key_fields.h"
#include "kernels/checkpoint/static_table.h"

namespace tfra_compat {

void ReadAsTensor(TensorReader& file, const std::string& name, ValueType type, const Shape& shape,
                  const Geometry& reader, Reshard reshard, RowRange rows, char* out) {
  SavedTable table(file, name, type, shape);
  const Geometry layout = GoesById(reshard, table.geometry(), reader) ? reader : table.geometry();
  const size_t bytes = RowBytes(type, shape);
  const RowSink place = [&](Keys keys, const std::vector<const char*>& values) {
    RefuseUndeclaredKeys(name, keys, shape[0], "a static variable");
    for (size_t i = 0; i < keys.size; ++i) {
      const Geometry::Location at = layout.Locate(keys.data[i]);
      const int64_t row = layout.OffsetOf(at.shard) + at.index - rows.start;
      if (row >= 0 && row < rows.count)
        std::memcpy(out + row * bytes, values[0] + i * bytes, bytes);
    }
  };
  for (int number = 0; number < table.geometry().shards(); ++number) {
    const int64_t start = table.geometry().OffsetOf(number);
    const bool apart = start >= rows.end() || start + table.geometry().RowsIn(number) <= rows.start;
    if (apart && InSameOrder(layout, table.geometry())) continue;
    table.StreamAllLevels(table.Shard(number), place);
  }
}

void GatherSavedRows(TensorReader& file, const std::string& name, ValueType type,
                     const Shape& shape, Reshard reshard, Keys ids, char* out) {
  std::optional<SavedTable> table;
  if (IsSavedAsTable(file, name)) table.emplace(file, name, type, shape);
  std::vector<std::pair<int64_t, size_t>> wanted;  // The id, and its row in `out`.
  for (size_t i = 0; i < ids.size; ++i) {
    int64_t id = ids.data[i];
    if (id < 0) continue;
    if (id >= shape[0]) {
      Fail(ErrorCode::kInvalidArgument, "the old vocabulary has an entry at line ", id + 1,
           ", but ", name, " was declared with ", shape[0], " rows");
    }
    if (table && reshard == Reshard::kNever) {
      const Geometry::Location at = table->geometry().AtOffset(id);
      id = table->geometry().BaseRow(at.shard, at.index);
    }
    wanted.emplace_back(id, i);
  }
  std::sort(wanted.begin(), wanted.end());

  const size_t bytes = RowBytes(type, shape);
  const RowSink place = [&](Keys keys, const std::vector<const char*>& values) {
    for (size_t i = 0; i < keys.size; ++i) {
      auto at = std::lower_bound(wanted.begin(), wanted.end(), std::pair(keys.data[i], size_t{0}));
      for (; at != wanted.end() && at->first == keys.data[i]; ++at) {
        std::memcpy(out + at->second * bytes, values[0] + i * bytes, bytes);
      }
    }
  };
  if (table) {
    // The words of a vocabulary keep their keys when its out-of-vocabulary buckets are removed.
    const KeyFields fields = SavedKeyFields(file, *table);
    const auto is_plain = [&](const auto& each) { return IsPlainRow(fields, each.first); };
    const bool are_plain = std::all_of(wanted.begin(), wanted.end(), is_plain);
    for (int number = 0; number < table->geometry().shards(); ++number) {
      table->StreamAllLevels(table->Shard(number), place, are_plain);
    }
    return;
  }
  const Geometry by_id(shape[0], 1, Strategy::kDiv);
  const StaticTable saved(file, name, type, shape, by_id, reshard);
  int64_t rows = 0;
  for (const RowRange range : saved.ranges()) saved.Stream(range, place), rows += range.count;
  if (rows != shape[0]) Fail(ErrorCode::kDataLoss, "partitions of ", name, " are missing");
}

}  // namespace tfra_compat
