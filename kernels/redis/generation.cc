#include "kernels/redis/generation.h"

#include <algorithm>
#include <utility>

#include "kernels/redis/scripts.h"

namespace tfra_compat::redis {
namespace {

static_assert(static_cast<int>(Eviction::kLru) == 1 && static_cast<int>(Eviction::kLfu) == 2,
              "These values are stored.");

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

// Slots that join later make the rows of a full page larger. So a page leaves room for two slots
// from the start, and may go on to twice its size before the table is rebuilt.
constexpr size_t kLeastColumnsPlanned = 3, kMostSwelling = 2;

}  // namespace

Generation::Generation(std::shared_ptr<Client> client, GenerationName name, const ShardSpec& spec)
    : name(std::move(name)),
      spec(spec),
      history(std::make_shared<History>()),
      client_(std::move(client)),
      rows_(spec.rows()),
      buckets_(this->name.buckets()) {}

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
  spec.policy = {1, NumberIn(fields["expire_after_steps"]), NumberIn(fields["max_rows"]),
                 static_cast<Eviction>(NumberIn(fields["evict"]))};

  const auto generation = std::make_shared<Generation>(std::move(client), std::move(name), spec);
  generation->base_rows = static_cast<BaseRows>(NumberIn(fields["legacy"]));
  for (size_t c = 0; c < kMaxColumns && fields.count(Numbered("name", c)); ++c) {
    generation->columns.push_back({fields[Numbered("name", c)],
                                   Pool(spec.type, std::move(fields[Numbered("pool", c)])),
                                   static_cast<Content>(NumberIn(fields[Numbered("content", c)]))});
  }
  return generation;
}

int64_t Generation::RowsPerPage(const ShardSpec& spec, size_t columns) {
  // At most: the key, the rest of the record, and their lengths.
  constexpr size_t kOtherBytes = 48;
  const size_t cell_bytes = spec.row_bytes() + sizeof(double);
  const size_t bytes = kOtherBytes + std::max(columns, kLeastColumnsPlanned) * cell_bytes;
  return std::max<size_t>(MostPageBytes() / bytes, 1);
}

bool Generation::HasRoomFor(size_t wanted) const {
  if (wanted <= kMostSwelling * kLeastColumnsPlanned) return true;
  const int64_t most = kMostSwelling * RowsPerPage(spec, wanted);
  const std::map<int, PageCount> pages = Census(0, name.roots());
  return std::all_of(pages.begin(), pages.end(), [&](auto& at) { return at.second.rows <= most; });
}

void Generation::CreatePages() const {
  std::vector<Command> commands = name.ForPages(
      0, name.roots(), [](auto key) { return Command("HSETNX", key).Add("version").Add("new"); });
  commands.emplace_back("HSETNX", name.Key()).Add("pages").Add(name.roots());
  client_->Write(commands);
}

void Generation::SaveLayout(size_t first_column) const {
  Command command(scripts::kSetFields, name.Key());
  command.Add("contract").Add(ContractOf(spec)).Add("legacy").Add(static_cast<int>(base_rows));
  command.Add("shards").Add(spec.geometry.shards());
  command.Add("strategy").Add(static_cast<int>(spec.geometry.strategy()));
  if (const Policy& policy = spec.policy; policy.RanksRows()) {
    command.Add("expire_after_steps").Add(policy.expire_after_steps);
    command.Add("max_rows").Add(policy.max_rows).Add("evict").Add(static_cast<int>(policy.evict));
  }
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

RowCache::Page& Generation::cached(int page) const {
  const std::lock_guard lock(mutex_);
  return cached_[page];
}

template <typename Ask, typename Visit>
void Generation::Walk(int first, int end, bool writes, Ask&& ask, Visit&& visit) const {
  struct Place {
    int page, root;
  };
  std::vector<Place> next;
  for (int root = first; root < end; ++root) next.push_back({root, root});
  while (!next.empty()) {
    const std::vector<Place> places = std::exchange(next, {});
    std::vector<Command> commands;
    for (const Place& place : places) commands.push_back(ask(place.page));
    const std::vector<Reply> replies = writes ? client_->Write(commands) : client_->Read(commands);
    for (size_t i = 0; i < places.size(); ++i) {
      const PageFields fields(replies[i]);
      visit(places[i].page, places[i].root, fields, replies[i]);
      for (int branch = 0; fields.branches && branch < kBranches; ++branch) {
        next.push_back({fields.branches.first + branch, places[i].root});
      }
    }
  }
}

std::map<int, Generation::PageCount> Generation::Census(int first, int end) const {
  std::map<int, PageCount> pages;
  Walk(
      first, end, false, [&](int page) { return PageFields::Ask(name.PageKey(page)); },
      [&](int page, int root, const PageFields& fields, const Reply&) {
        pages[page] = {root, std::string(fields.version), fields.rows};
      });
  return pages;
}

ShardStats Generation::Stats() const {
  size_t rows[3] = {};
  for (const auto& [page, count] : Census(0, name.roots()))
    rows[count.root / buckets_] += count.rows;
  ShardStats stats;
  stats.base_rows = base_rows == BaseRows::kData ? rows[0] : 0;
  stats.own_rows = rows[1] + rows[2];
  stats.undeclared_rows = rows[2];
  stats.bytes = (rows[0] + stats.own_rows) * (16 + columns.size() * spec.row_bytes());
  if (spec.policy.RanksRows()) stats.bytes += stats.own_rows * sizeof(Usage);
  return stats;
}

Generation::Comparison Generation::Compare(const History& expected) const {
  Comparison result;
  const auto note_lacking = [&](const PageWrite& write) {
    result.lacks_any = true;
    result.lacks_own |= write.is_own;
  };
  std::map<int, std::vector<PageWrite>> writes = expected.All();
  const auto ask = [&](int page) {
    Command command = PageFields::Ask(name.PageKey(page));
    for (const PageWrite& write : writes[page]) command.Add(write.writer);
    return command;
  };
  Walk(0, name.roots(), false, ask,
       [&](int page, int, const PageFields& fields, const Reply& reply) {
         result.versions[page] = fields.version;
         size_t at = PageFields::kEnd;
         for (const PageWrite& write : std::exchange(writes[page], {})) {
           if (!write.IsCoveredBy(reply.Text(at++))) note_lacking(write);
         }
       });
  // What is left was written to pages that can no longer be reached.
  for (const auto& [page, left] : writes) std::for_each(left.begin(), left.end(), note_lacking);
  return result;
}

Generation::Versions Generation::CheckHistory() const {
  Comparison found = Compare(*history);
  if (found.lacks_own || history->is_broken) FailLostOwnWrite();
  // This does not last: the other job may not have had its answer, and then sends the write again.
  if (found.lacks_any) name.FailLostWrites();
  for (const auto& [page, version] : found.versions) history->Saw(page, version);
  return std::move(found.versions);
}

std::string Generation::Freeze() const {
  const int64_t lease = client_->url().timeout.count();
  std::string versions;
  Walk(
      0, name.roots(), true,
      [&](int page) { return Command(scripts::kFreeze, name.PageKey(page)).Add(lease); },
      [&](int, int, const PageFields& fields, const Reply&) { versions += fields.version; });
  return versions;
}

void Generation::Thaw() const noexcept {
  name.TryOnEveryPage(*client_, [](auto key) { return Command("HDEL", key).Add("frozen"); });
}

std::unique_ptr<WriterState> Generation::BorrowWriter() const {
  const std::lock_guard lock(mutex_);
  if (idle_writers_.empty())
    return std::make_unique<WriterState>(WriterState{"writer" + RandomId()});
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
