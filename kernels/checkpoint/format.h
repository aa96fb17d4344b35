// Names and headers of a table in a checkpoint. docs/contributing/checkpoint-format.md is the
// specification.

#ifndef KERNELS_CHECKPOINT_FORMAT_H_
#define KERNELS_CHECKPOINT_FORMAT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernels/checkpoint/tensor_file.h"
#include "kernels/table/storage.h"

namespace tfra_compat {

constexpr int64_t kFormatVersion = 1;

// As the number of a shard or a chunk is spelled in a name.
std::string Padded(int64_t number);

// Everything about the variable `name` is under this prefix. Only a shard in stock form is under
// `name` itself too, so stock TensorFlow fails on the others instead of loading a part.
std::string TablePrefix(const std::string& name);
std::string ShardPrefix(const std::string& name, int shard);
std::string LevelPrefix(const std::string& name, int shard, bool own);
std::string ChunkPrefix(const std::string& name, int shard, bool own, int64_t chunk);
std::string PositionName(const std::string& name, int shard);
// Of a shard in stock form, the second name of its tensor.
std::string StockRowsName(const std::string& name, int shard);
// The inverse, if `tensor_name` is such a name.
std::optional<int> ShardOfStockRows(const std::string& name, const std::string& tensor_name);
// In an incremental save, the id of the base follows this.
std::string BasePrefix(const std::string& name, int shard);
// The id of the base that the tensor of this name refers to, if it is such a tensor.
std::optional<std::string> BaseNamedBy(const std::string& tensor_name);

// Bounds the memory that saving and restoring add.
int64_t RowsPerChunk(size_t row_bytes);
// A stock tensor is streamed in pieces that stay in the processor's cache from step to step.
int64_t RowsPerPiece(size_t row_bytes);

std::string Describe(const TensorInfo& info);
Shape WithRows(int64_t rows, const Shape& row_shape);
size_t RowBytes(ValueType type, const Shape& shape);

struct ShardHeader {
  struct Extent {
    int64_t rows = 0;    // With those that the base supplies.
    int64_t chunks = 0;  // In this file.
  };

  Geometry geometry;
  int shard;
  bool wide;
  bool base_rows_are_initial;
  bool is_incremental;
  Extent base;
  Extent own;
  Shape row_shape;

  const Extent& On(bool own_level) const { return own_level ? own : base; }
  bool HasEveryBaseRow() const { return base.rows == geometry.RowsIn(shard); }

  std::vector<int64_t> Encode() const;
  // Throws kDataLoss, or kFailedPrecondition for a newer version.
  static ShardHeader Decode(const std::vector<int64_t>& fields);
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_FORMAT_H_
