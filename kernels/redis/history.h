// What a Session knows to have been written to one generation, so that it notices when Redis goes
// back to an earlier state: by loading a snapshot, or in a failover to a replica that lags.
//
// A writer numbers its commands, and a page keeps the number of each writer's last one in a
// receipt. The page's version names the write that gave it, so a Session also learns of others'
// writes as it reads. A write is lost if its writer's receipt has a lower number. That stays so
// whatever is written later, because the page refuses a writer whose last write it has lost.

#ifndef KERNELS_REDIS_HISTORY_H_
#define KERNELS_REDIS_HISTORY_H_

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace tfra_compat::redis {

struct PageWrite {
  std::string Version() const;
  bool IsCoveredBy(std::string_view receipt) const;

  std::string writer = "writer";  // The field of its receipt.
  int64_t number = 0;             // Every receipt covers 0, and so does none.
  bool is_own = false;            // Redis confirmed it to this Session.
};

// Thread-safe.
class History {
 public:
  void Wrote(int page, const PageWrite& write);
  // Ignores a version that names no write: that of a new page, or one from the first release.
  void Saw(int page, std::string_view version);

  PageWrite LastOwn(int page) const;
  // By page, the last that is known of each writer.
  std::map<int, std::vector<PageWrite>> All() const;

  // A write of this Session was answered by the page that has the branches from `first` on.
  void ConfirmBranches(int first);
  bool HasConfirmedBranches(int first) const;

  // One of this Session's own writes was found to be lost.
  std::atomic<bool> is_broken{false};

 private:
  struct Page {
    std::map<std::string, PageWrite> by_writer;
    PageWrite last_own;
  };

  mutable std::mutex mutex_;
  std::map<int, Page> pages_;
  std::set<int> confirmed_branches_;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_HISTORY_H_
