// One complete copy of a shard in Redis. docs/contributing/redis-format.md specifies the keys.
//
// Rows are spread over a few root pages, which branch out as page.h says. A page also holds all
// that guards its rows, so a command needs one key, and a page that Redis has lost cannot pass for
// one with no rows. Replacing a column builds a new generation, and deleting the old one tells its
// users to look again.

#ifndef KERNELS_REDIS_GENERATION_H_
#define KERNELS_REDIS_GENERATION_H_

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kernels/redis/generation_name.h"
#include "kernels/redis/history.h"
#include "kernels/redis/page.h"
#include "kernels/table/storage.h"

namespace tfra_compat::redis {

// The values of these two are stored.
enum class Content { kPool = 0, kInitialRows = 1, kData = 2 };  // What dropping rows would lose.
enum class BaseRows { kNone = 0, kInitial = 1, kData = 2 };

// What a page remembers a writer by. A thread holds one while it writes.
struct WriterState {
  std::string field;
  int64_t commands = 0;
  std::map<int, int64_t> last_answered = {};  // By page.
};

class Generation {
 public:
  static constexpr size_t kMaxColumns = 64;
  static constexpr char kWeights[] = ".";  // The name of that column.

  struct Column {
    std::string name;
    Pool pool;
    Content content;
  };

  // Redis has none of it until CreatePages and SaveLayout.
  Generation(std::shared_ptr<Client> client, GenerationName name, const ShardSpec& spec);
  // Throws Stale, or an error if it is not of `spec`. With `any_partitions`, the stored number of
  // shards and strategy take the place of those of `spec`. The stored policy always does.
  static std::shared_ptr<Generation> Open(std::shared_ptr<Client> client, GenerationName name,
                                          ShardSpec spec, bool any_partitions = false);

  // How many rows with so many columns a page may take.
  static int64_t RowsPerPage(const ShardSpec& spec, size_t columns);
  // Whether the pages would stay of a safe size if all their rows had so many columns.
  bool HasRoomFor(size_t columns) const;

  void CreatePages() const;
  void SaveLayout(size_t first_column = 0) const;
  // Before the first write to these columns.
  void MarkWritten(const std::vector<int>& columns) const;

  Client& client() const { return *client_; }
  RowCache::Page& cached(int page) const;
  std::optional<int> ColumnNamed(const std::string& name) const;

  bool UpdatesBaseRow(int64_t key) const {
    return base_rows == BaseRows::kData && !spec.wide && key >= 0 && key < rows_;
  }
  bool ReadsBaseData(int64_t key) const {
    return base_rows == BaseRows::kData && (spec.wide || (key >= 0 && key < rows_));
  }
  bool HasBaseRow(int64_t key) const {
    return base_rows != BaseRows::kNone && (!spec.fresh_ids || (key >= 0 && key < rows_));
  }
  int64_t BaseKeyOf(int64_t key) const { return FloorMod(key, rows_); }
  // These three are about roots.
  int BasePageOf(int64_t key) const { return BucketOf(BaseKeyOf(key)); }
  int OwnPageOf(int64_t key) const {
    return (spec.wide || key < 0 || key >= rows_ ? 2 : 1) * buckets_ + BucketOf(key);
  }
  bool IsBasePage(int page) const { return page < buckets_; }

  // These throw Stale.
  ShardStats Stats() const;
  struct PageCount {
    int root;
    std::string version;
    int64_t rows;
  };
  // By page, for the roots [first, end) and all below them.
  std::map<int, PageCount> Census(int first, int end) const;
  using Versions = std::map<int, std::string>;  // By page.
  struct Comparison {
    Versions versions;
    bool lacks_any = false, lacks_own = false;
  };
  Comparison Compare(const History& expected) const;
  // Fails unless the pages have all of `history`, and returns their versions.
  Versions CheckHistory() const;
  // Keeps writers out for a while. The result differs from an earlier one if any wrote between.
  std::string Freeze() const;
  void Thaw() const noexcept;

  std::unique_ptr<WriterState> BorrowWriter() const;
  void GiveBack(std::unique_ptr<WriterState> writer) const;
  // For a write of this Session. All later reads and writes fail too, and other jobs' saves.
  [[noreturn]] void FailLostOwnWrite() const;

  const GenerationName name;
  const ShardSpec spec;
  // Changed only while one thread has the generation.
  std::vector<Column> columns;
  BaseRows base_rows = BaseRows::kNone;
  std::shared_ptr<History> history;
  // Threads whose rows collided take turns, instead of colliding again.
  mutable std::mutex retrying;

 private:
  // Sends `ask(page)`, whose reply begins with the PageFields, to the roots [first, end) and to all
  // pages below them. Calls `visit(page, root, fields, reply)`.
  template <typename Ask, typename Visit>
  void Walk(int first, int end, bool writes, Ask&& ask, Visit&& visit) const;
  int BucketOf(int64_t key) const {
    return ((static_cast<uint64_t>(key) * 0x9FB21C651E98DF25u >> 32) * buckets_) >> 32;
  }

  const std::shared_ptr<Client> client_;
  const int64_t rows_;
  const int buckets_;
  mutable std::atomic<uint64_t> marked_{0};
  mutable std::mutex mutex_;  // Guards the rest.
  mutable std::map<int, RowCache::Page> cached_;
  mutable std::vector<std::unique_ptr<WriterState>> idle_writers_;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_GENERATION_H_
