// How a saved table treated ids outside its declared rows, so that the next job does the same.

#ifndef KERNELS_CHECKPOINT_SAVED_RANGE_H_
#define KERNELS_CHECKPOINT_SAVED_RANGE_H_

#include <string>

#include "kernels/checkpoint/saved_table.h"
#include "kernels/table/id_range.h"

namespace tfra_compat {

// `name` is the variable that holds the keys of the shard.
void SaveRange(const IdRange& range, const std::string& name, int shard, TensorWriter& file);
bool ReadZerosOutOfRange(TensorReader& file, const SavedShard& shard);

// The mode of a table that restores `name`, if it has not chosen one. It is the same for all
// shards.
OutOfRange ModeAfterRestore(TensorReader& file, const std::string& name, OutOfRange usual);

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_SAVED_RANGE_H_
