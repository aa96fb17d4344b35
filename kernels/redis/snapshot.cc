#include "kernels/redis/snapshot.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/redis/page_scan.h"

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

bool HasStamps(std::string_view record) { return record[kHeaderBytes - 1] & kHasStamps; }

bool HasUsage(const Generation& generation, bool is_base) {
  return !is_base && generation.spec.policy.RanksRows();
}

bool Has(const Reply& cached, size_t i) { return !cached.values.empty() && !cached.IsNil(i); }

double DoubleAt(std::string_view doubles, size_t index) {
  double value = 0;
  if (doubles.size() >= (index + 1) * sizeof(value)) {
    std::memcpy(&value, doubles.data() + index * sizeof(value), sizeof(value));
  }
  return value;
}

std::string SumOfClocks(std::string_view some, std::string_view others) {
  std::string sums(std::max(some.size(), others.size()), '\0');
  for (size_t i = 0; i < sums.size() / sizeof(double); ++i) {
    const double sum = DoubleAt(some, i) + DoubleAt(others, i);
    std::memcpy(&sums[i * sizeof(sum)], &sum, sizeof(sum));
  }
  return sums;
}

std::string InheritedClocks(const Snapshot::PageState* above) {
  return above ? SumOfClocks(InheritedClocks(above->above), above->branches.clocks) : "";
}

}  // namespace

Snapshot::Snapshot(const Generation& generation, Keys keys, Reach reach, RowCache* cache)
    : generation_(generation),
      row_bytes_(generation.spec.row_bytes()),
      kernels_(KernelsFor(generation.spec.type)) {
  if (generation.history->is_broken) generation.FailLostOwnWrite();
  rows_.reserve(keys.size);
  std::vector<Question> all, missing;
  all.reserve(keys.size);
  for (const int64_t key : keys) {
    const bool starts_in_base =
        reach == Reach::kAny ? generation.UpdatesBaseRow(key) : reach == Reach::kBaseRows;
    all.push_back(AtRoot(rows_.emplace_back(Row{key}), starts_in_base));
  }
  Fetch(
      all,
      [&](Row& row, const PageState* page, std::string_view record) {
        row.page = page, row.record = record;
        const bool has_other_level = reach == Reach::kAny && generation.HasBaseRow(row.key);
        if (record.empty() && has_other_level) missing.push_back(AtRoot(row, !page->is_base));
      },
      cache);
  Fetch(
      missing,
      [&](Row& row, const PageState* page, std::string_view record) {
        if (page->is_base) {
          row.base = record;
        } else {
          row.page = page, row.record = record;
        }
      },
      cache);
}

Snapshot::Question Snapshot::AtRoot(Row& row, bool is_base) const {
  return {&row, is_base ? generation_.BasePageOf(row.key) : generation_.OwnPageOf(row.key),
          is_base};
}

std::vector<Snapshot::Part> Snapshot::Divide(const Question* questions, size_t count) const {
  std::vector<Part> parts;
  std::vector<int> open_part;  // By page.
  for (size_t i = 0; i < count; ++i) {
    const Question& question = questions[i];
    if (question.page >= static_cast<int>(open_part.size()))
      open_part.resize(question.page + 1, -1);
    int& open = open_part[question.page];
    if (open < 0 || parts[open].rows.size() == kRowsPerRead) {
      open = parts.size();
      parts.push_back({question});
      const size_t expected = std::min({count - i, kRowsPerRead, 8 * count / parts.size()});
      parts.back().rows.reserve(expected);
      parts.back().keys.reserve(expected);
    }
    const int64_t key = question.row->key;
    parts[open].rows.push_back(question.row);
    parts[open].keys.push_back(question.is_base ? generation_.BaseKeyOf(key) : key);
  }
  return parts;
}

