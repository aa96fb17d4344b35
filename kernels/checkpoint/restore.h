// Restores columns of a table from a static, a dynamic or a TFRA checkpoint, of any shard count.

#ifndef KERNELS_CHECKPOINT_RESTORE_H_
#define KERNELS_CHECKPOINT_RESTORE_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/checkpoint/reshard.h"
#include "kernels/checkpoint/saved_policy.h"
#include "kernels/checkpoint/saved_table.h"
#include "kernels/checkpoint/slot_name.h"
#include "kernels/checkpoint/tensor_file.h"
#include "kernels/checkpoint/tfra_table.h"
#include "kernels/table/storage.h"

namespace tfra_compat {

struct RestoreTarget {
  std::string name;  // In the checkpoint.
  Storage* storage;
  ColumnId column;
  // The pool of the variable's own initializer. A static checkpoint brings none.
  std::optional<Pool> pool;
  // As Saver(reshape=True), which reshapes only a static variable into one partition.
  bool reshape = false;
  Reshard reshard = Reshard::kIfAlike;
  // Why the table cannot take a variable of fewer rows. Empty if its keys are plain ids.
  std::string why_fixed_size = "Its size cannot change";
};

class TableRestore {
 public:
  // The targets are in shards of one table. Reads the index of the file, and throws for all that
  // can be known from it.
  TableRestore(TensorReader& file, std::vector<RestoreTarget> targets, Shape row_shape);

  // Whether a Run that fails half way would lose anything. If so, call Verify first.
  bool ReplacesValues() const;
  // Reads everything, and changes nothing.
  void Verify() const;
  // `folder` is where the checkpoint lies, for LoadPlan.
  void Run(const std::string& folder = "");

 private:
  // Rows on one level, of one or more variables that share their keys.
  struct RowStream {
    Level level;
    std::vector<std::string> names;
    std::function<void(const RowSink&)> read;
    std::optional<SavedPolicy> policy = std::nullopt;  // If the last of the values is a Usage.
    std::optional<int> shard = std::nullopt;  // If its keys are already indices, of this shard.
  };

  struct ShardPlan {
    Storage* storage = nullptr;
    LoadPlan plan;
    std::vector<std::string> names;     // Of plan.columns.
    std::vector<SavedPolicy> policies;  // Of the saved shards that it takes keys from.
    Usage now{};                        // Their merged clocks, once Run has begun.
  };

  struct KeyGroup {
    SavedTable* table = nullptr;
    std::vector<const SavedShard*> shards;
    std::optional<SavedPolicy> policy;
  };

  void JoinSlotsSavedApart(std::vector<RestoreTarget>& targets);
  const SavedShard& ShardOf(const std::string& name, int shard);
  Shape SavedShape(const RestoreTarget& target, const TensorInfo& saved, bool wide) const;
  bool PlanOwnVariable(const std::string& name, std::vector<RestoreTarget>& targets);
  void PlanStatic(const std::string& name, std::vector<RestoreTarget>& targets);
  void PlanSmallerStatic(const std::string& name, const Shape& shape,
                         std::vector<RestoreTarget>& targets);
  void PlanDynamic(const std::string& name, const std::vector<RestoreTarget>& targets);
  void PlanByPosition(const std::string& name, const std::vector<RestoreTarget>& targets);
  void PlanTfra(const std::string& name, std::shared_ptr<TfraTable> table,
                std::vector<RestoreTarget>& targets);
  void PlanPolicy(const SavedShard& source, const RestoreTarget& target, KeyGroup& group);
  void PlanRows(const KeyGroup& group);
  void PlanInitialRowsAsData(const KeyGroup& group, const std::vector<std::string>& names);
  void PlanLargeTensor(const SavedTable& table, const SavedShard& saved);
  void AddIdRows(const std::vector<std::string>& names, bool are_buckets,
                 const std::function<void(const RowSink&)>& stream);
  LoadPlan& AddColumn(const RestoreTarget& target, LoadPlan::Column column);
  void Deliver(const RowStream& stream, Keys keys, const std::vector<const char*>& values,
               const ShardPlan& shard, Loader& loader) const;

  TensorReader& file_;
  const ShardSpec spec_;  // Of any one shard.
  const Shape shape_;
  std::map<int, ShardPlan> shards_;
  std::map<std::string, SavedTable> tables_;
  // A slot that was saved apart goes by the name of its first partition.
  std::map<std::string, SlotName> saved_apart_;
  std::map<std::string, std::string> goes_by_;              // By the name in the file.
  std::map<std::pair<std::string, int>, KeyGroup> groups_;  // By keys_from and shard.
  std::vector<RowStream> streams_;
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_RESTORE_H_
