// Makes a draft the live table, if ownership.h allows it. The design is in redis_table.h.

#include <sstream>

#include "kernels/redis/redis_table.h"

namespace tfra_compat::redis {

using Right = Ownership::Right;

constexpr char kNoDigest[] = "-";

Ownership RedisTable::OwnershipOf(const Head::State& state) const {
  return {state, head_.session(), draft_->provenance};
}

Head::State RedisTable::DecidingHead(const Head::State& state) const {
  // Sessions and jobs have another id in each partition.
  if (spec_.shard == 0 || state.Get("owner") == head_.session() || Ownership::IsCopy(state)) {
    return state;
  }
  const Head::State first = Head(head_.client(), head_.table(), 0).Read();
  return first.live().empty() ? state : first;
}

// Not through OpenLive: an heir may have other partitions, or more declared rows.
std::string RedisTable::DigestOf(const Head& head, const Head::State& state) const {
  if (state.live().empty()) return kNoDigest;
  const Generation live(head.client(), {head.key(), state.live()}, spec_);
  try {
    std::string versions;
    for (const auto& page : live.Compare(*live.history).versions) versions += page.second + " ";
    return std::to_string(std::hash<std::string>()(versions));
  } catch (Stale) {
    return kNoDigest;
  }
}

std::string RedisTable::LiveDigests(const Head::State& first) const {
  std::string digests;
  for (int shard = 0; shard < NumberIn(first.Get("shards")); ++shard) {
    const Head head(head_.client(), head_.table(), shard);
    digests += DigestOf(head, head.Read()) + " ";
  }
  return digests;
}

// Partitions that are gone, or that have passed to this job already, do not count.
bool RedisTable::WasWrittenSince(const std::string& digests) const {
  std::istringstream words(digests);
  int shard = 0;
  for (std::string before; words >> before; ++shard) {
    const Head head(head_.client(), head_.table(), shard);
    const Head::State state = head.Read();
    if (OwnershipOf(state).right() == Right::kResumes) continue;
    const std::string now = DigestOf(head, state);
    if (now != kNoDigest && now != before) return true;
  }
  return false;
}

void RedisTable::CheckMayReplace(const Head::State& state) const {
  const Head::State deciding = DecidingHead(state);
  const Ownership ownership = OwnershipOf(deciding);
  const std::string& folder = draft_->provenance.restored_from;
  if (ownership.right() == Right::kNone) RefuseOthersTable();
  if (ownership.right() == Right::kOutdated) {
    Fail(ErrorCode::kFailedPrecondition, "the table ", head_.key(), " in Redis has passed from ",
         folder, " to a later job, whose training this one would discard. Nothing was changed. ",
         "Start from that job's checkpoints, or add to the URL: namespace=NAME for a table of ",
         "this job's own, or mode=replace to roll the table back");
  }
  // An experiment that starts from a running job's checkpoint is not its next day.
  if (ownership.right() == Right::kInherits && WasWrittenSince(ownership.seen())) {
    Fail(ErrorCode::kFailedPrecondition, "another job has written to the table ", head_.key(),
         " in Redis since this one started from ", folder, ". Nothing was changed. Once that ",
         "job has ended, warm-start again into an empty folder. Or add to the URL: ",
         "namespace=NAME for a table of this job's own, ",
         "mode=share to train the same rows, or mode=replace to take them over");
  }
}

void RedisTable::Publish(bool only_if_absent) {
  Head::Lock lock(head_);
  const Head::State state = head_.Read();
  const bool is_absent = state.live().empty();
  if (only_if_absent && !is_absent) return;
  if (!is_absent && mode_ != Mode::kReplace) CheckMayReplace(state);

  Head::Fields edits = OwnershipOf(state).AsOwner();
  if (!draft_->provenance.restored_from.empty()) {
    edits[Head::kRestored] = draft_->generation->name.id;
  }
  draft_->was_offered = true;
  MakeLive(lock, draft_->generation, std::move(edits));
  draft_.reset();
}

void RedisTable::MakeLive(Head::Lock& lock, const GenerationRef& generation, Head::Fields edits) {
  FailingIfLost(head_, [&] { lock.Publish(*generation, std::move(edits)); });
  const Head::State state = head_.Read();
  Adopt(generation, state);
  // A load that Redis has lost may have had a later time, by another machine's clock.
  const std::lock_guard guard(mutex_);
  known_.loaded = state.loaded();
}

void RedisTable::WillSaveTo(const std::string& folder) {
  if (mode_ == Mode::kRead) return;
  std::unique_lock structure(structure_);
  if (!draft_) {
    structure.unlock();
    if (!folder.empty() && head_.Read().Get("owner") == head_.session()) head_.NoteSavedTo(folder);
    return;
  }
  if (draft_->is_ambiguous) RefuseOthersTable();
  if (draft_->provenance.saved_to.empty()) draft_->provenance.saved_to = folder;
  const Head::State state = head_.Read();
  if (state.live().empty()) return Publish(true);
  const Ownership ownership = OwnershipOf(state);
  if (folder.empty() && OwnershipOf(DecidingHead(state)).right() == Right::kNone) {
    Fail(ErrorCode::kFailedPrecondition, "an export would serve the table ", head_.key(),
         " in Redis, but this Session's rows did not come from that table's checkpoints. Add to "
         "the URL: namespace=NAME for a different model, or mode=read to export it anyway");
  }
  if (!folder.empty() && ownership.right() == Right::kInherits) {
    Head::Lock(head_).Edit(ownership.AsHeir(draft_->seen));
  }
}

void RedisTable::RefuseOthersTable() const {
  Fail(ErrorCode::kFailedPrecondition, "Redis already has the table ", head_.key(),
       ", and this job did not resume from its checkpoints. Nothing was changed. Add to the URL: ",
       "namespace=NAME for a different model or for each rank of a job, mode=read to read those ",
       "rows, mode=share to train them too, or mode=replace to discard them, as after ",
       "a warm start that remaps the table or leaves it out");
}

}  // namespace tfra_compat::redis
