// Copies a tensor bundle with some edits, whatever its tensors hold, in a few megabytes of memory.

#ifndef KERNELS_OPS_BUNDLE_COPY_H_
#define KERNELS_OPS_BUNDLE_COPY_H_

#include <string>

#include "kernels/checkpoint/erasure.h"

namespace tfra_compat {

// The copy has one data file, and its index is written last.
void CopyBundle(const std::string& source, const std::string& target, const TensorEdits& edits);

}  // namespace tfra_compat

#endif  // KERNELS_OPS_BUNDLE_COPY_H_
