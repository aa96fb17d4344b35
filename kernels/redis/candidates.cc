#include "kernels/redis/candidates.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/redis/page_scan.h"
#include "kernels/redis/page_writer.h"
#include "kernels/redis/scripts.h"

namespace tfra_compat::redis {
namespace {

// A scan may give a row twice.
void DropRepeats(std::vector<Candidate>& rows) {
  std::sort(rows.begin(), rows.end(), [](auto& a, auto& b) { return a.key < b.key; });
  const auto is_same = [](auto& a, auto& b) { return a.key == b.key; };
  rows.erase(std::unique(rows.begin(), rows.end(), is_same), rows.end());
}

}  // namespace

Candidates::Candidates(const Generation& generation, std::function<void()> check)
    : generation_(generation),
      check_(std::move(check)),
      pages_(generation.Census(generation.name.buckets(), generation.name.roots())) {
  for (const auto& [page, count] : pages_) rows_ += count.rows;
}

Candidate Candidates::Parse(int page, int64_t key, std::string_view record) const {
  Candidate row{page, key, UsageIn(CheckedRecord(generation_, false, record)), {}};
  std::memcpy(row.header, record.data(), kHeaderBytes);
  return row;
}

std::vector<Candidate> Candidates::Sample(int64_t size, std::string& positions) const {
  constexpr size_t kBytes = sizeof(PageScan::position);
  positions.resize(std::max(positions.size(), (pages_.rbegin()->first + 1) * kBytes));
  std::vector<PageScan> scans;
  for (const auto& [page, count] : pages_) {
    if (count.rows <= 0) continue;
    PageScan& scan = scans.emplace_back(PageScan{page});
    if (size >= rows_) continue;
    scan.rows = count.rows * size / rows_ + 1;
    std::memcpy(&scan.position, &positions[page * kBytes], kBytes);
  }
  std::vector<Candidate> rows;
  ScanPages(generation_, scans, [&](int page, int64_t key, std::string_view record) {
    check_();
    rows.push_back(Parse(page, key, record));
  });
  for (const PageScan& scan : scans) {
    std::memcpy(&positions[scan.page * kBytes], &scan.position, kBytes);
  }
  DropRepeats(rows);
  return rows;
}

int64_t Candidates::Remove(std::vector<Candidate> rows) {
  DropRepeats(rows);
  PageWriter writer(generation_);
  int64_t removed = 0;
  for (size_t first = 0; first < rows.size(); first += kRowsPerCommand) {
    check_();
    std::map<int, std::vector<const Candidate*>> by_page;
    for (size_t i = first; i < std::min(first + kRowsPerCommand, rows.size()); ++i) {
      by_page[rows[i].page].push_back(&rows[i]);
    }
    for (const auto& [page, of_page] : by_page) {
      Command& command = writer.Begin(scripts::kRemoveUnchanged, page).Add(pages_[page].version);
      std::string headers;
      for (const Candidate* row : of_page) {
        command.AddBytesOf(row->key);
        headers.append(row->header, kHeaderBytes);
      }
      command.Add(headers);
    }
    writer.Send([&](int page, std::string_view answer) {
      removed += NumberIn(answer.substr(1));
      if (answer[0] != PageWriter::kUndisturbed) return;
      RowCache::Records gone;
      for (const Candidate* row : by_page[page]) gone.emplace_back(row->key, std::string_view());
      const std::string before = std::exchange(pages_[page].version, writer.version());
      generation_.client().cache().Wrote(generation_.cached(page), before, writer.version(), gone);
    });
  }
  return removed;
}

int64_t Candidates::RemoveAllUpTo(int64_t step) {
  std::vector<PageScan> scans;
  for (const auto& [page, count] : pages_) scans.push_back({page});
  std::vector<Candidate> due;
  int64_t removed = 0;
  ScanPages(generation_, scans, [&](int page, int64_t key, std::string_view record) {
    if (const Candidate row = Parse(page, key, record); row.usage.step <= step) due.push_back(row);
    if (due.size() == kRowsPerCommand) removed += Remove(std::exchange(due, {}));
  });
  return removed + Remove(std::move(due));
}

}  // namespace tfra_compat::redis