Command Snapshot::AskFor(Part& part, RowCache* cache) const {
  const int page = part.first.page;
  if (cache) part.known = cache->Find(generation_.cached(page), part.keys);
  Command command = PageFields::Ask(generation_.name.PageKey(page));
  part.last_write = generation_.history->LastOwn(page);
  command.Add(part.last_write.writer);
  command.Reserve(part.keys.size(), part.keys.size() * sizeof(int64_t));
  for (size_t i = 0; i < part.keys.size(); ++i) {
    if (!Has(part.known.records, i)) command.AddBytesOf(part.keys[i]);
  }
  return command;
}

const Snapshot::PageState& Snapshot::Open(const Part& part, const Reply& reply) {
  const PageFields fields(reply);
  if (!part.last_write.IsCoveredBy(reply.Text(PageFields::kEnd))) generation_.FailLostOwnWrite();
  const PageState* above = part.first.above;
  return pages_.emplace_back(PageState{
      part.first.page, part.first.is_base, above ? above->depth + 1 : 0, above, fields.version,
      fields.rows, fields.branches, SumOfClocks(InheritedClocks(above), fields.clocks)});
}

template <typename Take>
void Snapshot::Fetch(const std::vector<Question>& questions, const Take& take, RowCache* cache) {
  constexpr size_t kFirstRecord = PageFields::kEnd + 1;
  const size_t record_bytes = row_bytes_ * generation_.columns.size() + kHeaderBytes;
  const size_t rows_per_call = kBytesPerCall / record_bytes + 1;
  std::vector<Question> outdated, deeper;
  RowCache::Records fetched;
  for (size_t first = 0; first < questions.size(); first += rows_per_call) {
    std::vector<Part> parts =
        Divide(&questions[first], std::min(rows_per_call, questions.size() - first));
    std::vector<Command> commands;
    for (Part& part : parts) commands.push_back(AskFor(part, cache));
    std::vector<Reply> replies = generation_.client().Read(commands);
    for (size_t p = 0; p < parts.size(); ++p) {
      Part& part = parts[p];
      const Reply& reply = replies_.emplace_back(std::move(replies[p]));
      const PageState& page = Open(part, reply);
      const RowCache::Version seen{std::string(page.version), reply.server};
      const bool is_unchanged = seen == part.known.version;
      if (!is_unchanged) generation_.history->Saw(page.page, page.version);
      const Reply& cached = replies_.emplace_back(std::move(part.known.records));
      const auto settle = [&](size_t i, std::string_view record) {
        if (!record.empty() || !page.branches) return take(*part.rows[i], &page, record);
        const int branch = page.branches.first + BranchOf(part.keys[i], page.depth);
        deeper.push_back({part.rows[i], branch, page.is_base, &page});
      };
      fetched.clear();
      for (size_t i = 0; i < part.rows.size(); ++i) {
        if (!Has(cached, i)) {
          const std::string_view record = reply.Text(kFirstRecord + fetched.size());
          fetched.emplace_back(part.keys[i], CheckedRecord(generation_, page.is_base, record));
          settle(i, fetched.back().second);
        } else if (is_unchanged) {
          settle(i, cached.Text(i));
        } else {
          outdated.push_back({part.rows[i], page.page, page.is_base, page.above});
        }
      }
      if (cache) cache->Saw(generation_.cached(page.page), part.known.version, seen, fetched);
    }
  }
  if (!outdated.empty()) Fetch(outdated, take, nullptr);
  if (!deeper.empty()) Fetch(deeper, take, cache);
}

std::string_view CheckedRecord(const Generation& generation, bool is_base,
                               std::string_view record) {
  if (record.empty()) return record;
  if (record.size() > kHeaderBytes) {
    const size_t cell_bytes =
        generation.spec.row_bytes() + (HasStamps(record) ? sizeof(double) : 0);
    const size_t usage_bytes = HasUsage(generation, is_base) ? sizeof(Usage) : 0;
    if (record.size() == kHeaderBytes + CellsIn(record) * cell_bytes + usage_bytes) return record;
  }
  Fail(ErrorCode::kDataLoss, "a row of ", generation.name.Key(), " is damaged in Redis");
}

