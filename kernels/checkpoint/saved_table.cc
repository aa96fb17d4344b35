#include "kernels/checkpoint/saved_table.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tfra_compat {
namespace {

TensorInfo Require(TensorReader& file, const std::string& name) {
  const std::optional<TensorInfo> info = file.Find(name);
  if (!info) Fail(ErrorCode::kDataLoss, "a part of it is missing: ", name);
  return *info;
}

int64_t LengthOfVector(TensorReader& file, const std::string& name, const std::string& dtype) {
  const TensorInfo info = Require(file, name);
  if (info.dtype != dtype || info.shape.size() != 1) {
    Fail(ErrorCode::kDataLoss, name, " should be a vector of ", dtype, ", not ", Describe(info));
  }
  return info.shape[0];
}

std::string ReadVector(TensorReader& file, const std::string& name, const std::string& dtype,
                       int64_t longest) {
  if (LengthOfVector(file, name, dtype) > longest) Fail(ErrorCode::kDataLoss, name, " is too long");
  std::string bytes;
  file.Read(name, &bytes);
  return bytes;
}

std::vector<int64_t> AsIntegers(const std::string& bytes) {
  std::vector<int64_t> integers(bytes.size() / sizeof(int64_t));
  std::copy_n(bytes.data(), integers.size() * sizeof(int64_t),
              reinterpret_cast<char*>(integers.data()));
  return integers;
}

ShardHeader ReadHeader(TensorReader& file, const std::string& shard_prefix) {
  return ShardHeader::Decode(AsIntegers(ReadVector(file, shard_prefix + "header", "int64", 1024)));
}

// A Saver may hold only some of the partitions, so the first need not be number 0.
std::string FirstShardPrefix(TensorReader& file, const std::string& name) {
  const std::string prefix = TablePrefix(name);
  const std::string first = file.FirstNameStartingWith(prefix).value_or(prefix);
  return first.substr(0, first.find('/', prefix.size())) + "/";
}

}  // namespace

bool IsSavedAsTable(TensorReader& file, const std::string& name) {
  return file.FirstNameStartingWith(TablePrefix(name)).has_value();
}

Shape SavedTable::DeclaredShape(TensorReader& file, const std::string& name) {
  const ShardHeader header = ReadHeader(file, FirstShardPrefix(file, name));
  return WithRows(header.geometry.declared_rows(), header.row_shape);
}

SavedTable::SavedTable(TensorReader& file, std::string name, ValueType type, const Shape& shape)
    : file_(file),
      name_(std::move(name)),
      type_(type),
      first_(ReadHeader(file, FirstShardPrefix(file, name_))) {
  const TensorInfo saved{Require(file, ShardPrefix(name_, first_.shard) + "pool").dtype,
                         WithRows(geometry().declared_rows(), first_.row_shape)};
  if (saved.dtype != NameOf(type) || saved.shape != shape) {
    Fail(ErrorCode::kInvalidArgument, name_, " was saved as ", Describe(saved),
         ", but the variable is ", Describe({NameOf(type), shape}));
  }
  for (const int64_t size : first_.row_shape) {
    if (size < 1 || __builtin_mul_overflow(width_, size, &width_) || width_ > UINT32_MAX) {
      Fail(ErrorCode::kDataLoss, name_, " has an impossible shape");
    }
  }
}

const SavedShard& SavedTable::Shard(int number) {
  if (const auto known = shards_.find(number); known != shards_.end()) return known->second;
  const std::string prefix = ShardPrefix(name_, number);
  SavedShard shard{
      name_, ReadHeader(file_, prefix), ReadVector(file_, prefix + "keys_from", "uint8", 1 << 16),
      Pool(type_, ReadVector(file_, prefix + "pool", NameOf(type_), 1 << Pool::kMaxBits))};
  const ShardHeader& header = shard.header;
  if (header.shard != number || !header.geometry.RoutesLike(geometry()) || header.wide != wide() ||
      header.row_shape != first_.row_shape ||
      header.Encode() != ReadHeader(file_, ShardPrefix(shard.keys_from, number)).Encode()) {
    Fail(ErrorCode::kDataLoss, prefix, "header contradicts the other headers");
  }
  for (const bool own : {false, true}) CheckChunks(shard, own);
  return shards_.emplace(number, std::move(shard)).first->second;
}

void SavedTable::CheckChunks(const SavedShard& shard, bool own) const {
  const ShardHeader& header = shard.header;
  const ShardHeader::Extent extent = own ? header.own : header.legacy;
  int64_t rows = 0;
  for (int64_t chunk = 0; chunk < extent.chunks && rows <= extent.rows; ++chunk) {
    const std::string keys = ChunkPrefix(shard.keys_from, header.shard, own, chunk) + "keys";
    const std::string values = ChunkPrefix(name_, header.shard, own, chunk) + "values";
    const int64_t count = LengthOfVector(file_, keys, "int64");
    const TensorInfo info = Require(file_, values);
    if (info.dtype != NameOf(type_) || info.shape != WithRows(count, header.row_shape)) {
      Fail(ErrorCode::kDataLoss, values, " is ", Describe(info), ", which does not fit its keys");
    }
    rows += count;
  }
  if (rows != extent.rows) {
    Fail(ErrorCode::kDataLoss, "shard ", header.shard, " of ", name_, " should have ", extent.rows,
         " rows, not ", rows);
  }
}

void SavedTable::Stream(const std::vector<const SavedShard*>& shards, bool own,
                        const RowSink& sink) const {
  const ShardHeader& header = shards.front()->header;
  const bool is_run = !own && header.HasEveryLegacyRow();
  std::string key_bytes;
  std::vector<std::string> value_bytes(shards.size());
  std::vector<bool> seen(is_run ? header.legacy.rows : 0);
  for (int64_t chunk = 0; chunk < (own ? header.own : header.legacy).chunks; ++chunk) {
    const std::string keys_name =
        ChunkPrefix(shards.front()->keys_from, header.shard, own, chunk) + "keys";
    file_.Read(keys_name, &key_bytes);
    const std::vector<int64_t> keys = AsIntegers(key_bytes);
    for (const int64_t key : keys) {
      const Geometry::Location at = geometry().Locate(key);
      if (at.shard != header.shard || (!own && (key < 0 || key >= geometry().declared_rows())) ||
          (is_run && seen[at.index])) {
        Fail(ErrorCode::kDataLoss, "key ", key, " does not belong in ", keys_name);
      }
      if (is_run) seen[at.index] = true;
    }
    std::vector<const char*> values;
    for (size_t c = 0; c < shards.size(); ++c) {
      file_.Read(ChunkPrefix(shards[c]->name, header.shard, own, chunk) + "values",
                 &value_bytes[c]);
      values.push_back(value_bytes[c].data());
    }
    sink({keys.data(), keys.size()}, values);
  }
}

void SavedTable::StreamPool(const SavedShard& shard, const RowSink& sink) const {
  const size_t row_bytes = width_ * SizeOf(type_);
  const int64_t rows = geometry().RowsIn(shard.header.shard), step = RowsPerChunk(row_bytes);
  std::string values(std::min(step, rows) * row_bytes, '\0');
  for (int64_t first = 0; first < rows; first += step) {
    std::vector<int64_t> keys(std::min(step, rows - first));
    for (size_t i = 0; i < keys.size(); ++i) {
      keys[i] = geometry().LegacyRow(shard.header.shard, first + i);
      shard.pool.Draw(keys[i], width_, values.data() + i * row_bytes);
    }
    sink({keys.data(), keys.size()}, {values.data()});
  }
}

}  // namespace tfra_compat
