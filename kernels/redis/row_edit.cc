#include "kernels/redis/row_edit.h"

#include <algorithm>
#include <cstring>

#include "kernels/redis/growth.h"
#include "kernels/redis/page_writer.h"

namespace tfra_compat::redis {

std::vector<size_t> RowEdit::Left() const {
  std::vector<size_t> numbers;
  for (size_t number = 0; number < keys_.size; ++number) {
    if (!done_[number]) numbers.push_back(number);
  }
  return numbers;
}

void RowEdit::Run(const Generation& generation, const Change& change, const Lookup* recent) {
  std::vector<Item> items;
  if (recent && recent->generation.get() == &generation) {
    for (const size_t number : Left()) {
      const uint32_t known = recent->distinct.NumberOf(keys_.data[number]);
      const Snapshot::Row* row = known == kEndOfChain ? nullptr : &recent->snapshot.rows()[known];
      // No comparison would notice that a running clock or a base row has moved on.
      const bool base_may_change = generation.base_rows == BaseRows::kData && !generation.spec.wide;
      if (!row || !row->page->clocks.empty() || (base_may_change && !row->base.empty())) {
        items.clear();
        break;
      }
      items.push_back({number, row});
    }
    Store(generation, recent->snapshot, items, change);
  }

  const Milliseconds timeout = generation.client().url().timeout;
  std::unique_lock turn(generation.retrying, std::defer_lock);
  Backoff backoff;
  Clock::time_point deadline;
  std::vector<size_t> left = Left();
  for (size_t round = 0, before = SIZE_MAX; !left.empty(); ++round, left = Left()) {
    if (round == 1) turn.lock();
    if (std::exchange(before, left.size()) > left.size() || round == 1) {
      deadline = Clock::now() + timeout;
    } else if (Clock::now() > deadline) {
      Fail(ErrorCode::kUnreachable, "for ", timeout.count(), " ms other jobs always wrote ",
           left.size(), " of its rows first. Raise timeout_ms=, or use fewer writers");
    } else {
      backoff.Wait();
    }
    std::vector<int64_t> keys;
    for (const size_t number : left) keys.push_back(keys_.data[number]);
    const Snapshot snapshot(generation, {keys.data(), keys.size()}, reach_);
    items.clear();
    for (size_t i = 0; i < left.size(); ++i) items.push_back({left[i], &snapshot.rows()[i]});
    Store(generation, snapshot, items, change);
  }
}

// The items of one page, which may take several commands.
struct RowEdit::Page {
  const Snapshot::PageState* state;
  int64_t room;  // For new rows.
  bool overflows = false;
  std::vector<Item> items;
  size_t next = 0;
  // While the page has this version, only this call has written it since all its rows were read.
  std::string trusted;
  // Of the command that is under way: its rows, their records, and where each of those ends.
  std::vector<Item> sent;
  std::string records;
  std::vector<size_t> ends;

  RowCache::Records Written() const {
    RowCache::Records written;
    written.reserve(sent.size());
    for (size_t i = 0, start = 0; i < sent.size(); start = ends[i++]) {
      written.emplace_back(sent[i].row->key, std::string_view(&records[start], ends[i] - start));
    }
    return written;
  }
};

std::map<int, RowEdit::Page> RowEdit::ByPage(const Generation& generation,
                                             const std::vector<Item>& items,
                                             int64_t rows_per_page) {
  std::map<int, Page> pages;
  std::map<int, int64_t> new_rows;
  // A new row starts from its base row as that was before the batch, also if it is read again.
  const ShardSpec& spec = generation.spec;
  const bool needs_old_base =
      generation.base_rows == BaseRows::kData && !spec.wide && !spec.fresh_ids;
  bool base_waits = false;
  for (const Item& item : items) {
    const Snapshot::PageState& state = *item.row->page;
    Page& page = pages[state.page];
    if (page.items.empty()) {
      page.state = &state, page.trusted = state.version;
      page.room = state.branches ? 0 : rows_per_page - state.rows;
    }
    if (page.trusted != state.version) page.trusted.clear();
    page.items.push_back(item);
    if (needs_old_base && !state.is_base && item.row->record.empty()) {
      base_waits |= ++new_rows[state.page] > page.room;
    }
  }
  for (auto& [number, page] : pages) {
    const bool waits = base_waits && page.state->is_base;
    if (waits || !ConfirmPathTo(generation, *page.state)) page.items.clear();
  }
  return pages;
}

void RowEdit::Store(const Generation& generation, const Snapshot& snapshot,
                    const std::vector<Item>& items, const Change& change) {
  const int64_t rows_per_page = Generation::RowsPerPage(generation.spec, generation.columns.size());
  std::map<int, Page> pages = ByPage(generation, items, rows_per_page);
  const size_t cell_bytes = generation.columns.size() * generation.spec.row_bytes();
  const size_t most_rows = std::min(kRowsPerCommand, (1 << 20) / cell_bytes + 1);
  std::vector<char> cells(cell_bytes);
  if (!items.empty()) snapshot.WarmPool(0);
  PageWriter writer(generation);
  for (bool more = !items.empty(); std::exchange(more, false);) {
    const uint64_t random = RandomBits();
    for (auto& [number, page] : pages) {
      PageWriter::RowWrite* write = nullptr;
      page.sent.clear(), page.records.clear(), page.ends.clear();
      for (; page.next < page.items.size() && page.sent.size() < most_rows; ++page.next) {
        const Snapshot::Row& row = *page.items[page.next].row;
        const size_t key_number = page.items[page.next].number;
        snapshot.ReadAll(row, cells.data());
        Usage usage = snapshot.UsageOf(row);
        if (!change(key_number, !row.record.empty(), cells.data(), usage)) {
          done_[key_number] = true;
          continue;
        }
        if (row.record.empty() && page.room-- <= 0) {
          page.overflows = true;
          continue;
        }
        if (!write) {
          write = &writer.BeginRows(number, page.trusted);
          write->most_rows = rows_per_page, write->is_full = !!page.state->branches;
          const size_t rows = std::min(page.items.size() - page.next, most_rows);
          page.records.reserve(rows * (kHeaderBytes + cell_bytes));
          write->rows.Reserve(2 * rows, rows * (sizeof(row.key) + kHeaderBytes + cell_bytes));
        }
        const size_t start = page.records.size();
        snapshot.Encode(row, cells.data(), usage, random, page.records);
        page.ends.push_back(page.records.size());
        write->rows.AddBytesOf(row.key);
        write->rows.Add(std::string_view(page.records).substr(start));
        write->new_rows += row.record.empty();
        row.record.empty() ? write->headers.append(kHeaderBytes, '\0')
                           : write->headers.append(row.record.data(), kHeaderBytes);
        page.sent.push_back(page.items[page.next]);
      }
      if (write) new_rows_ += write->new_rows;
      more |= page.next < page.items.size();
    }
    writer.Send([&](int number, std::string_view answer) {
      Page& page = pages[number];
      for (const Item& item : page.sent) done_[item.number] = true;
      for (size_t at = 1; at + 1 < answer.size(); at += 2) {
        uint16_t conflict;
        std::memcpy(&conflict, &answer[at], sizeof(conflict));
        done_[page.sent.at(conflict).number] = false;
      }
      if (answer[0] != PageWriter::kUndisturbed) return page.trusted.clear();
      generation.client().cache().Wrote(generation.cached(number), page.trusted, writer.version(),
                                        page.Written());
      page.trusted = writer.version();
    });
  }
  for (const auto& [number, page] : pages) {
    if (page.overflows && !page.state->branches) GiveBranches(generation, number);
  }
}

}  // namespace tfra_compat::redis
