// What the jobs of a table with a policy share besides its rows. It lies in the generation's key.

#ifndef KERNELS_REDIS_POLICY_LEDGER_H_
#define KERNELS_REDIS_POLICY_LEDGER_H_

#include <algorithm>
#include <string>

#include "kernels/redis/generation.h"
#include "kernels/table/policy_clock.h"

namespace tfra_compat::redis {

struct PolicyLedger {
  static constexpr int64_t kMaxUses = RowRanking::kLevels - 1;
  // The rows of one step tie, so an order is only a tick.
  static constexpr int64_t kOrdersPerTick = 1 << PolicyClock::kTickBits;

  PolicyLedger() = default;
  explicit PolicyLedger(const PolicyState& state);
  // These throw Stale.
  static PolicyLedger Read(const Generation& generation);
  // Raises `now` to `least`, and with `ticks` takes a new tick. Gives only the three clocks.
  static PolicyLedger Advance(const Generation& generation, int64_t least, bool ticks);
  // For a new generation.
  void Create(const Generation& generation) const;
  // All but `tick` and `now`, under the head's lock.
  void SaveRemovals(const Generation& generation) const;

  PolicyState State() const;
  // That of a row which was updated once, just now.
  Usage Fresh() const { return {tick * kOrdersPerTick, now, epoch + 1}; }
  // As these clocks allow it.
  Usage Fitted(const Usage& usage, const Policy& policy) const;
  int64_t UsesOf(const Usage& usage) const {
    return std::clamp<int64_t>(usage.level - epoch, 0, kMaxUses);
  }

  int64_t tick = 0;       // Counts the steps of all jobs.
  int64_t now = 0;        // In global steps.
  int64_t epoch = 0;      // How often all counts of uses were lowered by one,
  int64_t aged_at = 0;    // at which tick last,
  int64_t evictions = 0;  // and how many rows were evicted since.
  std::string positions;  // Where the last sample of each page ended, in eight bytes each.
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_POLICY_LEDGER_H_
