// Whether a restore goes by id or by position.
//
// Stock TensorFlow keeps each row at its position in the tensor that the partitions form together.
// Under `mod`, that gives ids other rows when the number of partitions changes. Going by id repairs
// this, but would break a program that allows for it. So it needs to be known how the rows were
// saved, and that the graph looks them up in the same way.

#ifndef KERNELS_CHECKPOINT_RESHARD_H_
#define KERNELS_CHECKPOINT_RESHARD_H_

#include <optional>
#include <string>

#include "kernels/table/geometry.h"

namespace tfra_compat {

enum class Reshard {
  kNever,    // By position.
  kIfAlike,  // A saved table by id, if it has the reader's strategy. A tensor by position.
  kFromMod,  // By id. A tensor's partitions were looked up with `mod`.
  kFromDiv,
};

// How the partitions of a saved tensor hold the ids, if it is to be read by id.
std::optional<Strategy> StrategyOfTensor(Reshard reshard);

// Whether both put every id at the same position.
bool InSameOrder(const Geometry& a, const Geometry& b);

// For a variable that was saved as a table. Throws if the two strategies contradict each other.
bool GoesById(Reshard reshard, const Geometry& saved, const Geometry& reader);

// For a tensor that holds only some partitions, and so can only be read by position. Throws if
// `reshard` asks for more.
void RequireRowsToStay(Reshard reshard, const std::string& name, const Geometry& reader);

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_RESHARD_H_
