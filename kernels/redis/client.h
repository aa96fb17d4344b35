// Runs commands on a standalone server, a cluster, or the master that sentinels name. Thread-safe.

#ifndef KERNELS_REDIS_CLIENT_H_
#define KERNELS_REDIS_CLIENT_H_

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/redis/command.h"
#include "kernels/redis/row_cache.h"
#include "kernels/redis/servers.h"
#include "kernels/redis/url.h"

namespace tfra_compat::redis {

// Commands are pipelined, to all their servers at once, and run in no set order. One whose reply
// does not arrive is sent again, so each must be safe to repeat. Its first copy may still arrive
// after later commands: a write that would then do harm needs a receipt, or a Fenced script. A call
// throws TableError when Redis refuses a command, or has answered none for the URL's timeout. No
// reply is an error.
class Client {
 public:
  // Tables with the same URL share their connections and their cache. Nothing is sent until the
  // first command.
  static std::shared_ptr<Client> For(const Url& url);
  explicit Client(Url url) : url_(std::move(url)), servers_(url_), cache_(url_.cache_bytes) {}

  const Url& url() const { return url_; }
  RowCache& cache() { return cache_; }

  std::vector<Reply> Read(const std::vector<Command>& commands);
  // Also waits for as many replicas as the URL asks for.
  std::vector<Reply> Write(const std::vector<Command>& commands,
                           Clock::time_point began = Clock::now());
  Reply Read(const Command& command) { return std::move(Read(std::vector{command}).front()); }
  Reply Write(const Command& command) { return std::move(Write(std::vector{command}).front()); }

  std::vector<int> OneSlotOfEachServer();

  enum class Outcome { kDone, kNotDone, kUnknown };
  // One attempt to run `writes` as a transaction: only if `accept` likes the
  // replies to `reads`, and nobody writes their keys meanwhile. Not in a cluster or with replicas=.
  Outcome TryTransaction(const std::vector<Command>& reads,
                         const std::function<bool(size_t, const Reply&)>& accept,
                         const std::vector<const Command*>& writes);
  // For cleaning up, also after a failure: gives up soon, and says whether it succeeded.
  bool Try(const std::function<std::vector<Command>()>& commands) noexcept;

 private:
  class Call;

  const Url url_;
  Servers servers_;
  RowCache cache_;
  std::atomic<uint64_t> interruptions_{0};
};

// Sleeps a little longer on each call, and for a random time, so that rivals fall out of step.
class Backoff {
 public:
  void Wait();

 private:
  int calls_ = 0;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_CLIENT_H_
