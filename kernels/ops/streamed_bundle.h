// Writes a tensor bundle of numbers a few bytes at a time. BundleWriter needs each tensor whole.

#ifndef KERNELS_OPS_STREAMED_BUNDLE_H_
#define KERNELS_OPS_STREAMED_BUNDLE_H_

#include <map>
#include <memory>
#include <string>

#include "kernels/ops/support.h"
#include "tensorflow/core/protobuf/tensor_bundle.pb.h"

namespace tfra_compat {

// It writes in place, so the prefix must be a temporary one.
class StreamedBundle {
 public:
  explicit StreamedBundle(const std::string& prefix);

  // Starts a tensor, or the partition that `shape_and_slice` describes as it would to SaveV2.
  void Begin(const std::string& name, const std::string& shape_and_slice, tf::DataType dtype,
             const tf::TensorShape& shape);
  void Append(absl::string_view bytes);
  void Finish();

 private:
  void RequireWholeTensors() const;

  const std::string prefix_;
  std::unique_ptr<tf::WritableFile> data_;
  std::map<std::string, tf::BundleEntryProto> entries_;
  tf::BundleEntryProto* current_ = nullptr;
  int64_t written_ = 0, end_of_current_ = 0;
};

}  // namespace tfra_compat

#endif  // KERNELS_OPS_STREAMED_BUNDLE_H_
