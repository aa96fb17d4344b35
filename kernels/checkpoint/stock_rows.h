// Reads a shard that was saved in stock form: its rows are those of an ordinary tensor, and its
// facts say which level each belongs to. docs/contributing/checkpoint-format.md is the
// specification.

#ifndef KERNELS_CHECKPOINT_STOCK_ROWS_H_
#define KERNELS_CHECKPOINT_STOCK_ROWS_H_

#include <string>
#include <vector>

#include "kernels/checkpoint/saved_table.h"

namespace tfra_compat {

// The rows that the tensors supply to one level, for variables that share their keys.
class StockRows {
 public:
  // The shards must have come from SavedTable::Shard, which checks all sizes.
  StockRows(TensorReader& file, std::vector<const SavedShard*> shards, size_t row_bytes, bool own,
            bool usage);

  // As SavedTable::Rows::Next, but `sink` gets indices within the shard, and not global keys.
  bool Next(const RowSink& sink);

 private:
  std::string OwnChunk(int64_t chunk) const;
  std::vector<int64_t> OwnIndices(int64_t chunk) const;
  // Moves on to the next piece of each tensor, if there is one.
  bool Advance();
  bool NextInOrder(const RowSink& sink);
  bool NextListed(const RowSink& sink);
  void Deliver(const std::vector<std::string>& buffers, const RowSink& sink) const;

  TensorReader& file_;
  const std::vector<const SavedShard*> shards_;
  const ShardHeader& header_;
  const int64_t rows_;
  const size_t row_bytes_;
  const bool own_, usage_;
  std::vector<bool> is_listed_;  // By index. Empty if no key is listed as an own row's.
  int64_t chunk_ = 0;
  RowRange piece_{0, 0};
  std::vector<ReadPosition> positions_;
  std::vector<std::string> pieces_;
  std::vector<int64_t> indices_;
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_STOCK_ROWS_H_
