// The state of a policy in a checkpoint. docs/contributing/checkpoint-format.md is the
// specification.

#ifndef KERNELS_CHECKPOINT_SAVED_POLICY_H_
#define KERNELS_CHECKPOINT_SAVED_POLICY_H_

#include <optional>
#include <string>
#include <vector>

#include "kernels/checkpoint/tensor_file.h"
#include "kernels/table/storage.h"

namespace tfra_compat {

// `prefix` is that of a shard, or of a chunk, of the variable that holds the keys.
void WritePolicyState(TensorWriter& file, const std::string& prefix, const ShardSpec& spec,
                      PolicyState state);
void WriteUsage(TensorWriter& file, const std::string& prefix, const RowChunk& chunk);
void ReadUsage(TensorReader& file, const std::string& prefix, size_t rows, std::string* bytes);

// One saved shard's.
class SavedPolicy {
 public:
  // Nothing if the shard was saved without a policy.
  static std::optional<SavedPolicy> Find(TensorReader& file, const std::string& prefix);
  // What the shard `spec` gets of them. Each clock goes on from the latest.
  static PolicyState Merge(const std::vector<SavedPolicy>& sources, const ShardSpec& spec);

  bool has_usage() const;
  // Calls `visit` with the name of each tensor of waiting keys, and its pairs of key and count.
  void ForEachWaitingChunk(
      const std::function<void(const std::string&, const std::vector<int64_t>&)>& visit) const;
  // Of one of its rows, on clocks that stand at `now`.
  Usage Shifted(const Usage& usage, const Usage& now) const;

 private:
  SavedPolicy(TensorReader& file, std::string prefix, std::vector<int64_t> fields)
      : file_(&file), prefix_(std::move(prefix)), fields_(std::move(fields)) {}

  void AddWaiting(int generation, const ShardSpec& spec, PolicyState& state) const;

  TensorReader* file_;
  std::string prefix_;
  std::vector<int64_t> fields_;
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_SAVED_POLICY_H_
