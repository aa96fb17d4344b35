// Changes rows on the client, and stores each only if nobody has written it since it was read.
// A row that somebody has is read and changed again, so no update is lost.

#ifndef KERNELS_REDIS_ROW_EDIT_H_
#define KERNELS_REDIS_ROW_EDIT_H_

#include <functional>
#include <map>
#include <vector>

#include "kernels/redis/snapshot.h"

namespace tfra_compat::redis {

class RowEdit {
 public:
  // Gets the place of a key among the keys, a cell per column, and the row's usage. Returns whether
  // to store them.
  using Change = std::function<bool(size_t number, bool exists, char* cells, Usage& usage)>;

  // The keys are distinct.
  RowEdit(Keys keys, Reach reach) : keys_(keys), reach_(reach), done_(keys.size) {}

  // After it has thrown Stale, it can go on in another generation with the rows that are left.
  // `recent` saves reading the rows first, if it has them all.
  void Run(const Generation& generation, const Change& change, const Lookup* recent = nullptr);
  // That it has tried to add.
  size_t new_rows() const { return new_rows_; }

 private:
  struct Item {
    size_t number;
    const Snapshot::Row* row;
  };

  struct Page;

  std::vector<size_t> Left() const;
  static std::map<int, Page> ByPage(const Generation& generation, const std::vector<Item>& items,
                                    int64_t rows_per_page);
  // Leaves the rows that another job wrote first, and those that their page had no room for.
  void Store(const Generation& generation, const Snapshot& snapshot, const std::vector<Item>& items,
             const Change& change);

  const Keys keys_;
  const Reach reach_;
  std::vector<bool> done_;
  size_t new_rows_ = 0;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_ROW_EDIT_H_
