// Writes the bases of incremental saves, and deletes those that no checkpoint refers to.

#ifndef KERNELS_OPS_BASE_FOLDER_H_
#define KERNELS_OPS_BASE_FOLDER_H_

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "kernels/checkpoint/save.h"

namespace tfra_compat {

// The bases beside one checkpoint, for the time of one save.
class BaseFolder {
 public:
  // Takes the prefix that the save writes to, which may be a Saver's temporary one.
  explicit BaseFolder(const std::string& prefix);

  // Each shard deletes only its own bases, so parameter servers need not agree on anything.
  std::unique_ptr<BaseStore> StoreOf(const std::string& name, const ShardSpec& spec);

 private:
  class Store;

  // The bases that the checkpoints in the folder refer to. Throws if one cannot be read.
  const std::set<std::string>& Referenced();

  const std::string checkpoint_;
  std::vector<std::string> files_;  // As they were before this save.
  std::optional<std::set<std::string>> referenced_;
};

}  // namespace tfra_compat

#endif  // KERNELS_OPS_BASE_FOLDER_H_
