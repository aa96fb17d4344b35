// A checkpoint in one run of bytes, which can travel through a Session as a tensor. It is never
// stored, so its layout is free to change.

#ifndef KERNELS_CHECKPOINT_PACKED_TENSORS_H_
#define KERNELS_CHECKPOINT_PACKED_TENSORS_H_

#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/checkpoint/tensor_file.h"

namespace tfra_compat {

class TensorPacker final : public TensorWriter {
 public:
  TensorPacker();
  void Write(const std::string& name, const TensorInfo& info, const void* data) override;

  // In bytes. It is a multiple of 8, so elements of any type hold it.
  size_t size() const;
  // Frees each piece once it is copied, so the rows are never in memory twice.
  void MoveTo(char* out);

 private:
  void AddNumber(int64_t number);
  void AddBytes(std::string_view bytes);

  std::deque<std::string> pieces_;
};

// Reads from `bytes`, which must outlive it. Nothing in them is trusted.
class PackedTensors final : public TensorReader {
 public:
  static bool AreIn(std::string_view bytes);
  explicit PackedTensors(std::string_view bytes);

  std::optional<TensorInfo> Find(const std::string& name) override;
  std::vector<std::string> NamesStartingWith(const std::string& prefix, size_t limit) override;
  std::vector<RowRange> StoredRanges(const std::string& name) override;
  void Stream(const std::string& name, RowRange range, int64_t rows_per_chunk,
              const std::function<void(RowRange, const char*)>& visit) override;
  void Read(const std::string& name, std::string* bytes) override;

 private:
  struct Entry {
    TensorInfo info;
    std::string_view bytes;
  };

  int64_t TakeNumber();
  std::string_view TakeBytes();
  std::string_view Take(size_t size);
  const Entry& At(const std::string& name) const;

  std::string_view unread_;
  std::map<std::string, Entry> entries_;
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_PACKED_TENSORS_H_
