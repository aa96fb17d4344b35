#include "kernels/checkpoint/format.h"

#include <algorithm>
#include <cstdlib>

namespace tfra_compat {
namespace {

enum Field {
  kVersion,
  kDeclaredRows,
  kShards,
  kShard,
  kStrategy,
  kWide,
  kBaseRowsAreInitial,
  kIsIncremental,
  kBaseRows,
  kBaseChunks,
  kOwnRows,
  kOwnChunks,
  kRowShape,
};

}  // namespace

std::string Padded(int64_t number) {
  const std::string digits = std::to_string(number);
  return std::string(5 - std::min<size_t>(digits.size(), 5), '0') + digits;
}

std::string TablePrefix(const std::string& name) { return name + "/.TFRA_COMPAT/"; }

std::string ShardPrefix(const std::string& name, int shard) {
  return TablePrefix(name) + Padded(shard) + "/";
}

std::string LevelPrefix(const std::string& name, int shard, bool own) {
  return ShardPrefix(name, shard) + (own ? "own/" : "legacy/");
}

std::string ChunkPrefix(const std::string& name, int shard, bool own, int64_t chunk) {
  return LevelPrefix(name, shard, own) + Padded(chunk) + "/";
}

std::string PositionName(const std::string& name, int shard) {
  return ShardPrefix(name, shard) + "position";
}

std::string StockRowsName(const std::string& name, int shard) {
  return ShardPrefix(name, shard) + "rows";
}

std::optional<int> ShardOfStockRows(const std::string& name, const std::string& tensor_name) {
  const size_t at = std::min(TablePrefix(name).size(), tensor_name.size());
  const int shard = std::atoi(tensor_name.substr(at, 5).c_str());
  return tensor_name == StockRowsName(name, shard) ? std::optional(shard) : std::nullopt;
}

std::string BasePrefix(const std::string& name, int shard) {
  return ShardPrefix(name, shard) + "base/";
}

std::optional<std::string> BaseNamedBy(const std::string& tensor_name) {
  const std::string marker = "/base/";
  const size_t at = tensor_name.find(marker, tensor_name.find(TablePrefix("")));
  if (at == std::string::npos) return std::nullopt;
  return tensor_name.substr(at + marker.size());
}

int64_t RowsPerChunk(size_t row_bytes) {
  return std::max<size_t>((2 << 20) / (row_bytes + sizeof(int64_t)), 1);
}

int64_t RowsPerPiece(size_t row_bytes) { return std::max<int64_t>(RowsPerChunk(row_bytes) / 4, 1); }

std::string Describe(const TensorInfo& info) {
  std::string text = info.dtype + " [";
  for (size_t i = 0; i < info.shape.size(); ++i) {
    text += (i > 0 ? ", " : "") + std::to_string(info.shape[i]);
  }
  return text + "]";
}

Shape WithRows(int64_t rows, const Shape& row_shape) {
  Shape shape = {rows};
  shape.insert(shape.end(), row_shape.begin(), row_shape.end());
  return shape;
}

size_t RowBytes(ValueType type, const Shape& shape) {
  size_t bytes = SizeOf(type);
  for (size_t axis = 1; axis < shape.size(); ++axis) bytes *= shape[axis];
  return bytes;
}

std::vector<int64_t> ShardHeader::Encode() const {
  std::vector<int64_t> fields(kRowShape);
  fields[kVersion] = kFormatVersion;
  fields[kDeclaredRows] = geometry.declared_rows();
  fields[kShards] = geometry.shards();
  fields[kShard] = shard;
  fields[kStrategy] = static_cast<int64_t>(geometry.strategy());
  fields[kWide] = wide;
  fields[kBaseRowsAreInitial] = base_rows_are_initial;
  fields[kIsIncremental] = is_incremental;
  fields[kBaseRows] = base.rows;
  fields[kBaseChunks] = base.chunks;
  fields[kOwnRows] = own.rows;
  fields[kOwnChunks] = own.chunks;
  fields.insert(fields.end(), row_shape.begin(), row_shape.end());
  return fields;
}

ShardHeader ShardHeader::Decode(const std::vector<int64_t>& fields) {
  if (!fields.empty() && fields[kVersion] > kFormatVersion) {
    Fail(ErrorCode::kFailedPrecondition, "it has format version ", fields[kVersion],
         ", and this release reads up to version ", kFormatVersion, ". Upgrade tfra_compat");
  }
  const auto get = [&](Field field, int64_t least, int64_t most) {
    if (field >= fields.size() || fields[field] < least || fields[field] > most) {
      Fail(ErrorCode::kDataLoss, "field ", field, " of its header is missing or out of range");
    }
    return fields[field];
  };
  get(kVersion, 1, kFormatVersion);
  const int64_t declared_rows = get(kDeclaredRows, 1, Geometry::kMaxDeclaredRows);
  const Geometry geometry(declared_rows,
                          get(kShards, 1, std::min(declared_rows, Geometry::kMaxShards)),
                          static_cast<Strategy>(get(kStrategy, 0, 1)));
  const int shard = static_cast<int>(get(kShard, 0, geometry.shards() - 1));
  const bool initial = get(kBaseRowsAreInitial, 0, 1);
  const int64_t all_base_rows = geometry.RowsIn(shard);
  const int64_t base_rows = get(kBaseRows, initial ? all_base_rows : 0, all_base_rows);
  const int64_t own_rows = get(kOwnRows, 0, UINT32_MAX);
  const Extent base{base_rows, get(kBaseChunks, 0, base_rows)};
  const Extent own{own_rows, get(kOwnChunks, 0, own_rows)};
  const Shape row_shape(fields.begin() + kRowShape, fields.end());
  const bool wide = get(kWide, 0, 1), is_incremental = get(kIsIncremental, 0, 1);
  return {geometry, shard, wide, initial, is_incremental, base, own, row_shape};
}

}  // namespace tfra_compat
