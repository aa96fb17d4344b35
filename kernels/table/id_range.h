// What the lookups and updates of a shard do with an id outside the declared rows.
//
// A Storage treats every id as a key. This stands before it, so that all storages behave alike,
// and so that rows which a checkpoint brings for such ids are kept and saved whatever the mode.

#ifndef KERNELS_TABLE_ID_RANGE_H_
#define KERNELS_TABLE_ID_RANGE_H_

#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "kernels/table/storage.h"

namespace tfra_compat {

enum class OutOfRange { kKey, kError, kZeros };

[[noreturn]] inline void RefuseIdOutOfRange(int64_t id, int64_t declared_rows) {
  Fail(ErrorCode::kInvalidArgument, "id ", id, " is not in [0, ", declared_rows,
       "). To give such an id a row, declare more rows or set TableOptions(",
       id < 0 ? "negative_ids=True" : "out_of_range='key'", ")");
}

class IdRange {
 public:
  // Without a `chosen` mode, it follows a checkpoint, or else takes `usual`. If that refuses ids,
  // `why_bounded` tells the user why.
  IdRange(const ShardSpec& spec, std::optional<OutOfRange> chosen, OutOfRange usual,
          std::string why_bounded)
      : spec_(spec),
        why_bounded_(std::move(why_bounded)),
        is_fixed_(chosen || spec.wide),
        usual_(spec.wide ? OutOfRange::kKey : chosen.value_or(usual)),
        mode_(usual_) {}

  OutOfRange mode() const { return mode_; }
  OutOfRange usual() const { return usual_; }
  bool is_fixed() const { return is_fixed_; }
  void Follow(OutOfRange mode) {
    if (!is_fixed_) mode_ = mode;
  }

  // The id of the first of these indices that the mode refuses or drops.
  std::optional<int64_t> FirstOutside(Keys keys) const {
    if (mode() == OutOfRange::kKey) return std::nullopt;
    for (const int64_t index : keys) {
      if (IsOutside(index)) return spec_.geometry.KeyAt(spec_.shard, index).value_or(index);
    }
    return std::nullopt;
  }

  // Whether some keys are to be dropped. Throws if some are refused.
  bool Drops(Keys keys) const {
    const std::optional<int64_t> id = FirstOutside(keys);
    if (!id || mode() != OutOfRange::kError) return id.has_value();
    const int64_t rows = spec_.geometry.declared_rows();
    if (why_bounded_.empty() || *id < 0) RefuseIdOutOfRange(*id, rows);
    Fail(ErrorCode::kInvalidArgument, "id ", *id, " is not in [0, ", rows,
         "), and its row would make the checkpoint unusable: ", why_bounded_,
         ". Declare more rows");
  }

  // Calls `find(keys)`, which fills `rows`, on the keys that are not dropped.
  template <typename Find>
  void Read(Keys keys, char* rows, Find&& find) const {
    if (!Drops(keys)) return find(keys);
    std::vector<int64_t> kept;
    for (const int64_t index : keys) {
      if (!IsOutside(index)) kept.push_back(index);
    }
    find(Keys{kept.data(), kept.size()});
    const size_t bytes = spec_.row_bytes();
    for (size_t to = keys.size, from = kept.size(); to-- > 0;) {
      if (IsOutside(keys.data[to])) {
        std::memset(rows + to * bytes, 0, bytes);
      } else {
        std::memmove(rows + to * bytes, rows + --from * bytes, bytes);
      }
    }
  }

  // The update runs even if no key is left, because Adam moves other rows too.
  void Update(Storage& storage, UpdateRequest request, const ParallelFor& parallel) const {
    if (!Drops(request.keys)) return storage.Update(request, parallel);
    const size_t bytes = request.operand_stride ? request.operand_width * SizeOf(spec_.type) : 0;
    std::vector<int64_t> keys;
    std::vector<size_t> offsets;
    std::string operands;
    operands.reserve(request.keys.size * bytes);
    for (size_t i = 0; i < request.keys.size; ++i) {
      if (IsOutside(request.keys.data[i])) continue;
      keys.push_back(request.keys.data[i]);
      if (request.offsets) offsets.push_back(request.offsets[i]);
      operands.append(request.operands + i * request.operand_stride, bytes);
    }
    request.keys = {keys.data(), keys.size()};
    request.offsets = offsets.empty() ? nullptr : offsets.data();
    if (keys.empty()) request.operand_width = spec_.width;
    if (bytes > 0) request.operands = operands.data(), request.operand_stride = bytes;
    storage.Update(request, parallel);
  }

 private:
  bool IsOutside(int64_t index) const {
    return index >= spec_.rows() || (index < 0 && !spec_.negative_keys);
  }

  const ShardSpec spec_;
  const std::string why_bounded_;
  const bool is_fixed_;
  const OutOfRange usual_;
  std::atomic<OutOfRange> mode_;
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_ID_RANGE_H_
