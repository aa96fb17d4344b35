// What some keys read in a generation, with all that a compare-and-set needs.
//
// A record is a header, a cell per column, and perhaps a stamp per column. The header is seven
// random bytes that change with every write, then the number of cells, plus 128 if there are
// stamps. A column that joined later has no cell, and reads its pool. A page's clock of a column is
// the logarithm of all that the column was scaled by, and a stamp is the clock when the cell was
// written. A page stores only what it was scaled by itself, and starts from the clocks that the
// page above it had when that became full. Under a policy, an own row ends in its Usage.

#ifndef KERNELS_REDIS_SNAPSHOT_H_
#define KERNELS_REDIS_SNAPSHOT_H_

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/redis/distinct_keys.h"
#include "kernels/redis/generation.h"
#include "kernels/table/row_kernels.h"

namespace tfra_compat::redis {

constexpr size_t kHeaderBytes = 8;

// Fails unless the record is empty, or has the length that its header and its page imply.
std::string_view CheckedRecord(const Generation& generation, bool is_base, std::string_view record);
Usage UsageIn(std::string_view record);

// Which rows the keys stand for: those that an update would change, or those of one level.
enum class Reach { kAny, kBaseRows, kOwnRows };

class Snapshot {
 public:
  struct PageState {
    int page;
    bool is_base;
    int depth;
    const PageState* above;  // Null for a root.
    std::string_view version;
    int64_t rows;
    Branches branches;
    std::string clocks;
  };

  struct Row {
    int64_t key;
    const PageState* page = nullptr;  // Where the row is, or would go.
    std::string_view record = {};     // Empty if the row does not exist,
    std::string_view base = {};       // and then its base row, if that does.
  };

  // Throws Stale. Only lookups use the cache, so that a pass over all rows does not displace
  // theirs.
  Snapshot(const Generation& generation, Keys keys, Reach reach, RowCache* cache = nullptr);
  Snapshot(const Snapshot&) = delete;

  const std::vector<Row>& rows() const { return rows_; }
  // Before reading that column of all rows. It only saves time.
  void WarmPool(int column) const;
  void Read(const Row& row, int column, char* cell) const;
  // Reads every column, to write the row again. Throws Stale if it has unknown columns.
  void ReadAll(const Row& row, char* cells) const;
  // For a row that has none, that of one update at the start of time.
  Usage UsageOf(const Row& row) const;
  // Appends the record that holds `cells` in place of `row`. `random` must differ for every write.
  void Encode(const Row& row, const char* cells, const Usage& usage, uint64_t random,
              std::string& records) const;

 private:
  // A row, and the page to ask for it next.
  struct Question {
    Row* row;
    int page;
    bool is_base;
    const PageState* above = nullptr;
  };

  // The rows of one command.
  struct Part {
    Question first;
    std::vector<Row*> rows = {};
    std::vector<int64_t> keys = {};  // Theirs in that page.
    RowCache::Known known = {};
    PageWrite last_write = {};  // Of this Session, which the page must still have.
  };

  Question AtRoot(Row& row, bool is_base) const;
  // Follows each row to the page that has it or would take it, and calls `take(row, page, record)`.
  template <typename Take>
  void Fetch(const std::vector<Question>& questions, const Take& take, RowCache* cache);
  std::vector<Part> Divide(const Question* questions, size_t count) const;
  const PageState& Open(const Part& part, const Reply& reply);
  Command AskFor(Part& part, RowCache* cache) const;

  const Generation& generation_;
  const size_t row_bytes_;
  const RowKernels kernels_;
  std::vector<Row> rows_;
  std::deque<Reply> replies_;
  std::deque<PageState> pages_;
};

// The rows of a batch.
struct Lookup {
  Lookup(std::shared_ptr<const Generation> from, Keys batch)
      : generation(std::move(from)),
        distinct(batch),
        snapshot(*generation, distinct.keys(), Reach::kAny, &generation->client().cache()) {}

  // Returns how many keys of the batch had a row.
  size_t CopyTo(int column, char* rows) const;

  const std::shared_ptr<const Generation> generation;
  const DistinctKeys distinct;
  const Snapshot snapshot;
};

// Whether each key has a row of its own.
void ContainsIn(const Generation& generation, Keys keys, bool* found);
// Calls `visit` on the base rows or the own rows, in an order that depends only on the keys.
void ScanLevel(const Generation& generation, Reach level, const std::vector<int>& columns,
               bool with_usage, size_t rows_per_chunk, const ChunkVisitor& visit);
// As they read now, after all scaling.
std::vector<Pool> CurrentPools(const Generation& generation, const std::vector<int>& columns);

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_SNAPSHOT_H_
