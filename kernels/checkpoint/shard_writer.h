// Takes the chunks of a scan, and then writes the headers that describe them.

#ifndef KERNELS_CHECKPOINT_SHARD_WRITER_H_
#define KERNELS_CHECKPOINT_SHARD_WRITER_H_

#include <functional>
#include <string>
#include <vector>

#include "kernels/checkpoint/save.h"

namespace tfra_compat {

class ShardWriter {
 public:
  ShardWriter(const ShardSpec& spec, const Shape& row_shape,
              const std::vector<NamedColumn>& columns, TensorWriter& file);

  const ShardHeader& header() const { return header_; }
  std::vector<ColumnId> ids() const;

  // Calls one of the scans of Storage.
  template <typename Table, typename Scan>
  auto WriteRows(Table& storage, Scan scan) {
    return (storage.*scan)(ids(), RowsPerChunk(spec_.row_bytes()),
                           [this](const RowChunk& chunk) { WriteChunk(chunk); });
  }
  void WriteVariables(const std::function<void(size_t, const ChunkVisitor&)>& stream);
  // The chunk has the values of the columns from `first` on. In stock form an own chunk has none.
  void WriteChunk(const RowChunk& chunk, size_t first = 0);

  // For rows that are in no chunk, but in a base or in the stock tensors.
  void CountRows(Level level, size_t rows);
  void ReferToBase(const std::string& id, bool base_rows_are_initial, const Changes& changes);

  // Before the rows. By later clocks, they would seem to have been idle while the save ran.
  void WritePolicy(const Storage& storage);
  void Finish(const std::vector<Pool>& pools);
  // After the rows, so that it also vouches for them.
  void WritePosition(const Storage& storage);

 private:
  void WriteKeys(const std::string& name, Keys indices);

  const ShardSpec& spec_;
  const std::vector<NamedColumn>& columns_;
  const std::string& key_holder_;
  TensorWriter& file_;
  ShardHeader header_;
  std::vector<int64_t> keys_;
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_SHARD_WRITER_H_
