#include "kernels/redis/client.h"

#include <unistd.h>

#include <algorithm>
#include <optional>
#include <random>
#include <set>
#include <thread>

#include "kernels/redis/deadline.h"
#include "kernels/redis/scripts.h"

namespace tfra_compat::redis {

class Client::Call {
 public:
  Call(Client& client, const std::vector<Command>& commands, int replicas, Milliseconds timeout,
       Clock::time_point began = Clock::now())
      : client_(client),
        url_(client.url_),
        servers_(client.servers_),
        commands_(commands),
        replicas_(replicas),
        timeout_(timeout),
        deadline_(servers_, timeout, began),
        replies_(commands.size()) {
    for (size_t i = 0; i < commands.size(); ++i) pending_.push_back({i});
  }

  std::vector<Reply> Run() {
    for (Backoff backoff; !pending_.empty();) {
      Attempt();
      if (pending_.empty()) break;
      backoff.Wait();
      CheckDeadline();
    }
    VoidEarlierCopies();
    return std::move(replies_);
  }

 private:
  struct Item {
    size_t index;
    bool resent = false;
    bool done = false;
    std::optional<Address> asked = std::nullopt;  // Where its slot is moving to.
  };

  struct Share {
    std::vector<Item*> items;
    std::unique_ptr<Connection> connection;
  };

  void CheckDeadline() const {
    if (!deadline_.HasPassed()) return;
    Fail(ErrorCode::kUnreachable, "Redis at ", url_.servers, " gave no answer within ",
         timeout_.count(), " ms (", cause_, ")");
  }

  void VoidEarlierCopies() {
    std::vector<Command> notes;
    for (size_t i = 0; i < commands_.size(); ++i) {
      const Command& command = commands_[i];
      if (!replies_[i].resent || command.fence().empty()) continue;
      notes.emplace_back(scripts::kVoid, command.key()).Add(command.fence());
    }
    if (!notes.empty()) Call(client_, notes, replicas_, timeout_).Run();
  }

  void Attempt() {
    std::map<Address, Share> shares;
    Surviving(nullptr, [&] {
      const std::shared_ptr<const Servers::Map> map = servers_.CurrentMap(deadline_.Quarter());
      for (Item& item : pending_) {
        const Command& command = commands_[item.index];
        const int slot = map->size() == 1 ? 0 : command.slot().value_or(SlotOf(command.key()));
        shares[item.asked.value_or(std::prev(map->upper_bound(slot))->second)].items.push_back(
            &item);
      }
    });
    for (auto& share : shares) Surviving(&share, [&] { Send(share.first, share.second); });
    for (auto& share : shares) {
      if (share.second.connection) Surviving(&share, [&] { Receive(share.second); });
    }
    const auto is_done = [](const Item& item) { return item.done; };
    pending_.erase(std::remove_if(pending_.begin(), pending_.end(), is_done), pending_.end());
  }

  template <typename Work>
  void Surviving(std::pair<const Address, Share>* share, Work&& work) {
    try {
      work();
    } catch (Interruption& interruption) {
      cause_ = std::move(interruption.cause);
      ++client_.interruptions_;
      if (!share) return;
      servers_.NoteFailure(share->first, interruption.was_silent);
      // Now, before the answers of other servers renew it.
      CheckDeadline();
      const bool was_connected = std::exchange(share->second.connection, nullptr) != nullptr;
      for (Item* item : share->second.items) item->resent |= was_connected, item->asked.reset();
    }
  }

  void Send(const Address& address, Share& share) {
    share.connection = deadline_.Borrow(address);
    const Command asking("ASKING");
    const Command wait = Command("WAIT").Add(replicas_).Add(deadline_.Left().count() / 2 + 1);
    std::vector<const Command*> commands;
    for (const Item* item : share.items) {
      if (item->asked) commands.push_back(&asking);
      commands.push_back(&commands_[item->index]);
    }
    if (replicas_ > 0) commands.push_back(&wait);
    share.connection->Send(commands);
  }

  void Receive(Share& share) {
    Connection& connection = *share.connection;
    const auto next = [&] {
      Reply reply = connection.Receive();
      ThrowIfError(reply, connection.address());
      return reply;
    };
    const uint64_t server =
        std::hash<std::string>()(connection.address().Text()) + client_.interruptions_;
    std::vector<Item*> unconfirmed;
    for (Item* item : share.items) {
      if (std::exchange(item->asked, std::nullopt)) next();
      Reply& reply = replies_[item->index] = connection.Receive();
      if (FollowsRedirection(reply, connection.address(), *item)) continue;
      ThrowIfError(reply, connection.address());
      reply.server = server;
      reply.resent = item->resent;
      replicas_ > 0 ? unconfirmed.push_back(item) : Finish(*item);
    }
    if (replicas_ > 0 && next().Number() < replicas_) {
      throw Interruption{connection.address().Text() +
                         " has fewer replicas in step than replicas=" + std::to_string(replicas_)};
    }
    for (Item* item : unconfirmed) Finish(*item);
    servers_.GiveBack(std::move(share.connection));
  }

