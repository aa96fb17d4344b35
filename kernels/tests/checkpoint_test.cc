// Saving and restoring, on a file that is a map.

#include "kernels/checkpoint/as_tensor.h"
#include "kernels/checkpoint/restore.h"
#include "kernels/checkpoint/save.h"
#include "kernels/tests/float_table.h"
#include "kernels/tests/map_file.h"
#include "kernels/tests/testing.h"

namespace tfra_compat::testing {
namespace {

constexpr int64_t kRows = 23;
constexpr size_t kWidth = 2;
const std::vector<NamedColumn> kColumns = {{"weights", 0}, {"slot", 1}};

class ShardedTable {
 public:
  ShardedTable(int shards, Strategy strategy, bool wide) : geometry_(kRows, shards, strategy) {
    for (int shard = 0; shard < shards; ++shard) {
      shards_.push_back(std::make_unique<MemoryTable>(
          ShardSpec{geometry_, shard, ValueType::kFloat32, kWidth, wide, true}));
      for (const NamedColumn& column : kColumns) shards_.back()->Attach(column.name);
    }
  }

  // Gives each shard its own pool or a common one, and every, some or no base rows.
  void Fill(std::mt19937_64& random, const Ids& keys) {
    const Floats common = RandomFloats(random, 16);
    const int pools = random() % 2, base = random() % 4;
    for (const auto& shard : shards_) {
      Initialize(*shard, "weights", pools ? RandomFloats(random, 16) : common);
      Initialize(*shard, "slot", {0.5});
      if (base == 0 || (base == 3 && random() % 2)) continue;
      Assign(*shard, 0, RandomFloats(random, shard->spec().rows() * kWidth),
             base == 1 ? Level::kInitial : Level::kBase);
    }
    for (const int64_t key : keys) {
      const Geometry::Location at = geometry_.Locate(key);
      if (random() % 2) continue;
      Update(*shards_[at.shard], {Rule::kAdagrad, {1}, true}, {0, 1}, {at.index},
             RandomFloats(random, kWidth));
    }
  }

  Floats Read(const Ids& keys) const {
    Floats all;
    for (const int64_t key : keys) {
      const Geometry::Location at = geometry_.Locate(key);
      for (const NamedColumn& column : kColumns) {
        for (const float value : Find(*shards_[at.shard], column.id, {at.index}))
          all.push_back(value);
      }
    }
    return all;
  }

  // Each shard in keyed form or, if it can, in stock form.
  MapFile Save(std::mt19937_64& random) const {
    MapFile file;
    std::vector<NamedColumn> columns = kColumns;
    for (const auto& shard : shards_) {
      const StockAs stock = random() % 2 ? StockAs::kSlice : StockAs::kNothing;
      for (NamedColumn& column : columns) column.stock = stock;
      SaveShard(*shard, {kWidth}, columns, file);
    }
    return file;
  }

  void Restore(MapFile& file, Reshard reshard = Reshard::kFromMod) {
    std::vector<RestoreTarget> targets;
    for (const auto& shard : shards_) {
      for (const NamedColumn& column : kColumns)
        targets.push_back({column.name, shard.get(), column.id, {}, false, reshard});
    }
    TableRestore restore(file, targets, {kWidth});
    if (restore.ReplacesValues()) restore.Verify();
    restore.Run();
  }

  // The ids in the order of the tensor that a static variable saves.
  Ids ByPosition() const {
    Ids ids;
    for (int64_t position = 0; position < kRows; ++position) {
      const Geometry::Location at = geometry_.AtOffset(position);
      ids.push_back(geometry_.BaseRow(at.shard, at.index));
    }
    return ids;
  }

