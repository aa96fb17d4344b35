// What bounds a table, and the state that a checkpoint keeps for it. See docs/policies.md.

#ifndef KERNELS_TABLE_POLICY_H_
#define KERNELS_TABLE_POLICY_H_

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace tfra_compat {

enum class Eviction { kNone, kLru, kLfu };

// Under kLfu, every storage lowers all counts at most once in so many steps.
inline constexpr int64_t kLeastStepsPerAging = 1000;

// It governs own rows. Base rows are what keys fall back to, and always stay.
struct Policy {
  int64_t admit_after = 1;
  int64_t expire_after_steps = 0;    // 0 is never.
  int64_t max_rows = 0;              // Of all shards together. 0 is no limit.
  Eviction evict = Eviction::kNone;  // Needed by max_rows.

  bool RanksRows() const { return expire_after_steps > 0 || evict != Eviction::kNone; }
  bool IsOn() const { return admit_after > 1 || RanksRows(); }

  // As the options that ask for it, each after a comma.
  std::string Describe() const {
    std::string text;
    if (admit_after > 1) text += ", admit_after=" + std::to_string(admit_after);
    if (expire_after_steps > 0) {
      text += ", expire_after_steps=" + std::to_string(expire_after_steps);
    }
    if (max_rows > 0) text += ", max_rows=" + std::to_string(max_rows);
    if (evict == Eviction::kLfu) text += ", evict='lfu'";
    return text;
  }
};

// When a row was last updated, and how often, on the three clocks of its shard.
struct Usage {
  int64_t order;  // Grows with every row that is updated.
  int64_t step;   // Grows with the global step.
  int64_t level;  // The row's count of updates, plus how often all counts were lowered.
};

// All that a policy knows besides the usage of each row.
struct PolicyState {
  struct Waiting {
    int64_t key;
    int64_t count;
  };

  Usage now{};
  int64_t global_step = -1;  // At `now`, or negative if unknown.
  int64_t steps_since_aging = 0;
  int64_t evictions_since_aging = 0;
  std::array<std::vector<Waiting>, 2> waiting;  // The older generation, then the newer.
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_POLICY_H_
