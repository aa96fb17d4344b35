// The time of a policy: which training step an update belongs to, and how many global steps have
// passed. Not thread-safe.

#ifndef KERNELS_TABLE_POLICY_CLOCK_H_
#define KERNELS_TABLE_POLICY_CLOCK_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "kernels/table/row_ranking.h"

namespace tfra_compat {

class PolicyClock {
 public:
  // An order starts with the tick of its step, so that those of different shards compare.
  static constexpr int kTickBits = 24;
  static constexpr int64_t kLatest = RowRanking::kMaxStep - 1;

  PolicyClock() = default;
  PolicyClock(int64_t order, int64_t now, int64_t global_step)
      : order_(order),
        newest_tick_(order >> kTickBits),
        now_(std::min(now, kLatest)),
        stamp_(now_),
        global_step_(global_step) {}

  // Starts an update. Returns whether it is the first of a training step.
  bool Begin(std::optional<uint64_t> training_step) {
    stamp_ = std::max(stamp_, now_);
    const auto known = std::find_if(recent_.begin(), recent_.end(), [&](const Step& step) {
      return step.id && step.id == training_step;
    });
    if (known != recent_.end()) {
      tick_ = known->tick;
      return false;
    }
    tick_ = newest_tick_ = (order_ >> kTickBits) + 1;
    order_ = tick_ << kTickBits;
    if (!training_step) return false;
    recent_[steps_++ % recent_.size()] = {training_step, tick_};
    // A row is stamped with the time at which its step will have ended.
    stamp_ = std::min(now_ + 1, kLatest);
    if (!follows_global_step_) {
      now_ = stamp_;
      global_step_ = -1;  // Or a later job would count this step again.
    }
    return true;
  }

  // It never goes back, because a slow worker reports old steps. But a table that was just loaded
  // may have come from a longer job, and its rows then go on ageing from where they were.
  void SetGlobalStep(int64_t step) {
    step = std::max<int64_t>(step, 0);
    if (global_step_ < 0 || (!follows_global_step_ && step < global_step_)) global_step_ = step;
    follows_global_step_ = true;
    if (step <= global_step_) return;
    now_ += std::min(step - global_step_, kLatest - now_);
    global_step_ = step;
  }

  int64_t now() const { return now_; }
  int64_t stamp() const { return stamp_; }
  int64_t global_step() const { return global_step_; }
  int64_t order() const { return order_; }
  // Returns the first of so many new orders.
  int64_t TakeOrders(size_t count) { return std::exchange(order_, order_ + count) + 1; }
  static int64_t TickOf(int64_t order) { return order >> kTickBits; }
  uint16_t short_tick() const { return tick_; }
  void RaiseStamp(int64_t stamp) { stamp_ = std::max(stamp_, stamp); }

  // Whether the current update's step, or one that began after it, has already counted a key.
  bool HasCountedOrder(int64_t order) const { return TickOf(order) >= tick_; }
  bool HasCountedTick(uint16_t tick) const {
    return static_cast<uint16_t>(newest_tick_ - tick) <= newest_tick_ - tick_;
  }

 private:
  struct Step {
    std::optional<uint64_t> id;
    int64_t tick;
  };

  std::array<Step, 32> recent_{};  // Workers interleave the ops of their steps.
  size_t steps_ = 0;
  int64_t order_ = 0;
  int64_t newest_tick_ = 0;
  int64_t tick_ = newest_tick_;
  int64_t now_ = 0;
  int64_t stamp_ = 0;
  int64_t global_step_ = -1;
  bool follows_global_step_ = false;  // Otherwise each training step counts as one.
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_POLICY_CLOCK_H_
