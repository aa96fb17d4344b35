// The names of a slot whose partitions TensorFlow saves apart.
//
// TensorFlow finds the kind of a slot by cutting the length of its partition's name off its own.
// If the optimizer ran in a variable scope, as in the canned DNN estimators, the slot's name is
// longer by that scope, and the end of "<weights>/part_<n>/" is left over. So the partitions of one
// slot become "<weights>/t_0/Adagrad", "<weights>/t_1/Adagrad" and so on.

#ifndef KERNELS_CHECKPOINT_SLOT_NAME_H_
#define KERNELS_CHECKPOINT_SLOT_NAME_H_

#include <algorithm>
#include <optional>
#include <string>

namespace tfra_compat {

class SlotName {
 public:
  // Nothing, unless `name` is such a name for partition `shard` of `weights`.
  static std::optional<SlotName> Parse(const std::string& name, const std::string& weights,
                                       int shard) {
    if (name.rfind(weights + "/", 0) != 0) return std::nullopt;
    const std::string rest = name.substr(weights.size() + 1), part = Partition(weights, shard);
    for (size_t length = part.size(); length > 1; --length) {
      if (rest.rfind(part.substr(part.size() - length), 0) != 0) continue;
      return SlotName{weights, length, rest.substr(length)};
    }
    return std::nullopt;
  }

  std::string Of(int shard) const {
    const std::string part = Partition(weights, shard);
    return weights + "/" + part.substr(part.size() - std::min(left_over, part.size())) + kind;
  }

  std::string weights;
  size_t left_over;
  std::string kind;

 private:
  static std::string Partition(const std::string& weights, int shard) {
    return weights + "/part_" + std::to_string(shard) + "/";
  }
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_SLOT_NAME_H_
