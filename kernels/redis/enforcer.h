// Enforces max_rows and expire_after_steps, as one Session's share of the work.
//
// A policy belongs to a generation, and a job that declares another may not update it. So every
// own row has its Usage, which is stored together with the row. There is no index by rank. After
// its update, a job samples the rows, and removes those that are due and the lowest of the rest.
// It does so under the head's lock, so that two jobs do not both remove the same excess. A row that
// was written since the sample stays.
//
// Jobs that share a table need not share a global step, so the table has a time of its own: that of
// the job which is furthest ahead. A job starts from the table's time, so one that joins or
// restarts never makes it jump. A job that falls far behind is pulled along, so that time goes on
// when those ahead stop. It is not pulled level: jobs overtake each other all the time, and their
// leads would add up.

#ifndef KERNELS_REDIS_ENFORCER_H_
#define KERNELS_REDIS_ENFORCER_H_

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "kernels/redis/candidates.h"
#include "kernels/redis/head.h"
#include "kernels/redis/policy_ledger.h"
#include "kernels/table/policy_clock.h"

namespace tfra_compat::redis {

bool AreAlike(const Policy& some, const Policy& other);
// Refuses a job whose policy is not that of the generation.
void CheckSamePolicy(const Policy& declared, const Generation& generation);

// Thread-safe. Methods that take a generation throw Stale.
class Enforcer {
 public:
  using UsageByKey = std::unordered_map<int64_t, Usage>;

  // The ranks that one update gives.
  struct Stamp {
    void Apply(int64_t key, bool exists, Usage& usage) const;

    PolicyLedger clocks;  // Its own tick, and the time at which its step will have ended.
    bool counts_uses;
    UsageByKey turned_away = {};
  };

  Enforcer(const Head& head, const ShardSpec& spec) : head_(head), spec_(spec) {}

  void SetGlobalStep(int64_t step);
  // After a load, which may have changed the global step. The steps then count from `state`, if
  // the load built that generation, or else from the next update.
  void Restart(const std::string& generation = "", const PolicyState& state = {});

  Stamp Begin(const Generation& generation, const UpdateRequest& request);
  void Finish(const Generation& generation, const Stamp& stamp, size_t new_rows);
  void RemoveExpired(const Generation& generation);
  // For keys that the user removes.
  void Forget(Keys keys);

  // It only reads.
  PolicyState State(const Generation& generation) const;
  void AddTo(ShardStats& stats) const;

 private:
  struct Step {
    uint64_t id;
    int64_t tick;
  };

  PolicyLedger Advance(const Generation& generation, bool ticks);
  int64_t Excess(const Candidates& pages) const;
  // Evicts at most `excess` rows of a sample, and returns how many.
  int64_t Evict(Candidates& pages, std::vector<Candidate> sample, int64_t excess,
                const Stamp& stamp, PolicyLedger& ledger);
  // These three need mutex_.
  void TurnAway(int64_t key, const Usage& usage);
  int64_t OwnTime(const Generation& generation) const;
  const Step* Known(const Generation& generation, std::optional<uint64_t> step) const;

  const Head& head_;
  const ShardSpec& spec_;
  std::mutex removing_;  // The head's lock does not keep the threads of a Session apart.
  std::atomic<uint64_t> evicted_rows_{0}, expired_rows_{0};

  mutable std::mutex mutex_;  // Guards the rest, and is never held while Redis is asked.
  PolicyClock clock_;         // Of this Session alone.
  std::string generation_;    // That the next two are about.
  int64_t offset_ = 0;        // From clock_ to the table's time.
  std::deque<Step> recent_;   // Workers interleave the ops of their steps.
  // Keys that were evicted in the step that added them. In a table that is full of rows with two
  // uses, a key could otherwise come in every step and never get past one.
  UsageByKey turned_away_;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_ENFORCER_H_
