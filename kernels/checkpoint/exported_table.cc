#include "kernels/checkpoint/exported_table.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <sstream>
#include <utility>
#include <vector>

#include "kernels/checkpoint/format.h"

namespace tfra_compat {
namespace {

constexpr int64_t kExportVersion = 1;
constexpr int64_t kLongestExportRecord = 1 << 27;
constexpr char kArrayMarker[] = "/.SERVING/";

[[noreturn]] void RefuseExportRecord() {
  Fail(ErrorCode::kDataLoss, "the export's record of it is damaged");
}

ValueType ExportedType(const std::string& word) {
  constexpr const char* kWords[] = {"float32", "float64", "float16", "bfloat16", "int8"};
  const auto found = std::find(std::begin(kWords), std::end(kWords), word);
  if (found == std::end(kWords)) RefuseExportRecord();
  return static_cast<ValueType>(found - std::begin(kWords));
}

// Gives any run of an array's rows. It holds one block at a time, and none unchecked.
class ExportedArray {
 public:
  ExportedArray(TensorReader& file, std::string name, size_t row_bytes)
      : file_(file), name_(std::move(name)), row_bytes_(row_bytes), stride_((row_bytes + 3) & ~3) {
    const std::optional<TensorInfo> info = file.Find(name_);
    if (!info) Fail(ErrorCode::kDataLoss, "a part of it is missing: ", name_);
    if (info->dtype != "int32" || info->shape.empty() ||
        RowBytes(ValueType::kInt32, info->shape) != stride_ || !file.SliceSpecs(name_).empty()) {
      Fail(ErrorCode::kDataLoss, name_, " is ", Describe(*info), ", which does not fit its table");
    }
    rows_ = info->shape[0];
  }

  int64_t rows() const { return rows_; }

  // Without the padding of each row.
  std::string Read(RowRange wanted) {
    if (wanted.start < 0 || wanted.count < 0 || wanted.count > rows_ - wanted.start) {
      Fail(ErrorCode::kDataLoss, name_, " has fewer rows than its table needs");
    }
    std::string bytes(wanted.count * row_bytes_, '\0');
    for (int64_t row = wanted.start; row < wanted.end(); ++row) {
      if (row < held_.start || row >= held_.end()) held_ = LoadBlock(row);
      std::memcpy(bytes.data() + (row - wanted.start) * row_bytes_,
                  words_.data() + (row - held_.start) * stride_, row_bytes_);
    }
    return bytes;
  }

  void Release() {
    held_ = {0, 0};
    std::string().swap(words_);
  }

 private:
  // One checksum covers the whole array, so the first block costs a pass over all of them.
  RowRange LoadBlock(int64_t row) {
    held_ = {0, 0};
    const int64_t step = RowsPerChunk(stride_);
    const auto load = [&](int64_t start, ReadPosition& at) {
      const RowRange block{start, std::min(step, rows_ - start)};
      file_.ReadOn(name_, block.count * stride_, at, &words_);
      return block;
    };
    ReadPosition at;
    if (block_starts_.empty()) {
      std::vector<ReadPosition> starts;
      for (int64_t start = 0; start < rows_; start += step) starts.push_back(at), load(start, at);
      block_starts_ = std::move(starts);
    }
    return load(row - row % step, at = block_starts_[row / step]);
  }

  TensorReader& file_;
  const std::string name_;
  const size_t row_bytes_, stride_;
  int64_t rows_ = 0;
  std::vector<ReadPosition> block_starts_;
  RowRange held_{0, 0};
  std::string words_;
};

class ExportedTable {
 public:
  // One tensor of the checkpoint format.
  struct Part {
    TensorInfo info;
    std::function<std::string()> read;
  };

  ExportedTable(TensorReader& file, std::string name) : file_(file), name_(std::move(name)) {
    std::istringstream lines(ReadRecord());
    ParseRecord(lines);
    if (!is_live_) {
      rows_.emplace(file, ArrayName("rows"), width_ * SizeOf(stored_type_));
      if (rows_->rows() != 1 + counts_[false] + counts_[true]) RefuseExportRecord();
      if (stored_type_ == ValueType::kInt8) scales_.emplace(file, ArrayName("scales"), 4);
    }
    for (const Shard& shard : shards_) AddParts(shard);
  }

  const std::map<std::string, Part>& parts() const { return parts_; }

  void Release() {
    for (std::vector<int64_t>& keys : keys_) std::vector<int64_t>().swap(keys);
    if (rows_) rows_->Release();
    if (scales_) scales_->Release();
  }

