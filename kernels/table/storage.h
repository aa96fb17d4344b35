// One shard of a table, wherever its rows are kept.
//
// A shard has one column for the weights and one for each optimizer slot. Its keys are the indices
// that Geometry gives. A key reads the first of three levels that has it: its own row, its base
// row, the pool of the column. Reading never inserts. With `fresh_ids`, a key outside the declared
// rows has no base row.
//
// Every method is thread-safe. An update of a row is atomic over all its columns. A method that
// throws leaves the shard as it was, except as Loader says.

#ifndef KERNELS_TABLE_STORAGE_H_
#define KERNELS_TABLE_STORAGE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "kernels/table/geometry.h"
#include "kernels/table/policy.h"
#include "kernels/table/pool.h"
#include "kernels/table/rules.h"
#include "kernels/table/value_type.h"

namespace tfra_compat {

struct ShardSpec {
  Geometry geometry;
  int shard;
  ValueType type;
  size_t width;  // Elements in a row.
  // Keys are widened hashes. A key below the declared rows is then no more its base row than
  // any other key is.
  bool wide;
  bool negative_keys;
  Policy policy = {};  // A storage refuses, by name, what it cannot honour.
  // Keys are the ids of a model's variable. One outside the declared rows then starts from the
  // pool, because its base row is another id's.
  bool fresh_ids = false;

  int64_t rows() const { return geometry.RowsIn(shard); }
  int64_t PoolRow(int64_t key) const { return geometry.PoolRow(shard, key, fresh_ids, width); }
  size_t row_bytes() const { return width * SizeOf(type); }
  // This shard's share of policy.max_rows. The shares add up to it, so shards need not talk.
  int64_t row_limit() const {
    return policy.max_rows / geometry.shards() + (shard < policy.max_rows % geometry.shards());
  }
};

[[noreturn]] inline void RefuseNegativeId(int64_t id) {
  // What lowering/keys/arithmetic.py puts in place of a key, give or take an offset.
  constexpr int64_t kStray = -(int64_t{1} << 62), kMargin = int64_t{1} << 48;
  if (id > kStray - kMargin && id < kStray + kMargin) {
    Fail(ErrorCode::kInvalidArgument,
         "an id is outside the rows of its field, or a hash was multiplied by other than 0 or 1. "
         "That has no key once buckets are removed. keep_buckets=True keeps them");
  }
  Fail(ErrorCode::kInvalidArgument, "id ", id,
       " is negative. If negative ids are real keys, set TableOptions(negative_ids=True)");
}

using ColumnId = int;

struct Keys {
  const int64_t* data;
  size_t size;
  const int64_t* begin() const { return data; }
  const int64_t* end() const { return data + size; }
};

// Runs task(0) ... task(tasks - 1), in any order and on any threads, and waits for them.
using ParallelFor = std::function<void(size_t tasks, const std::function<void(size_t)>& task)>;

struct UpdateRequest {
  RuleSettings settings;
  std::vector<ColumnId> columns;  // The weights, then the slots in the rule's order.
  Keys keys;
  const char* operands;
  size_t operand_stride;  // In bytes. 0 gives every key the same operand.
  size_t operand_width;   // In elements.
  // For operands narrower than a row: the element at which each one starts.
  const size_t* offsets = nullptr;
  // Sum the operands of equal keys and apply the rule once. Otherwise they apply in turn.
  bool sum_duplicates = false;
  // Equal for the updates of one training step. Unset for a direct write, which is no step and
  // needs no admission.
  std::optional<uint64_t> training_step = std::nullopt;
};

struct SweepRequest;  // program.h

enum class Level {
  kInitial,  // Base rows that only hold the initial value of a small table.
  kBase,     // Base rows that hold data: a static checkpoint, or a pretrained value.
  kOwn,
};

struct RowChunk {
  Level level;
  Keys keys;
  std::vector<const char*> values;  // Per column, keys.size rows.
  const Usage* usage = nullptr;     // Of each own row, under a policy that ranks rows.
};

using ChunkVisitor = std::function<void(const RowChunk&)>;

// Picks a few of the own rows of a shard. It knows them by tags, which mean nothing to it.
class RowPicker {
 public:
  static constexpr size_t kStreams = 16;

