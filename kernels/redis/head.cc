#include "kernels/redis/head.h"

#include <algorithm>
#include <vector>

#include "kernels/redis/scripts.h"

namespace tfra_compat::redis {
namespace {

constexpr char kFormat[] = "2";  // Format 1 is the same with no full page and no policy.
constexpr std::string_view kDraft = "draft:";

std::string Field(std::string_view kind, const std::string& name) {
  return std::string(kind) + name;
}

int64_t MillisecondsNow() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<Milliseconds>(now).count();
}

int64_t SecondsNow() { return MillisecondsNow() / 1000; }

std::vector<std::string> Leftovers(const Head::State& state) {
  std::vector<std::string> ids;
  for (const std::string& id : state.Listed(kDraft)) {
    const std::chrono::seconds idle(SecondsNow() - NumberIn(state.Get(Field(kDraft, id))));
    if (idle > Head::kDraftLife) ids.push_back(id);
  }
  return ids;
}

}  // namespace

std::string Head::State::Get(const std::string& field) const {
  const auto found = fields.find(field);
  return found == fields.end() ? "" : found->second;
}

int64_t Head::State::loaded() const { return NumberIn(Get("loaded")); }

std::vector<std::string> Head::State::Listed(std::string_view kind) const {
  std::vector<std::string> names;
  for (const auto& [field, value] : fields) {
    if (field.rfind(kind, 0) == 0) names.push_back(field.substr(kind.size()));
  }
  return names;
}

Head::Head(std::shared_ptr<Client> client, const std::string& table, int shard)
    : client_(std::move(client)),
      table_(table),
      shard_(shard),
      key_("tfra_compat:" + Escape(client_->url().name_space) + ":" + Escape(table) + ":" +
           std::to_string(shard)) {}

Head::State Head::Read() const {
  State state{client_->Read(Command("HGETALL", key_)).Fields()};
  if (!state.live().empty() && state.Get("format") != kFormat && state.Get("format") != "1") {
    Fail(ErrorCode::kFailedPrecondition, "Redis has it in format ", state.Get("format"),
         ", which needs a newer tfra_compat");
  }
  return state;
}

Head::State Head::ReadWhenWhole() const {
  const Clock::time_point deadline = Clock::now() + client_->url().timeout;
  for (Backoff backoff;; backoff.Wait()) {
    if (State state = Read(); !state.IsHalfRestored()) return state;
    if (Clock::now() < deadline) continue;
    Fail(ErrorCode::kDataLoss, "it holds only part of a checkpoint: a job was stopped while it ",
         "restored it. Restore once with mode=replace in the URL, or clear() the table first");
  }
}

void Head::ShareHistory(Generation& generation) const {
  const std::lock_guard lock(mutex_);
  for (auto at = histories_.begin(); at != histories_.end();) {
    at = at->second.expired() ? histories_.erase(at) : std::next(at);
  }
  std::weak_ptr<History>& shared = histories_[generation.name.id];
  if (auto known = shared.lock()) generation.history = std::move(known);
  shared = generation.history;
}

std::shared_ptr<Generation> Head::OpenLive(State& state, const ShardSpec& spec,
                                           bool any_partitions) const {
  while (!state.live().empty()) {
    try {
      auto live = Generation::Open(client_, {key_, state.live()}, spec, any_partitions);
      ShareHistory(*live);
      return live;
    } catch (Stale) {
      const std::string gone = state.live();
      state = Read();
      if (state.live() == gone) FailLost(*this);
    }
  }
  return nullptr;
}

void Head::NoteSavedTo(const std::string& folder) const {
  client_->Write(Command(scripts::kNote, key_).Add(Field(kSaved, folder)).Add(1).Add(session_));
}

void Head::TouchDraft(const std::string& id) const {
  client_->Write(Command(scripts::kNote, key_).Add(Field(kDraft, id)).Add(SecondsNow()));
}

void Head::DiscardDraft(const std::string& id) const noexcept {
  if (GenerationName{key_, id}.TryToDelete(*client_)) {
    client_->Try([&] { return std::vector{Command("HDEL", key_).Add(Field(kDraft, id))}; });
  }
}

