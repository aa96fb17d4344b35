// One shard of a table that a program holds directly. It adds to a Storage what such a table needs:
// string keys, string values, and columns that are ready without an initializer having run.
//
// Every method is thread-safe. Locks, in the order in which they are taken:
//   removal_   Held by whatever scans or drops keys, so that a key keeps its text during a scan,
//              and a removal that waits for a scan does not hold up training.
//   keys_      Shared by reads and updates. Exclusive to drop keys, and to write string values.
//   columns_mutex_

#ifndef KERNELS_TABLE_EXPLICIT_SHARD_H_
#define KERNELS_TABLE_EXPLICIT_SHARD_H_

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "kernels/table/dictionary.h"
#include "kernels/table/explicit_keys.h"
#include "kernels/table/shared_mutex.h"
#include "kernels/table/storage.h"

namespace tfra_compat {

struct ExplicitSpec {
  std::string name;
  KeyType key_type;
  Router::Hash hash;
  int64_t dim;
  // What unseen keys read: the samples of a pool, or one row for all of them.
  std::string initial;
  bool initial_is_row = false;
  // Not empty for a table of strings, whose storage only says which keys have rows.
  std::vector<std::string> initial_texts = {};
  // Other jobs use the rows, so resuming from a checkpoint must not roll them back.
  bool keeps_live_rows = false;
};

// The weights, whose name is empty, or a slot with the one value that it starts from.
struct ColumnSpec {
  std::string name;
  std::string initial;
};

// Rows of numbers, or of strings: one of the pointers is null.
struct AnyRows {
  const char* bytes;
  const std::string_view* texts = nullptr;
};

class ExplicitShard {
 public:
  class Load;
  using Visitor = std::function<void(KeyList&, AnyRows)>;

  // Only string keys need a dictionary.
  ExplicitShard(ExplicitSpec spec, std::unique_ptr<Storage> storage,
                std::unique_ptr<Dictionary> dictionary);

  const ExplicitSpec& spec() const { return spec_; }
  const Storage& storage() const { return *storage_; }
  const Router& router() const { return router_; }
  bool holds_texts() const { return !spec_.initial_texts.empty(); }
  size_t size() const { return storage_->Stats().own_rows; }

  // Makes the column if it is new.
  ColumnId Column(const ColumnSpec& column);
  // All that this process has used, the weights first.
  std::map<std::string, ColumnId> Columns() const;

  // `exists` may be null. Reading never inserts.
  void Find(ColumnId column, AnyKeys keys, char* rows, bool* exists,
            const ParallelFor& parallel) const;
  std::vector<std::string> FindTexts(AnyKeys keys, bool* exists) const;
  // Equal keys are assigned in turn. Every other rule applies once, to the sum of their operands.
  void Update(const RuleSettings& settings, std::vector<ColumnId> columns, AnyKeys keys,
              AnyRows operands, const ParallelFor& parallel);
  void Remove(AnyKeys keys);
  void Clear();

  // Visits every row that is present at the start, a chunk at a time.
  void Export(ColumnId column, size_t rows_per_chunk, const Visitor& visit) const;

  // For work on the storage itself. No key is dropped while the lock is held.
  [[nodiscard]] std::unique_lock<std::mutex> KeepKeysForScan() const;
  [[nodiscard]] std::shared_lock<SharedMutex> KeepKeys() const;
  std::vector<int64_t> IndicesOf(AnyKeys keys) const;
  // A string is missing only if another process is removing it.
  std::vector<std::optional<std::string>> TextsOf(Keys indices) const;
  // Of a table of strings: dim values for each index. Needs KeepKeysForScan.
  std::vector<std::string> ValueTextsOf(Keys indices) const;

 private:
  std::vector<int64_t> HomesOf(AnyKeys keys) const;
  ColumnId Attach(const ColumnSpec& column);
  // Calls `use(pool, rows)` with what unseen keys read. The rows may be null.
  template <typename Use>
  void WithInitialValues(const ColumnSpec& column, Use&& use) const;
  void Write(const RuleSettings& settings, std::vector<ColumnId> columns, AnyKeys keys,
             AnyRows operands, const ParallelFor& parallel);
  std::vector<std::string> ReadTexts(Keys indices) const;
  void DropAll();

  const ExplicitSpec spec_;
  const std::unique_ptr<Storage> storage_;
  const std::unique_ptr<Dictionary> dictionary_;
  const Router router_;

  mutable std::mutex removal_;
  mutable SharedMutex keys_;
  std::unordered_map<int64_t, std::vector<std::string>> text_rows_;
  mutable SharedMutex columns_mutex_;
  std::map<std::string, ColumnId> columns_;
  std::vector<ColumnSpec> column_specs_;
};

// Has the shard to itself, so that nobody reads it half loaded. Against other processes no lock
// helps, so where there are any it loads a copy.
class ExplicitShard::Load {
 public:
  explicit Load(ExplicitShard& shard)
      : shard_(shard), removal_(shard.removal_), keys_(shard.keys_) {}

  bool ResumeFromLiveRows(const std::string& position) {
    return shard_.storage_->ResumeFromLiveRows(position);
  }
  // Sends what follows to an empty copy, if the storage has such copies.
  void TryCopy(Replacement::Purpose purpose);
  bool has_copy() const { return copy_ != nullptr; }
  // Drops all rows, unless there is a copy.
  void DropInPlace();
  void AddColumn(const ColumnSpec& column);
  // To an added column. Takes keys of any shard, and keeps its own. A slot keeps only keys that
  // have weights.
  void Put(const ColumnSpec& column, AnyKeys keys, AnyRows rows);
  // Puts the copies in place of their shards, together.
  static void Publish(std::vector<Load*> loads);

 private:
  std::vector<int64_t> IndicesInCopy(AnyKeys keys);
  void Write(ColumnId column, AnyKeys keys, AnyRows rows);

  ExplicitShard& shard_;
  const std::lock_guard<std::mutex> removal_;
  const std::lock_guard<SharedMutex> keys_;
  std::unique_ptr<Replacement> copy_;
  std::unique_ptr<Dictionary::Additions> additions_;
  bool clears_ = false;
  std::vector<ColumnSpec> added_;
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_EXPLICIT_SHARD_H_
