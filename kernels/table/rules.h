// The ways in which a row can be updated: the scatter ops and the sparse optimizers of TensorFlow.

#ifndef KERNELS_TABLE_RULES_H_
#define KERNELS_TABLE_RULES_H_

#include <array>
#include <cstddef>
#include <string_view>

namespace tfra_compat {

constexpr size_t kMaxRuleColumns = 4;
constexpr size_t kMaxRuleScalars = 6;

// The arithmetic is in rule_math.h, under the same names.
enum class Rule {
  kAssign,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMin,
  kMax,
  kAdagrad,
  kAdagradV2,
  kAdagradDA,
  kAdadelta,
  kFtrl,
  kMomentum,
  kKerasMomentum,
  kProximalSgd,
  kProximalAdagrad,
  kRmsProp,
  kCenteredRmsProp,
  kLazyAdam,
  kLazyAmsgrad,
  // These two also move the rows that are not in the batch, as TensorFlow's Adam does.
  kAdam,
  kAmsgrad,
};

struct RuleInfo {
  Rule rule;
  std::string_view name;
  size_t columns;
  size_t scalars;
};

const RuleInfo& InfoOf(Rule rule);
// Throws kInvalidArgument for an unknown name.
const RuleInfo& RuleNamed(std::string_view name);

constexpr bool MovesAbsentRows(Rule rule) { return rule == Rule::kAdam || rule == Rule::kAmsgrad; }

// The order of the scalars of the four Adam rules. The rate is already corrected for bias.
enum AdamScalar { kRate, kBeta1, kBeta2, kOneMinusBeta1, kOneMinusBeta2, kEpsilon };

struct RuleSettings {
  Rule rule = Rule::kAssign;
  std::array<double, kMaxRuleScalars> scalars{};
  // The one boolean attribute of TensorFlow's op: update_slots, use_nesterov or
  // multiply_linear_by_lr.
  bool flag = false;
};

// Throws kInvalidArgument for the settings that TensorFlow's kernel of that rule refuses.
void Validate(const RuleSettings& settings);

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_RULES_H_
