// Whose a live table is, and so which drafts may replace it.
//
// A job is known by the folders of its checkpoints, the table's home: the fields `saved:<folder>`
// of the head, or `origin` until there is one. A job that starts from the home and saves elsewhere,
// as tomorrow's warm start does, is an heir. Its first write moves the home, after which a draft
// from the `former:<folder>` would roll the table back, and is refused. An heir saves before it
// writes, so `heir:<folder>` names the home that it came from, for its restarts.
//
// A job takes the partitions over one by one, and may die in between. So the head of the first
// partition speaks for all. Its `seen:<folder>` has a digest of each as the heir found them, and
// the heir is refused if any has been written since.
//
// The other ranks of an all-reduce job have no checkpoints. They get their rows from the first,
// with the id of its `job`, which restarts and heirs keep. Their heads say that they are a
// `copy_of` it.

#ifndef KERNELS_REDIS_OWNERSHIP_H_
#define KERNELS_REDIS_OWNERSHIP_H_

#include <string>

#include "kernels/redis/head.h"

namespace tfra_compat::redis {

// Where the rows of a draft came from and went. Each may be empty.
struct Provenance {
  std::string restored_from, saved_to;
  std::string job;            // Whose rows they were.
  bool is_broadcast = false;  // Another rank sent them.
};

// What a Session with a draft may do to the table of `state`.
class Ownership {
 public:
  enum class Right { kNone, kOutdated, kResumes, kInherits };

  Ownership(const Head::State& state, const std::string& session, const Provenance& draft);

  Right right() const { return right_; }
  bool MayReplace() const { return right_ == Right::kResumes || right_ == Right::kInherits; }
  // That of the table once the draft is live.
  std::string job() const;
  // What an heir saw when it started from the home.
  std::string seen() const;

  // Edits of the head: for an heir that saves, and to go with making the draft live.
  Head::Fields AsHeir(const std::string& seen) const;
  Head::Fields AsOwner() const;

  static bool IsCopy(const Head::State& state);
  // The word for the job in the position of a table, and back.
  static std::string JobWord(const std::string& job);
  static std::string JobIn(const std::string& position);

 private:
  bool IsHome(const std::string& folder) const;
  // The home that the draft's rows came from, or nothing.
  std::string Source() const;
  Right Judge() const;
  void MoveHome(Head::Fields& edits) const;

  const Head::State& state_;
  const std::string& session_;
  const Provenance& draft_;
  const Right right_;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_OWNERSHIP_H_
