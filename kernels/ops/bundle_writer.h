// Writes a tensor bundle. TensorFlow's own writer takes a tensor only whole, which would need a
// second copy of a table in memory.

#ifndef KERNELS_OPS_BUNDLE_WRITER_H_
#define KERNELS_OPS_BUNDLE_WRITER_H_

#include <deque>
#include <map>
#include <memory>
#include <string>

#include "kernels/checkpoint/tensor_file.h"
#include "kernels/ops/bundle_attachments.h"
#include "tensorflow/core/framework/tensor.h"
#include "tensorflow/core/framework/tensor_slice.h"
#include "tensorflow/core/platform/env.h"

namespace tfra_compat {

// Leaves no file behind unless Finish succeeds.
class BundleTensorWriter final : public TensorWriter {
 public:
  explicit BundleTensorWriter(const std::string& prefix);
  ~BundleTensorWriter() override;

  // A whole tensor, or the partition that `shape_and_slice` describes as it would to SaveV2.
  void Add(const std::string& name, const std::string& shape_and_slice,
           const tensorflow::Tensor& tensor);
  // Likewise for numbers that come piece by piece. Nothing else may be written until the last.
  void Start(const std::string& name, const std::string& shape_and_slice,
             tensorflow::DataType dtype, const tensorflow::TensorShape& shape);
  void Continue(absl::string_view bytes);

  void Write(const std::string& name, const TensorInfo& info, const void* data) override;
  std::unique_ptr<Appender> Begin(const StockTensor& tensor, size_t lane) override;
  void Finish();

 private:
  class Streamed;

  struct DataFile {
    std::string path;
    std::unique_ptr<tensorflow::WritableFile> file;
    int64_t size = 0;
  };

  // Of a tensor that starts at the present end of a data file, and so far has no bytes.
  tensorflow::BundleEntryProto NewEntry(tensorflow::DataType dtype,
                                        const tensorflow::TensorShape& shape, size_t lane);
  void Append(tensorflow::BundleEntryProto& entry, absl::string_view bytes);
  tensorflow::BundleEntryProto& Enter(const std::string& key, tensorflow::BundleEntryProto entry);
  void RequireWholeTensors() const;
  // Lists the slice under `name`, and returns the key for its own entry.
  std::string EnterSlice(const std::string& name, tensorflow::DataType dtype,
                         const tensorflow::TensorShape& whole,
                         const tensorflow::TensorSlice& slice);
  void AddEncoded(const tensorflow::Tensor& tensor);
  void AttachFacts();
  void WriteIndex();

  tensorflow::Env& env_ = *tensorflow::Env::Default();
  const std::string prefix_;
  std::string suffix_;          // Of files that are not yet whole, where renaming is cheap.
  std::deque<DataFile> files_;  // By lane.
  BundleEntries entries_;
  tensorflow::BundleEntryProto* started_ = nullptr;
  size_t missing_bytes_ = 0;  // Of that tensor.
  // The key of the entry that takes the facts with a prefix, and the last such key.
  std::map<std::string, std::string> hosts_;
  std::string last_host_;
  bool finished_ = false;
};

}  // namespace tfra_compat

#endif  // KERNELS_OPS_BUNDLE_WRITER_H_
