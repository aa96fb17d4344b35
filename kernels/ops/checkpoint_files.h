// TensorReader on the checkpoint formats of TensorFlow, through its file systems.

#ifndef KERNELS_OPS_CHECKPOINT_FILES_H_
#define KERNELS_OPS_CHECKPOINT_FILES_H_

#include <memory>
#include <string>

#include "kernels/checkpoint/tensor_file.h"
#include "tensorflow/core/util/tensor_bundle/tensor_bundle.h"

namespace tfra_compat {

bool IsBundle(const std::string& prefix);

// Opens a tensor bundle, a checkpoint in the older V1 format, or a folder of TFRA's raw files.
std::unique_ptr<TensorReader> OpenCheckpoint(const std::string& prefix);

}  // namespace tfra_compat

#endif  // KERNELS_OPS_CHECKPOINT_FILES_H_
