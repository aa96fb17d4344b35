#include "kernels/redis/growth.h"

#include "kernels/redis/page_writer.h"
#include "kernels/redis/scripts.h"

namespace tfra_compat::redis {
namespace {

// Returns whether the page then has the branches from `first` on. With `proposes`, a page that has
// none takes them.
bool HasBranches(const Generation& generation, int page, int first, bool proposes) {
  PageWriter writer(generation);
  Command& command = writer.Begin(scripts::kBranch, page);
  if (proposes) command.Add(first);
  bool has = false;
  writer.Send(
      [&](int, std::string_view answer) { has = Branches(answer.substr(1)).first == first; });
  if (has) generation.history->ConfirmBranches(first);
  return has;
}

}  // namespace

void GiveBranches(const Generation& generation, int page) {
  Client& client = generation.client();
  const GenerationName& name = generation.name;
  name.RaiseFormat(client);
  const Reply end =
      client.Write(Command(scripts::kTakePages, name.Key()).Add(name.roots()).Add(kBranches));
  if (end.IsNil()) throw Stale::kGone;
  const int first = end.Number() - kBranches;
  const std::string version = "new" + RandomId();
  const std::vector<Reply> made = client.Write(name.ForPages(first, end.Number(), [&](auto key) {
    return Command(scripts::kMakePage, key).Add(version);
  }));
  // A number is taken already if Redis has lost a write to the count.
  std::vector<Command> undo;
  for (int branch = 0; branch < kBranches; ++branch) {
    if (!made[branch].IsNil()) undo.emplace_back("UNLINK", name.PageKey(first + branch));
  }
  try {
    if (undo.size() == kBranches && HasBranches(generation, page, first, true)) return;
  } catch (const Stale stale) {
    if (stale == Stale::kGone) client.Write(undo);
    throw;
  }
  client.Write(undo);
}

bool ConfirmPathTo(const Generation& generation, const Snapshot::PageState& page) {
  for (const Snapshot::PageState* above = page.above; above; above = above->above) {
    const int first = above->branches.first;
    if (generation.history->HasConfirmedBranches(first)) continue;
    if (!HasBranches(generation, above->page, first, false)) return false;
  }
  return true;
}

}  // namespace tfra_compat::redis
