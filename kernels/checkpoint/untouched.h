// Rewrites one table of a checkpoint without the base rows that training never touched.
//
// A row is untouched if all its slots hold their initial constant, and its weights could be a draw
// of the pool. The caller must know that the optimizer leaves a trace in its slots. Each variable
// is read twice, a chunk at a time, and the only other memory is a bit for each declared row.

#ifndef KERNELS_CHECKPOINT_UNTOUCHED_H_
#define KERNELS_CHECKPOINT_UNTOUCHED_H_

#include <optional>
#include <string>
#include <vector>

#include "kernels/checkpoint/saved_table.h"

namespace tfra_compat {

class UntouchedRows {
 public:
  // The weights of one shard, and then its slots.
  struct Variables {
    std::vector<std::string> names;
    std::vector<Pool> pools;  // Of their initializers. A saved table goes by its own.
  };

  // Reads all base rows. A saved table also goes by its own strategy.
  UntouchedRows(TensorReader& file, ValueType type, Shape shape, Strategy strategy,
                std::vector<Variables> shards);

  int64_t base_rows() const { return base_rows_; }
  int64_t untouched_rows() const { return untouched_rows_; }
  // Why what the file holds shows that no row may be dropped. Otherwise empty.
  const std::string& objection() const { return objection_; }

  // In a table of ids, the base rows that stay become own rows, so that policies govern them.
  void WriteTheRest(TensorWriter& out) const;

 private:
  class Shard;

  TensorReader& file_;
  const ValueType type_;
  const Shape shape_;
  const Geometry geometry_;
  const std::vector<Variables> shards_;
  std::vector<std::vector<bool>> stays_;  // By shard and local row.
  int64_t base_rows_ = 0, untouched_rows_ = 0;
  std::string objection_;
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_UNTOUCHED_H_
