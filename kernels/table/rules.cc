#include "kernels/table/rules.h"

#include "kernels/table/error.h"

namespace tfra_compat {
namespace {

constexpr RuleInfo kRules[] = {
    {Rule::kAssign, "assign", 1, 0},
    {Rule::kAdd, "add", 1, 0},
    {Rule::kSub, "sub", 1, 0},
    {Rule::kMul, "mul", 1, 0},
    {Rule::kDiv, "div", 1, 0},
    {Rule::kMin, "min", 1, 0},
    {Rule::kMax, "max", 1, 0},
    {Rule::kAdagrad, "adagrad", 2, 1},
    {Rule::kAdagradV2, "adagrad_v2", 2, 2},
    {Rule::kAdagradDA, "adagrad_da", 3, 4},
    {Rule::kAdadelta, "adadelta", 3, 3},
    {Rule::kFtrl, "ftrl", 3, 5},
    {Rule::kMomentum, "momentum", 2, 2},
    {Rule::kKerasMomentum, "keras_momentum", 2, 2},
    {Rule::kProximalSgd, "proximal_sgd", 1, 3},
    {Rule::kProximalAdagrad, "proximal_adagrad", 2, 3},
    {Rule::kRmsProp, "rms_prop", 3, 4},
    {Rule::kCenteredRmsProp, "centered_rms_prop", 4, 4},
    {Rule::kLazyAdam, "lazy_adam", 3, 6},
    {Rule::kLazyAmsgrad, "lazy_amsgrad", 4, 6},
    {Rule::kAdam, "adam", 3, 6},
    {Rule::kAmsgrad, "amsgrad", 4, 6},
};

constexpr bool ListedInOrder() {
  int position = 0;
  for (const RuleInfo& info : kRules) {
    if (static_cast<int>(info.rule) != position++) return false;
  }
  return true;
}
static_assert(ListedInOrder());

void Require(bool holds, const char* name, const char* condition, double value) {
  if (!holds) Fail(ErrorCode::kInvalidArgument, name, " must be ", condition, ", not ", value);
}

}  // namespace

const RuleInfo& InfoOf(Rule rule) { return kRules[static_cast<int>(rule)]; }

const RuleInfo& RuleNamed(std::string_view name) {
  for (const RuleInfo& info : kRules) {
    if (info.name == name) return info;
  }
  Fail(ErrorCode::kInvalidArgument, "there is no update rule '", name, "'");
}

void Validate(const RuleSettings& settings) {
  const auto& scalars = settings.scalars;
  const bool ftrl = settings.rule == Rule::kFtrl;
  if (ftrl || settings.rule == Rule::kProximalAdagrad) {
    const bool zero_allowed = ftrl && settings.flag;
    Require(scalars[0] > 0 || (zero_allowed && scalars[0] == 0), "the learning rate", "positive",
            scalars[0]);
    Require(scalars[1] >= 0, "the L1 strength", "at least 0", scalars[1]);
    Require(scalars[2] >= 0, "the L2 strength", "at least 0", scalars[2]);
  }
  if (ftrl) {
    Require(scalars[3] >= 0, "the L2 shrinkage", "at least 0", scalars[3]);
    Require(scalars[4] <= 0, "the learning rate power", "at most 0", scalars[4]);
  }
  if (MovesAbsentRows(settings.rule)) {
    for (const double beta : {scalars[kBeta1], scalars[kBeta2]}) {
      Require(beta >= 0 && beta <= 1, "Adam's beta", "between 0 and 1", beta);
    }
  }
}

}  // namespace tfra_compat
