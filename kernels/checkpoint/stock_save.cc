#include "kernels/checkpoint/stock_save.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/checkpoint/saved_table.h"

namespace tfra_compat {
namespace {

// Up to this many elements, a table is written out even where its rows are only drawn from the
// pool.
constexpr int64_t kAlwaysStockElements = 1 << 16;

StockTensor TensorOf(const std::string& name, ValueType type, const ShardHeader& header,
                     bool is_slice) {
  const Geometry& geometry = header.geometry;
  const RowRange rows{geometry.OffsetOf(header.shard), geometry.RowsIn(header.shard)};
  return {
      name,
      {NameOf(type), WithRows(is_slice ? geometry.declared_rows() : rows.count, header.row_shape)},
      is_slice ? std::optional(rows) : std::nullopt,
      StockRowsName(name, header.shard),
      ShardPrefix(name, header.shard)};
}

// Copies of some rows of one level.
struct HeldRows {
  void Add(const RowChunk& chunk, size_t i, size_t row_bytes) {
    level = chunk.level;
    indices.push_back(chunk.keys.data[i]);
    values.resize(chunk.values.size());
    for (size_t c = 0; c < values.size(); ++c) {
      values[c].append(chunk.values[c] + i * row_bytes, row_bytes);
    }
    if (chunk.usage) usage.push_back(chunk.usage[i]);
  }

  RowChunk AsChunk() const {
    RowChunk chunk{level, {indices.data(), indices.size()}, {}};
    for (const std::string& bytes : values) chunk.values.push_back(bytes.data());
    if (!usage.empty()) chunk.usage = usage.data();
    return chunk;
  }

  Level level = Level::kBase;
  std::vector<int64_t> indices;
  std::vector<std::string> values;
  std::vector<Usage> usage;
};

class StockSave {
 public:
  StockSave(const ShardSpec& spec, const std::vector<NamedColumn>& columns, ShardWriter& writer,
            TensorWriter& file)
      : spec_(spec),
        rows_(spec.rows()),
        row_bytes_(spec.row_bytes()),
        columns_(columns),
        ids_(writer.ids()),
        writer_(writer),
        file_(file) {}

  std::vector<Pool> FromOneScan(const Storage& storage) {
    HeldRows base, own;
    const std::vector<Pool> pools = storage.Scan(ids_, rows_, [&](const RowChunk& chunk) {
      HeldRows& held = chunk.level == Level::kOwn ? own : base;
      for (size_t i = 0; i < chunk.keys.size; ++i) held.Add(chunk, i, row_bytes_);
    });
    if (!FitsTensors(base, own)) {
      WriteChunk(base.AsChunk());
      WriteChunk(own.AsChunk());
      return pools;
    }
    for (size_t c = 0; c < columns_.size(); ++c) WriteTensor(c, pools[c], base, own);
    WriteBaseRowsThatTensorsLack(base, own);
    own.values.clear();
    WriteChunk(own.AsChunk());
    return pools;
  }

  std::vector<Pool> FromDeclaredRows(DeclaredRows& held) {
    if (!WriteInTurn(held)) WriteTogether(held);
    const int64_t own_rows = held.own_rows();
    writer_.CountRows(Level::kBase, rows_ - own_rows);
    if (own_rows == rows_) {
      writer_.CountRows(Level::kOwn, rows_);
    } else if (own_rows > 0) {
      ForEachPiece([&](RowRange piece) {
        const std::vector<int64_t> own = held.OwnAmong(piece.start, piece.count);
        WriteChunk({Level::kOwn, {own.data(), own.size()}, {}});
        return true;
      });
    }
    return held.Pools(ids_);
  }

 private:
  std::unique_ptr<TensorWriter::Appender> Begin(size_t c, size_t lane) {
    const bool is_slice = columns_[c].stock == StockAs::kSlice;
    return file_.Begin(TensorOf(columns_[c].name, spec_.type, writer_.header(), is_slice), lane);
  }

  void WriteChunk(const RowChunk& chunk) {
    if (chunk.keys.size > 0) writer_.WriteChunk(chunk);
  }

  bool FitsTensors(const HeldRows& base, const HeldRows& own) const {
    std::vector<bool> is_present(rows_);
    for (const HeldRows* held : {&base, &own}) {
      for (const int64_t index : held->indices) {
        if (index < 0 || index >= rows_) return false;
        is_present[index] = true;
      }
    }
    const int64_t most_rows = kAlwaysStockElements / spec_.width;
    return spec_.geometry.declared_rows() <= most_rows ||
           std::count(is_present.begin(), is_present.end(), true) == rows_;
  }

  void WriteTensor(size_t c, const Pool& pool, const HeldRows& base, const HeldRows& own) {
    std::string tensor(rows_ * row_bytes_, '\0');
    if (static_cast<int64_t>(base.indices.size()) < rows_) {
      for (int64_t index = 0; index < rows_; ++index) {
        pool.Draw(spec_.PoolRow(index), spec_.width, &tensor[index * row_bytes_]);
      }
    }
    for (const HeldRows* held : {&base, &own}) {
      for (size_t i = 0; i < held->indices.size(); ++i) {
        std::memcpy(&tensor[held->indices[i] * row_bytes_], &held->values[c][i * row_bytes_],
                    row_bytes_);
      }
    }
    const auto appender = Begin(c, 0);
    appender->Append(tensor.data(), tensor.size());
    appender->Commit();
  }

