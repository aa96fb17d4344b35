// Writes shards into a checkpoint.

#ifndef KERNELS_CHECKPOINT_SAVE_H_
#define KERNELS_CHECKPOINT_SAVE_H_

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kernels/checkpoint/format.h"
#include "kernels/checkpoint/tensor_file.h"
#include "kernels/table/storage.h"

namespace tfra_compat {

// What the static variable in place of a column would save. A table that a program holds directly
// has none.
enum class StockAs { kNothing, kWholeTensor, kSlice };

struct NamedColumn {
  std::string name;  // In the checkpoint.
  ColumnId id;
  StockAs stock = StockAs::kNothing;

  bool operator==(const NamedColumn& other) const { return name == other.name && id == other.id; }
};

// In stock form where that loses nothing. In both forms, a row and its slots are from one moment.
void SaveShard(const Storage& storage, const Shape& row_shape,
               const std::vector<NamedColumn>& columns, TensorWriter& file);

// In keyed form, for rows that are in no storage. `stream` gives the chunks of one variable at a
// time, with the same keys for each, and their usage with the first.
void SaveVariables(const ShardSpec& spec, const Shape& row_shape,
                   const std::vector<std::string>& names, const std::vector<Pool>& pools,
                   const std::optional<PolicyState>& policy,
                   const std::function<void(size_t variable, const ChunkVisitor&)>& stream,
                   TensorWriter& file);

// What Storage::Position gave at the save, or nothing. `name` is that of the first column.
std::string SavedPosition(TensorReader& file, const std::string& name, int shard);

// Where one shard keeps its full saves. They are apart from the checkpoints, which a Saver deletes
// without knowing what builds on them.
class BaseStore {
 public:
  virtual ~BaseStore() = default;
  virtual bool Has(const std::string& id) = 0;
  // Returns the id of the new base.
  virtual std::string Create(const std::function<void(TensorWriter&)>& write) = 0;
  // Deletes the other bases of this shard, unless a checkpoint refers to them.
  virtual void Sweep(const std::string& id_in_use) = 0;
};

// Saves one shard again and again, as the rows that differ from a base. Thread-safe.
class IncrementalSaver {
 public:
  // A shard below this size is cheaper to save whole than to give files of its own.
  static constexpr size_t kLeastBytes = 64 << 10;

  void Save(Storage& storage, const Shape& row_shape, const std::vector<NamedColumn>& columns,
            TensorWriter& file, BaseStore& bases);
  // The next save writes a new base, so the present one goes with the checkpoints that need it.
  void AbandonBase() {
    const std::lock_guard lock(mutex_);
    base_.reset();
  }

 private:
  struct Base {
    std::string id;
    std::vector<NamedColumn> columns;
    bool base_rows_are_initial;
  };

  std::mutex mutex_;
  std::optional<Base> base_;  // What the storage tracks its changes against.
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_SAVE_H_
