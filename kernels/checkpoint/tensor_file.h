// A file of named tensors, as far as checkpoints of tables need one. The op layer implements it on
// the formats of TensorFlow.

#ifndef KERNELS_CHECKPOINT_TENSOR_FILE_H_
#define KERNELS_CHECKPOINT_TENSOR_FILE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/table/error.h"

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

// How far a tensor has been read.
struct ReadPosition {
  uint64_t offset = 0;
  uint32_t checksum = 0;
};

class TensorReader {
 public:
  virtual ~TensorReader() = default;

  // Throws kDataLoss if the file is too short for the tensor, so that its shape can be trusted.
  virtual std::optional<TensorInfo> Find(const std::string& name) = 0;
  // In ascending order, and at most `limit` of them.
  virtual std::vector<std::string> NamesStartingWith(const std::string& prefix, size_t limit) = 0;

  // The partitions that the tensor was saved from, in order. Without any, one range of all rows.
  virtual std::vector<RowRange> StoredRanges(const std::string& name) = 0;
  // Each of them as SaveV2 would be given it, in `shape_and_slices`. None if it was saved whole.
  virtual std::vector<std::string> SliceSpecs(const std::string&) { return {}; }
  // Streams one of those ranges. Its checksum is known, and may throw, only after the last visit.
  virtual void Stream(const std::string& name, RowRange range, int64_t rows_per_chunk,
                      const std::function<void(RowRange, const char*)>& visit) = 0;
  // Reads a tensor that has no partitions.
  virtual void Read(const std::string& name, std::string* bytes) = 0;
  // Reads its next `size` bytes, which it must have. Its checksum may throw with the last of them.
  virtual void ReadOn(const std::string& name, size_t size, ReadPosition& at, std::string* bytes) {
    Read(name, bytes);
    *bytes = bytes->substr(at.offset, size);
    at.offset += size;
  }

  // The full save that an incremental one builds on.
  virtual std::unique_ptr<TensorReader> OpenBase(const std::string& id) {
    Fail(ErrorCode::kDataLoss, "this kind of file cannot build on ", id);
  }
  // The raw files that TFRA wrote beside the checkpoint, as vectors of uint8. Null if there are
  // none.
  virtual std::unique_ptr<TensorReader> OpenRawFiles() { return nullptr; }
};

// What a static variable saves: a whole tensor, or some of its rows.
struct StockTensor {
  std::string name;
  TensorInfo whole;
  std::optional<RowRange> slice;
  std::string alias;  // Under this name, a TensorReader finds just these rows.
  // Like the alias, the tensors with this prefix are hidden from stock TensorFlow.
  std::string facts;
};

class TensorWriter {
 public:
  // A tensor that comes piece by piece. Without a Commit, it is not in the file.
  class Appender {
   public:
    virtual ~Appender() = default;
    virtual void Append(const char* data, size_t bytes) = 0;
    virtual void Commit() = 0;
  };

  virtual ~TensorWriter() = default;
  virtual void Write(const std::string& name, const TensorInfo& info, const void* data) = 0;
  // Until its last Append, nothing else may be written to its lane. Write uses lane 0. A tensor in
  // any other lane must be committed, and after one in lane 0.
  virtual std::unique_ptr<Appender> Begin(const StockTensor& tensor, size_t /*lane*/) {
    Fail(ErrorCode::kUnimplemented, "this kind of file cannot hold ", tensor.name, " as a tensor");
  }
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_TENSOR_FILE_H_
