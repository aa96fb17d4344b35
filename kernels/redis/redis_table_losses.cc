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

// As text, its parts are separated by spaces. None has one.
struct TablePosition {
  explicit TablePosition(const std::string& text) {
    std::istringstream words(text);
    words >> head >> table >> loaded >> generation;
    for (std::string version; words >> version;) versions.push_back(version);
  }

  bool IsAheadOf(const Head::State& state, const Generation& live) const {
    if (head != live.name.head) return false;
    // Another job may have brought the table back from a checkpoint of its own.
    if (table != state.Get("table")) return state.restored().empty();
    if (generation != live.name.id) return loaded > state.loaded();
    History saved(live.name.pages());
    for (int page = 0; page < std::min<int>(versions.size(), live.name.pages()); ++page) {
      saved.Saw(page, versions[page]);
    }
    return live.Compare(saved).lacks_any;
  }

  std::string head, table;
  int64_t loaded = 0;
  std::string generation;
  std::vector<std::string> versions;  // By page.
};

}  // namespace

void RedisTable::CheckNotTakenBack(const Head::State& state, const Known& known) const {
  if (state.Get("table") != known.table_id || state.loaded() >= known.loaded) return;
  const GenerationName live{head_.key(), state.live()};
  if (mode_ != Mode::kRead) live.NoteLoss(*head_.client());
  live.FailLostWrites();
}

std::vector<std::string> RedisTable::CheckNothingLost(const Generation& live,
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
  const std::vector<std::string> versions = CheckNothingLost(generation, state);
  if (state.live() != generation.name.id) throw Stale::kGone;
  std::string position = head_.key() + " " + state.Get("table") + " " +
                         std::to_string(state.loaded()) + " " + generation.name.id;
  for (const std::string& version : versions) position += " " + version;
  return position + " " + Ownership::JobWord(state.Get("job"));
}

}  // namespace tfra_compat::redis
