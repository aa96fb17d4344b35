// Keeps rows that Redis has taken back out of checkpoints, and keeps jobs from resuming on them.
//
// There are three witnesses. A Session has its history.h. A Session that finds a write of its own
// lost says so in the head, for the jobs that never saw that write. And a checkpoint holds the
// position of the table, for when no Session has outlived the loss.

#include <algorithm>
#include <sstream>

#include "kernels/redis/redis_table.h"

namespace tfra_compat::redis {
namespace {

// As text, its parts are separated by spaces. None has one. The versions of the roots come in
// order, and the others as `page=version`.
struct TablePosition {
  explicit TablePosition(const std::string& text) {
    std::istringstream words(text);
    words >> head >> table >> loaded >> generation;
    for (std::string word; words >> word;) {
      const size_t sign = word.find('=');
      if (sign == word.npos) {
        versions.emplace(versions.size(), word);
      } else if (const int page = NumberIn(word)) {
        versions.emplace(page, word.substr(sign + 1));
      }
    }
  }

  bool IsAheadOf(const Head::State& state, const Generation& live) const {
    if (head != live.name.head) return false;
    // Another job may have brought the table back from a checkpoint of its own.
    if (table != state.Get("table")) return state.restored().empty();
    if (generation != live.name.id) return loaded > state.loaded();
    History saved;
    for (const auto& [page, version] : versions) saved.Saw(page, version);
    return live.Compare(saved).lacks_any;
  }

  std::string head, table;
  int64_t loaded = 0;
  std::string generation;
  Generation::Versions versions;
};

}  // namespace

void RedisTable::CheckNotTakenBack(const Head::State& state, const Known& known) const {
  if (state.Get("table") != known.table_id || state.loaded() >= known.loaded) return;
  const GenerationName live{head_.key(), state.live()};
  if (mode_ != Mode::kRead) live.NoteLoss(*head_.client());
  live.FailLostWrites();
}

Generation::Versions RedisTable::CheckNothingLost(const Generation& live,
                                                  const Head::State& state) const {
  if (state.live().empty()) FailLost(head_);
  if (state.fields.count(live.name.LossField())) live.name.FailLostWrites();
  return live.CheckHistory();
}

void RedisTable::CheckResumable(const Generation& live, const Head::State& state,
                                const std::string& position) const {
  if (!TablePosition(position).IsAheadOf(state, live)) return;
  Fail(ErrorCode::kDataLoss, "the table ", head_.key(), " lacks updates that this checkpoint has: ",
       "Redis has lost them, or the table was started afresh. Nothing was changed. To load the ",
       "checkpoint's rows, restore once with mode=replace in the URL, or clear() the table first");
}

std::string RedisTable::PositionOf(const Generation& generation, bool is_draft) const {
  if (is_draft) return generation.CheckHistory(), "";
  const Known before = known();
  const Head::State state = head_.Read();
  CheckNotTakenBack(state, before);
  const Generation::Versions versions = CheckNothingLost(generation, state);
  if (state.live() != generation.name.id) throw Stale::kGone;
  std::string position = head_.key() + " " + state.Get("table") + " " +
                         std::to_string(state.loaded()) + " " + generation.name.id;
  const int roots = generation.name.roots();
  for (const auto& [page, version] : versions) {
    position += " " + (page < roots ? "" : std::to_string(page) + "=") + version;
  }
  return position + " " + Ownership::JobWord(state.Get("job"));
}

}  // namespace tfra_compat::redis
