#include "kernels/redis/page.h"

#include <charconv>
#include <cstdlib>
#include <cstring>

namespace tfra_compat::redis {

size_t MostPageBytes() {
  const char* for_tests = std::getenv("TFRA_COMPAT_TEST_PAGE_BYTES");
  const int64_t bytes = for_tests ? NumberIn(for_tests) : 0;
  return bytes > 0 ? bytes : 128 << 20;
}

int64_t NumberIn(std::string_view text) {
  int64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

Branches::Branches(std::string_view field) {
  if (field.empty()) return;
  if (field.size() >= sizeof(first)) std::memcpy(&first, field.data(), sizeof(first));
  if (first < 1 || first > 1 << 26) Fail(ErrorCode::kDataLoss, "a page of it is damaged in Redis");
  clocks = field.substr(sizeof(first));
}

Command PageFields::Ask(std::string key) {
  Command command("HMGET", std::move(key));
  command.Add("version").Add("full_version").Add("clocks").Add("rows").Add("below");
  return command;
}

PageFields::PageFields(const Reply& reply)
    : version(reply.Text(reply.IsNil(2) ? 1 : 2)),
      clocks(reply.Text(3)),
      rows(NumberIn(reply.Text(4))),
      branches(reply.Text(5)) {
  if (IsGone(reply)) throw Stale::kGone;
}

}  // namespace tfra_compat::redis
