// Which shard holds a key, and under which index.
//
// The base row of a key is `key mod declared_rows`, and its lap is `key div declared_rows`. The
// key lives on the shard where TensorFlow puts its base row, under the index
// `local_row + lap * rows_in_that_shard`. Declared ids therefore keep the shard and the index that
// they always had, and every other int64 gets an index of its own.

#ifndef KERNELS_TABLE_GEOMETRY_H_
#define KERNELS_TABLE_GEOMETRY_H_

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>

#include "kernels/table/error.h"
#include "kernels/table/host_device.h"

namespace tfra_compat {

HOST_DEVICE inline int64_t FloorMod(int64_t value, int64_t divisor) {
  if (static_cast<uint64_t>(value) < static_cast<uint64_t>(divisor)) return value;
  const int64_t remainder = value % divisor;
  return remainder < 0 ? remainder + divisor : remainder;
}

HOST_DEVICE inline int64_t FloorDiv(int64_t value, int64_t divisor) {
  if (static_cast<uint64_t>(value) < static_cast<uint64_t>(divisor)) return 0;
  return value / divisor - (value % divisor < 0);
}

// The values are stored in checkpoints.
enum class Strategy { kMod = 0, kDiv = 1 };

class Geometry {
 public:
  static constexpr int64_t kMaxDeclaredRows = int64_t{1} << 47;
  static constexpr int64_t kMaxShards = 1 << 16;

  struct Location {
    int shard;
    int64_t index;
  };

  Geometry(int64_t declared_rows, int64_t shards, Strategy strategy)
      : declared_rows_(declared_rows), shards_(static_cast<int>(shards)), strategy_(strategy) {
    if (declared_rows < 1 || declared_rows > kMaxDeclaredRows || shards < 1 ||
        shards > std::min(declared_rows, kMaxShards)) {
      Fail(ErrorCode::kInvalidArgument, declared_rows, " rows cannot be split into ", shards,
           " shards");
    }
    short_rows_ = declared_rows / shards;
    long_shards_ = declared_rows % shards;
  }

  int64_t declared_rows() const { return declared_rows_; }
  int shards() const { return shards_; }
  Strategy strategy() const { return strategy_; }

  bool RoutesLike(const Geometry& other) const {
    return declared_rows_ == other.declared_rows_ && shards_ == other.shards_ &&
           (shards_ == 1 || strategy_ == other.strategy_);
  }

  HOST_DEVICE int64_t RowsIn(int shard) const { return short_rows_ + (shard < long_shards_); }

  // Where the shard begins in the concatenation of all shards, which is what a static checkpoint
  // holds.
  HOST_DEVICE int64_t OffsetOf(int shard) const {
    return shard * short_rows_ + std::min<int64_t>(shard, long_shards_);
  }

  HOST_DEVICE int64_t BaseRow(int shard, int64_t local_row) const {
    return strategy_ == Strategy::kMod ? local_row * shards_ + shard : OffsetOf(shard) + local_row;
  }

  // Which row of the pool the key at `index` draws: that of its base row. A small table has too
  // few of those, so with `fresh_ids` its keys outside the declared rows draw others. Checkpoints
  // depend on this: see docs/contributing/checkpoint-format.md.
  HOST_DEVICE int64_t PoolRow(int shard, int64_t index, bool fresh_ids, size_t width) const {
    constexpr size_t kSmallElements = 1 << 16;
    // A prime below the 2^31 rows that a usual pool tells apart, so that high bits count too.
    constexpr int64_t kFreshRows = 2038074743;
    const int64_t rows = RowsIn(shard), base_row = BaseRow(shard, FloorMod(index, rows));
    const size_t declared = declared_rows_;
    const bool is_small = declared <= kSmallElements && declared * width <= kSmallElements;
    if (!fresh_ids || !is_small) return base_row;
    const uint64_t lap = FloorDiv(index, rows);
    return FloorMod(static_cast<int64_t>(lap * declared_rows_ + base_row), kFreshRows);
  }

  Location Locate(int64_t key) const {
    if (shards_ == 1) return {0, key};
    const int64_t row = FloorMod(key, declared_rows_);
    Location at = strategy_ == Strategy::kMod
                      ? Location{static_cast<int>(row % shards_), row / shards_}
                      : AtOffset(row);
    at.index += FloorDiv(key, declared_rows_) * RowsIn(at.shard);
    return at;
  }

  // The shard and local row at `offset` in the concatenation of all shards.
  Location AtOffset(int64_t offset) const {
    const int64_t in_long_shards = long_shards_ * (short_rows_ + 1);
    const int shard = static_cast<int>(
        offset < in_long_shards ? offset / (short_rows_ + 1)
                                : long_shards_ + (offset - in_long_shards) / short_rows_);
    return {shard, offset - OffsetOf(shard)};
  }

  // The inverse of Locate. Empty if no int64 has that index.
  std::optional<int64_t> KeyAt(int shard, int64_t index) const {
    if (shards_ == 1) return index;
    const int64_t rows = RowsIn(shard);
    const __int128 key = static_cast<__int128>(FloorDiv(index, rows)) * declared_rows_ +
                         BaseRow(shard, FloorMod(index, rows));
    using Limits = std::numeric_limits<int64_t>;
    if (key < Limits::min() || key > Limits::max()) return std::nullopt;
    return static_cast<int64_t>(key);
  }

 private:
  int64_t declared_rows_;
  int shards_;
  Strategy strategy_;
  int64_t short_rows_;
  int64_t long_shards_;  // The first shards hold one row more than the others.
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_GEOMETRY_H_
