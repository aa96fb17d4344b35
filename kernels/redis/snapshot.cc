#include "kernels/redis/snapshot.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace tfra_compat::redis {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Records are little-endian.");

constexpr uint8_t kHasStamps = 128;
// Several commands, so that the client parses one reply while Redis makes the next.
constexpr size_t kRowsPerRead = 512;
// Replies wait in the memory of Redis until they are read.
constexpr size_t kBytesPerCall = 16 << 20;

size_t CellsIn(std::string_view record) {
  return record.empty() ? 0 : static_cast<uint8_t>(record[kHeaderBytes - 1]) % kHasStamps;
}

bool Has(const Reply& cached, size_t i) { return !cached.values.empty() && !cached.IsNil(i); }

double DoubleAt(std::string_view doubles, size_t index) {
  double value = 0;
  if (doubles.size() >= (index + 1) * sizeof(value)) {
    std::memcpy(&value, doubles.data() + index * sizeof(value), sizeof(value));
  }
  return value;
}

}  // namespace

Snapshot::Snapshot(const Generation& generation, Keys keys, Reach reach, RowCache* cache)
    : generation_(generation),
      row_bytes_(generation.spec.row_bytes()),
      kernels_(KernelsFor(generation.spec.type)) {
  if (generation.history->is_broken) generation.FailLostOwnWrite();
  rows_.reserve(keys.size);
  std::vector<Row*> all, missing;
  all.reserve(keys.size);
  for (const int64_t key : keys) all.push_back(&rows_.emplace_back(Row{key}));
  const auto page_of = [&](int64_t key, bool base) {
    return base ? generation.BasePageOf(key) : generation.OwnPageOf(key);
  };
  const auto starts_in_base = [&](int64_t key) {
    return reach == Reach::kAny ? generation.UpdatesBaseRow(key) : reach == Reach::kBaseRows;
  };
  Fetch(
      all, [&](int64_t key) { return page_of(key, starts_in_base(key)); },
      [&](Row& row, const PageState* page, std::string_view record) {
        row.page = page, row.record = record;
        const bool has_other_level = reach == Reach::kAny && generation.HasBaseRow(row.key);
        if (record.empty() && has_other_level) missing.push_back(&row);
      },
      cache);
  Fetch(
      missing, [&](int64_t key) { return page_of(key, !starts_in_base(key)); },
      [&](Row& row, const PageState* page, std::string_view record) {
        if (generation.IsBasePage(page->page)) {
          row.base = record;
        } else {
          row.page = page, row.record = record;
        }
      },
      cache);
}

template <typename PageOf>
std::vector<Snapshot::Part> Snapshot::Divide(Row* const* rows, size_t count,
                                             const PageOf& page_of) const {
  std::vector<Part> parts;
  std::vector<int> open_part(generation_.name.pages(), -1);
  for (size_t i = 0; i < count; ++i) {
    const int64_t key = rows[i]->key;
    const int page = page_of(key);
    int& open = open_part[page];
    if (open < 0 || parts[open].rows.size() == kRowsPerRead) {
      open = parts.size();
      parts.push_back({page});
      parts.back().rows.reserve(std::min(count - i, kRowsPerRead));
      parts.back().keys.reserve(std::min(count - i, kRowsPerRead));
    }
    parts[open].rows.push_back(rows[i]);
    parts[open].keys.push_back(generation_.IsBasePage(page) ? generation_.BaseKeyOf(key) : key);
  }
  return parts;
}

Command Snapshot::AskFor(Part& part, RowCache* cache) const {
  if (cache) part.known = cache->Find(generation_.cached(part.page), part.keys);
  Command command("HMGET", generation_.name.PageKey(part.page));
  part.last_write = generation_.history->LastOwn(part.page);
  command.Add("version").Add("clocks").Add(part.last_write.writer);
  command.Reserve(part.keys.size(), part.keys.size() * sizeof(int64_t));
  for (size_t i = 0; i < part.keys.size(); ++i) {
    if (!Has(part.known.records, i)) command.AddBytesOf(part.keys[i]);
  }
  return command;
}

