// One complete copy of a shard in Redis. docs/redis.md specifies the keys.
//
// Rows are spread over a few hashes, the pages. A page also holds all that guards its rows, so a
// command needs one key, and a page that Redis has lost cannot pass for one with no rows. Replacing
// a column builds a new generation, and deleting the old one tells its users to look again.

#ifndef KERNELS_REDIS_GENERATION_H_
#define KERNELS_REDIS_GENERATION_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kernels/redis/client.h"
#include "kernels/redis/history.h"
#include "kernels/table/storage.h"

namespace tfra_compat::redis {

// A generation is not as this process knew it. Its head says what to do.
enum class Stale { kGone, kFrozen, kHasMoreColumns };

// The values of these two are stored.
enum class Content { kPool = 0, kInitialRows = 1, kData = 2 };  // What dropping rows would lose.
enum class BaseRows { kNone = 0, kInitial = 1, kData = 2 };

// The name in Redis of a generation: its head's key, and what follows it.
struct GenerationName {
  static GenerationName New(const Client& client, const std::string& head);

  std::string Key() const { return head + ":" + id; }
  int buckets() const;
  // Base rows, then the own rows of declared ids, then other own rows, `buckets` pages each.
  int pages() const { return 3 * buckets(); }
  std::string PageKey(int page) const { return Key() + ":" + std::to_string(page); }
  std::vector<Command> Deletion() const;

  // The field of the head which says that Redis has lost writes to this generation.
  static constexpr char kLoss[] = "lost:";
  std::string LossField() const { return kLoss + id; }
  void NoteLoss(Client& client) const noexcept;
  [[noreturn]] void FailLostWrites() const;

  std::string head, id;
};

// What a page remembers a writer by. A thread holds one while it writes.
struct WriterState {
  std::string field;
  int64_t commands = 0;
  std::vector<int64_t> last_answered;  // By page.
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
  // shards and strategy take the place of those of `spec`.
  static std::shared_ptr<Generation> Open(std::shared_ptr<Client> client, GenerationName name,
                                          ShardSpec spec, bool any_partitions = false);

  void CreatePages() const;
  void SaveLayout(size_t first_column = 0) const;
  // Before the first write to these columns.
  void MarkWritten(const std::vector<int>& columns) const;

  Client& client() const { return *client_; }
  RowCache::Page& cached(int page) const { return cached_[page]; }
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
  int BasePageOf(int64_t key) const { return BucketOf(BaseKeyOf(key)); }
  int OwnPageOf(int64_t key) const {
    return (spec.wide || key < 0 || key >= rows_ ? 2 : 1) * buckets_ + BucketOf(key);
  }
  bool IsBasePage(int page) const { return page < buckets_; }

  // These throw Stale.
  ShardStats Stats() const;
  // Of the pages [first, end), sorted. It has every key that is there throughout.
  std::vector<int64_t> KeysOf(int first, int end) const;
  struct Comparison {
    std::vector<std::string> versions;  // By page.
    bool lacks_any = false, lacks_own = false;
  };
  Comparison Compare(const History& expected) const;
  // Fails unless the pages have all of `history`, and returns their versions.
  std::vector<std::string> CheckHistory() const;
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
  int BucketOf(int64_t key) const {
    return ((static_cast<uint64_t>(key) * 0x9FB21C651E98DF25u >> 32) * buckets_) >> 32;
  }

  const std::shared_ptr<Client> client_;
  const int64_t rows_;
  const int buckets_;
  mutable std::vector<RowCache::Page> cached_;
  mutable std::atomic<uint64_t> marked_{0};
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<WriterState>> idle_writers_;
};

// Sixteen hexadecimal digits.
std::string RandomId();

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_GENERATION_H_
