#include "kernels/redis/ownership.h"

#include <algorithm>
#include <vector>

namespace tfra_compat::redis {
namespace {

constexpr char kHeir[] = "heir:", kSeen[] = "seen:", kFormer[] = "former:", kJobWord[] = "job=";
constexpr const char* kSaved = Head::kSaved;
// Every reader fetches the head whole. Older folders are refused as those of another model.
constexpr int64_t kFormerHomes = 100;

}  // namespace

Ownership::Ownership(const Head::State& state, const std::string& session, const Provenance& draft)
    : state_(state), session_(session), draft_(draft), right_(Judge()) {}

bool Ownership::IsHome(const std::string& folder) const {
  // Many models warm-start from one folder, so that counts only until the first save.
  if (state_.Listed(kSaved).empty()) return !folder.empty() && state_.Get("origin") == folder;
  return state_.fields.count(kSaved + folder);
}

std::string Ownership::Source() const {
  for (const std::string& folder :
       {draft_.restored_from, state_.Get(kHeir + draft_.restored_from)}) {
    if (IsHome(folder)) return folder;
  }
  return "";
}

Ownership::Right Ownership::Judge() const {
  if (state_.live().empty()) return Right::kNone;
  if (state_.Get("owner") == session_) return Right::kResumes;
  if (IsCopy(state_) && state_.Get("copy_of") == draft_.job) return Right::kResumes;
  const std::string &from = draft_.restored_from, &to = draft_.saved_to;
  if (from.empty()) return Right::kNone;
  if (IsHome(from) && (to.empty() || IsHome(to))) return Right::kResumes;
  // The job that has it runs again from its start.
  if (state_.Get("origin") == from && IsHome(to)) return Right::kResumes;
  if (!Source().empty()) return Right::kInherits;
  return state_.fields.count(kFormer + from) ? Right::kOutdated : Right::kNone;
}

std::string Ownership::job() const {
  // The copies of the other ranks may have outlived the table.
  if (state_.live().empty() && !draft_.job.empty()) return draft_.job;
  return MayReplace() && !state_.Get("job").empty() ? state_.Get("job") : session_;
}

std::string Ownership::seen() const {
  return state_.Get(kSeen + (draft_.saved_to.empty() ? draft_.restored_from : draft_.saved_to));
}

Head::Fields Ownership::AsHeir(const std::string& seen) const {
  // The rows in an heir's folder are no newer than its warm start.
  const std::string& from = draft_.restored_from;
  return {{kHeir + draft_.saved_to, Source()},
          {kSeen + draft_.saved_to, IsHome(from) ? seen : state_.Get(kSeen + from)}};
}

Head::Fields Ownership::AsOwner() const {
  Head::Fields edits = {{"owner", session_}, {"job", job()}};
  std::string home = draft_.saved_to;
  if (right_ == Right::kInherits) {
    MoveHome(edits);
    if (home.empty()) home = draft_.restored_from;
    edits["origin"] = home == draft_.restored_from ? Source() : draft_.restored_from;
  } else if (right_ != Right::kResumes || draft_.is_broadcast) {
    for (const char* kind : {kSaved, kHeir, kSeen, kFormer}) {
      for (const std::string& folder : state_.Listed(kind)) edits[kind + folder] = "";
    }
    edits["origin"] = draft_.restored_from;
    edits["copy_of"] = draft_.is_broadcast ? draft_.job : "";
  }
  if (!home.empty()) edits[kSaved + home] = "1", edits[kFormer + home] = "";
  return edits;
}

// A former home counts the moves since it was left.
void Ownership::MoveHome(Head::Fields& edits) const {
  for (const std::string& folder : state_.Listed(kFormer)) {
    const int64_t moves = NumberIn(state_.Get(kFormer + folder));
    edits[kFormer + folder] = moves < kFormerHomes ? std::to_string(moves + 1) : "";
  }
  edits[kFormer + Source()] = "1";
  for (const std::string& folder : state_.Listed(kSeen)) edits[kSeen + folder] = "";
  for (const char* kind : {kSaved, kHeir}) {
    for (const std::string& folder : state_.Listed(kind)) {
      edits[kind + folder] = "", edits[kFormer + folder] = "1";
    }
  }
}

bool Ownership::IsCopy(const Head::State& state) { return state.fields.count("copy_of"); }

std::string Ownership::JobWord(const std::string& job) { return kJobWord + job; }

std::string Ownership::JobIn(const std::string& position) {
  const std::string last = position.substr(position.rfind(' ') + 1);
  return last.rfind(kJobWord, 0) == 0 ? last.substr(sizeof(kJobWord) - 1) : "";
}

}  // namespace tfra_compat::redis
