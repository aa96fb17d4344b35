// A file of named tensors, as far as checkpoints of tables need one. The op layer implements it on
// the formats of TensorFlow.

#ifndef KERNELS_CHECKPOINT_TENSOR_FILE_H_
#define KERNELS_CHECKPOINT_TENSOR_FILE_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace tfra_compat {

using Shape = std::vector<int64_t>;

struct TensorInfo {
  std::string dtype;  // As TensorFlow names it.
  Shape shape;
};

struct RowRange {
  int64_t start;
  int64_t count;
  int64_t end() const { return start + count; }
};

class TensorReader {
 public:
  virtual ~TensorReader() = default;

  // Throws kDataLoss if the file is too short for the tensor, so that its shape can be trusted.
  virtual std::optional<TensorInfo> Find(const std::string& name) = 0;
  virtual std::optional<std::string> FirstNameStartingWith(const std::string& prefix) = 0;

  // The partitions that the tensor was saved from, in order. Without any, one range of all rows.
  virtual std::vector<RowRange> StoredRanges(const std::string& name) = 0;
  // Streams one of those ranges. Its checksum is known, and may throw, only after the last visit.
  virtual void Stream(const std::string& name, RowRange range, int64_t rows_per_chunk,
                      const std::function<void(RowRange, const char*)>& visit) = 0;
  // Reads a tensor that has no partitions.
  virtual void Read(const std::string& name, std::string* bytes) = 0;
};

class TensorWriter {
 public:
  virtual ~TensorWriter() = default;
  virtual void Write(const std::string& name, const TensorInfo& info, const void* data) = 0;
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_TENSOR_FILE_H_
