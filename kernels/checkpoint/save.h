// Writes shards into a checkpoint.

#ifndef KERNELS_CHECKPOINT_SAVE_H_
#define KERNELS_CHECKPOINT_SAVE_H_

#include <string>
#include <vector>

#include "kernels/checkpoint/tensor_file.h"
#include "kernels/table/storage.h"

namespace tfra_compat {

struct NamedColumn {
  std::string name;  // In the checkpoint.
  ColumnId id;
};

// The columns share one list of keys, so a row and its slots are from the same moment.
void SaveShard(const Storage& storage, const Shape& row_shape,
               const std::vector<NamedColumn>& columns, TensorWriter& file);

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_SAVE_H_
