// What the fused ops share.

#ifndef KERNELS_OPS_FUSED_OPS_H_
#define KERNELS_OPS_FUSED_OPS_H_

#include <algorithm>
#include <vector>

#include "kernels/ops/signatures.h"
#include "kernels/ops/support.h"
#include "kernels/table/key_index.h"

namespace tfra_compat {

inline Status Vectors(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->UnknownShapeOfRank(1));
  return Status();
}

template <typename T>
T* Vector(tf::OpKernelContext* context, int index, int64_t size) {
  return reinterpret_cast<T*>(BytesOf(Output(context, index, {size})));
}

inline void RequireInt32Positions(size_t count) {
  if (count > INT32_MAX) Fail(ErrorCode::kInvalidArgument, "a lookup has too many ids: ", count);
}

// Moves the distinct ids to the front, in order of first use. Returns their number.
inline size_t KeepFirstOfEach(std::vector<int64_t>& ids, int32_t* positions) {
  size_t mask = 1;
  while (mask < 4 * ids.size()) mask = 2 * mask + 1;
  const int shift = __builtin_clzll(mask);
  std::vector<int32_t> slots(mask + 1, -1);
  int32_t distinct = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    // Whether an id is new cannot be predicted, so only a collision takes a branch: a free slot
    // leads to the place that the id would get.
    const int64_t id = ids[distinct] = ids[i];
    const auto place_at = [&](size_t slot) { return std::min<uint32_t>(slots[slot], distinct); };
    size_t slot = Mix(id) >> shift;
    while (ids[place_at(slot)] != id) slot = (slot + 1) & mask;
    positions[i] = slots[slot] = place_at(slot);
    distinct += positions[i] == distinct;
  }
  return distinct;
}

}  // namespace tfra_compat

#endif  // KERNELS_OPS_FUSED_OPS_H_