 private:
  struct Shard {
    ShardHeader header;
    int64_t earlier[2];  // By level, how many rows the shards before it have.
    RowRange pool;       // With no samples, the pool is the one value of row 0.
    bool pool_is_trained;
  };

  std::string ArrayName(const char* role) const { return name_ + kArrayMarker + role; }

  std::string ReadRecord() const {
    const std::optional<TensorInfo> info = file_.Find(ArrayName("record"));
    if (!info) {
      Fail(ErrorCode::kFailedPrecondition, "this export does not record how its keys were made, ",
           "so it can only serve. An earlier release of tfra_compat wrote it. Start from the ",
           "checkpoint that it was made from, or export that again");
    }
    if (info->shape.size() != 2 || info->shape[1] > kLongestExportRecord / 4) RefuseExportRecord();
    const std::string text =
        ExportedArray(file_, ArrayName("record"), 4 * info->shape[1]).Read({0, 1});
    return text.substr(0, text.find('\0'));
  }

  void ParseRecord(std::istream& lines) {
    int64_t version = 0, declared_rows, shards, rank;
    std::string type, stored, strategy;
    bool wide;
    if (lines >> version; version > kExportVersion) {
      Fail(ErrorCode::kFailedPrecondition, "it was exported in version ", version,
           ", and this release reads up to version ", kExportVersion, ". Upgrade tfra_compat");
    }
    lines >> type >> stored >> declared_rows >> shards >> strategy >> wide >> reads_zeros_ >> rank;
    if (!lines || version < 1 || rank < 0 || rank > 254 || shards < 1 ||
        (strategy != "mod" && strategy != "div")) {
      RefuseExportRecord();
    }
    is_live_ = stored == "redis";
    type_ = ExportedType(type);
    stored_type_ = is_live_ ? type_ : ExportedType(stored);
    if (!IsFloat(type_)) RefuseExportRecord();
    Shape row_shape(rank);
    for (int64_t& size : row_shape) {
      if (!(lines >> size) || size < 1 || size > UINT32_MAX / width_) RefuseExportRecord();
      width_ *= size;
    }
    rows_per_chunk_ = RowsPerChunk(width_ * SizeOf(type_));
    const Geometry geometry(declared_rows, shards,
                            strategy == "mod" ? Strategy::kMod : Strategy::kDiv);
    for (int number = 0; number < shards; ++number) {
      int64_t base, own;
      RowRange pool;
      bool initial, trained;
      lines >> base >> own >> initial >> pool.start >> pool.count >> trained;
      if (!lines || pool.count < 0 || pool.count > 1 << Pool::kMaxBits) RefuseExportRecord();
      const ShardHeader header{geometry, number,         wide,          initial,
                               false,    ExtentOf(base), ExtentOf(own), row_shape};
      // Decoding checks the ranges.
      shards_.push_back(
          {ShardHeader::Decode(header.Encode()), {counts_[false], counts_[true]}, pool, trained});
      counts_[false] += base, counts_[true] += own;
      if (is_live_ && base + own > 0) RefuseExportRecord();
    }
    std::getline(lines >> std::ws, key_fields_, '\0');
  }

  ShardHeader::Extent ExtentOf(int64_t rows) const {
    return {rows, rows / rows_per_chunk_ + (rows % rows_per_chunk_ > 0)};
  }

  void AddBytes(const std::string& name, const char* dtype, size_t size, const std::string& bytes) {
    parts_[name] = {{dtype, {static_cast<int64_t>(bytes.size() / size)}},
                    [bytes] { return bytes; }};
  }

  static std::string Packed(const std::vector<int64_t>& integers) {
    return {reinterpret_cast<const char*>(integers.data()), integers.size() * sizeof(int64_t)};
  }

  void AddParts(const Shard& shard) {
    const ShardHeader& header = shard.header;
    const std::string prefix = ShardPrefix(name_, header.shard);
    AddBytes(prefix + "header", "int64", sizeof(int64_t), Packed(header.Encode()));
    AddBytes(prefix + "keys_from", "uint8", 1, name_);
    if (shard.pool_is_trained) AddBytes(prefix + "pool_is_trained", "uint8", 1, "");
    if (reads_zeros_) AddBytes(prefix + "zeros_out_of_range", "uint8", 1, "");
    // Only the first shard's is ever read.
    if (header.shard == 0 && !key_fields_.empty()) {
      AddBytes(prefix + "key_fields", "uint8", 1, key_fields_);
    }
    parts_[prefix + "pool"] = {{NameOf(type_), {std::max<int64_t>(shard.pool.count, 1)}},
                               [this, &shard] { return ReadPool(shard); }};
    for (const bool own : {false, true}) {
      for (int64_t chunk = 0; chunk < header.On(own).chunks; ++chunk) {
        const int64_t done = chunk * rows_per_chunk_;
        const RowRange range{shard.earlier[own] + done,
                             std::min(rows_per_chunk_, header.On(own).rows - done)};
        const std::string name = ChunkPrefix(name_, header.shard, own, chunk);
        parts_[name + "keys"] = {{"int64", {range.count}},
                                 [this, own, range] { return Packed(ReadKeys(own, range)); }};
        const RowRange rows{FirstPosition(own) + range.start, range.count};
        parts_[name + "values"] = {{NameOf(type_), WithRows(range.count, header.row_shape)},
                                   [this, rows] { return ReadValues(rows); }};
      }
    }
  }

