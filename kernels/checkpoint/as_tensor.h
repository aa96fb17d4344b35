// Reads a saved table for ops that expect a tensor.

#ifndef KERNELS_CHECKPOINT_AS_TENSOR_H_
#define KERNELS_CHECKPOINT_AS_TENSOR_H_

#include <optional>
#include <string>

#include "kernels/checkpoint/saved_table.h"

namespace tfra_compat {

// Fills `out` with `rows` of the tensor that a static variable would have saved. `layout` gives its
// partitions, and defaults to those that the table was saved with. Throws if keys would be lost.
void ReadAsTensor(TensorReader& file, const std::string& name, ValueType type, const Shape& shape,
                  std::optional<Geometry> layout, RowRange rows, char* out);

// Row i of `out` becomes the saved row of `ids[i]`, or is left alone if that is negative. The
// variable has this shape, and may be static: `strategy` then says how its partitions hold the ids.
// Without one, the ids count the rows of the tensor that a static variable would have saved.
void GatherSavedRows(TensorReader& file, const std::string& name, ValueType type,
                     const Shape& shape, std::optional<Strategy> strategy, Keys ids, char* out);

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_AS_TENSOR_H_