template <typename PageOf, typename Take>
void Snapshot::Fetch(const std::vector<Row*>& rows, const PageOf& page_of, const Take& take,
                     RowCache* cache) {
  const size_t record_bytes = row_bytes_ * generation_.columns.size() + kHeaderBytes;
  const size_t rows_per_call = kBytesPerCall / record_bytes + 1;
  std::vector<Row*> outdated;
  RowCache::Records fetched;
  for (size_t first = 0; first < rows.size(); first += rows_per_call) {
    std::vector<Part> parts =
        Divide(&rows[first], std::min(rows_per_call, rows.size() - first), page_of);
    std::vector<Command> commands;
    for (Part& part : parts) commands.push_back(AskFor(part, cache));
    std::vector<Reply> replies = generation_.client().Read(commands);
    for (size_t p = 0; p < parts.size(); ++p) {
      Part& part = parts[p];
      const Reply& reply = replies_.emplace_back(std::move(replies[p]));
      if (reply.IsNil(1)) throw Stale::kGone;
      if (!part.last_write.IsCoveredBy(reply.Text(3))) generation_.FailLostOwnWrite();
      const PageState& page =
          pages_.emplace_back(PageState{part.page, reply.Text(1), reply.Text(2)});
      const RowCache::Version seen{std::string(page.version), reply.server};
      const bool is_unchanged = seen == part.known.version;
      if (!is_unchanged) generation_.history->Saw(part.page, page.version);
      const Reply& cached = replies_.emplace_back(std::move(part.known.records));
      fetched.clear();
      for (size_t i = 0; i < part.rows.size(); ++i) {
        if (!Has(cached, i)) {
          fetched.emplace_back(part.keys[i], Checked(reply.Text(4 + fetched.size())));
          take(*part.rows[i], &page, fetched.back().second);
        } else if (is_unchanged) {
          take(*part.rows[i], &page, cached.Text(i));
        } else {
          outdated.push_back(part.rows[i]);
        }
      }
      if (cache) cache->Saw(generation_.cached(part.page), part.known.version, seen, fetched);
    }
  }
  if (!outdated.empty()) Fetch(outdated, page_of, take, nullptr);
}

std::string_view Snapshot::Checked(std::string_view record) const {
  if (record.empty()) return record;
  if (record.size() > kHeaderBytes) {
    const size_t stamp_bytes = record[kHeaderBytes - 1] & kHasStamps ? sizeof(double) : 0;
    if (record.size() == kHeaderBytes + CellsIn(record) * (row_bytes_ + stamp_bytes)) return record;
  }
  Fail(ErrorCode::kDataLoss, "a row of ", generation_.name.Key(), " is damaged in Redis");
}

void Snapshot::WarmPool(int column) const {
  const auto draws = [](const Row& row) { return row.record.empty() && row.base.empty(); };
  ExpectRandomReads(generation_.columns[column].pool.samples(),
                    std::count_if(rows_.begin(), rows_.end(), draws) * generation_.spec.width);
}

void Snapshot::Read(const Row& row, int column, char* cell) const {
  const ShardSpec& spec = generation_.spec;
  const std::string_view record = row.record.empty() ? row.base : row.record;
  const size_t cells = CellsIn(record);
  double stamp = 0;
  if (static_cast<size_t>(column) < cells) {
    std::memcpy(cell, record.data() + kHeaderBytes + column * row_bytes_, row_bytes_);
    stamp = DoubleAt(record.substr(kHeaderBytes + cells * row_bytes_), column);
  } else {
    generation_.columns[column].pool.Draw(spec.PoolRow(row.key), spec.width, cell);
  }
  const double owed = DoubleAt(row.page->clocks, column) - stamp;
  if (owed != 0) kernels_.scale(cell, spec.width, std::exp(owed));
}

void Snapshot::ReadAll(const Row& row, char* cells) const {
  const size_t columns = generation_.columns.size();
  if (std::max(CellsIn(row.record), CellsIn(row.base)) > columns) throw Stale::kHasMoreColumns;
  for (size_t c = 0; c < columns; ++c) Read(row, c, cells + c * row_bytes_);
}

