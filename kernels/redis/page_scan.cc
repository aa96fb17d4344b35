#include "kernels/redis/page_scan.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <deque>

namespace tfra_compat::redis {
namespace {

class Cursor {
 public:
  explicit Cursor(PageScan& scan) : scan_(scan), laps_left_(scan.position == 0 ? 1 : 2) {}

  bool IsDone() const { return laps_left_ == 0 || seen_ >= scan_.rows; }
  int64_t RowsToAskFor(int64_t most) const { return std::min(scan_.rows - seen_, most); }

  Command Next(const GenerationName& name, int64_t rows) const {
    Command command("HSCAN", name.PageKey(scan_.page));
    command.Add(std::to_string(scan_.position)).Add("COUNT").Add(rows);
    return command;
  }

  void Take(const Reply& reply, const RecordVisitor& visit) {
    for (size_t i = 3; i < reply.values.size(); i += 2) {
      int64_t key;
      // A page's other fields are never eight bytes long.
      if (reply.Text(i).size() != sizeof(key)) continue;
      std::memcpy(&key, reply.Text(i).data(), sizeof(key));
      visit(scan_.page, key, reply.Text(i + 1));
      ++seen_;
    }
    // A position means nothing to another server, so after a move or a failover it starts again.
    const bool has_moved = std::exchange(server_, reply.server) != reply.server;
    if (has_moved && scan_.position != 0 && scan_.rows == PageScan::kAll) return Restart();
    const std::string_view next = reply.Text(1);
    std::from_chars(next.data(), next.data() + next.size(), scan_.position);
    laps_left_ -= scan_.position == 0;
  }

 private:
  void Restart() {
    constexpr int kMostRestarts = 100;
    scan_.position = 0;
    if (++restarts_ <= kMostRestarts) return;
    Fail(ErrorCode::kUnreachable, "Redis was interrupted each time that the rows were listed");
  }

  PageScan& scan_;
  int laps_left_, restarts_ = 0;
  int64_t seen_ = 0;
  uint64_t server_ = 0;
};

}  // namespace

void ScanPages(const Generation& generation, std::vector<PageScan>& scans,
               const RecordVisitor& visit) {
  const int64_t rows_per_reply =
      std::min<size_t>(1000, (1 << 20) / generation.spec.row_bytes() + 1);
  std::deque<Cursor> cursors(scans.begin(), scans.end());
  while (!cursors.empty()) {
    std::vector<Command> commands;
    // Replies wait in the memory of Redis until they are read.
    for (int64_t rows = 0; commands.size() < cursors.size() && rows < 32 * rows_per_reply;) {
      const Cursor& cursor = cursors[commands.size()];
      commands.push_back(cursor.Next(generation.name, cursor.RowsToAskFor(rows_per_reply)));
      rows += cursor.RowsToAskFor(rows_per_reply);
    }
    for (const Reply& reply : generation.client().Read(commands)) {
      cursors.front().Take(reply, visit);
      if (!cursors.front().IsDone()) cursors.push_back(cursors.front());
      cursors.pop_front();
    }
  }
}

std::vector<int64_t> KeysIn(const Generation& generation, int first, int end) {
  std::vector<PageScan> scans;
  for (const auto& [page, count] : generation.Census(first, end)) scans.push_back({page});
  std::vector<int64_t> keys;
  ScanPages(generation, scans, [&](int, int64_t key, std::string_view) { keys.push_back(key); });
  generation.Census(first, end);  // Throws if a page went meanwhile.
  std::sort(keys.begin(), keys.end());
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  return keys;
}

}  // namespace tfra_compat::redis
