// Shards in stock form: what their tensors hold, and that nothing else of them is lost.

#include <tuple>

#include "kernels/checkpoint/restore.h"
#include "kernels/tests/map_file.h"

namespace tfra_compat::testing {
namespace {

constexpr size_t kWidth = 64;
const std::vector<NamedColumn> kColumns = {{"weights", 0, StockAs::kWholeTensor},
                                           {"slot", 1, StockAs::kWholeTensor}};
constexpr int64_t kSmall = 40, kLarge = 9000;

struct Table {
  explicit Table(int64_t rows) : storage(Unsharded(rows, kWidth)) {
    std::mt19937_64 random(rows);
    Initialize(storage, "weights", RandomFloats(random, 256));
    Initialize(storage, "slot", {0.5});
  }

  void Train(const Ids& ids) {
    Update(storage, {Rule::kAdagrad, {1}, true}, {0, 1}, ids, Floats(ids.size() * kWidth, 1));
  }

  void Restore(MapFile& file) {
    TableRestore(file, {{"weights", &storage, 0, {}}, {"slot", &storage, 1, {}}}, {kWidth}).Run();
  }

  // Every row on every level, also those that another covers.
  auto Content() const {
    std::map<std::pair<Level, int64_t>, std::string> rows;
    const size_t bytes = storage.spec().row_bytes();
    const auto pools = storage.Scan({0, 1}, 1000, [&](const RowChunk& chunk) {
      for (size_t i = 0; i < chunk.keys.size; ++i) {
        for (const char* values : chunk.values) {
          rows[{chunk.level, chunk.keys.data[i]}].append(values + i * bytes, bytes);
        }
      }
    });
    return std::tuple(rows, pools[0].samples(), pools[1].samples());
  }

  MemoryTable storage;
};

bool IsStock(MapFile& file) { return file.Find(StockRowsName("weights", 0)).has_value(); }

Ids Sample(std::mt19937_64& random, int64_t rows, size_t count) {
  Ids ids = Range(rows);
  std::shuffle(ids.begin(), ids.end(), random);
  ids.resize(count);
  return ids;
}

}  // namespace

TEST(StockFormHoldsWhatIdsReadAndRestoresEveryLevel) {
  for (uint64_t seed = 0; seed < 48; ++seed) {
    std::mt19937_64 random(seed);
    const int64_t rows = seed < 36 ? kSmall : kLarge;
    const int start = seed % 3, history = seed / 3 % 4;
    Table table(rows), restored(rows);
    if (start > 0) {
      const bool is_initial = start == 1 && rows == kSmall;
      Assign(table.storage, 0, RandomFloats(random, rows * kWidth),
             is_initial ? Level::kInitial : Level::kBase);
    }
    table.Train(Sample(random, rows, history == 0 ? rows : rows / 3));
    const Ids removed = Sample(random, rows, history < 2 ? 0 : 5);
    if (!removed.empty()) table.storage.Remove(KeysOf(removed));
    if (history == 3) table.Train(removed);

    MapFile file;
    SaveShard(table.storage, {kWidth}, kColumns, file);
    const bool is_complete = history == 0 || (start > 0 && history != 2);
    Expect(IsStock(file) == (rows == kSmall || is_complete), __FILE__, __LINE__, "seed", seed);
    for (const NamedColumn& column : IsStock(file) ? kColumns : std::vector<NamedColumn>()) {
      const Floats read = Find(table.storage, column.id, Range(rows));
      EXPECT(file.tensors[StockRowsName(column.name, 0)].second ==
             std::string(BytesOf(read), read.size() * sizeof(float)));
    }
    restored.Restore(file);
    Expect(restored.Content() == table.Content(), __FILE__, __LINE__, "seed", seed);
  }
}

TEST(OneKeyBeyondTheDeclaredRowsNeedsTheKeyedForm) {
  for (const int64_t rows : {kSmall, kLarge}) {
    Table table(rows), restored(rows);
    table.Train(Range(rows + 1));
    MapFile file;
    SaveShard(table.storage, {kWidth}, kColumns, file);
    restored.Restore(file);
    EXPECT(!IsStock(file) && restored.Content() == table.Content());
  }
}

TEST(AWriteDuringASaveLeavesEachRowWithItsSlot) {
  for (const int at : {0, 1, 7, 10}) {
    Table table(kLarge), before(kLarge), restored(kLarge);
    for (Table* each : {&table, &before}) each->Train(Range(kLarge));
    MapFile file;
    int appends = 0;
    file.on_append = [&] {
      if (++appends == at) table.Train(Range(kLarge + 1));
    };
    SaveShard(table.storage, {kWidth}, kColumns, file);
    restored.Restore(file);
    // Each column has five pieces, so the last write comes when all have been read.
    const bool is_between = at == 1 || at == 7;
    EXPECT(IsStock(file) && file.lanes == (is_between ? 2u : 1u));
    table.storage.Remove(KeysOf({kLarge}));
    EXPECT(restored.Content() == (is_between ? table : before).Content());
  }
}

}  // namespace tfra_compat::testing