  // A key whose own row is removed goes back to the base row under it, so that one is kept too.
  void WriteBaseRowsThatTensorsLack(const HeldRows& base, const HeldRows& own) {
    std::vector<bool> is_own(rows_);
    for (const int64_t index : own.indices) is_own[index] = true;
    const RowChunk all = base.AsChunk();
    HeldRows covered;
    for (size_t i = 0; i < all.keys.size; ++i) {
      if (is_own[all.keys.data[i]]) covered.Add(all, i, row_bytes_);
    }
    const size_t uncovered = all.keys.size - covered.indices.size();
    // The tensors cannot tell base rows from those of the pool.
    if (uncovered < rows_ - own.indices.size()) return WriteChunk(all);
    WriteChunk(covered.AsChunk());
    writer_.CountRows(base.level, uncovered);
  }

  // Stops, and returns false, as soon as `visit` does.
  template <typename Visitor>
  bool ForEachPiece(Visitor&& visit) const {
    const int64_t step = RowsPerPiece(row_bytes_);
    for (int64_t first = 0; first < rows_; first += step) {
      if (!visit(RowRange{first, std::min(step, rows_ - first)})) return false;
    }
    return true;
  }

  // False if a write has come between the columns. What was appended then stays unused.
  bool WriteInTurn(DeclaredRows& held) {
    std::vector<std::unique_ptr<TensorWriter::Appender>> appenders;
    std::string buffer(RowsPerPiece(row_bytes_) * row_bytes_, '\0');
    for (size_t c = 0; c < ids_.size(); ++c) {
      appenders.push_back(Begin(c, 0));
      const bool is_whole = ForEachPiece([&](RowRange piece) {
        held.Read({ids_[c]}, piece.start, piece.count, {buffer.data()});
        if (ids_.size() > 1 && held.MeetsWrites()) return false;
        appenders.back()->Append(buffer.data(), piece.count * row_bytes_);
        return true;
      });
      if (!is_whole) return false;
    }
    for (const auto& appender : appenders) appender->Commit();
    return true;
  }

  void WriteTogether(DeclaredRows& held) {
    std::vector<std::unique_ptr<TensorWriter::Appender>> appenders;
    std::vector<std::string> buffers(ids_.size());
    std::vector<char*> out;
    for (size_t c = 0; c < ids_.size(); ++c) {
      appenders.push_back(Begin(c, c));
      buffers[c].resize(RowsPerPiece(row_bytes_) * row_bytes_);
      out.push_back(buffers[c].data());
    }
    ForEachPiece([&](RowRange piece) {
      held.Read(ids_, piece.start, piece.count, out);
      for (size_t c = 0; c < out.size(); ++c)
        appenders[c]->Append(out[c], piece.count * row_bytes_);
      return true;
    });
    for (const auto& appender : appenders) appender->Commit();
  }

  const ShardSpec& spec_;
  const int64_t rows_;
  const size_t row_bytes_;
  const std::vector<NamedColumn>& columns_;
  const std::vector<ColumnId> ids_;
  ShardWriter& writer_;
  TensorWriter& file_;
};

}  // namespace

std::optional<std::vector<Pool>> WriteStockRows(const Storage& storage,
                                                const std::vector<NamedColumn>& columns,
                                                ShardWriter& writer, TensorWriter& file) {
  const ShardSpec& spec = storage.spec();
  if (spec.wide || columns.front().stock == StockAs::kNothing) return std::nullopt;
  StockSave save(spec, columns, writer, file);
  if (spec.rows() <= RowsPerChunk(spec.row_bytes())) {
    if (storage.Stats().undeclared_rows > 0) return std::nullopt;
    return save.FromOneScan(storage);
  }
  const std::unique_ptr<DeclaredRows> held = storage.HoldDeclaredRows();
  if (!held) return std::nullopt;
  return save.FromDeclaredRows(*held);
}

void CopyTable(TensorReader& source, const std::string& name, TensorWriter& target) {
  SavedTable table(source, name);
  std::string bytes;
  for (const std::string& part : source.NamesStartingWith(TablePrefix(name), SIZE_MAX)) {
    const std::optional<int> number = ShardOfStockRows(name, part);
    if (!number) {
      source.Read(part, &bytes);
      target.Write(part, source.Find(part).value(), bytes.data());
      continue;
    }
    const ShardHeader& header = table.Shard(*number).header;
    const std::optional<TensorInfo> whole = source.Find(name);
    const int64_t rows = header.geometry.RowsIn(header.shard);
    const bool is_slice = whole && whole->shape != WithRows(rows, header.row_shape);
    const auto appender = target.Begin(TensorOf(name, table.type(), header, is_slice), 0);
    const size_t row_bytes = RowBytes(table.type(), table.shape());
    source.Stream(part, {0, rows}, RowsPerChunk(row_bytes), [&](RowRange piece, const char* data) {
      appender->Append(data, piece.count * row_bytes);
    });
    appender->Commit();
  }
}

}  // namespace tfra_compat