Usage UsageIn(std::string_view record) {
  Usage usage;
  std::memcpy(&usage, record.data() + record.size() - sizeof(usage), sizeof(usage));
  return usage;
}

Usage Snapshot::UsageOf(const Row& row) const {
  const bool has_one = !row.record.empty() && HasUsage(generation_, row.page->is_base);
  return has_one ? UsageIn(row.record) : Usage{0, 0, 1};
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
    if (HasStamps(record))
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

void Snapshot::Encode(const Row& row, const char* cells, const Usage& usage, uint64_t random,
                      std::string& records) const {
  const size_t columns = generation_.columns.size();
  const auto clocks = std::string_view(row.page->clocks).substr(0, columns * sizeof(double));
  records.append(reinterpret_cast<const char*>(&random), kHeaderBytes - 1);
  records += static_cast<char>(columns + (clocks.empty() ? 0 : kHasStamps));
  records.append(cells, columns * row_bytes_);
  if (!clocks.empty())
    records.append(clocks).append(columns * sizeof(double) - clocks.size(), '\0');
  if (HasUsage(generation_, row.page->is_base)) {
    records.append(reinterpret_cast<const char*>(&usage), sizeof(usage));
  }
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
               bool with_usage, size_t rows_per_chunk, const ChunkVisitor& visit) {
  const bool base = level == Reach::kBaseRows;
  if (base && generation.base_rows == BaseRows::kNone) return;
  const Level visited = !base                                     ? Level::kOwn
                        : generation.base_rows == BaseRows::kData ? Level::kBase
                                                                  : Level::kInitial;
  const size_t row_bytes = generation.spec.row_bytes(), step = std::max<size_t>(rows_per_chunk, 1);
  std::vector<std::vector<char>> buffers(columns.size());
  for (int root = 0; root < generation.name.roots(); ++root) {
    if (generation.IsBasePage(root) != base) continue;
    const std::vector<int64_t> keys = KeysIn(generation, root, root + 1);
    for (size_t first = 0; first < keys.size(); first += step) {
      const Snapshot snapshot(generation, {&keys[first], std::min(step, keys.size() - first)},
                              level);
      std::vector<int64_t> present;
      std::vector<Usage> usage;
      for (std::vector<char>& buffer : buffers) buffer.resize(snapshot.rows().size() * row_bytes);
      for (const Snapshot::Row& row : snapshot.rows()) {
        if (row.record.empty()) continue;
        for (size_t c = 0; c < columns.size(); ++c) {
          snapshot.Read(row, columns[c], &buffers[c][present.size() * row_bytes]);
        }
        present.push_back(row.key);
        if (with_usage && !base) usage.push_back(snapshot.UsageOf(row));
      }
      RowChunk chunk{
          visited, {present.data(), present.size()}, {}, usage.empty() ? nullptr : usage.data()};
      for (const std::vector<char>& buffer : buffers) chunk.values.push_back(buffer.data());
      if (!present.empty()) visit(chunk);
    }
  }
}

std::vector<Pool> CurrentPools(const Generation& generation, const std::vector<int>& columns) {
  const ValueType type = generation.spec.type;
  const Reply reply = generation.client().Read(PageFields::Ask(generation.name.PageKey(0)));
  const PageFields root(reply);
  std::vector<Pool> pools;
  for (const int column : columns) {
    std::string samples = generation.columns[column].pool.samples();
    if (const double clock = DoubleAt(root.clocks, column); clock != 0) {
      KernelsFor(type).scale(samples.data(), samples.size() / SizeOf(type), std::exp(clock));
    }
    pools.emplace_back(type, std::move(samples));
  }
  return pools;
}

}  // namespace tfra_compat::redis
