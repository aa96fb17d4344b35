// Which server holds a key, and a pool of connections to each. Thread-safe.

#ifndef KERNELS_REDIS_SERVERS_H_
#define KERNELS_REDIS_SERVERS_H_

#include <sys/types.h>

#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "kernels/redis/connection.h"

namespace tfra_compat::redis {

// The slot of a key in a cluster.
int SlotOf(std::string_view key);

class Servers {
 public:
  // The server of each range of slots, by its first slot. Without a cluster there is one range.
  using Map = std::map<int, Address>;

  explicit Servers(const Url& url) : url_(url), sources_(url.addresses) {}

  // These three may throw Interruption.
  std::shared_ptr<const Map> CurrentMap(Milliseconds patience);
  std::unique_ptr<Connection> Borrow(const Address& address, Patience patience);
  std::unique_ptr<Connection> Connect(const Address& address, Patience patience) const;

  void GiveBack(std::unique_ptr<Connection> connection);
  // After a redirection: the next CurrentMap asks again.
  void ForgetMap();
  // Also forgets the map. What silenced one connection may have silenced all, and each would take
  // long to show it, so then none of the idle ones is kept.
  void NoteFailure(const Address& address, bool was_silent);

 private:
  void Authenticate(Connection& connection) const;
  Map AskSentinel(const Address& sentinel, Milliseconds patience) const;
  Map AskCluster(const Address& node, Milliseconds patience);

  const Url& url_;
  std::mutex mutex_;
  std::vector<Address> sources_;  // Who can give the map. One that fails goes to the back.
  std::shared_ptr<const Map> map_;
  std::multimap<Address, std::unique_ptr<Connection>> idle_;
  pid_t process_ = 0;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_SERVERS_H_
