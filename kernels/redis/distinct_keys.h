// The keys of a batch without their repeats, which need not cross the network.

#ifndef KERNELS_REDIS_DISTINCT_KEYS_H_
#define KERNELS_REDIS_DISTINCT_KEYS_H_

#include <cstdint>
#include <vector>

#include "kernels/table/key_index.h"
#include "kernels/table/row_kernels.h"
#include "kernels/table/storage.h"

namespace tfra_compat::redis {

class DistinctKeys {
 public:
  explicit DistinctKeys(Keys batch) {
    if (batch.size >= kEndOfChain) {
      Fail(ErrorCode::kInvalidArgument, "a batch holds fewer than 2^32 ids, not ", batch.size);
    }
    bits_ = 65 - __builtin_clzll(batch.size | 1);
    slots_.assign(size_t{1} << bits_, kEndOfChain);
    next_.resize(batch.size);
    keys_.reserve(batch.size), first_.reserve(batch.size);
    // Backwards, so that chains ascend, which is how TensorFlow sums.
    for (size_t position = batch.size; position-- > 0;) {
      uint32_t& number = slots_[SlotOf(batch.data[position])];
      if (number == kEndOfChain) {
        number = keys_.size();
        keys_.push_back(batch.data[position]);
        first_.push_back(kEndOfChain);
      }
      next_[position] = first_[number];
      first_[number] = position;
    }
  }

  Keys keys() const { return {keys_.data(), keys_.size()}; }
  // Its place in keys(), or kEndOfChain.
  uint32_t NumberOf(int64_t key) const { return slots_[SlotOf(key)]; }

  // The positions in the batch of key `number` are first(number), next()[that], and so on.
  uint32_t first(size_t number) const { return first_[number]; }
  const uint32_t* next() const { return next_.data(); }

 private:
  size_t SlotOf(int64_t key) const {
    size_t slot = Mix(key) >> (64 - bits_);
    while (slots_[slot] != kEndOfChain && keys_[slots_[slot]] != key) {
      slot = (slot + 1) & (slots_.size() - 1);
    }
    return slot;
  }

  int bits_;
  std::vector<uint32_t> slots_, first_, next_;
  std::vector<int64_t> keys_;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_DISTINCT_KEYS_H_
