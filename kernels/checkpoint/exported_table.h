// Reads the tables of an export. docs/contributing/export-format.md specifies the arrays that they
// are made of.
//
// An export holds the same levels as a checkpoint, in the same order. So its arrays are shown as
// the tensors of docs/contributing/checkpoint-format.md, and all that restores or reads a saved
// table needs to know nothing of exports.

#ifndef KERNELS_CHECKPOINT_EXPORTED_TABLE_H_
#define KERNELS_CHECKPOINT_EXPORTED_TABLE_H_

#include <memory>

#include "kernels/checkpoint/tensor_file.h"

namespace tfra_compat {

// Has all that `file` has, and the tensors of each exported table that it holds in no other form.
// Those are listed only under their table's own prefix.
std::unique_ptr<TensorReader> WithExportedTables(std::unique_ptr<TensorReader> file);

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_EXPORTED_TABLE_H_
