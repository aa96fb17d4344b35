#include "kernels/redis/servers.h"

#include <unistd.h>

#include <algorithm>

namespace tfra_compat::redis {

int SlotOf(std::string_view key) {
  const size_t open = key.find('{'), close = key.find('}', open);
  if (close != key.npos && close > open + 1) key = key.substr(open + 1, close - open - 1);
  uint16_t crc = 0;  // CRC-16/XMODEM.
  for (const unsigned char byte : key) {
    crc ^= byte << 8;
    for (int bit = 0; bit < 8; ++bit) crc = (crc << 1) ^ (crc & 0x8000 ? 0x1021 : 0);
  }
  return crc % 16384;
}

std::shared_ptr<const Servers::Map> Servers::CurrentMap(Milliseconds patience) {
  std::unique_lock lock(mutex_);
  if (map_) return map_;
  const Address source = sources_.front();
  lock.unlock();
  try {
    auto map = std::make_shared<const Map>(
        url_.topology == Topology::kCluster    ? AskCluster(source, patience)
        : url_.topology == Topology::kSentinel ? AskSentinel(source, patience)
                                               : Map{{0, source}});
    lock.lock();
    for (const auto& [slot, node] : *map) {
      const bool is_known = std::count(sources_.begin(), sources_.end(), node);
      if (url_.topology == Topology::kCluster && !is_known) sources_.push_back(node);
    }
    return map_ = map;
  } catch (const Interruption& interruption) {
    NoteFailure(source, interruption.was_silent);
    throw;
  }
}

Servers::Map Servers::AskSentinel(const Address& sentinel, Milliseconds patience) const {
  Connection connection(url_, sentinel, {patience});
  const Command question = Command("SENTINEL").Add("get-master-addr-by-name").Add(url_.master);
  Reply reply = connection.Ask(question);
  if (reply.IsError() && reply.Text().rfind("NOAUTH", 0) == 0) {
    Authenticate(connection);
    reply = connection.Ask(question);
  }
  ThrowIfError(reply, sentinel);
  if (reply.IsNil()) throw Interruption{sentinel.Text() + " knows no master '" + url_.master + "'"};
  return {
      {0, Address::Parse("[" + std::string(reply.Text(1)) + "]:" + std::string(reply.Text(2)), 0)}};
}

Servers::Map Servers::AskCluster(const Address& node, Milliseconds patience) {
  std::unique_ptr<Connection> connection = Borrow(node, {patience});
  const Reply reply = connection->Ask(Command("CLUSTER").Add("SLOTS"));
  ThrowIfError(reply, node);
  GiveBack(std::move(connection));
  Map map;
  // A range is [first slot, last slot, [host, port, ...], replicas...].
  for (size_t range = 1; range < reply.values.size(); range = reply.After(range)) {
    const std::string host(reply.Text(range + 4));
    map[reply.Number(range + 1)] = {host.empty() ? node.host : host,
                                    static_cast<int>(reply.Number(range + 5))};
  }
  if (!map.count(0)) throw Interruption{node.Text() + ": the cluster does not serve every slot"};
  return map;
}

void Servers::Authenticate(Connection& connection) const {
  const std::optional<std::string> password = url_.Password();
  if (!password && url_.user.empty()) return;
  Command login("AUTH");
  if (!url_.user.empty()) login.Add(url_.user);
  const Reply reply = connection.Ask(login.Add(password.value_or("")));
  if (!reply.IsError()) return;
  if (reply.Text().rfind("ERR max number of clients", 0) == 0) {
    throw Interruption{connection.address().Text() + " has too many clients"};
  }
  // Not in the server's words, which may quote the arguments.
  Fail(ErrorCode::kPermissionDenied, "Redis at ", connection.address().Text(),
       " does not accept the user and password");
}

std::unique_ptr<Connection> Servers::Borrow(const Address& address, Patience patience) {
  {
    const std::lock_guard lock(mutex_);
    // After a fork, these are the parent's.
    if (process_ != getpid()) idle_.clear(), process_ = getpid();
    if (auto idle = idle_.extract(address)) {
      idle.mapped()->set_patience(std::move(patience));
      return std::move(idle.mapped());
    }
  }
  return Connect(address, std::move(patience));
}

std::unique_ptr<Connection> Servers::Connect(const Address& address, Patience patience) const {
  auto connection = std::make_unique<Connection>(url_, address, std::move(patience));
  Authenticate(*connection);
  if (url_.database != 0) {
    ThrowIfError(connection->Ask(Command("SELECT").Add(url_.database)), address);
  }
  if (url_.topology == Topology::kSentinel) {
    const Reply role = connection->Ask(Command("ROLE"));
    ThrowIfError(role, address);
    if (role.Text(1) != "master") throw Interruption{address.Text() + " is not the master yet"};
  }
  return connection;
}

void Servers::GiveBack(std::unique_ptr<Connection> connection) {
  const std::lock_guard lock(mutex_);
  const Address address = connection->address();
  idle_.emplace(address, std::move(connection));
}

void Servers::ForgetMap() {
  const std::lock_guard lock(mutex_);
  map_.reset();
}

void Servers::NoteFailure(const Address& address, bool was_silent) {
  const std::lock_guard lock(mutex_);
  map_.reset();
  was_silent ? idle_.clear() : void(idle_.erase(address));
  std::stable_partition(sources_.begin(), sources_.end(),
                        [&](const Address& source) { return !(source == address); });
}

}  // namespace tfra_compat::redis
