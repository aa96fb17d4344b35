// Reads a saved table for ops that expect a tensor.

#ifndef KERNELS_CHECKPOINT_AS_TENSOR_H_
#define KERNELS_CHECKPOINT_AS_TENSOR_H_

#include <string>

#include "kernels/checkpoint/reshard.h"
#include "kernels/checkpoint/saved_table.h"

namespace tfra_compat {

// Fills `out` with `rows` of a static variable that is partitioned as `reader`. Throws if
// keys would be lost.
void ReadAsTensor(TensorReader& file, const std::string& name, ValueType type, const Shape& shape,
                  const Geometry& reader, Reshard reshard, RowRange rows, char* out);

// Row i of `out` becomes the saved row of `ids[i]`, or is left alone if that is negative. The
// variable has this shape, and may be static. Under Reshard::kNever the ids are positions.
void GatherSavedRows(TensorReader& file, const std::string& name, ValueType type,
                     const Shape& shape, Reshard reshard, Keys ids, char* out);

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_AS_TENSOR_H_
