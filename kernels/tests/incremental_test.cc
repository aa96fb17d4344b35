// Incremental saves, against full saves of the same moment.

#include <atomic>
#include <map>

#include "kernels/checkpoint/restore.h"
#include "kernels/checkpoint/save.h"
#include "kernels/tests/map_file.h"

namespace tfra_compat::testing {
namespace {

constexpr int64_t kRows = 100;
constexpr size_t kWidth = 256;
const std::vector<NamedColumn> kColumns = {{"weights", 0}, {"slot", 1}};

struct Table {
  explicit Table(bool wide) : storage(Unsharded(kRows, kWidth, wide)) {
    for (const NamedColumn& column : kColumns) Initialize(storage, column.name, {0});
  }

  // With rate -1 and momentum 0, the slot becomes `value` and the weights grow by it.
  void Train(const Ids& ids, float value) {
    Update(storage, {Rule::kMomentum, {-1, 0}}, {0, 1}, ids, Floats(ids.size() * kWidth, value));
  }

  MapFile Save() {
    MapFile file;
    file.bases = &bases.files;
    saver.Save(storage, {kWidth}, kColumns, file, bases);
    return file;
  }

  void Restore(MapFile& file) {
    TableRestore restore(file, {{"weights", &storage, 0, {}}, {"slot", &storage, 1, {}}}, {kWidth});
    restore.Verify();
    restore.Run();
  }

  using State = std::map<std::pair<Level, int64_t>, std::string>;
  State Rows() const {
    State rows;
    storage.Scan({0, 1}, 1, [&](const RowChunk& chunk) {
      for (const char* cell : chunk.values) {
        rows[{chunk.level, *chunk.keys.data}].append(cell, kWidth * sizeof(float));
      }
    });
    return rows;
  }

  MemoryTable storage;
  IncrementalSaver saver;
  MapBases bases;
};

int64_t RowsWrittenTo(const MapFile& file) {
  int64_t rows = 0;
  for (const auto& [name, tensor] : file.tensors) {
    if (name.substr(name.rfind('/')) == "/keys") rows += tensor.first.shape[0];
  }
  return rows;
}

void RandomChange(std::mt19937_64& random, Table& table) {
  Ids ids(random() % 12);
  for (int64_t& id : ids) id = random() % (2 * kRows);
  const int kind = random() % 40;
  if (kind < 26) return table.Train(ids, RandomFloats(random, 1)[0]);
  if (kind < 36) return table.storage.Remove(KeysOf(ids));
  if (kind == 36) return table.storage.Scale(1, 0.5);
  if (kind == 37) table.storage.Clear();
  if (kind == 38) {
    Assign(table.storage, 0, RandomFloats(random, kRows * kWidth),
           random() % 2 ? Level::kInitial : Level::kBase);
  }
  table.Train(Range(kRows / 2), 1);
}

}  // namespace

TEST(EveryIncrementalSaveRestoresItsOwnMoment) {
  size_t saves = 0, bases = 0;
  for (uint64_t seed = 0; seed < 12; ++seed) {
    std::mt19937_64 random(seed);
    Table table(seed % 2), restored(seed % 2);
    table.Train(Range(2 * kRows), 1);
    for (int step = 0; step < 40; ++step, ++saves) {
      RandomChange(random, table);
      MapFile file = table.Save();
      restored.Restore(file);
      Expect(restored.Rows() == table.Rows(), __FILE__, __LINE__, "seed", seed, "step", step);
    }
    bases += table.bases.files.size();
  }
  EXPECT(bases < saves / 4);
}

TEST(OnlyChangedRowsAreWrittenUntilHalfHaveChanged) {
  Table table(false);
  table.Train(Range(kRows), 1);
  EXPECT(RowsWrittenTo(table.Save()) == 0);
  table.Train({3, 4, 500}, 1);
  EXPECT(RowsWrittenTo(table.Save()) == 3);
  table.Train(Range(60), 1);
  EXPECT(RowsWrittenTo(table.Save()) == 61 && table.bases.files.size() == 1);
  EXPECT(RowsWrittenTo(table.Save()) == 0 && table.bases.files.size() == 2);
}

TEST(ABaseThatFailedIsNotBuiltOn) {
  Table table(false), restored(false);
  table.Train(Range(kRows), 1);
  table.Save();
  table.storage.Scale(0, 0.5);
  table.bases.fails_once = true;
  EXPECT_ERROR("disk is full", table.Save());
  MapFile file = table.Save();
  restored.Restore(file);
  EXPECT(restored.Rows() == table.Rows());
}

TEST(IncrementalSavesMissNothingThatIsWrittenMeanwhile) {
  Table table(false), restored(false);
  table.Train(Range(1000), 1);
  for (int round = 0; round < 6; ++round) {
    std::atomic<bool> done{false};
    std::thread writer([&] {
      std::mt19937_64 random(round);
      for (int step = 0; step < 150 && !done; ++step) {
        table.Train({static_cast<int64_t>(random() % 1500)}, 1);
      }
    });
    MapFile during = table.Save();
    done = true;
    writer.join();
    restored.Restore(during);
    MapFile after = table.Save();
    restored.Restore(after);
    EXPECT(restored.Rows() == table.Rows());
  }
}

TEST(ADamagedIncrementalSaveIsReadOrRefusedWhole) {
  std::mt19937_64 random(1);
  Table table(false), live(false);
  Assign(table.storage, 0, RandomFloats(random, kRows * kWidth));
  table.Train({200, 201, 202}, 1);
  table.Save();
  table.Train({1, 201, 300}, 1);
  table.storage.Remove(KeysOf({202}));
  const MapFile good = table.Save();
  int refused = 0;
  for (int trial = 0; trial < 300; ++trial) {
    MapFile file = good;
    auto bases = table.bases.files;
    file.bases = &bases;
    (random() % 2 ? file : bases.begin()->second).Damage(random);
    const Table::State before = live.Rows();
    if (ErrorOf([&] { live.Restore(file); }) == "no error") continue;
    ++refused;
    EXPECT(live.Rows() == before);
  }
  EXPECT(refused > 200);
}

}  // namespace tfra_compat::testing
