#include "kernels/redis/policy_ledger.h"

#include "kernels/redis/scripts.h"

namespace tfra_compat::redis {
namespace {

PolicyLedger ClocksIn(const Reply& reply) {
  if (reply.IsNil() || reply.IsNil(1)) throw Stale::kGone;
  PolicyLedger ledger;
  ledger.tick = NumberIn(reply.Text(1));
  ledger.now = NumberIn(reply.Text(2));
  ledger.epoch = NumberIn(reply.Text(3));
  return ledger;
}

}  // namespace

PolicyLedger::PolicyLedger(const PolicyState& state)
    : tick(PolicyClock::TickOf(state.now.order)),
      now(std::min(state.now.step, PolicyClock::kLatest)),
      epoch(state.now.level),
      aged_at(tick - state.steps_since_aging),
      evictions(state.evictions_since_aging) {}

PolicyState PolicyLedger::State() const {
  PolicyState state;
  state.now = {tick * kOrdersPerTick, now, epoch};
  state.steps_since_aging = std::max<int64_t>(tick - aged_at, 0);
  state.evictions_since_aging = evictions;
  return state;
}

Usage PolicyLedger::Fitted(const Usage& usage, const Policy& policy) const {
  return {std::clamp<int64_t>(PolicyClock::TickOf(usage.order), 0, tick) * kOrdersPerTick,
          std::clamp<int64_t>(usage.step, 0, now + 1),
          epoch + (policy.evict == Eviction::kLfu ? UsesOf(usage) : 1)};
}

PolicyLedger PolicyLedger::Read(const Generation& generation) {
  Command command("HMGET", generation.name.Key());
  for (const char* field : {"tick", "now", "epoch", "aged_at", "evictions", "positions"}) {
    command.Add(field);
  }
  const Reply reply = generation.client().Read(command);
  PolicyLedger ledger = ClocksIn(reply);
  ledger.aged_at = NumberIn(reply.Text(4));
  ledger.evictions = NumberIn(reply.Text(5));
  ledger.positions = reply.Text(6);
  return ledger;
}

PolicyLedger PolicyLedger::Advance(const Generation& generation, int64_t least, bool ticks) {
  Command command(scripts::kAdvancePolicy, generation.name.Key());
  return ClocksIn(generation.client().Write(command.Add(least).Add(ticks)));
}

void PolicyLedger::Create(const Generation& generation) const {
  Command command("HSETNX", generation.name.Key());
  generation.client().Write({Command(command).Add("tick").Add(tick), command.Add("now").Add(now)});
  SaveRemovals(generation);
}

void PolicyLedger::SaveRemovals(const Generation& generation) const {
  Command command(scripts::kSetIfPresent, generation.name.Key());
  command.Add("epoch").Add(epoch).Add("aged_at").Add(aged_at).Add("evictions").Add(evictions);
  if (generation.client().Write(command.Add("positions").Add(positions)).IsNil())
    throw Stale::kGone;
}

}  // namespace tfra_compat::redis
