// A page is one hash of rows, with all that guards them. No page grows beyond MostPageBytes,
// because Redis cannot move a key of 512 MB to another node.
//
// A page that has reached that size becomes *full*, for good. It keeps its rows, takes no new one,
// and names kBranches further pages, among which a hash of the key chooses. Those may become full
// in turn. So a key has one path from a root page down, and its row is in at most one page of it: a
// row is added only at the end, after each full page has said that it lacks the key, which then
// stays true. Rows never move. Growing therefore holds nobody up, and leaves nothing half done.
//
// A full page also moves its version to another field. Format 1 has no branches, and its readers
// then find the page gone, where they would otherwise take the keys below it for new ones.

#ifndef KERNELS_REDIS_PAGE_H_
#define KERNELS_REDIS_PAGE_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "kernels/redis/command.h"

namespace tfra_compat::redis {

// A generation is not as this process knew it. Its head says what to do.
enum class Stale { kGone, kFrozen, kHasMoreColumns };

constexpr int kBranches = 16;

// Tests lower it with the variable TFRA_COMPAT_TEST_PAGE_BYTES. Jobs need not agree on it.
size_t MostPageBytes();

// Which branch `value` takes below a page that is `depth` below a root. It is part of the format.
inline int BranchOf(uint64_t value, int depth) {
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9u;
  value = (value ^ value >> 27) * 0x94D049BB133111EBu;
  return ((value ^ value >> 31) >> depth % 16 * 4) % kBranches;
}

// 0 for an empty text.
int64_t NumberIn(std::string_view text);

// The field `below` of a page, which only a full one has.
struct Branches {
  explicit Branches(std::string_view field = {});
  explicit operator bool() const { return first != 0; }

  int first = 0;            // Their numbers follow each other.
  std::string_view clocks;  // The page's own, when it became full.
};

// What every read of a page asks first.
struct PageFields {
  // Where the reply has the first field that was added to the command.
  static constexpr size_t kEnd = 6;

  static Command Ask(std::string key);
  static bool IsGone(const Reply& reply) { return reply.IsNil(1) && reply.IsNil(2); }
  // Throws Stale.
  explicit PageFields(const Reply& reply);

  std::string_view version, clocks;
  int64_t rows;
  Branches branches;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_PAGE_H_