void Snapshot::Encode(const Row& row, const char* cells, uint64_t random,
                      std::string& records) const {
  const size_t columns = generation_.columns.size();
  const std::string_view clocks = row.page->clocks.substr(0, columns * sizeof(double));
  records.append(reinterpret_cast<const char*>(&random), kHeaderBytes - 1);
  records += static_cast<char>(columns + (clocks.empty() ? 0 : kHasStamps));
  records.append(cells, columns * row_bytes_);
  if (!clocks.empty())
    records.append(clocks).append(columns * sizeof(double) - clocks.size(), '\0');
}

size_t Lookup::CopyTo(int column, char* rows) const {
  const size_t row_bytes = generation->spec.row_bytes();
  size_t found = 0;
  snapshot.WarmPool(column);
  for (size_t number = 0; number < snapshot.rows().size(); ++number) {
    const Snapshot::Row& row = snapshot.rows()[number];
    const uint32_t first = distinct.first(number);
    snapshot.Read(row, column, rows + first * row_bytes);
    for (uint32_t at = first; at != kEndOfChain; at = distinct.next()[at]) {
      if (at != first) CopyRow(rows + at * row_bytes, rows + first * row_bytes, row_bytes);
      found += !row.record.empty();
    }
  }
  return found;
}

void ContainsIn(const Generation& generation, Keys keys, bool* found) {
  const Snapshot snapshot(generation, keys, Reach::kOwnRows);
  for (size_t i = 0; i < keys.size; ++i) found[i] = !snapshot.rows()[i].record.empty();
}

void ScanLevel(const Generation& generation, Reach level, const std::vector<int>& columns,
               size_t rows_per_chunk, const ChunkVisitor& visit) {
  const bool base = level == Reach::kBaseRows;
  if (base && generation.base_rows == BaseRows::kNone) return;
  const Level visited = !base                                     ? Level::kOwn
                        : generation.base_rows == BaseRows::kData ? Level::kBase
                                                                  : Level::kInitial;
  const size_t row_bytes = generation.spec.row_bytes(), step = std::max<size_t>(rows_per_chunk, 1);
  std::vector<std::vector<char>> buffers(columns.size());
  for (int page = 0; page < generation.name.pages(); ++page) {
    if (generation.IsBasePage(page) != base) continue;
    const std::vector<int64_t> keys = generation.KeysOf(page, page + 1);
    for (size_t first = 0; first < keys.size(); first += step) {
      const Snapshot snapshot(generation, {&keys[first], std::min(step, keys.size() - first)},
                              level);
      std::vector<int64_t> present;
      for (std::vector<char>& buffer : buffers) buffer.resize(snapshot.rows().size() * row_bytes);
      for (const Snapshot::Row& row : snapshot.rows()) {
        if (row.record.empty()) continue;
        for (size_t c = 0; c < columns.size(); ++c) {
          snapshot.Read(row, columns[c], &buffers[c][present.size() * row_bytes]);
        }
        present.push_back(row.key);
      }
      RowChunk chunk{visited, {present.data(), present.size()}, {}};
      for (const std::vector<char>& buffer : buffers) chunk.values.push_back(buffer.data());
      if (!present.empty()) visit(chunk);
    }
  }
}

std::vector<Pool> CurrentPools(const Generation& generation, const std::vector<int>& columns) {
  const ValueType type = generation.spec.type;
  const Reply reply = generation.client().Read(
      Command("HMGET", generation.name.PageKey(0)).Add("version").Add("clocks"));
  if (reply.IsNil(1)) throw Stale::kGone;
  std::vector<Pool> pools;
  for (const int column : columns) {
    std::string samples = generation.columns[column].pool.samples();
    if (const double clock = DoubleAt(reply.Text(2), column); clock != 0) {
      KernelsFor(type).scale(samples.data(), samples.size() / SizeOf(type), std::exp(clock));
    }
    pools.emplace_back(type, std::move(samples));
  }
  return pools;
}

}  // namespace tfra_compat::redis