  int64_t FirstPosition(bool own) const { return 1 + (own ? counts_[false] : 0); }

  // No row is read before its shard's pool, so a table with no rows can still be listed.
  std::string ReadPool(const Shard& shard) {
    if (is_live_) {
      Fail(ErrorCode::kFailedPrecondition, "this export reads the table from Redis, and holds ",
           "none of its rows. Start from a checkpoint, or export one with storage='memory'");
    }
    if (shard.pool.count == 0) return ReadValues({0, 1}).substr(0, SizeOf(type_));
    return ExportedArray(file_, ArrayName("pool"), SizeOf(type_)).Read(shard.pool);
  }

  // The index is in no useful order, so all keys of a level are sorted by position at once.
  std::vector<int64_t> ReadKeys(bool own, RowRange range) {
    const std::string index = ArrayName(own ? "own_entries" : "legacy_entries");
    const Geometry& geometry = shards_.front().header.geometry;
    if (!own && counts_[false] == geometry.declared_rows() && !file_.Find(index)) {
      const Geometry::Location first = geometry.AtOffset(range.start);
      std::vector<int64_t> keys(range.count);
      for (int64_t i = 0; i < range.count; ++i) {
        keys[i] = geometry.BaseRow(first.shard, first.index + i);
      }
      return keys;
    }
    if (keys_[own].empty()) keys_[own] = KeysByPosition(index, FirstPosition(own), counts_[own]);
    return {keys_[own].begin() + range.start, keys_[own].begin() + range.end()};
  }

  std::vector<int64_t> KeysByPosition(const std::string& index, int64_t first, int64_t count) {
    struct Entry {
      int64_t key, position;
    };
    ExportedArray entries(file_, index, sizeof(Entry));
    std::vector<int64_t> keys(count);
    std::vector<bool> seen(count);
    const int64_t step = RowsPerChunk(sizeof(Entry));
    for (int64_t start = 0; start < entries.rows(); start += step) {
      const std::string bytes = entries.Read({start, std::min(step, entries.rows() - start)});
      for (size_t at = 0; at < bytes.size(); at += sizeof(Entry)) {
        Entry entry;
        std::memcpy(&entry, bytes.data() + at, sizeof(Entry));
        // A spare slot has position 0, or repeats another entry.
        if (entry.position == 0) continue;
        const int64_t i = entry.position < first ? count : entry.position - first;
        if (i >= count || (seen[i] && keys[i] != entry.key)) {
          Fail(ErrorCode::kDataLoss, "key ", entry.key, " has no row of its own in ", index);
        }
        keys[i] = entry.key, seen[i] = true;
      }
    }
    if (std::count(seen.begin(), seen.end(), false) > 0) {
      Fail(ErrorCode::kDataLoss, index, " lacks the keys of some rows");
    }
    return keys;
  }

  // As the export's own lookup gives them: narrow values become float32, and then the table's type.
  std::string ReadValues(RowRange range) {
    std::string stored = rows_->Read(range);
    if (stored_type_ == type_) return stored;
    std::vector<float> floats(range.count * width_);
    if (scales_) {
      const std::string scales = scales_->Read(range);
      for (size_t i = 0; i < floats.size(); ++i) {
        float scale;
        std::memcpy(&scale, scales.data() + i / width_ * sizeof(scale), sizeof(scale));
        floats[i] = static_cast<int8_t>(stored[i]) * scale;
      }
    } else {
      VisitType(stored_type_, [&](auto types) {
        typename decltype(types)::Stored value(0.0f);
        for (size_t i = 0; i < floats.size(); ++i) {
          std::memcpy(&value, stored.data() + i * sizeof(value), sizeof(value));
          floats[i] = static_cast<float>(value);
        }
      });
    }
    std::string values(floats.size() * SizeOf(type_), '\0');
    VisitType(type_, [&](auto types) {
      for (size_t i = 0; i < floats.size(); ++i) {
        const typename decltype(types)::Stored value(floats[i]);
        std::memcpy(values.data() + i * sizeof(value), &value, sizeof(value));
      }
    });
    return values;
  }

