// Finds own rows that a policy may remove, and removes those that nobody has written since.

#ifndef KERNELS_REDIS_CANDIDATES_H_
#define KERNELS_REDIS_CANDIDATES_H_

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "kernels/redis/snapshot.h"

namespace tfra_compat::redis {

struct Candidate {
  int page;
  int64_t key;
  Usage usage;
  char header[kHeaderBytes];
};

// The pages of own rows, as they were counted when this was made. Its methods throw Stale.
class Candidates {
 public:
  // It calls `check` for each row that it samples, and before each command that removes some.
  explicit Candidates(const Generation& generation, std::function<void()> check = [] {});

  int64_t rows() const { return rows_; }

  // About `size` distinct rows, or all if there are no more. Each page gives its share, from where
  // `positions` says that the last sample ended, so that every row has its turn.
  std::vector<Candidate> Sample(int64_t size, std::string& positions) const;
  // These two return how many they removed.
  int64_t Remove(std::vector<Candidate> rows);
  int64_t RemoveAllUpTo(int64_t step);

 private:
  Candidate Parse(int page, int64_t key, std::string_view record) const;

  const Generation& generation_;
  const std::function<void()> check_;
  std::map<int, Generation::PageCount> pages_;
  int64_t rows_ = 0;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_CANDIDATES_H_
