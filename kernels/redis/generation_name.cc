#include "kernels/redis/generation_name.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "kernels/redis/page.h"
#include "kernels/redis/scripts.h"

namespace tfra_compat::redis {
namespace {

Command Unlink(std::string key) { return Command("UNLINK", std::move(key)); }

// Without the count, as when Redis has lost that key. Few numbers are ever left unused.
int SearchEndOfPages(const GenerationName& name, Client& client) {
  constexpr int kLongestGap = 64 * kBranches;
  for (int end = name.roots();; end += kLongestGap) {
    const std::vector<Reply> found = client.Read(
        name.ForPages(end, end + kLongestGap, [](auto key) { return Command("EXISTS", key); }));
    if (std::none_of(found.begin(), found.end(), [](auto& at) { return at.Number(); })) return end;
  }
}

// Every page that was ever made has a lower number.
int EndOfPages(const GenerationName& name, Client& client) {
  const Reply reply = client.Read(Command("HMGET", name.Key()).Add("pages"));
  if (reply.IsNil(1)) return SearchEndOfPages(name, client);
  return std::max<int64_t>(name.roots(), NumberIn(reply.Text(1)));
}

}  // namespace

std::string RandomId() {
  char digits[17];
  std::snprintf(digits, sizeof(digits), "%016llx", static_cast<unsigned long long>(RandomBits()));
  return digits;
}

GenerationName GenerationName::New(const Client& client, const std::string& head, int64_t buckets) {
  // A batch costs a command per page, so only a cluster, which spreads them, always has many.
  const int64_t least = client.url().topology == Topology::kCluster ? 32 : 4;
  return {head, RandomId() + "x" + std::to_string(std::clamp<int64_t>(buckets, least, 1 << 12))};
}

int GenerationName::buckets() const {
  const int64_t buckets = NumberIn(id.substr(id.find('x') + 1));
  if (buckets < 1 || buckets > 1 << 14) Fail(ErrorCode::kDataLoss, head, " is damaged in Redis");
  return buckets;
}

std::vector<Command> GenerationName::ForPages(int first, int end, const MakeCommand& make) const {
  std::vector<Command> commands;
  for (int page = first; page < end; ++page) commands.push_back(make(PageKey(page)));
  return commands;
}

void GenerationName::Delete(Client& client) const {
  // Writers may add pages until all those above them are gone.
  for (int first = 0, end = roots(); first < end;
       first = std::exchange(end, EndOfPages(*this, client))) {
    client.Write(ForPages(first, end, Unlink));
  }
  client.Write(Unlink(Key()));
}

bool GenerationName::TryToDelete(Client& client) const noexcept {
  return TryOnEveryPage(client, Unlink) && client.Try([&] { return std::vector{Unlink(Key())}; });
}

bool GenerationName::TryOnEveryPage(Client& client, const MakeCommand& make) const noexcept {
  // The roots first, because a Redis that is down would keep EndOfPages waiting.
  return client.Try([&] { return ForPages(0, roots(), make); }) &&
         client.Try([&] { return ForPages(roots(), EndOfPages(*this, client), make); });
}

void GenerationName::RaiseFormat(Client& client) const {
  client.Write(Command(scripts::kRaiseFormat, head).Add(id));
}

void GenerationName::NoteLoss(Client& client) const noexcept {
  client.Try(
      [&] { return std::vector{Command(scripts::kSetIfPresent, head).Add(LossField()).Add(1)}; });
}

void GenerationName::FailLostWrites() const {
  Fail(
      ErrorCode::kDataLoss, "Redis has lost updates that it had confirmed, in a failover or a ",
      "restart. Restore a checkpoint. Where a restore leaves the live rows alone, do it once with ",
      "mode=replace in the URL, or clear() the table first. To keep the rows as they are instead, ",
      "stop the jobs and send Redis `HDEL ", head, " ", LossField(),
      "`. replicas= in the URL guards against failovers");
}

}  // namespace tfra_compat::redis
