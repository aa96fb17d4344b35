// The initial values of every row of a table, in a few hundred kilobytes.
//
// A pool holds 2^b samples of the initializer. Element j of a row is sample
// `(start + j * stride) mod 2^b`. The start and the odd stride come from a permutation of the
// base row, so the first 2^(2b-1) rows all walk the pool differently. Checkpoints depend on this
// function: docs/contributing/checkpoint-format.md specifies it.

#ifndef KERNELS_TABLE_POOL_H_
#define KERNELS_TABLE_POOL_H_

#include <cstdint>
#include <cstring>
#include <string>
#include <utility>

#include "kernels/table/error.h"
#include "kernels/table/host_device.h"
#include "kernels/table/value_type.h"

namespace tfra_compat {

// Which of 2^bits samples each element of one row is.
class PoolWalk {
 public:
  HOST_DEVICE PoolWalk(int bits, uint64_t base_row) : mask_((uint64_t{1} << bits) - 1) {
    const uint64_t walks = (uint64_t{1} << (2 * bits)) / 2 - 1;
    const auto shuffle = [=](uint64_t row, uint64_t multiplier) {
      row = ((row + 1) * multiplier) & walks;
      return row ^ (row >> bits);
    };
    start_ = shuffle(shuffle(base_row, 0x1E3779B97F4A7C15u), 0x3F58476D1CE4E5B9u);
    stride_ = (start_ >> bits) * 2 + 1;
  }

  HOST_DEVICE size_t SampleAt(size_t element) const { return (start_ + element * stride_) & mask_; }

 private:
  uint64_t mask_, start_, stride_;
};

class Pool {
 public:
  static constexpr int kMaxBits = 24;

  // A pool of zeros.
  explicit Pool(ValueType type) : Pool(type, std::string(SizeOf(type), '\0')) {}

  Pool(ValueType type, std::string samples)
      : element_size_(SizeOf(type)), samples_(std::move(samples)) {
    while (bits_ < kMaxBits && (element_size_ << bits_) < samples_.size()) ++bits_;
    if ((element_size_ << bits_) != samples_.size()) {
      Fail(ErrorCode::kInvalidArgument, "a pool holds a power of two of values, at most 2^",
           kMaxBits, ", not ", samples_.size() / element_size_);
    }
  }

  const std::string& samples() const { return samples_; }
  int bits() const { return bits_; }
  bool IsZero() const { return samples_.find_first_not_of('\0') == std::string::npos; }

  // Whether steps have changed it, as they would have changed the rows that it stands for.
  bool is_trained() const { return is_trained_; }
  void MarkTrained() { is_trained_ = true; }

  void Draw(int64_t base_row, size_t width, char* out) const {
    if (element_size_ == 4) return DrawAs<4>(base_row, width, out);
    if (element_size_ == 8) return DrawAs<8>(base_row, width, out);
    if (element_size_ == 2) return DrawAs<2>(base_row, width, out);
    DrawAs<1>(base_row, width, out);
  }

 private:
  template <size_t kSize>
  void DrawAs(uint64_t row, size_t width, char* __restrict out) const {
    const char* samples = samples_.data();
    if (bits_ == 0) {
      for (size_t j = 0; j < width; ++j) std::memcpy(out + j * kSize, samples, kSize);
      return;
    }
    const PoolWalk walk(bits_, row);
    for (size_t j = 0; j < width; ++j) {
      std::memcpy(out + j * kSize, samples + walk.SampleAt(j) * kSize, kSize);
    }
  }

  size_t element_size_;
  std::string samples_;
  int bits_ = 0;
  bool is_trained_ = false;
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_POOL_H_
