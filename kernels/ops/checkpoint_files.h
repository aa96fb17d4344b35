// TensorReader and TensorWriter on the checkpoint formats of TensorFlow, through its file systems.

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

// Leaves no file behind unless Finish succeeds.
class BundleTensorWriter final : public TensorWriter {
 public:
  explicit BundleTensorWriter(const std::string& prefix);
  ~BundleTensorWriter() override;

  tensorflow::BundleWriter& bundle() { return bundle_; }
  void Write(const std::string& name, const TensorInfo& info, const void* data) override;
  void Finish();

 private:
  tensorflow::BundleWriter bundle_;
  bool finished_ = false;
};

}  // namespace tfra_compat

#endif  // KERNELS_OPS_CHECKPOINT_FILES_H_