  void Finish(Item& item) {
    item.done = true;
    deadline_.Renew();
  }

  // The error reads `MOVED <slot> <host>:<port>`, or the same with ASK.
  bool FollowsRedirection(const Reply& reply, const Address& from, Item& item) {
    if (!reply.IsError() || url_.topology != Topology::kCluster) return false;
    const std::string text(reply.Text());
    if (text.rfind("MOVED ", 0) == 0) {
      servers_.ForgetMap();
    } else if (text.rfind("ASK ", 0) != 0) {
      return false;
    }
    // Also after MOVED, because the node that gives the next map may not have heard yet.
    item.asked = Address::Parse(text.substr(text.rfind(' ') + 1), 0);
    if (item.asked->host.empty()) item.asked->host = from.host;
    cause_ = from.Text() + " says: " + text;
    return true;
  }

  Client& client_;
  const Url& url_;
  Servers& servers_;
  const std::vector<Command>& commands_;
  const int replicas_;
  const Milliseconds timeout_;
  Deadline deadline_;
  std::vector<Reply> replies_;
  std::vector<Item> pending_;
  std::string cause_;
};

std::shared_ptr<Client> Client::For(const Url& url) {
  static auto& mutex = *new std::mutex;
  static auto& clients = *new std::map<std::string, std::weak_ptr<Client>>;
  const std::lock_guard lock(mutex);
  std::shared_ptr<Client> client = clients[url.text].lock();
  if (!client) clients[url.text] = client = std::make_shared<Client>(url);
  return client;
}

std::vector<Reply> Client::Read(const std::vector<Command>& commands) {
  return Call(*this, commands, 0, url_.timeout).Run();
}

std::vector<Reply> Client::Write(const std::vector<Command>& commands, Clock::time_point began) {
  return Call(*this, commands, url_.replicas, url_.timeout, began).Run();
}

std::vector<int> Client::OneSlotOfEachServer() {
  const Deadline deadline(servers_, url_.timeout, Clock::now());
  for (Backoff backoff;; backoff.Wait()) {
    try {
      const std::shared_ptr<const Servers::Map> map = servers_.CurrentMap(deadline.Quarter());
      std::set<Address> seen;
      std::vector<int> slots;
      for (const auto& [slot, address] : *map) {
        if (seen.insert(address).second) slots.push_back(slot);
      }
      return slots;
    } catch (const Interruption& interruption) {
      if (!deadline.HasPassed()) continue;
      Fail(ErrorCode::kUnreachable, "Redis gave no answer (", interruption.cause, ")");
    }
  }
}

Client::Outcome Client::TryTransaction(const std::vector<Command>& reads,
                                       const std::function<bool(size_t, const Reply&)>& accept,
                                       const std::vector<const Command*>& writes) {
  Outcome outcome = Outcome::kNotDone;
  if (url_.topology == Topology::kCluster || url_.replicas > 0) return outcome;
  const Milliseconds patience = url_.timeout / 4 + Milliseconds(1);
  Address master;
  try {
    master = servers_.CurrentMap(patience)->begin()->second;
    auto connection = servers_.Borrow(master, {patience});
    Command watch("WATCH");
    std::vector<const Command*> commands = {&watch};
    for (const Command& read : reads) watch.Add(read.key()), commands.push_back(&read);
    const Command begin("MULTI");
    commands.push_back(&begin);
    connection->Send(commands);
    bool accepted = !connection->Receive().IsError();
    for (size_t i = 0; i < reads.size(); ++i) {
      const Reply reply = connection->Receive();
      accepted = accepted && !reply.IsError() && accept(i, reply);
    }
    // Its reply first: were MULTI refused, the writes would run one by one.
    const bool has_begun = !connection->Receive().IsError();
    if (accepted && has_begun) {
      const Command execute("EXEC");
      commands = writes;
      commands.push_back(&execute);
      outcome = Outcome::kUnknown;
      connection->Send(commands);
      for (size_t i = 0; i < writes.size(); ++i) connection->Receive();
      const Reply results = connection->Receive();
      outcome = results.IsNil() || results.IsError() ? Outcome::kNotDone : Outcome::kDone;
    } else {
      connection->Ask(Command(has_begun ? "DISCARD" : "UNWATCH"));
    }
    servers_.GiveBack(std::move(connection));
  } catch (const Interruption& interruption) {
    ++interruptions_;
    servers_.NoteFailure(master, interruption.was_silent);
  }
  return outcome;
}

bool Client::Try(const std::function<std::vector<Command>()>& commands) noexcept {
  try {
    Call(*this, commands(), 0, std::min(url_.timeout / 4, Milliseconds(1000))).Run();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void Backoff::Wait() {
  const uint64_t most = uint64_t{100} << std::min(calls_++, 10);
  std::this_thread::sleep_for(std::chrono::microseconds(RandomBits() % most));
}

uint64_t RandomBits() {
  thread_local std::mt19937_64 generator;
  thread_local pid_t process = 0;
  if (process != getpid()) {
    process = getpid();
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    generator.seed(seed);
  }
  return generator();
}

}  // namespace tfra_compat::redis
