// How long one call waits for Redis, and on which connections.
//
// A silent socket is either dead, as after a failover or when a NAT has dropped it, or its server
// is busy. Sending again would only add to a busy server's work. So after each quarter of the
// timeout the call looks for proof that another connection would do better, and otherwise keeps
// waiting.

#ifndef KERNELS_REDIS_DEADLINE_H_
#define KERNELS_REDIS_DEADLINE_H_

#include <map>
#include <memory>

#include "kernels/redis/servers.h"

namespace tfra_compat::redis {

class Deadline {
 public:
  Deadline(Servers& servers, Milliseconds timeout, Clock::time_point began)
      : servers_(servers), timeout_(timeout), end_(began + timeout) {}

  bool HasPassed() const { return Clock::now() >= end_; }
  // When Redis has answered.
  void Renew() { end_ = Clock::now() + timeout_; }
  Milliseconds Left() const;
  // For a question that must leave time to ask again, or to ask another server.
  Milliseconds Quarter() const;

  // Give it back, or close it, while this lives. May throw Interruption.
  std::unique_ptr<Connection> Borrow(const Address& address);

 private:
  Patience PatienceWith(const Address& address, bool has_just_answered);
  bool IsWorthWaitingFor(const Address& address, bool has_just_answered);

  Servers& servers_;
  const Milliseconds timeout_;
  Clock::time_point end_;
  bool has_reconnected_ = false;
  std::map<Address, std::unique_ptr<Connection>> replacements_;  // For those that were silent.
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_DEADLINE_H_