  virtual ~RowPicker() = default;
  // Calls with the same stream come one after another. It must not call the storage.
  virtual void Show(size_t stream, Keys tags, const char* const* rows) = 0;
  // Called once, at the end. Tags may repeat.
  virtual std::vector<int64_t> Pick() = 0;
};

// What a scan of the changed rows leaves to be said.
struct Changes {
  struct OnLevel {
    size_t unchanged_rows = 0;
    std::vector<int64_t> removed;  // May repeat keys, and hold some that have come back.
  };
  OnLevel base, own;
  std::vector<Pool> pools;
};

struct ShardStats {
  size_t own_rows = 0;
  size_t base_rows = 0;        // Of Level::kBase.
  size_t undeclared_rows = 0;  // Own rows that a tensor of the declared shape has no place for.
  size_t bytes = 0;
  // Totals since the storage was opened.
  uint64_t new_keys = 0;      // That an update gave a row.
  uint64_t refused_keys = 0;  // Once for each step in which a key had to wait.
  uint64_t evicted_rows = 0;
  uint64_t expired_rows = 0;
};

struct LoadPlan {
  struct Column {
    ColumnId id;
    std::optional<Pool> pool;     // Unset keeps the pool that it has, at first zeros.
    bool every_base_row = false;  // Put will bring all of them.
    bool initial_only = true;     // It will bring nothing but Level::kInitial.
  };
  std::vector<Column> columns;
  bool has_base_data = false;  // Put will bring Level::kBase.
  // Upper bounds, where known, so that memory runs out before anything is replaced.
  size_t own_rows = 0;
  size_t sparse_base_rows = 0;
  // For a restore, the folder of the checkpoint. A shared storage knows its owner by it.
  std::string checkpoint_folder = {};
  std::string checkpoint_position = {};  // What Storage::Position gave when it was saved.
};

// Replaces columns, and holds the shard until it is destroyed. The old values are gone from the
// start: without a Commit, the columns end up uninitialised.
class Loader {
 public:
  virtual ~Loader() = default;
  // Own rows must come last.
  virtual void Put(const std::vector<ColumnId>& columns, const RowChunk& chunk) = 0;
  // Before any own row that comes with its usage.
  virtual void PutPolicyState(const PolicyState&) {}
  virtual void Commit() = 0;
};

// The rows of a shard that has a row for each declared key and for no other, in the order of keys.
// Updates go on meanwhile, but no row is removed. Keys that arrive later are not among them.
class DeclaredRows {
 public:
  virtual ~DeclaredRows() = default;
  // The other keys have base data.
  virtual size_t own_rows() const = 0;
  virtual std::vector<int64_t> OwnAmong(int64_t first, int64_t count) const = 0;
  // Fills one buffer for each column, all from one moment.
  virtual void Read(const std::vector<ColumnId>& columns, int64_t first, int64_t count,
                    const std::vector<char*>& out) const = 0;
  // Whether anything has written to the shard while it was held, this time or an earlier one.
  virtual bool MeetsWrites() = 0;
  virtual std::vector<Pool> Pools(const std::vector<ColumnId>& columns) const = 0;
};

// New rows for a shard that other processes use. They read the old ones until Publish.
class Replacement {
 public:
  enum class Purpose { kClear, kRestore, kResume };

  virtual ~Replacement() = default;
  // It starts with the columns that the shard has, and then this does nothing.
  virtual void AddColumn(ColumnId column, const Pool& pool, const RowChunk* initial_rows) = 0;
  virtual void Put(ColumnId column, const RowChunk& chunk) = 0;
  virtual void Contains(Keys keys, bool* found) const = 0;

  // Shards that change together all take each of these steps before any takes the next, in an order
  // that all processes agree on. From Publish to Finish, readers wait for the last shard.
  virtual void Prepare() = 0;
  virtual void Publish(bool is_last) = 0;
  virtual void Finish() = 0;
};

class Storage {
 public:
  virtual ~Storage() = default;

  virtual const ShardSpec& spec() const = 0;
  virtual ShardStats Stats() const = 0;

  // The column of that name. A new one is uninitialised until it is loaded.
  virtual ColumnId Attach(const std::string& name) = 0;
  virtual bool IsInitialized(ColumnId column) const = 0;
  virtual std::unique_ptr<Loader> BeginLoad(LoadPlan plan) = 0;

  virtual void Find(ColumnId column, Keys keys, char* rows, const ParallelFor& parallel) const = 0;
  // As Find, and returns how many keys had a row that an update would change, if it can tell.
  virtual std::optional<size_t> FindAndCount(ColumnId column, Keys keys, char* rows,
                                             const ParallelFor& parallel) const {
    Find(column, keys, rows, parallel);
    return std::nullopt;
  }
  virtual void Update(const UpdateRequest& request, const ParallelFor& parallel) = 0;
  // Multiplies every row of the column, on all levels. `factor` is finite and not negative.
  virtual void Scale(ColumnId column, double factor) = 0;

  // Runs a program that writes, on the rows of all levels and on the pools, in one step. The keys
  // of its gradients get their rows first. A storage need not offer this.
  virtual void Sweep(const SweepRequest&, const ParallelFor&) {
    Fail(ErrorCode::kUnimplemented, "this storage cannot update all its rows at once");
  }
  // Of a program that only reads, as sweep.h says. Nothing leaves it to SumByScanning there.
  virtual std::optional<double> Sum(const SweepRequest&, const ParallelFor&) {
    return std::nullopt;
  }

  // The keys go back to their initial rows. So a wide key takes the base data of its bucket with
  // it.
  virtual void Remove(Keys keys) = 0;
  // Removes all own rows and all base data.
  virtual void Clear() = 0;

  // Visits every row that is present at the start exactly once, own rows last, with all its
  // columns from one moment. Updates go on meanwhile. Returns the pools of the columns.
  virtual std::vector<Pool> Scan(const std::vector<ColumnId>& columns, size_t rows_per_chunk,
                                 const ChunkVisitor& visit) const = 0;

