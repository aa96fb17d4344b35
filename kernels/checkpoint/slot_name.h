// The names of a slot whose partitions TensorFlow saves apart.
//
// TensorFlow finds the kind of a slot by cutting the length of its partition's name off its own.
// If the optimizer ran in a variable scope, as in the canned DNN estimators, the slot's name is
// longer by that scope, and the end of "<weights>/part_<n>/" is left over. So the partitions of one
// slot become "<weights>/t_0/Adagrad", "<weights>/t_1/Adagrad" and so on.
//
// A Keras optimizer makes each partition's slot a whole variable: "Adam/<weights>/part_0/m".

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
    if (IsOwnVariable(name, weights, shard)) {
      const std::string part = Partition(weights, shard);
      const size_t at = name.find("/" + part) + 1;
      return SlotName{name.substr(0, at), weights, std::string::npos,
                      name.substr(at + part.size())};
    }
    if (name.rfind(weights + "/", 0) != 0) return std::nullopt;
    const std::string rest = name.substr(weights.size() + 1), part = Partition(weights, shard);
    for (size_t length = part.size(); length > 1; --length) {
      if (rest.rfind(part.substr(part.size() - length), 0) != 0) continue;
      return SlotName{weights + "/", weights, length, rest.substr(length)};
    }
    return std::nullopt;
  }

  // Whether a static checkpoint has the partition as a whole tensor, and not as a slice of one.
  static bool IsOwnVariable(const std::string& name, const std::string& weights, int shard) {
    return name.rfind(weights + "/", 0) != 0 &&
           name.find("/" + Partition(weights, shard)) != std::string::npos;
  }

  // Likewise, where the name of the weights is not known.
  static bool NamesPartition(const std::string& name, int shard) {
    return name.find(Partition("", shard)) != std::string::npos;
  }

  std::string Of(int shard) const {
    const std::string part = Partition(weights, shard);
    return head + part.substr(part.size() - std::min(left_over, part.size())) + kind;
  }

  std::string head;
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
