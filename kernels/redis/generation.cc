#include "kernels/redis/generation.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "kernels/redis/scripts.h"

namespace tfra_compat::redis {
namespace {

std::string Numbered(const char* field, size_t column) { return field + std::to_string(column); }

// All that must agree between the users of a shard, but for its partitions.
std::string ContractOf(const ShardSpec& spec) {
  return std::string(NameOf(spec.type)) + " " + std::to_string(spec.geometry.declared_rows()) +
         " x " + std::to_string(spec.width) + (spec.wide ? " without hash buckets" : " by id");
}

std::string PartitionsOf(const Geometry& geometry) {
  if (geometry.shards() == 1) return "1 partition";
  return std::to_string(geometry.shards()) +
         (geometry.strategy() == Strategy::kMod ? " 'mod'" : " 'div'") + " partitions";
}

int64_t NumberIn(std::string_view text) { return std::atoll(std::string(text).c_str()); }

// A page's other fields are never eight bytes long.
void AppendKeys(const Reply& scan, std::vector<int64_t>& keys) {
  for (size_t i = 3; i < scan.values.size(); i += 2) {
    const std::string_view field = scan.Text(i);
    if (field.size() == sizeof(int64_t))
      std::memcpy(&keys.emplace_back(), field.data(), field.size());
  }
}

template <typename Make>
std::vector<Command> ForEachPage(const GenerationName& name, Make&& make) {
  std::vector<Command> commands;
  for (int page = 0; page < name.pages(); ++page) commands.push_back(make(name.PageKey(page)));
  return commands;
}

}  // namespace

std::string RandomId() {
  char digits[17];
  std::snprintf(digits, sizeof(digits), "%016llx", static_cast<unsigned long long>(RandomBits()));
  return digits;
}

GenerationName GenerationName::New(const Client& client, const std::string& head) {
  // A batch costs a command per page, so only a cluster, which spreads them, has many.
  return {head, RandomId() + (client.url().topology == Topology::kCluster ? "x32" : "x4")};
}

int GenerationName::buckets() const {
  const int64_t buckets = NumberIn(id.substr(id.find('x') + 1));
  if (buckets < 1 || buckets > 1 << 14) Fail(ErrorCode::kDataLoss, head, " is damaged in Redis");
  return buckets;
}

std::vector<Command> GenerationName::Deletion() const {
  auto commands = ForEachPage(*this, [](auto key) { return Command("UNLINK", key); });
  commands.emplace_back("UNLINK", Key());
  return commands;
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

Generation::Generation(std::shared_ptr<Client> client, GenerationName name, const ShardSpec& spec)
    : name(std::move(name)),
      spec(spec),
      history(std::make_shared<History>(this->name.pages())),
      client_(std::move(client)),
      rows_(spec.rows()),
      buckets_(this->name.buckets()),
      cached_(this->name.pages()) {}

std::shared_ptr<Generation> Generation::Open(std::shared_ptr<Client> client, GenerationName name,
                                             ShardSpec spec, bool any_partitions) {
  auto fields = client->Read(Command("HGETALL", name.Key())).Fields();
  if (fields.empty()) throw Stale::kGone;
  const auto refuse = [](const std::string& stored, const std::string& needed) {
    Fail(ErrorCode::kFailedPrecondition, "Redis has it as (", stored, "), but this graph needs (",
         needed, "). Jobs that share a table must declare it alike. Another model needs a ",
         "namespace= of its own in the URL");
  };
  if (fields["contract"] != ContractOf(spec)) refuse(fields["contract"], ContractOf(spec));
  const Geometry stored(spec.geometry.declared_rows(), NumberIn(fields["shards"]),
                        NumberIn(fields["strategy"]) ? Strategy::kDiv : Strategy::kMod);
  if (any_partitions) spec.geometry = stored;
  if (!stored.RoutesLike(spec.geometry)) refuse(PartitionsOf(stored), PartitionsOf(spec.geometry));

  const auto generation = std::make_shared<Generation>(std::move(client), std::move(name), spec);
  generation->base_rows = static_cast<BaseRows>(NumberIn(fields["legacy"]));
  for (size_t c = 0; c < kMaxColumns && fields.count(Numbered("name", c)); ++c) {
    generation->columns.push_back({fields[Numbered("name", c)],
                                   Pool(spec.type, std::move(fields[Numbered("pool", c)])),
                                   static_cast<Content>(NumberIn(fields[Numbered("content", c)]))});
  }
  return generation;
}

void Generation::CreatePages() const {
  client_->Write(
      ForEachPage(name, [](auto key) { return Command("HSETNX", key).Add("version").Add("new"); }));
}

void Generation::SaveLayout(size_t first_column) const {
  Command command(scripts::kSetFields, name.Key());
  command.Add("contract").Add(ContractOf(spec)).Add("legacy").Add(static_cast<int>(base_rows));
  command.Add("shards").Add(spec.geometry.shards());
  command.Add("strategy").Add(static_cast<int>(spec.geometry.strategy()));
  for (size_t c = first_column; c < columns.size(); ++c) {
    command.Add(Numbered("name", c)).Add(columns[c].name);
    command.Add(Numbered("pool", c)).Add(columns[c].pool.samples());
    command.Add(Numbered("content", c)).Add(static_cast<int>(columns[c].content));
  }
  client_->Write(command);
}

void Generation::MarkWritten(const std::vector<int>& written) const {
  uint64_t bits = 0;
  for (const int column : written) bits |= uint64_t{1} << column;
  if ((marked_ & bits) == bits) return;
  Command command(scripts::kSetIfPresent, name.Key());
  for (const int column : written) {
    command.Add(Numbered("content", column)).Add(static_cast<int>(Content::kData));
  }
  if (client_->Write(command).IsNil()) throw Stale::kGone;
  marked_ |= bits;
}

std::optional<int> Generation::ColumnNamed(const std::string& wanted) const {
  for (size_t c = 0; c < columns.size(); ++c) {
    if (columns[c].name == wanted) return c;
  }
  return std::nullopt;
}

ShardStats Generation::Stats() const {
  const std::vector<Reply> replies = client_->Read(
      ForEachPage(name, [](auto key) { return Command("HMGET", key).Add("version").Add("rows"); }));
  size_t rows[3] = {};
  for (size_t page = 0; page < replies.size(); ++page) {
    if (replies[page].IsNil(1)) throw Stale::kGone;
    rows[page / buckets_] += NumberIn(replies[page].Text(2));
  }
  ShardStats stats;
  stats.base_rows = base_rows == BaseRows::kData ? rows[0] : 0;
  stats.own_rows = rows[1] + rows[2];
  stats.undeclared_rows = rows[2];
  stats.bytes = (rows[0] + stats.own_rows) * (16 + columns.size() * spec.row_bytes());
  return stats;
}

std::vector<int64_t> Generation::KeysOf(int first, int end) const {
  constexpr int kMostRestarts = 100;
  struct Cursor {
    std::string position = "0";
    uint64_t server = 0;
    int restarts = 0;
  };
  const int64_t rows_per_reply = std::min<size_t>(1000, (1 << 20) / spec.row_bytes() + 1);
  std::vector<int64_t> keys;
  std::map<int, Cursor> cursors;
  std::vector<Command> checks;
  for (int page = first; page < end; ++page) {
    cursors[page] = {};
    checks.emplace_back("EXISTS", name.PageKey(page));
  }
  while (!cursors.empty()) {
    std::vector<Command> scans;
    for (const auto& [page, cursor] : cursors) {
      scans.emplace_back("HSCAN", name.PageKey(page)).Add(cursor.position);
      scans.back().Add("COUNT").Add(rows_per_reply);
    }
    auto at = cursors.begin();
    for (const Reply& reply : client_->Read(scans)) {
      AppendKeys(reply, keys);
      Cursor& cursor = at->second;
      // A position means nothing to another server, so after a move or a failover it starts again.
      const bool has_moved = cursor.position != "0" && cursor.server != reply.server;
      cursor = {std::string(has_moved ? "0" : reply.Text(1)), reply.server,
                cursor.restarts + has_moved};
      if (cursor.restarts > kMostRestarts) {
        Fail(ErrorCode::kUnreachable, "Redis was interrupted each time that the rows were listed");
      }
      at = cursor.position == "0" && !has_moved ? cursors.erase(at) : std::next(at);
    }
  }
  for (const Reply& exists : client_->Read(checks)) {
    if (!exists.Number()) throw Stale::kGone;
  }
  std::sort(keys.begin(), keys.end());
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  return keys;
}

Generation::Comparison Generation::Compare(const History& expected) const {
  std::vector<std::vector<PageWrite>> writes;
  std::vector<Command> commands;
  for (int page = 0; page < name.pages(); ++page) {
    Command& command = commands.emplace_back("HMGET", name.PageKey(page)).Add("version");
    for (const PageWrite& write : writes.emplace_back(expected.All(page)))
      command.Add(write.writer);
  }
  Comparison result;
  const std::vector<Reply> replies = client_->Read(commands);
  for (size_t page = 0; page < replies.size(); ++page) {
    if (replies[page].IsNil(1)) throw Stale::kGone;
    result.versions.emplace_back(replies[page].Text(1));
    for (size_t i = 0; i < writes[page].size(); ++i) {
      if (writes[page][i].IsCoveredBy(replies[page].Text(2 + i))) continue;
      result.lacks_any = true;
      result.lacks_own |= writes[page][i].is_own;
    }
  }
  return result;
}

std::vector<std::string> Generation::CheckHistory() const {
  Comparison found = Compare(*history);
  if (found.lacks_own || history->is_broken) FailLostOwnWrite();
  // This does not last: the other job may not have had its answer, and then sends the write again.
  if (found.lacks_any) name.FailLostWrites();
  for (int page = 0; page < name.pages(); ++page) history->Saw(page, found.versions[page]);
  return std::move(found.versions);
}

std::string Generation::Freeze() const {
  const int64_t lease = client_->url().timeout.count();
  std::string versions;
  for (const Reply& reply : client_->Write(ForEachPage(
           name, [&](auto key) { return Command(scripts::kFreeze, key).Add(lease); }))) {
    if (reply.IsNil()) throw Stale::kGone;
    versions += reply.Text();
  }
  return versions;
}

void Generation::Thaw() const noexcept {
  const auto thaw = [](auto key) { return Command("HDEL", key).Add("frozen"); };
  client_->Try([&] { return ForEachPage(name, thaw); });
}

std::unique_ptr<WriterState> Generation::BorrowWriter() const {
  const std::lock_guard lock(mutex_);
  if (idle_writers_.empty()) {
    return std::make_unique<WriterState>(
        WriterState{"writer" + RandomId(), 0, std::vector<int64_t>(name.pages())});
  }
  std::unique_ptr<WriterState> writer = std::move(idle_writers_.back());
  idle_writers_.pop_back();
  return writer;
}

void Generation::GiveBack(std::unique_ptr<WriterState> writer) const {
  const std::lock_guard lock(mutex_);
  idle_writers_.push_back(std::move(writer));
}

void Generation::FailLostOwnWrite() const {
  history->is_broken = true;
  name.NoteLoss(*client_);
  name.FailLostWrites();
}

}  // namespace tfra_compat::redis
