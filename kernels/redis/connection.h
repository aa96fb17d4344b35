// One connection to one server, for one thread at a time. hiredis connects and parses. Its own
// writes would raise SIGPIPE when a server dies, so sending and receiving are done here.

#ifndef KERNELS_REDIS_CONNECTION_H_
#define KERNELS_REDIS_CONNECTION_H_

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/redis/command.h"
#include "kernels/redis/tls.h"
#include "kernels/redis/url.h"

struct redisContext;
struct redisReader;

namespace tfra_compat::redis {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

// A failure that another attempt may not meet. The connection is of no further use.
struct Interruption {
  std::string cause;
  bool was_silent = false;
};

// How long a server may stay silent.
struct Patience {
  Milliseconds at_first;
  // Asked each time that it runs out: until when to go on waiting, if at all.
  std::function<std::optional<Clock::time_point>()> extend = nullptr;
};

// Throws for a reply that is an error: Interruption if the server says that it will pass.
void ThrowIfError(const Reply& reply, const Address& from);

class Connection {
 public:
  Connection(const Url& url, Address address, Patience patience);

  const Address& address() const { return address_; }
  void set_patience(Patience patience) { patience_ = std::move(patience); }

  void Send(const std::vector<const Command*>& commands);
  // The next reply, which may be an error.
  Reply Receive();
  Reply Ask(const Command& command);

 private:
  const std::string& DigestOf(const Script& script);
  [[noreturn]] void Interrupt(const std::string& cause, bool was_silent = false) const;
  void WaitFor(short event) const;
  bool IsReadyBy(Clock::time_point time, short event) const;
  void Write(std::string_view plain);
  void WriteSocket(std::string_view bytes);
  std::string_view Read();
  std::string_view ReadSocket();

  const Address address_;
  Patience patience_;
  Clock::time_point last_active_;  // So that servers that were asked together time out together.
  std::unique_ptr<redisContext, void (*)(redisContext*)> context_;
  std::unique_ptr<redisReader, void (*)(redisReader*)> reader_;
  std::unique_ptr<Tls> tls_;
  std::map<const Script*, std::string> digests_;
  std::vector<char> buffer_;
  Reply reply_;  // As much of it as has arrived.
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_CONNECTION_H_
