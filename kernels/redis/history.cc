#include "kernels/redis/history.h"

#include <charconv>
#include <cstring>

namespace tfra_compat::redis {

std::string PageWrite::Version() const { return writer + ":" + std::to_string(number); }

bool PageWrite::IsCoveredBy(std::string_view receipt) const {
  double last = 0;
  if (receipt.size() > sizeof(last)) std::memcpy(&last, receipt.data(), sizeof(last));
  return last >= number;
}

void History::Wrote(int page, const PageWrite& write) {
  const std::lock_guard lock(mutex_);
  pages_[page].by_writer[write.writer] = pages_[page].last_own = write;
}

void History::Saw(int page, std::string_view version) {
  const size_t colon = version.find(':');
  if (colon == std::string_view::npos) return;
  PageWrite seen{std::string(version.substr(0, colon))};
  std::from_chars(version.data() + colon + 1, version.data() + version.size(), seen.number);
  const std::lock_guard lock(mutex_);
  PageWrite& known = pages_[page].by_writer[seen.writer];
  if (seen.number > known.number) known = std::move(seen);
}

PageWrite History::LastOwn(int page) const {
  const std::lock_guard lock(mutex_);
  const auto found = pages_.find(page);
  return found == pages_.end() ? PageWrite() : found->second.last_own;
}

std::map<int, std::vector<PageWrite>> History::All() const {
  const std::lock_guard lock(mutex_);
  std::map<int, std::vector<PageWrite>> writes;
  for (const auto& [number, page] : pages_) {
    for (const auto& [writer, write] : page.by_writer) writes[number].push_back(write);
  }
  return writes;
}

void History::ConfirmBranches(int first) {
  const std::lock_guard lock(mutex_);
  confirmed_branches_.insert(first);
}

bool History::HasConfirmedBranches(int first) const {
  const std::lock_guard lock(mutex_);
  return confirmed_branches_.count(first);
}

}  // namespace tfra_compat::redis
