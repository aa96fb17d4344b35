// What running a Program on a shard takes, wherever its rows are kept.
//
// A sum over a shard has a term for each own row, and one for each declared row that no key has
// taken over. So it is the static variable's sum for as long as no two keys share a base row, and
// each further key adds a term. The declared rows that read the pool count with the pool's mean.

#ifndef KERNELS_TABLE_SWEEP_H_
#define KERNELS_TABLE_SWEEP_H_

#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "kernels/table/program.h"

namespace tfra_compat {

// The base rows that own rows have taken the place of.
class TakenRows {
 public:
  // `keys` is about how many will be added.
  TakenRows(const ShardSpec& spec, size_t keys);

  // The base row of the key, if no earlier key has taken it.
  std::optional<int64_t> Add(int64_t key) {
    if (fresh_ids_ && (key < 0 || key >= rows_)) return std::nullopt;
    const int64_t row = FloorMod(key, rows_);
    if (Has(row)) return std::nullopt;
    if (bits_.empty()) {
      set_.insert(row);
    } else {
      bits_[row] = true;
    }
    return row;
  }

  bool Has(int64_t row) const { return bits_.empty() ? set_.count(row) > 0 : bits_[row]; }

 private:
  const int64_t rows_;
  const bool fresh_ids_;
  std::vector<bool> bits_;  // Unless the keys are few for so many rows.
  std::unordered_set<int64_t> set_;
};

// The pools of a request's columns, each as long as the longest.
class PoolSweep {
 public:
  PoolSweep(const SweepRequest& request, ValueType type, const std::vector<const Pool*>& pools);

  // Returns the mean of the last value of a program that only reads.
  double Run(Interpreter& interpreter);
  Pool TakeTrained(size_t column);

 private:
  const ValueType type_;
  size_t size_ = 1;
  std::vector<std::string> samples_;
};

// Rows for distinct keys, apart from the table.
class LooseRows {
 public:
  LooseRows(const SweepRequest& request, const ShardSpec& spec) : request_(request), spec_(spec) {}

  // Takes the key at one position of one of the request's gradients.
  void Add(size_t gradient, size_t position);
  // In the order in which they were first added.
  const std::vector<int64_t>& keys() const { return keys_; }
  // Runs the program on what `read(column, rows)` gives for the keys. Returns as Interpreter does.
  double Run(const std::function<void(ColumnId, char*)>& read, char* results = nullptr);

 private:
  const SweepRequest& request_;
  const ShardSpec& spec_;
  std::vector<int64_t> keys_;
  std::unordered_map<int64_t, size_t> row_of_key_;
  std::vector<Addend> addends_;
};

// Keeps the order of each row's addends, so that they are summed as TensorFlow sums them.
void SortByRow(std::vector<Addend>& addends);

// Storage::Sum for any storage, and a program with no sparse gradient. It scans the shard twice.
double SumByScanning(const Storage& storage, const SweepRequest& request);

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_SWEEP_H_
