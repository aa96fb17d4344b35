// Works out how a file of tensors has to change so that it holds nothing of some keys.
//
// An own row goes, with its key. A base row stays and gets the pool's values, so that a table which
// has all its base rows keeps the forms that need no index.

#ifndef KERNELS_CHECKPOINT_ERASURE_H_
#define KERNELS_CHECKPOINT_ERASURE_H_

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include "kernels/checkpoint/saved_table.h"
#include "kernels/checkpoint/tensor_file.h"

namespace tfra_compat {

struct TensorEdit {
  // By its number in the whole tensor, the new bytes of a row, or nothing to take the row out.
  std::map<int64_t, std::optional<std::string>> rows;
  std::optional<std::string> new_name;
  bool is_deleted = false;
};

using TensorEdits = std::map<std::string, TensorEdit>;

class Erasure {
 public:
  // `new_bases` gives by its old id each base that was written again without the keys.
  Erasure(TensorReader& file, Keys keys, std::map<std::string, std::string> new_bases);

  // The weights first, and then the variables that share their keys.
  void AddTable(const std::vector<std::string>& names);
  // For a variable that is stored as an ordinary tensor. Returns which of the rows had other bytes.
  std::vector<bool> SetRows(const std::string& name, Keys positions, const char* rows,
                            size_t row_bytes);

  const TensorEdits& edits() const { return edits_; }

  // What AddTable found in this file. In an incremental save, that is without its bases.
  struct Found {
    std::set<int64_t> own_keys, base_rows, waiting_keys;
    // Other keys, with a row or waiting for one, in the same buckets.
    std::set<int64_t> neighbours;
  } found;

 private:
  using Shards = std::vector<const SavedShard*>;

  std::vector<int64_t> ReadIntegers(const std::string& name) const;
  // Notes the key if it is a neighbour.
  bool IsErased(int64_t key);
  void EraseShard(const SavedTable& table, const Shards& shards);
  // Takes rows out of the chunks of one level, and out of the header's counts. Returns their keys.
  std::set<int64_t> DropRows(const Shards& shards, bool own,
                             const std::function<bool(int64_t)>& goes, ShardHeader& header);
  void ResetBaseRows(const SavedTable& table, const Shards& shards);
  // For a shard in stock form, whose list of own keys has lost `dropped`.
  void ResetTensors(const SavedTable& table, const Shards& shards, const std::set<int64_t>& dropped,
                    ShardHeader& header);
  void EraseMentions(const SavedShard& weights);

  TensorReader& file_;
  const std::unordered_set<int64_t> keys_;
  const std::map<std::string, std::string> new_bases_;
  std::unordered_set<int64_t> base_rows_;
  int64_t buckets_ = 0;  // Of a wide table.
  TensorEdits edits_;
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_ERASURE_H_