  // Null unless the shard has just those rows, or if a policy ranks some of them. A storage need
  // not offer this.
  virtual std::unique_ptr<DeclaredRows> HoldDeclaredRows() const { return nullptr; }

  // Comes before a scan that writes a checkpoint into `folder`.
  virtual void WillSaveTo([[maybe_unused]] const std::string& folder) {}

  // For incremental saves, which a storage need not offer. As Scan, and notes from then on which
  // rows differ from those it visited.
  virtual std::vector<Pool> ScanAndTrack(const std::vector<ColumnId>& columns,
                                         size_t rows_per_chunk, const ChunkVisitor& visit) {
    return Scan(columns, rows_per_chunk, visit);
  }
  // As Scan, for the rows written since the last ScanAndTrack. Visits nothing and returns nothing
  // if they are not known, as after a change to a whole column.
  virtual std::optional<Changes> ScanChanges(const std::vector<ColumnId>&, size_t,
                                             const ChunkVisitor&) const {
    return std::nullopt;
  }

  // For tables that a program holds directly. A storage overrides these to do without a scan.
  static constexpr size_t kScannedBytes = 2 << 20;
  // Whether each key has a row of its own.
  virtual void Contains(Keys keys, bool* found) const {
    std::unordered_map<int64_t, bool> seen;
    for (const int64_t key : keys) seen[key] = false;
    Scan({}, kScannedBytes / sizeof(int64_t), [&](const RowChunk& chunk) {
      for (const int64_t key : chunk.keys) {
        if (chunk.level == Level::kOwn && seen.count(key)) seen[key] = true;
      }
    });
    for (const int64_t key : keys) *found++ = seen[key];
  }
  // Where each key's row comes from. Base data that equals the pool's row counts as kInitial.
  virtual void LevelsOf(ColumnId column, Keys keys, Level* levels) const;
  // Shows the own rows to the picker in any order, and returns the keys of those that it picks.
  virtual std::vector<int64_t> PickRows(ColumnId column, RowPicker& picker,
                                        const ParallelFor&) const {
    const size_t row_bytes = spec().row_bytes();
    Scan({column}, kScannedBytes / row_bytes + 1, [&](const RowChunk& chunk) {
      std::vector<const char*> rows(chunk.keys.size);
      for (size_t i = 0; i < rows.size(); ++i) rows[i] = chunk.values[0] + i * row_bytes;
      if (chunk.level == Level::kOwn) picker.Show(0, chunk.keys, rows.data());
    });
    return picker.Pick();
  }

  // For a storage that other processes use, and that can lose what it has confirmed.
  // How far the shard has come, for a checkpoint to keep. Throws if writes are known to be lost.
  virtual std::string Position() const { return ""; }
  // Whether it has rows, which a job that resumes from a checkpoint then leaves alone. Throws if
  // they are behind that checkpoint.
  virtual bool ResumeFromLiveRows([[maybe_unused]] const std::string& position) { return false; }
  // Null where rows are replaced in place.
  virtual std::unique_ptr<Replacement> BeginReplacement(Replacement::Purpose) { return nullptr; }
  // Changes when reads move on to rows that have replaced the earlier ones.
  virtual uint64_t Replacements() const { return 0; }

  // For policies, which a storage need not offer.
  virtual void SetGlobalStep(int64_t) {}
  // Updates remove expired rows a few at a time. This removes the rest.
  virtual void RemoveExpired() {}
  virtual std::optional<PolicyState> GetPolicyState() const { return std::nullopt; }
};

inline void Storage::LevelsOf(ColumnId column, Keys keys, Level* levels) const {
  const size_t bytes = spec().row_bytes();
  std::unordered_map<int64_t, bool> has_own_row;
  std::unordered_map<int64_t, std::string> base_data;
  for (const int64_t key : keys) has_own_row[key], base_data[FloorMod(key, spec().rows())];
  const auto note = [&](const RowChunk& chunk) {
    for (size_t i = 0; i < chunk.keys.size; ++i) {
      const int64_t key = chunk.keys.data[i];
      if (chunk.level == Level::kOwn && has_own_row.count(key)) has_own_row[key] = true;
      if (chunk.level == Level::kBase && base_data.count(key)) {
        base_data[key].assign(chunk.values[0] + i * bytes, bytes);
      }
    }
  };
  const Pool pool = Scan({column}, kScannedBytes / bytes + 1, note).front();
  std::string initial(bytes, '\0');
  for (const int64_t key : keys) {
    const int64_t row = FloorMod(key, spec().rows());
    pool.Draw(spec().PoolRow(key), spec().width, initial.data());
    const std::string& data = base_data[row];
    const bool reads_data = (row == key || !spec().fresh_ids) && !data.empty() && data != initial;
    *levels++ = has_own_row[key] ? Level::kOwn : reads_data ? Level::kBase : Level::kInitial;
  }
}

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_STORAGE_H_