 private:
  Geometry geometry_;
  std::vector<std::unique_ptr<MemoryTable>> shards_;
};

ShardedTable RandomTable(std::mt19937_64& random, bool wide) {
  const int shards = 1 + random() % 5;
  return ShardedTable(shards, static_cast<Strategy>(random() % 2), wide);
}

const Ids kAnyKeys = {INT64_MIN, -24, -1, 0, 1, 2, 7, 8, 15, 22, 23, 24, 100, 1000003, INT64_MAX};

}  // namespace

TEST(AnyShardCountRestoresIntoAnyOther) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    std::mt19937_64 random(seed);
    const bool wide = seed % 2;
    ShardedTable saved = RandomTable(random, wide), restored = RandomTable(random, wide);
    // Without wide keys an unseen id reads its base row, and which rows count as such can change.
    const Ids keys = wide ? kAnyKeys : Range(kRows);
    saved.Fill(random, kAnyKeys);
    if (random() % 2) restored.Fill(random, kAnyKeys);
    MapFile file = saved.Save(random);
    restored.Restore(file);
    Expect(restored.Read(keys) == saved.Read(keys), __FILE__, __LINE__, "seed", seed);
  }
}

TEST(WithoutReshardingEachRowKeepsItsPosition) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    std::mt19937_64 random(seed);
    ShardedTable saved = RandomTable(random, false), restored = RandomTable(random, seed % 2);
    saved.Fill(random, Range(kRows));
    if (random() % 2) restored.Fill(random, kAnyKeys);
    MapFile file = saved.Save(random);
    restored.Restore(file, Reshard::kNever);
    Expect(restored.Read(restored.ByPosition()) == saved.Read(saved.ByPosition()), __FILE__,
           __LINE__, "seed", seed);
  }
}

TEST(RowsOfBucketsBecomeTheBaseRowsOfWideKeys) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    std::mt19937_64 random(seed);
    ShardedTable buckets = RandomTable(random, false), wide = RandomTable(random, true);
    buckets.Fill(random, Range(kRows));
    MapFile file = buckets.Save(random);
    wide.Restore(file);
    Ids rows = kAnyKeys;
    for (int64_t& key : rows) key = FloorMod(key, kRows);
    EXPECT(wide.Read(kAnyKeys) == buckets.Read(rows));

    Floats tensor(kRows * kWidth);
    ReadAsTensor(file, "slot", ValueType::kFloat32, {kRows, kWidth},
                 Geometry(kRows, 1, Strategy::kMod), Reshard::kFromMod, {0, kRows},
                 reinterpret_cast<char*>(tensor.data()));
    for (int64_t row = 0; row < kRows; ++row)
      EXPECT(tensor[row * kWidth] == buckets.Read({row})[kWidth]);
  }
}

TEST(KeysThatWouldBeLostAreRefused) {
  std::mt19937_64 random(5);
  for (const bool wide : {false, true}) {
    ShardedTable saved(1, Strategy::kMod, wide), other(2, Strategy::kMod, !wide);
    saved.Fill(random, kAnyKeys);
    MapFile file = saved.Save(random);
    EXPECT_ERROR(wide ? "without hash buckets" : "outside its 23 declared rows",
                 other.Restore(file));
  }
}

TEST(ADamagedFileIsReadOrRefusedAndARefusalChangesNothing) {
  int refused = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    std::mt19937_64 random(seed);
    const bool wide = seed % 2;
    ShardedTable saved = RandomTable(random, wide), live = RandomTable(random, wide);
    saved.Fill(random, wide ? kAnyKeys : Range(kRows));
    live.Fill(random, kAnyKeys);
    MapFile file = saved.Save(random);
    file.Damage(random);
    const Floats before = live.Read(kAnyKeys);
    if (ErrorOf([&] { live.Restore(file); }) == "no error") continue;
    ++refused;
    EXPECT(live.Read(kAnyKeys) == before);
  }
  EXPECT(refused > 1400);
}

TEST(ANewerFormatSaysToUpgrade) {
  EXPECT_ERROR("Upgrade", ShardHeader::Decode({kFormatVersion + 1}));
}

}  // namespace tfra_compat::testing
