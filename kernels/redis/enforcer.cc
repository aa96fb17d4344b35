#include "kernels/redis/enforcer.h"

#include <algorithm>
#include <utility>

namespace tfra_compat::redis {
namespace {

// A sample has so many rows for each that must go. A table within the least is ranked exactly.
constexpr int64_t kSampledPerRow = 8, kLeastSample = 1024, kLargestSample = 1 << 20;
constexpr size_t kRecentSteps = 32, kMostTurnedAway = 1 << 16;
// A job may be behind the table's time by this part of expire_after_steps.
constexpr int64_t kLagsPerLife = 4;

std::string Described(const Policy& policy) {
  return policy.RanksRows() ? policy.Describe().substr(2) : "no policy";
}

// The head's lock, for work that may outlast its lease.
class Turn {
 public:
  explicit Turn(const Head& head) : head_(head), renewed_(Clock::now()), lock_(head) {}

  // Throws Stale if another job has had the lock, and so may have removed the same excess.
  void Keep() {
    const Clock::time_point now = Clock::now();
    if (now < renewed_ + head_.client()->url().timeout / 4) return;
    if (head_.Read().Get("lock") != head_.session()) throw Stale::kFrozen;
    lock_.Confirm();
    renewed_ = now;
  }

 private:
  const Head& head_;
  Clock::time_point renewed_;
  Head::Lock lock_;
};

}  // namespace

bool AreAlike(const Policy& some, const Policy& other) {
  return some.max_rows == other.max_rows && some.evict == other.evict &&
         some.expire_after_steps == other.expire_after_steps;
}

void CheckSamePolicy(const Policy& declared, const Generation& generation) {
  if (AreAlike(declared, generation.spec.policy)) return;
  Fail(ErrorCode::kFailedPrecondition, "Redis has it with (", Described(generation.spec.policy),
       "), but this job has (", Described(declared), "). Jobs that update one table must give it ",
       "the same policy. To change that, restore a checkpoint in the job that owns the table, or ",
       "once with mode=replace in the URL");
}

void Enforcer::Stamp::Apply(int64_t key, bool exists, Usage& usage) const {
  if (!exists) {
    const auto earlier = turned_away.find(key);
    usage = earlier == turned_away.end() ? Usage{-1, 0, 0} : earlier->second;
  }
  const Usage fresh = clocks.Fresh();
  const int64_t uses = clocks.UsesOf(usage) + (usage.order < fresh.order);
  usage = {std::max(usage.order, fresh.order), std::max(usage.step, fresh.step),
           counts_uses ? clocks.epoch + std::min(uses, PolicyLedger::kMaxUses) : fresh.level};
}

void Enforcer::SetGlobalStep(int64_t step) {
  const std::lock_guard lock(mutex_);
  clock_.SetGlobalStep(step);
}

void Enforcer::Restart(const std::string& generation, const PolicyState& state) {
  const std::lock_guard lock(mutex_);
  clock_ = PolicyClock(0, state.now.step, state.global_step);
  generation_ = generation, offset_ = 0;
  recent_.clear(), turned_away_.clear();
  if (spec_.policy.evict != Eviction::kLfu) return;
  for (const std::vector<PolicyState::Waiting>& keys : state.waiting) {
    for (const auto& [key, count] : keys) {
      TurnAway(key, {-1, 0, state.now.level + std::min(count, PolicyLedger::kMaxUses)});
    }
  }
}

void Enforcer::TurnAway(int64_t key, const Usage& usage) {
  if (turned_away_.size() == kMostTurnedAway) turned_away_.clear();
  turned_away_[key] = usage;
}

int64_t Enforcer::OwnTime(const Generation& generation) const {
  return generation.name.id == generation_ ? clock_.now() + offset_ : 0;
}

const Enforcer::Step* Enforcer::Known(const Generation& generation,
                                      std::optional<uint64_t> step) const {
  if (generation.name.id != generation_) return nullptr;
  const auto found =
      std::find_if(recent_.begin(), recent_.end(), [&](Step each) { return each.id == step; });
  return found == recent_.end() ? nullptr : &*found;
}

PolicyLedger Enforcer::Advance(const Generation& generation, bool ticks) {
  std::unique_lock lock(mutex_);
  const int64_t least = OwnTime(generation);
  lock.unlock();
  const PolicyLedger clocks = PolicyLedger::Advance(generation, least, ticks);
  lock.lock();
  // By the clock as it is now: another thread's later step may be in the answer.
  const int64_t offset = clocks.now - clock_.now();
  if (std::exchange(generation_, generation.name.id) == generation.name.id) {
    offset_ = std::max(offset_, offset - spec_.policy.expire_after_steps / kLagsPerLife);
  } else {
    offset_ = offset;
    recent_.clear(), turned_away_.clear();
  }
  return clocks;
}

Enforcer::Stamp Enforcer::Begin(const Generation& generation, const UpdateRequest& request) {
  std::unique_lock lock(mutex_);
  clock_.Begin(request.training_step);
  const int64_t lead = clock_.stamp() - clock_.now();
  const bool is_new_step = !Known(generation, request.training_step);
  lock.unlock();
  Stamp stamp{Advance(generation, is_new_step), spec_.policy.evict == Eviction::kLfu};
  stamp.clocks.now += lead;
  lock.lock();
  if (const Step* step = Known(generation, request.training_step)) {
    stamp.clocks.tick = step->tick;
  } else if (request.training_step) {
    recent_.push_back({*request.training_step, stamp.clocks.tick});
    if (recent_.size() > kRecentSteps) recent_.pop_front();
  }
  for (size_t i = 0; i < request.keys.size && !turned_away_.empty(); ++i) {
    stamp.turned_away.insert(turned_away_.extract(request.keys.data[i]));
  }
  return stamp;
}

int64_t Enforcer::Excess(const Candidates& pages) const {
  return spec_.policy.max_rows > 0 ? pages.rows() - spec_.row_limit() : 0;
}

void Enforcer::Finish(const Generation& generation, const Stamp& stamp, size_t new_rows) {
  // As of the step's start, because its other ops may still update rows.
  const int64_t life = spec_.policy.expire_after_steps;
  const int64_t last_due = life > 0 ? stamp.clocks.now - 1 - life : -1;
  const bool expires = last_due >= 0;
  if (!expires && (spec_.policy.max_rows == 0 || Excess(Candidates(generation)) <= 0)) return;

  const std::lock_guard removing(removing_);
  Turn turn(head_);
  PolicyLedger ledger = PolicyLedger::Read(generation);
  // Rows that arrive meanwhile are left to the jobs that bring them.
  for (int64_t excess = INT64_MAX; excess > 0;) {
    Candidates pages(generation, [&] { turn.Keep(); });
    excess = std::min(excess, Excess(pages));
    if (excess <= 0 && !expires) break;
    const int64_t to_go = std::max<int64_t>(excess, expires ? new_rows : 0);
    std::vector<Candidate> sample = pages.Sample(
        std::clamp(kSampledPerRow * to_go, kLeastSample, kLargestSample), ledger.positions);
    if (sample.empty()) break;
    const auto due = std::partition(sample.begin(), sample.end(), [&](const Candidate& row) {
      return row.usage.step > last_due;
    });
    const int64_t expired = pages.Remove({due, sample.end()});
    expired_rows_ += expired, excess -= expired;
    sample.erase(due, sample.end());
    if (excess > 0) excess -= Evict(pages, std::move(sample), excess, stamp, ledger);
  }
  ledger.SaveRemovals(generation);
}

int64_t Enforcer::Evict(Candidates& pages, std::vector<Candidate> sample, int64_t excess,
                        const Stamp& stamp, PolicyLedger& ledger) {
  // A sample that is too small for the whole excess gives up only its share of it.
  const int64_t size = sample.size();
  const int64_t share = std::max(size / kSampledPerRow + 1, excess * size / pages.rows());
  const auto end = sample.begin() + std::min({excess, share, size});
  const auto rank = [&](const Candidate& row) {
    return std::pair(stamp.counts_uses ? ledger.UsesOf(row.usage) : 0, row.usage.order);
  };
  std::nth_element(sample.begin(), end, sample.end(),
                   [&](const Candidate& a, const Candidate& b) { return rank(a) < rank(b); });
  sample.erase(end, sample.end());
  const int64_t evicted = pages.Remove(sample);
  evicted_rows_ += evicted;
  if (!stamp.counts_uses) return evicted;

  // Without this, keys that were frequent months ago would hold their rows for ever.
  ledger.evictions += evicted;
  if (ledger.tick - ledger.aged_at >= kLeastStepsPerAging &&
      ledger.evictions >= spec_.row_limit()) {
    ++ledger.epoch, ledger.aged_at = ledger.tick, ledger.evictions = 0;
  }
  const int64_t this_step = stamp.clocks.Fresh().order;
  const std::lock_guard lock(mutex_);
  for (const Candidate& row : sample) {
    if (row.usage.order == this_step) TurnAway(row.key, row.usage);
  }
  return evicted;
}

void Enforcer::RemoveExpired(const Generation& generation) {
  const int64_t life = spec_.policy.expire_after_steps;
  if (life == 0 || !AreAlike(spec_.policy, generation.spec.policy)) return;
  const int64_t last_due = Advance(generation, false).now - life;
  if (last_due >= 0) expired_rows_ += Candidates(generation).RemoveAllUpTo(last_due);
}

void Enforcer::Forget(Keys keys) {
  const std::lock_guard lock(mutex_);
  for (const int64_t key : keys) turned_away_.erase(key);
}

PolicyState Enforcer::State(const Generation& generation) const {
  if (!generation.spec.policy.RanksRows()) return {};
  const PolicyLedger ledger = PolicyLedger::Read(generation);
  PolicyState state = ledger.State();
  const std::lock_guard lock(mutex_);
  state.now.step = std::max(state.now.step, OwnTime(generation));
  state.global_step = clock_.global_step();
  for (const auto& [key, usage] : turned_away_) {
    if (const int64_t uses = ledger.UsesOf(usage)) state.waiting.back().push_back({key, uses});
  }
  return state;
}

void Enforcer::AddTo(ShardStats& stats) const {
  stats.evicted_rows = evicted_rows_;
  stats.expired_rows = expired_rows_;
}

}  // namespace tfra_compat::redis