void Head::CollectLeftovers() const {
  if (!Leftovers(Read()).empty()) Lock(*this).Collect();
}

// Nothing else would ever read or replace the shards that a table with fewer partitions leaves.
void Head::DeleteShardsFrom(int first, int end) const {
  for (int shard = first; shard < end; ++shard) {
    const Head extra(client_, table_, shard);
    Lock lock(extra);
    if (const std::string live = extra.Read().live(); !live.empty()) {
      lock.Edit({{"live", ""}, {Field(kDraft, live), "0"}});
      lock.Collect();
    }
  }
}

Head::Lock::Lock(const Head& head) : head_(head) {
  for (Backoff backoff; !Take();) backoff.Wait();
}

Head::Lock::~Lock() {
  head_.client_->Try([&] {
    Command release = Command(scripts::kEditLocked, head_.key_).Add(token_);
    for (const char* field : {"lock", "lock_token", "lock_ends"}) release.Add(field).Add("");
    return std::vector{release};
  });
}

bool Head::Lock::Take() {
  taken_ = Clock::now();
  const int64_t lease = head_.client_->url().timeout.count();
  return head_.client_
      ->Write(Command(scripts::kLock, head_.key_).Add(head_.session_).Add(token_).Add(lease))
      .Number();
}

void Head::Lock::Confirm() {
  Edit({});
  Take();
}

void Head::Lock::KeepAlive() {
  if (Clock::now() > taken_ + head_.client_->url().timeout / 4) Confirm();
}

void Head::Lock::Edit(const Fields& edits) {
  Command command = Command(scripts::kEditLocked, head_.key_).Add(token_);
  for (const auto& [field, value] : edits) command.Add(field).Add(value);
  if (head_.client_->Write(command).Number()) return;
  Fail(ErrorCode::kUnreachable,
       "while it was being loaded, Redis lost it or another job loaded it");
}

void Head::Lock::Publish(const Generation& draft, Fields edits) {
  const State state = head_.Read();
  // After a timeout, an earlier attempt may have succeeded.
  if (state.live() != draft.name.id) {
    draft.CheckHistory();
    const int shards = draft.spec.geometry.shards();
    edits.insert({{"format", kFormat},
                  {"live", draft.name.id},
                  // A time, because a count would go back with Redis, and repeat itself.
                  {"loaded", std::to_string(std::max(state.loaded() + 1, MillisecondsNow()))},
                  {"shards", std::to_string(shards)},
                  {Field(kDraft, draft.name.id), ""}});
    if (state.live().empty()) {
      edits["table"] = RandomId();
      edits.insert({kRestored, ""});
    } else {
      edits[Field(kDraft, state.live())] = "0";
    }
    for (const std::string& id : state.Listed(GenerationName::kLoss)) {
      edits[Field(GenerationName::kLoss, id)] = "";
    }
    edits.insert({kHalfRestored, ""});
    Edit(edits);
    if (head_.shard_ == 0) head_.DeleteShardsFrom(shards, std::atoi(state.Get("shards").c_str()));
  }
  Collect();
}

void Head::Lock::Collect() {
  const State state = head_.Read();
  for (const std::string& id : Leftovers(state)) {
    if (id != state.live()) GenerationName{head_.key_, id}.Delete(*head_.client_);
    head_.client_->Write(Command("HDEL", head_.key_).Add(Field(kDraft, id)));
  }
}

void FailLost(const Head& head) {
  Fail(ErrorCode::kDataLoss, "Redis at ", head.client()->url().servers,
       " no longer has the rows of ", head.key(),
       ": it came back empty, was flushed, or evicted them. Restore a checkpoint");
}

void FailAbsent(const Head& head) {
  Fail(ErrorCode::kNotFound, "Redis at ", head.client()->url().servers, " has no table ",
       head.key(),
       ". Check the database and namespace= in the URL, or start the job that trains it");
}

}  // namespace tfra_compat::redis
