// The owner of one column's cells and pool.

#ifndef GPU_TABLE_COLUMN_H_
#define GPU_TABLE_COLUMN_H_

#include <atomic>
#include <string>
#include <utility>
#include <vector>

#include "gpu/kernels/table_view.h"
#include "gpu/table/device.h"

namespace tfra_compat::gpu {

struct DevicePool {
  DevicePool() = default;
  DevicePool(Device& device, const Pool& pool) : bits(pool.bits()), is_zero(pool.IsZero()) {
    samples.Reserve(device, pool.samples().size(), 0);
    device.Transfer(samples.data(), pool.samples().data(), pool.samples().size());
  }

  Buffer<char> samples;
  int bits = 0;
  bool is_zero = true;
};

class Column {
 public:
  // What would be lost if the rows were dropped.
  enum class Content { kPool, kInitialRows, kData };

  Column(std::string name, size_t row_bytes)
      : name(std::move(name)), row_bytes_(row_bytes), layout_(LayoutFor(row_bytes)) {}

  ColumnView view() const {
    return {addresses_.data(), layout_, row_bytes_, pool.samples.data(), pool.bits};
  }

  size_t capacity() const { return capacity_; }

  // After a failure, Trim gives back what was taken.
  void Reserve(Device& device, size_t rows) {
    while (capacity_ < rows) {
      const size_t chunk = chunks_.size();
      addresses_.Reserve(device, chunk + 1, chunk);
      Block block = device.Allocate(layout_.RowsIn(chunk) * row_bytes_, Purpose::kCells);
      char* const address = block.get();
      device.Transfer(addresses_.data() + chunk, &address, sizeof(address));
      chunks_.push_back(std::move(block));
      capacity_ += layout_.RowsIn(chunk);
    }
  }

  void Trim(size_t rows) noexcept {
    while (!chunks_.empty() && capacity_ - layout_.RowsIn(chunks_.size() - 1) >= rows) {
      chunks_.pop_back();
      capacity_ -= layout_.RowsIn(chunks_.size());
    }
  }

  const std::string name;
  std::atomic<bool> initialized{false};
  Content content = Content::kPool;
  DevicePool pool;

 private:
  static ChunkLayout LayoutFor(size_t row_bytes) {
    constexpr size_t kMaxChunkBytes = 32 << 20;
    constexpr int kLeastBits = 6;
    int most_bits = 0;
    while (row_bytes << (most_bits + 1) <= kMaxChunkBytes) ++most_bits;
    return {std::min(kLeastBits, most_bits), most_bits};
  }

  const size_t row_bytes_;
  const ChunkLayout layout_;
  std::vector<Block> chunks_;
  Buffer<char*> addresses_;  // Of the chunks, for kernels.
  size_t capacity_ = 0;
};

}  // namespace tfra_compat::gpu

#endif  // GPU_TABLE_COLUMN_H_
