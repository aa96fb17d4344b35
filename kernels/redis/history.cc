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
  return pages_[page].last_own;
}

std::vector<PageWrite> History::All(int page) const {
  const std::lock_guard lock(mutex_);
  std::vector<PageWrite> writes;
  for (const auto& [writer, write] : pages_[page].by_writer) writes.push_back(write);
  return writes;
}

}  // namespace tfra_compat::redis
