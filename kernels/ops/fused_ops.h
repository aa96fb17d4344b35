// What the fused ops share.

#ifndef KERNELS_OPS_FUSED_OPS_H_
#define KERNELS_OPS_FUSED_OPS_H_

#include <vector>

#include "kernels/ops/signatures.h"
#include "kernels/ops/support.h"
#include "kernels/table/key_index.h"

namespace tfra_compat {

inline absl::Status Vectors(InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->UnknownShapeOfRank(1));
  return absl::Status();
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
  std::vector<int32_t> slots(mask + 1, -1);
  size_t distinct = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    size_t slot = Mix(ids[i]) & mask;
    while (slots[slot] >= 0 && ids[slots[slot]] != ids[i]) slot = (slot + 1) & mask;
    if (slots[slot] < 0) {
      slots[slot] = distinct;
      ids[distinct++] = ids[i];
    }
    positions[i] = slots[slot];
  }
  return distinct;
}

}  // namespace tfra_compat

#endif  // KERNELS_OPS_FUSED_OPS_H_
