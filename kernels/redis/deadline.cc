#include "kernels/redis/deadline.h"

#include <algorithm>
#include <utility>

namespace tfra_compat::redis {

Milliseconds Deadline::Left() const {
  return std::max(std::chrono::ceil<Milliseconds>(end_ - Clock::now()), Milliseconds(1));
}

Milliseconds Deadline::Quarter() const { return std::min(Left(), timeout_ / 4 + Milliseconds(1)); }

std::unique_ptr<Connection> Deadline::Borrow(const Address& address) {
  auto replacement = replacements_.extract(address);
  if (!replacement) return servers_.Borrow(address, PatienceWith(address, false));
  replacement.mapped()->set_patience(PatienceWith(address, true));
  return std::move(replacement.mapped());
}

Patience Deadline::PatienceWith(const Address& address, bool has_just_answered) {
  const auto extend = [this, address, has_just_answered]() -> std::optional<Clock::time_point> {
    const Clock::time_point next = Clock::now() + Quarter();
    if (HasPassed() || !IsWorthWaitingFor(address, has_just_answered)) return std::nullopt;
    return next;
  };
  return {Quarter(), extend};
}

bool Deadline::IsWorthWaitingFor(const Address& address, bool has_just_answered) {
  servers_.NoteFailure(address, /*was_silent=*/true);
  try {
    const std::shared_ptr<const Servers::Map> map = servers_.CurrentMap(Quarter());
    const auto names_it = [&](const auto& range) { return range.second == address; };
    if (std::none_of(map->begin(), map->end(), names_it)) return false;
    // Some servers and proxies answer other clients during a long command.
    if (has_just_answered) return true;
    std::unique_ptr<Connection> replacement = servers_.Connect(address, {Quarter()});
    replacement->Ask(Command("PING"));  // To be refused is an answer too.
    replacements_[address] = std::move(replacement);
  } catch (const Interruption&) {
    return true;
  } catch (const TableError&) {
    return true;  // A new password, say, does not harm the connections that there are.
  }
  // A long command starts again, and so needs the whole timeout.
  if (!std::exchange(has_reconnected_, true)) Renew();
  return false;
}

}  // namespace tfra_compat::redis
