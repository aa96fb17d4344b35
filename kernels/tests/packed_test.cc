// Cells that hold their initial constant are not stored, and no number shows it.

#include <cstring>

#include "kernels/tests/float_table.h"
#include "kernels/tests/testing.h"

namespace tfra_compat::testing {
namespace {

constexpr size_t kDim = 16;
const RuleSettings kAdamStep = {Rule::kAdam, {0.01f, 0.9f, 0.999f, 0.1f, 0.001f, 1e-8f}};

bool SameBits(const Floats& a, const Floats& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

// `constant` in all rows but about one in `every`.
Floats SlotOf(std::mt19937_64& random, int64_t rows, size_t every, float constant = 0) {
  Floats values(rows * kDim, constant);
  for (size_t at = 0; at < values.size(); at += kDim) {
    if (random() % every != 0) continue;
    for (size_t j = 0; j < kDim; ++j) values[at + j] = (1 + random() % 1000) / 1024.f;
  }
  return values;
}

// Loads the rows `order` of each column, as a restore does. A pool of two samples is never taken
// for a constant, so it gives a table that stores everything.
void Migrate(Storage& table, const std::vector<Floats>& columns, const Floats& pool,
             const Ids& order) {
  LoadPlan plan{{}, true, 0, order.size()};
  const bool all = static_cast<int64_t>(order.size()) == table.spec().rows();
  for (size_t c = 0; c < columns.size(); ++c) {
    plan.columns.push_back({table.Attach(std::to_string(c)), PoolOf(pool), all, false});
  }
  const auto loader = table.BeginLoad(plan);
  for (size_t c = 0; c < columns.size(); ++c) {
    for (size_t first = 0; first < order.size(); first += 1000) {
      const Keys keys{&order[first], std::min<size_t>(1000, order.size() - first)};
      Floats rows;
      for (const int64_t key : keys) {
        rows.insert(rows.end(), &columns[c][key * kDim], &columns[c][key * kDim] + kDim);
      }
      loader->Put({plan.columns[c].id}, {Level::kBase, keys, {BytesOf(rows)}});
    }
  }
  loader->Commit();
}

double ShareOfStatic(const Storage& table, size_t columns) {
  return table.Stats().bytes / double(table.spec().rows() * table.spec().row_bytes() * columns);
}

}  // namespace

TEST(ALoadKeepsEveryCellWhateverTheOrderAndTheShareOfConstants) {
  constexpr int64_t kAll = 3001;
  std::mt19937_64 random(1);
  MemoryTable table(Unsharded(kAll, kDim));
  for (int turn = 0; turn < 48; ++turn) {
    Ids order = Range(kAll);
    if (turn % 4 == 1) std::reverse(order.begin(), order.end());
    if (turn % 4 >= 2) std::shuffle(order.begin() + turn % 2 * kAll / 2, order.end(), random);
    const size_t every = std::array<size_t, 4>{1, 2, 30, 1 << 30}[random() % 4];
    Floats slot = SlotOf(random, kAll, every, 0.1f);
    for (int i = 0; i < 100; ++i) std::fill_n(&slot[random() % kAll * kDim], kDim, 0.1f);
    slot[random() % slot.size()] = 7;
    Migrate(table, {slot}, {0.1f}, order);
    EXPECT(SameBits(Find(table, 0, Range(kAll)), slot));
    EXPECT(ShareOfStatic(table, 1) < (every == 1 ? 1.03 : 1.0 / every + 0.12));
  }
}

TEST(NegativeZeroIsNotTheConstantZero) {
  MemoryTable table(Unsharded(100, kDim));
  Floats slot(100 * kDim);
  slot[77] = -0.f;
  Migrate(table, {slot}, {0}, Range(100));
  EXPECT(SameBits(Find(table, 0, Range(100)), slot));
}

TEST(AMigratedTableCostsItsWeightsAndTheSlotsThatWereTrained) {
  // No size that a growing array happens to fit.
  constexpr int64_t kAll = 70000;
  std::mt19937_64 random(2);
  const Floats weights = SlotOf(random, kAll, 1), rare = SlotOf(random, kAll, 1000);
  MemoryTable table(Unsharded(kAll, kDim));
  Migrate(table, {weights, weights, weights}, {0}, Range(kAll));
  EXPECT(ShareOfStatic(table, 3) < 1.01);

  Migrate(table, {weights, rare, rare}, {0}, Range(kAll));
  Update(table, kAdamStep, {0, 1, 2}, Range(100), Floats(100 * kDim, 1), true);
  EXPECT(ShareOfStatic(table, 3) < 0.40);

  Migrate(table, {weights, SlotOf(random, kAll, 2), rare}, {0}, Range(kAll));
  EXPECT(ShareOfStatic(table, 3) < 0.56);

  // After a key was removed, the rows also need an index.
  Migrate(table, {weights, rare, rare}, {0}, Range(kAll - 1));
  EXPECT(ShareOfStatic(table, 3) < 0.52 && table.Stats().base_rows == kAll - 1);
  Floats expected = weights;
  std::fill(expected.end() - kDim, expected.end(), 0);
  EXPECT(Find(table, 0, Range(kAll)) == expected);
}

TEST(SlotsThatStartAfterAWarmStartAreNotStored) {
  constexpr int64_t kAll = 5000;
  std::mt19937_64 random(3);
  for (const bool slots_first : {false, true}) {
    MemoryTable table(Unsharded(kAll, kDim));
    const ColumnId weights = Initialize(table, "weights", {1, 2});
    if (slots_first) Initialize(table, "sum", {0.1f});
    Assign(table, weights, SlotOf(random, kAll, 1));
    if (!slots_first) Initialize(table, "sum", {0.1f});
    EXPECT(ShareOfStatic(table, 2) < 0.56);
    EXPECT(Find(table, 1, Range(kAll)) == Floats(kAll * kDim, 0.1f));
  }
}

TEST(TrainingGivesTheBitsOfATableThatStoresEverything) {
  constexpr int64_t kAll = 600;
  for (int seed = 0; seed < 8; ++seed) {
    std::mt19937_64 random(seed);
    // Each column is blank in other rows, also in some that momentum moves.
    std::vector<Floats> saved;
    for (int c = 0; c < 4; ++c) saved.push_back(SlotOf(random, kAll, 5));
    const ShardSpec spec = Unsharded(kAll, kDim, /*wide=*/seed % 2);
    MemoryTable packed(spec), full(spec);
    const Ids order = Range(seed % 4 < 2 ? kAll : kAll - 9);
    Migrate(packed, saved, {0}, order);
    Migrate(full, saved, {0, 0}, order);
    EXPECT(packed.Stats().bytes < full.Stats().bytes * 2 / 3);
    for (int step = 0; step < 60; ++step) {
      Ids ids(8);
      for (int64_t& id : ids) id = random() % (kAll + 100);
      const Floats gradients = RandomFloats(random, ids.size() * kDim);
      for (MemoryTable* table : {&packed, &full}) {
        if (step % 20 == 7) table->Scale(0, 0.9);
        if (step == 30) table->Remove(KeysOf(ids));
        if (step == 40) Initialize(*table, "late", {3});
        Update(*table, kAdamStep, {0, 1, step < 20 ? 2 : 3}, ids, gradients, step % 2);
      }
    }
    for (ColumnId c = 0; c < 5; ++c) {
      EXPECT(SameBits(Find(packed, c, Range(kAll + 100)), Find(full, c, Range(kAll + 100))));
    }
  }
}

TEST(ThreadsThatStoreCellsLoseNoUpdate) {
  constexpr int64_t kAll = 4000;
  MemoryTable table(Unsharded(kAll, kDim));
  Migrate(table, {Floats(kAll * kDim), Floats(kAll * kDim)}, {0}, Range(kAll));
  OnFourThreads(400, [&](size_t task) {
    Ids ids = Range(40);
    for (int64_t& id : ids) id += task / 4 * 40;
    Update(table, {Rule::kMomentum, {0, 1}}, {0, 1}, ids, Floats(ids.size() * kDim, 1));
    if (task % 50 == 0) table.Scan({0, 1}, 100, [](const RowChunk&) {});
  });
  EXPECT(Find(table, 1, Range(kAll)) == Floats(kAll * kDim, 4));
}

TEST(AnUpdateThatCannotStoreItsCellsChangesNothing) {
  constexpr int64_t kAll = 4000;
  const Floats zeros(kAll * kDim);
  MemoryTable table(Unsharded(kAll, kDim), kAll * kDim * sizeof(float) * 3 / 2);
  Migrate(table, {zeros}, {0}, Range(kAll));
  const ColumnId slot = Initialize(table, "slot", {0});
  EXPECT_ERROR("out of memory", Update(table, {Rule::kMomentum, {1, 1}}, {0, slot}, Range(kAll),
                                       Floats(kAll * kDim, 1)));
  for (const ColumnId column : {0, slot}) EXPECT(Find(table, column, Range(kAll)) == zeros);
}

}  // namespace tfra_compat::testing
