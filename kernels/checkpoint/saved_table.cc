#include "kernels/checkpoint/saved_table.h"

#include <algorithm>
#include <utility>

#include "kernels/checkpoint/saved_policy.h"
#include "kernels/checkpoint/stock_rows.h"

namespace tfra_compat {
namespace {

TensorInfo Require(TensorReader& file, const std::string& name) {
  const std::optional<TensorInfo> info = file.Find(name);
  if (!info) Fail(ErrorCode::kDataLoss, "a part of it is missing: ", name);
  return *info;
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

std::string FirstShardPrefix(TensorReader& file, const std::string& name) {
  const std::string prefix = TablePrefix(name);
  const std::vector<std::string> names = file.NamesStartingWith(prefix, 1);
  const std::string first = names.empty() ? prefix : names.front();
  return first.substr(0, first.find('/', prefix.size())) + "/";
}

ValueType TypeNamed(const std::string& dtype) {
  for (unsigned type = 0; type <= static_cast<unsigned>(ValueType::kBool); ++type) {
    if (dtype == NameOf(ValueType{type})) return ValueType{type};
  }
  Fail(ErrorCode::kDataLoss, "a table cannot hold ", dtype);
}

}  // namespace

bool IsSavedAsTable(TensorReader& file, const std::string& name) {
  return !file.NamesStartingWith(TablePrefix(name), 1).empty();
}

int64_t LengthOfVector(TensorReader& file, const std::string& name, const std::string& dtype) {
  const TensorInfo info = Require(file, name);
  if (info.dtype != dtype || info.shape.size() != 1) {
    Fail(ErrorCode::kDataLoss, name, " should be a vector of ", dtype, ", not ", Describe(info));
  }
  return info.shape[0];
}

std::vector<int64_t> ReadSavedKeys(TensorReader& file, const std::string& name,
                                   const ShardHeader& header, bool only_declared) {
  const std::vector<int64_t> keys = AsIntegers(ReadVector(file, name, "int64", UINT32_MAX));
  for (const int64_t key : keys) {
    if (header.geometry.Locate(key).shard != header.shard ||
        (only_declared && (key < 0 || key >= header.geometry.declared_rows()))) {
      Fail(ErrorCode::kDataLoss, "key ", key, " does not belong in ", name);
    }
  }
  return keys;
}

void RefuseWideKeys(const SavedShard& shard) {
  if (!shard.header.wide || shard.header.own.rows == 0) return;
  Fail(ErrorCode::kFailedPrecondition, shard.name,
       " was trained without hash buckets, but this graph keeps them, so the rows of its keys "
       "would be lost. tfra_compat.explain() says why the buckets stay in this graph. To train "
       "with them everywhere, set keep_buckets=True from the start");
}

void RefuseUndeclaredKeys(const std::string& name, Keys keys, int64_t declared_rows,
                          const char* reader) {
  for (const int64_t key : keys) {
    if (key >= 0 && key < declared_rows) continue;
    Fail(ErrorCode::kFailedPrecondition, name, " holds id ", key, ", outside its ", declared_rows,
         " declared rows, and ", reader, " has no place for that row");
  }
}

SavedTable::SavedTable(TensorReader& file, std::string name)
    : file_(file),
      name_(std::move(name)),
      first_(ReadHeader(file, FirstShardPrefix(file, name_))),
      type_(TypeNamed(Require(file, ShardPrefix(name_, first_.shard) + "pool").dtype)) {
  for (const int64_t size : first_.row_shape) {
    if (size < 1 || __builtin_mul_overflow(width_, size, &width_) || width_ > UINT32_MAX) {
      Fail(ErrorCode::kDataLoss, name_, " has an impossible shape");
    }
  }
}

SavedTable::SavedTable(TensorReader& file, std::string name, ValueType type, const Shape& shape)
    : SavedTable(file, std::move(name)) {
  if (type == type_ && shape == this->shape()) return;
  Fail(ErrorCode::kInvalidArgument, name_, " was saved as ",
       Describe({NameOf(type_), this->shape()}), ", but the variable is ",
       Describe({NameOf(type), shape}));
}

std::string SavedTable::KeysFrom(int shard) const {
  return ReadVector(file_, ShardPrefix(name_, shard) + "keys_from", "uint8", 1 << 16);
}

const SavedShard& SavedTable::Shard(int number) {
  if (const auto known = shards_.find(number); known != shards_.end()) return known->second;
  const std::string prefix = ShardPrefix(name_, number);
  SavedShard shard{
      name_, ReadHeader(file_, prefix), KeysFrom(number),
      Pool(type_, ReadVector(file_, prefix + "pool", NameOf(type_), 1 << Pool::kMaxBits)), ""};
  // Without repeating the name, which Python could not show unless it is UTF-8.
  if (!IsSavedAsTable(file_, shard.keys_from)) {
    Fail(ErrorCode::kDataLoss, prefix, "keys_from names no table of this file");
  }
  const ShardHeader& header = shard.header;
  shard.is_stock = file_.Find(StockRowsName(shard.keys_from, number)).has_value();
  if (header.shard != number || !header.geometry.RoutesLike(geometry()) || header.wide != wide() ||
      header.row_shape != first_.row_shape ||
      header.Encode() != ReadHeader(file_, ShardPrefix(shard.keys_from, number)).Encode()) {
    Fail(ErrorCode::kDataLoss, prefix, "header contradicts the other headers");
  }
  if (file_.Find(prefix + "pool_is_trained")) shard.pool.MarkTrained();
  if (header.is_incremental) shard.base = BaseOf(shard);
  shard.is_stock ? CheckStockForm(shard) : CheckRowCounts(shard);
  return shards_.emplace(number, std::move(shard)).first->second;
}

std::string SavedTable::BaseOf(const SavedShard& shard) const {
  const std::string prefix = BasePrefix(shard.keys_from, shard.header.shard);
  const std::vector<std::string> names = file_.NamesStartingWith(prefix, 2);
  const std::string id = names.size() == 1 ? names.front().substr(prefix.size()) : "";
  // The id becomes part of a path.
  if (id.empty() || id.find_first_not_of("0123456789abcdef-") != std::string::npos) {
    Fail(ErrorCode::kDataLoss, prefix, " does not name one base");
  }
  return id;
}

int64_t SavedTable::CheckChunks(const SavedShard& shard, bool own) const {
  const ShardHeader& header = shard.header;
  int64_t rows = 0;
  for (int64_t chunk = 0; chunk < header.On(own).chunks && rows <= header.On(own).rows; ++chunk) {
    const std::string keys = ChunkPrefix(shard.keys_from, header.shard, own, chunk) + "keys";
    const std::string values = ChunkPrefix(name_, header.shard, own, chunk) + "values";
    const int64_t count = LengthOfVector(file_, keys, "int64");
    rows += count;
    if (own && shard.is_stock) continue;
    const TensorInfo info = Require(file_, values);
    if (info.dtype != NameOf(type_) || info.shape != WithRows(count, header.row_shape)) {
      Fail(ErrorCode::kDataLoss, values, " is ", Describe(info), ", which does not fit its keys");
    }
  }
  return rows;
}

// Memory is reserved by these counts, so the files must be large enough to back them.
void SavedTable::CheckRowCounts(const SavedShard& shard) const {
  const ShardHeader& header = shard.header;
  std::optional<ShardHeader> base;
  if (header.is_incremental) {
    const std::unique_ptr<TensorReader> file = file_.OpenBase(shard.base);
    if (ReadHeader(*file, ShardPrefix(name_, header.shard)).is_incremental) {
      Fail(ErrorCode::kDataLoss, "its base ", shard.base, " is not a full save");
    }
    SavedTable table(*file, name_, type_, shape());
    const SavedShard& full = table.Shard(header.shard);
    if (full.keys_from != shard.keys_from || !table.geometry().RoutesLike(geometry()) ||
        table.wide() != wide()) {
      Fail(ErrorCode::kDataLoss, "its base ", shard.base, " is of another table");
    }
    base = full.header;
  }
  for (const bool own : {false, true}) {
    const int64_t rows = CheckChunks(shard, own), stated = header.On(own).rows;
    if (stated < rows || stated > rows + (base ? base->On(own).rows : 0)) {
      Fail(ErrorCode::kDataLoss, "shard ", header.shard, " of ", name_, " should have ", stated,
           " rows, not ", rows);
    }
  }
}

void SavedTable::CheckStockForm(SavedShard& shard) const {
  const ShardHeader& header = shard.header;
  const std::string name = StockRowsName(name_, header.shard);
  const TensorInfo info = Require(file_, name);
  const int64_t rows = geometry().RowsIn(header.shard), others = rows - header.own.rows;
  const int64_t listed = CheckChunks(shard, true), apart = CheckChunks(shard, false);
  if (info.dtype != NameOf(type_) || info.shape != WithRows(rows, header.row_shape) ||
      header.wide || header.is_incremental || others < 0 ||
      (listed != header.own.rows && (header.own.chunks > 0 || others > 0)) ||
      (header.base.rows != apart && header.base.rows != apart + others)) {
    Fail(ErrorCode::kDataLoss, name, " is ", Describe(info), ", which does not fit its header");
  }
  shard.has_base_rows_in_tensor = header.base.rows > apart;
}

void SavedTable::Stream(const std::vector<const SavedShard*>& shards, bool own, const RowSink& sink,
                        bool usage) const {
  for (Rows rows(*this, shards, own, usage); rows.Next(sink);) continue;
}

SavedTable::Rows::Rows(const SavedTable& table, std::vector<const SavedShard*> shards, bool own,
                       bool usage)
    : table_(table),
      shards_(std::move(shards)),
      header_(shards_.front()->header),
      own_(own),
      usage_(usage),
      // A run of base rows is not initialised first, so each of its rows must come exactly once.
      seen_(!own && header_.HasEveryBaseRow() ? header_.base.rows : 0),
      buffers_(shards_.size() + usage) {
  if (header_.is_incremental) OpenBase();
  if (!shards_.front()->is_stock) return;
  const size_t row_bytes = table.width_ * SizeOf(table.type_);
  tensor_ = std::make_unique<StockRows>(table.file_, shards_, row_bytes, own, usage);
  if (own) chunk_ = header_.own.chunks;
  if (header_.base.chunks == 0) seen_ = {};
}

SavedTable::Rows::~Rows() = default;

bool SavedTable::Rows::NextOfTensor(const RowSink& sink) {
  const RowSink by_key = [&](Keys indices, const std::vector<const char*>& values) {
    std::vector<int64_t> keys(indices.begin(), indices.end());
    for (int64_t& key : keys) key = header_.geometry.BaseRow(header_.shard, key);
    sink({keys.data(), keys.size()}, values);
  };
  if (tensor_->Next(by_key)) return true;
  tensor_.reset();
  return false;
}

bool SavedTable::Rows::Next(const RowSink& sink) {
  const RowSink counted = [&](Keys keys, const std::vector<const char*>& values) {
    for (size_t i = 0; !seen_.empty() && i < keys.size; ++i) {
      const int64_t index = table_.geometry().Locate(keys.data[i]).index;
      if (seen_[index])
        Fail(ErrorCode::kDataLoss, table_.name_, " holds row ", keys.data[i], " twice");
      seen_[index] = true;
    }
    rows_ += keys.size;
    sink(keys, values);
  };
  if (unchanged_ && NextUnchanged(counted)) return true;
  if (tensor_ && NextOfTensor(counted)) return true;
  if (chunk_ == header_.On(own_).chunks) {
    if (rows_ == header_.On(own_).rows) return false;
    Fail(ErrorCode::kDataLoss, "shard ", header_.shard, " of ", table_.name_, " should have ",
         header_.On(own_).rows, " rows, not ", rows_);
  }
  const std::string prefix = ChunkPrefix(shards_.front()->keys_from, header_.shard, own_, chunk_);
  const std::vector<int64_t> keys = ReadSavedKeys(table_.file_, prefix + "keys", header_, !own_);
  for (size_t c = 0; c < shards_.size(); ++c) {
    table_.file_.Read(ChunkPrefix(shards_[c]->name, header_.shard, own_, chunk_) + "values",
                      &buffers_[c]);
  }
  if (usage_) ReadUsage(table_.file_, prefix, keys.size(), &buffers_.back());
  ++chunk_;
  std::vector<const char*> values;
  for (const std::string& bytes : buffers_) values.push_back(bytes.data());
  counted({keys.data(), keys.size()}, values);
  return true;
}

void SavedTable::Rows::OpenBase() {
  const SavedShard& first = *shards_.front();
  const auto supersede = [&](const std::string& name) {
    const std::vector<int64_t> keys = ReadSavedKeys(table_.file_, name, header_, !own_);
    superseded_.Reserve(&budget_, superseded_.size() + keys.size());
    for (const int64_t key : keys) {
      if (superseded_.Find(key) == kNoRow) superseded_.Insert(key, 0);
    }
  };
  supersede(LevelPrefix(first.keys_from, header_.shard, own_) + "removed");
  for (int64_t chunk = 0; chunk < header_.On(own_).chunks; ++chunk) {
    supersede(ChunkPrefix(first.keys_from, header_.shard, own_, chunk) + "keys");
  }

  full_file_ = table_.file_.OpenBase(first.base);
  std::vector<const SavedShard*> full;
  for (const SavedShard* shard : shards_) {
    full_tables_.emplace_back(*full_file_, shard->name, table_.type_, table_.shape());
    full.push_back(&full_tables_.back().Shard(header_.shard));
  }
  unchanged_ = std::make_unique<Rows>(full_tables_.front(), full, own_, usage_);
}

bool SavedTable::Rows::NextUnchanged(const RowSink& sink) {
  std::vector<size_t> row_bytes(shards_.size(), table_.width_ * SizeOf(table_.type_));
  if (usage_) row_bytes.push_back(sizeof(Usage));
  const RowSink filter = [&](Keys keys, std::vector<const char*> values) {
    if (superseded_.size() == 0) return sink(keys, values);
    std::vector<int64_t> kept;
    for (std::string& buffer : buffers_) buffer.clear();
    for (size_t i = 0; i < keys.size; ++i) {
      if (superseded_.Find(keys.data[i]) != kNoRow) continue;
      kept.push_back(keys.data[i]);
      for (size_t c = 0; c < buffers_.size(); ++c) {
        buffers_[c].append(values[c] + i * row_bytes[c], row_bytes[c]);
      }
    }
    for (size_t c = 0; c < buffers_.size(); ++c) values[c] = buffers_[c].data();
    sink({kept.data(), kept.size()}, values);
  };
  if (unchanged_->Next(filter)) return true;
  unchanged_.reset();
  return false;
}

bool SavedTable::HoldsUndeclaredKeys(int number) {
  const SavedShard& shard = Shard(number);
  for (int64_t chunk = 0; chunk < shard.header.own.chunks; ++chunk) {
    const std::string name = ChunkPrefix(shard.keys_from, number, true, chunk) + "keys";
    for (const int64_t key : ReadSavedKeys(file_, name, shard.header, false)) {
      if (key < 0 || key >= geometry().declared_rows()) return true;
    }
  }
  if (!shard.header.is_incremental) return false;
  const std::unique_ptr<TensorReader> base = file_.OpenBase(shard.base);
  return SavedTable(*base, name_, type_, shape()).HoldsUndeclaredKeys(number);
}

void SavedTable::StreamPool(const SavedShard& shard, const RowSink& sink) const {
  const size_t row_bytes = width_ * SizeOf(type_);
  const int64_t rows = geometry().RowsIn(shard.header.shard), step = RowsPerChunk(row_bytes);
  std::string values(std::min(step, rows) * row_bytes, '\0');
  for (int64_t first = 0; first < rows; first += step) {
    std::vector<int64_t> keys(std::min(step, rows - first));
    for (size_t i = 0; i < keys.size(); ++i) {
      keys[i] = geometry().BaseRow(shard.header.shard, first + i);
      shard.pool.Draw(keys[i], width_, values.data() + i * row_bytes);
    }
    sink({keys.data(), keys.size()}, {values.data()});
  }
}

void SavedTable::StreamAllLevels(const SavedShard& shard, const RowSink& sink,
                                 bool skips_hashes) const {
  if (!skips_hashes) RefuseWideKeys(shard);
  if (!shard.header.HasEveryBaseRow()) StreamPool(shard, sink);
  for (const bool own : {false, true}) Stream({&shard}, own, sink);
}

}  // namespace tfra_compat