  TensorReader& file_;
  const std::string name_;
  ValueType type_, stored_type_;
  bool is_live_ = false, reads_zeros_ = false;
  int64_t width_ = 1, rows_per_chunk_ = 1;
  int64_t counts_[2] = {0, 0};  // Of base rows, and of own rows.
  std::string key_fields_;
  std::vector<Shard> shards_;
  std::map<std::string, Part> parts_;
  std::optional<ExportedArray> rows_, scales_;
  std::vector<int64_t> keys_[2];
};

class FileWithExportedTables final : public TensorReader {
 public:
  explicit FileWithExportedTables(std::unique_ptr<TensorReader> file) : file_(std::move(file)) {}

  std::optional<TensorInfo> Find(const std::string& name) override {
    const ExportedTable::Part* part = PartNamed(name);
    return part ? part->info : file_->Find(name);
  }

  std::vector<std::string> NamesStartingWith(const std::string& prefix, size_t limit) override {
    const std::optional<std::string> table = ExportedTableOf(prefix);
    if (!table) return file_->NamesStartingWith(prefix, limit);
    // This asks whether there is a table. One that cannot be read must not pass for absent.
    if (prefix == TablePrefix(*table) && limit == 1) return {ShardPrefix(*table, 0) + "header"};
    const auto& parts = Open(*table).parts();
    std::vector<std::string> names;
    for (auto at = parts.lower_bound(prefix); at != parts.end() && names.size() < limit; ++at) {
      if (at->first.compare(0, prefix.size(), prefix) != 0) break;
      names.push_back(at->first);
    }
    return names;
  }

  void Read(const std::string& name, std::string* bytes) override {
    const ExportedTable::Part* part = PartNamed(name);
    if (!part) return file_->Read(name, bytes);
    // Tables are read one after the other, so only the last one keeps what it has loaded.
    ExportedTable* table = &Open(*ExportedTableOf(name));
    if (last_read_ && last_read_ != table) last_read_->Release();
    last_read_ = table;
    *bytes = part->read();
  }

  std::vector<RowRange> StoredRanges(const std::string& name) override {
    return file_->StoredRanges(name);
  }
  std::vector<std::string> SliceSpecs(const std::string& name) override {
    return file_->SliceSpecs(name);
  }
  void Stream(const std::string& name, RowRange range, int64_t rows_per_chunk,
              const std::function<void(RowRange, const char*)>& visit) override {
    file_->Stream(name, range, rows_per_chunk, visit);
  }
  void ReadOn(const std::string& name, size_t size, ReadPosition& at, std::string* bytes) override {
    file_->ReadOn(name, size, at, bytes);
  }
  std::unique_ptr<TensorReader> OpenBase(const std::string& id) override {
    return file_->OpenBase(id);
  }
  std::unique_ptr<TensorReader> OpenRawFiles() override { return file_->OpenRawFiles(); }

 private:
  bool HasAny(const std::string& prefix) { return !file_->NamesStartingWith(prefix, 1).empty(); }

  // Takes a name of the checkpoint format, or its beginning.
  std::optional<std::string> ExportedTableOf(const std::string& name) {
    const size_t at = name.find(TablePrefix(""));
    if (at == std::string::npos) return std::nullopt;
    const std::string table = name.substr(0, at);
    auto known = is_exported_.find(table);
    if (known == is_exported_.end()) {
      const bool is_exported =
          HasAny(table + kArrayMarker) && !HasAny(TablePrefix(table)) && !file_->Find(table);
      known = is_exported_.emplace(table, is_exported).first;
    }
    return known->second ? std::optional(table) : std::nullopt;
  }

  ExportedTable& Open(const std::string& table) {
    return tables_.try_emplace(table, *file_, table).first->second;
  }

  const ExportedTable::Part* PartNamed(const std::string& name) {
    const std::optional<std::string> table = ExportedTableOf(name);
    if (!table) return nullptr;
    const auto& parts = Open(*table).parts();
    const auto found = parts.find(name);
    return found == parts.end() ? nullptr : &found->second;
  }

  const std::unique_ptr<TensorReader> file_;
  std::map<std::string, bool> is_exported_;
  std::map<std::string, ExportedTable> tables_;
  ExportedTable* last_read_ = nullptr;
};

}  // namespace

std::unique_ptr<TensorReader> WithExportedTables(std::unique_ptr<TensorReader> file) {
  return std::make_unique<FileWithExportedTables>(std::move(file));
}

}  // namespace tfra_compat
