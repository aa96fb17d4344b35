// What every Storage must do, against plain maps.

#include <atomic>
#include <cstdlib>
#include <map>

#include "kernels/tests/float_table.h"
#include "kernels/tests/storage_suite.h"

namespace tfra_compat::testing {
namespace {

constexpr int64_t kRows = 37;
constexpr size_t kWidth = 3;

// The three levels of storage.h, written for clarity. Weights and one slot.
class Model {
 public:
  using Cells = std::array<Floats, 2>;

  explicit Model(const ShardSpec& spec) : wide_(spec.wide), fresh_ids_(spec.fresh_ids) {}

  Floats Read(int column, int64_t key) const {
    if (own_.count(key)) return own_.at(key)[column];
    const int64_t row = FloorMod(key, fresh_ids_ ? 2038074743 : kRows);
    if (base_.count(fresh_ids_ ? key : row)) return base_.at(row)[column];
    return Drawn(column, key);
  }

  Floats Drawn(int column, int64_t key) const {
    const int64_t row = FloorMod(key, fresh_ids_ ? 2038074743 : kRows);
    Floats drawn(kWidth);
    PoolOf(pools_[column]).Draw(row, kWidth, reinterpret_cast<char*>(drawn.data()));
    return drawn;
  }

  Cells& Write(int64_t key) {
    if (InPlace(key)) return base_[key];
    return own_.emplace(key, Cells{Read(0, key), Read(1, key)}).first->second;
  }

  // `rows` may be empty.
  void Replace(int column, const Floats& pool, const Floats& rows, bool initial) {
    if (content_[1 - column] != kData) own_.clear(), base_data_ &= base_.size() < kRows;
    if (content_[1 - column] == kPool) base_.clear(), base_data_ = false;
    content_[column] = rows.empty() ? kPool : initial ? kInitialRows : kData;
    pools_[column] = pool;
    auto own = std::exchange(own_, {});
    auto base = std::exchange(base_, {});
    for (int64_t row = 0; row < kRows; ++row) {
      if (rows.empty() && !base.count(row)) continue;
      Cells cells = {Read(0, row), Read(1, row)};
      if (base.count(row)) cells[1 - column] = base[row][1 - column];
      if (!rows.empty()) cells[column].assign(&rows[row * kWidth], &rows[row * kWidth] + kWidth);
      base_[row] = cells;
    }
    base_data_ |= !rows.empty() && !initial;
    for (auto& [key, cells] : own) Write(key)[1 - column] = cells[1 - column];
  }

  void Scale(int column, float factor) {
    for (float& value : pools_[column]) value *= factor;
    for (auto* level : {&own_, &base_}) {
      for (auto& [key, cells] : *level) {
        for (float& value : cells[column]) value *= factor;
      }
    }
  }

  bool MayHave(int64_t key, Level level) const {
    if (own_.count(key)) return level == Level::kOwn;
    if (!base_data_ || !base_.count(fresh_ids_ ? key : FloorMod(key, kRows))) {
      return level == Level::kInitial;
    }
    // Base data counts as initial by its bits, which rounding and the sign of a zero decide.
    const bool is_like_pool = Near(Read(0, key), Drawn(0, key), 1e-5);
    return level == Level::kBase || (level == Level::kInitial && is_like_pool);
  }

  void Remove(int64_t key) {
    if (InPlace(key) || (wide_ && base_data_)) base_.erase(FloorMod(key, kRows));
    own_.erase(key);
  }

  void Clear() {
    own_.clear();
    if (std::exchange(base_data_, false)) base_.clear();
    for (Content& content : content_)
      content = std::min(content, base_.empty() ? kPool : kInitialRows);
  }

  void MarkWritten(int column) { content_[column] = kData; }
  size_t own_rows() const { return own_.size(); }
  size_t base_rows() const { return base_data_ ? base_.size() : 0; }
  const Floats& pool(int column) const { return pools_[column]; }

 private:
  enum Content { kPool, kInitialRows, kData };

  bool InPlace(int64_t key) const { return base_data_ && !wide_ && base_.count(key); }

  const bool wide_, fresh_ids_;
  std::array<Floats, 2> pools_ = {Floats{0}, Floats{0}};
  std::array<Content, 2> content_ = {kPool, kPool};
  std::map<int64_t, Cells> own_, base_;
  bool base_data_ = false;
};

Ids RandomKeys(std::mt19937_64& random, size_t count) {
  const Ids edges = {INT64_MIN, INT64_MIN + 1, -2, -1, 0, kRows - 1, kRows, INT64_MAX};
  Ids keys(count);
  for (int64_t& key : keys) {
    const int kind = random() % 8;
    key = kind == 0  ? edges[random() % edges.size()]
          : kind < 5 ? random() % kRows
                     : random() % 400 - 100;
  }
  return keys;
}

void RandomUpdate(std::mt19937_64& random, Storage& table, Model& model) {
  const Ids keys = RandomKeys(random, random() % 40);
  const Floats operands = RandomFloats(random, keys.size() * kWidth);
  const bool sum_duplicates = random() % 2;
  Update(table, {Rule::kMomentum, {0.5, 0.25}}, {0, 1}, keys, operands, sum_duplicates);
  // Keys read their base as it was before the batch.
  for (const int64_t key : keys) model.Write(key);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (sum_duplicates && std::count(keys.begin(), keys.begin() + i, keys[i])) continue;
    auto& [weights, velocity] = model.Write(keys[i]);
    for (size_t j = 0; j < kWidth; ++j) {
      float gradient = 0;
      for (size_t k = i; k < (sum_duplicates ? keys.size() : i + 1); ++k) {
        if (keys[k] == keys[i]) gradient += operands[k * kWidth + j];
      }
      velocity[j] = velocity[j] * 0.25f + gradient;
      weights[j] -= 0.5f * velocity[j];
    }
  }
  for (const int column : {0, 1}) model.MarkWritten(column);
}

void RandomOperation(std::mt19937_64& random, Storage& table, Model& model) {
  const int column = random() % 2, kind = random() % 40;
  if (kind < 26) {
    RandomUpdate(random, table, model);
  } else if (kind < 30) {
    const Ids keys = RandomKeys(random, random() % 20);
    table.Remove(KeysOf(keys));
    for (const int64_t key : keys) model.Remove(key);
  } else if (kind < 34) {
    const float factor = random() % 8 == 0 ? 0 : 0.75;
    table.Scale(column, factor);
    model.Scale(column, factor);
  } else if (kind < 39) {
    const Floats pool = RandomFloats(random, random() % 2 ? 1 : 1 << random() % 7);
    Floats rows = RandomFloats(random, kind < 36 ? 0 : kRows * kWidth);
    // As in a slot, where the rows that were never trained hold the initializer's constant.
    for (size_t at = 0, untrained = random() % 5; at < rows.size(); at += kWidth) {
      if (random() % 4 < untrained) std::fill_n(&rows[at], kWidth, pool[0]);
    }
    const bool initial = kind < 38;
    const auto loader =
        table.BeginLoad({{{column, PoolOf(pool), !rows.empty(), initial}}, !initial});
    const Level level = initial ? Level::kInitial : Level::kBase;
    if (!rows.empty()) loader->Put({column}, {level, KeysOf(Range(kRows)), {BytesOf(rows)}});
    loader->Commit();
    model.Replace(column, pool, rows, initial);
  } else {
    table.Clear();
    model.Clear();
  }
}

const bool memory_registered = RegisterStorage(
    "memory", [](const ShardSpec& spec) { return std::make_unique<MemoryTable>(spec); });

}  // namespace

STORAGE_TEST(RandomOperationsMatchPlainMaps) {
  // For storages whose every call crosses a network.
  const char* seeds = std::getenv("STORAGE_TEST_SEEDS");
  for (int seed = 0; seed < (seeds ? std::atoi(seeds) : 40); ++seed) {
    std::mt19937_64 random(seed);
    ShardSpec spec = Unsharded(kRows, kWidth, /*wide=*/seed % 3 == 1);
    spec.fresh_ids = seed % 3 == 0;
    const auto storage = make(spec);
    Storage& table = *storage;
    Model model(spec);
    for (const char* name : {"weights", "slot"}) Initialize(table, name, {0});
    for (int step = 0; step < 250; ++step) {
      RandomOperation(random, table, model);
      const Ids keys = RandomKeys(random, 30);
      for (const int column : {0, 1}) {
        const Floats rows = Find(table, column, keys);
        for (size_t i = 0; i < keys.size(); ++i) {
          const Floats row(&rows[i * kWidth], &rows[i * kWidth] + kWidth);
          Expect(Near(row, model.Read(column, keys[i]), 1e-5), __FILE__, __LINE__, "seed", seed,
                 "step", step, "key", keys[i], "column", column);
        }
      }
      if (step % 10 == 0) {
        std::vector<Level> levels(keys.size());
        table.LevelsOf(0, KeysOf(keys), levels.data());
        for (size_t i = 0; i < keys.size(); ++i) EXPECT(model.MayHave(keys[i], levels[i]));
      }
      const ShardStats stats = table.Stats();
      EXPECT(stats.own_rows == model.own_rows() && stats.base_rows == model.base_rows());
    }
  }
}

STORAGE_TEST(ManyThreadsLoseNoUpdate) {
  constexpr int kWriters = 8, kSteps = 150, kHot = 64, kNewPerStep = 20;
  const auto storage = make(Unsharded(1000, 4));
  Storage& table = *storage;
  const ColumnId count = Initialize(table, "count", {0}), twin = Initialize(table, "twin", {0});
  std::atomic<bool> done{false}, torn{false};
  std::thread reader([&] {
    while (!done) {
      const Floats rows = Find(table, count, Range(kHot));
      for (size_t i = 0; i < rows.size(); ++i) torn = torn || rows[i] != rows[i / 4 * 4];
    }
  });
  // Momentum 1 and rate 0 count in the slot, and leave the first column to a separate update.
  std::vector<std::thread> writers;
  for (int writer = 0; writer < kWriters; ++writer) {
    writers.emplace_back([&] {
      for (int step = 0; step < kSteps; ++step) {
        Ids ids = Range(kHot);
        for (int i = 0; i < kNewPerStep; ++i) ids.push_back(-1 - step * kNewPerStep - i);
        const Floats ones(ids.size() * 4, 1);
        Update(table, {Rule::kAdd}, {count}, ids, ones);
        Update(table, {Rule::kMomentum, {0, 1}}, {count, twin}, ids, ones, true);
      }
    });
  }
  for (std::thread& writer : writers) writer.join();
  done = true;
  reader.join();
  EXPECT(!torn);
  EXPECT(table.Stats().own_rows == kHot + kSteps * kNewPerStep);
  Ids raced = Range(kSteps * kNewPerStep);
  for (int64_t& id : raced) id = -1 - id;
  for (const ColumnId column : {count, twin}) {
    EXPECT(Find(table, column, Range(kHot)) == Floats(kHot * 4, kWriters * kSteps));
    EXPECT(Find(table, column, raced) == Floats(raced.size() * 4, kWriters));
  }
}

STORAGE_TEST(LargeBatchesOnSeveralThreadsCountEveryDuplicate) {
  const auto storage = make(Unsharded(1 << 20, 8));
  Storage& table = *storage;
  const ColumnId column = Initialize(table, "weights", {0});
  Ids ids(60000);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = i % 20000 * 7919;
  for (const bool sum : {false, true})
    Update(table, {Rule::kAdd}, {column}, ids, Floats(ids.size() * 8, 1), sum);
  EXPECT(Find(table, column, ids) == Floats(ids.size() * 8, 6));
  EXPECT(table.Stats().own_rows == 20000);
}

STORAGE_TEST(ScanSeesEachRowOnceWithItsSlotWhileOthersWrite) {
  const auto storage = make(Unsharded(100, 2, true));
  Storage& table = *storage;
  const std::vector<ColumnId> columns = {Initialize(table, "weights", {0}),
                                         Initialize(table, "slot", {0})};
  Assign(table, columns[0], Floats(200));
  // With rate -1 and momentum 0, a first update sets both columns to the operand.
  const auto insert = [&](int64_t first, int64_t count) {
    Ids ids = Range(count);
    for (int64_t& id : ids) id += first;
    Update(table, {Rule::kMomentum, {-1, 0}}, columns, ids, Floats(count * 2, first + 1));
  };
  insert(0, 3000);
  std::atomic<bool> done{false};
  std::thread writer([&] {
    for (int64_t first = 3000; !done && first < 200000; first += 50) insert(first, 50);
  });
  std::map<int64_t, int> seen;
  bool together = true;
  table.Scan(columns, 64, [&](const RowChunk& chunk) {
    together &= std::memcmp(chunk.values[0], chunk.values[1], chunk.keys.size * 8) == 0;
    for (const int64_t key : chunk.keys) seen[key] += chunk.level == Level::kOwn;
    std::this_thread::yield();
  });
  done = true;
  writer.join();
  EXPECT(together);
  for (int64_t key = 0; key < 3000; ++key) EXPECT(seen[key] == 1);
  for (const auto& [key, times] : seen) EXPECT(times == 1);
}

STORAGE_TEST(AdamMatchesASweepOverEveryRow) {
  constexpr size_t kAll = 200, kSize = kAll * kWidth;
  for (const bool adopted : {false, true}) {
    std::mt19937_64 random(3);
    const auto storage = make(Unsharded(kAll, kWidth));
    Storage& table = *storage;
    const std::vector<ColumnId> columns = {Initialize(table, "w", RandomFloats(random, 64)),
                                           Initialize(table, "m", {0}),
                                           Initialize(table, "v", {0})};
    if (adopted) {
      Assign(table, 1, RandomFloats(random, kSize));
      Assign(table, 2, Floats(kSize, 0.5));
    }
    Floats w = Find(table, 0, Range(kAll)), m = Find(table, 1, Range(kAll)),
           v = Find(table, 2, Range(kAll));
    for (int step = 0; step < 900; ++step) {
      // Rare ids come back long after they have stopped moving.
      const Ids ids = {static_cast<int64_t>(random() % (step % 3 ? 4 : kAll))};
      const Floats g = RandomFloats(random, kWidth);
      Update(table, {Rule::kAdam, {0.01f, 0.9f, 0.999f, 0.1f, 0.001f, 1e-8f}}, columns, ids, g,
             true);
      for (size_t i = 0; i < kSize; ++i) {
        const float gradient = static_cast<int64_t>(i / kWidth) == ids[0] ? g[i % kWidth] : 0;
        m[i] = m[i] * 0.9f + gradient * 0.1f;
        v[i] = v[i] * 0.999f + gradient * gradient * 0.001f;
        w[i] -= 0.01f * m[i] / (std::sqrt(v[i]) + 1e-8f);
      }
    }
    EXPECT(Near(Find(table, 0, Range(kAll)), w, 2e-6));
    EXPECT(Near(Find(table, 1, Range(kAll)), m, 1e-7));
    EXPECT(Near(Find(table, 2, Range(kAll)), v, 1e-6));
  }
}

STORAGE_TEST(ConcurrentAdamStepsAllCount) {
  const auto storage = make(Unsharded(100, 1));
  Storage& table = *storage;
  const std::vector<ColumnId> columns = {Initialize(table, "w", {0}), Initialize(table, "m", {0}),
                                         Initialize(table, "v", {0})};
  OnFourThreads(400, [&](size_t) {
    Update(table, {Rule::kAdam, {0.1, 1, 1, 1, 1, 1}}, columns, Range(200), Floats(200, 1), true);
  });
  EXPECT(Find(table, 1, Range(200)) == Floats(200, 400));
}

TEST(AFailedAllocationChangesNothing) {
  for (size_t limit = 20 << 10; limit < 400 << 10; limit += 13 << 10) {
    MemoryTable table(Unsharded(1 << 30, 8), limit);
    const std::vector<ColumnId> columns = {Initialize(table, "w", {1, 2}),
                                           Initialize(table, "sum", {1})};
    Ids ids;
    Floats before;
    std::string error = "no error";
    while (error == "no error") {
      ids = Range(ids.size() + 70);
      before = Find(table, 0, ids);
      error = ErrorOf([&] {
        Update(table, {Rule::kAdagrad, {1}, true}, columns, ids, Floats(ids.size() * 8, 1));
      });
    }
    EXPECT(error.find("out of memory") != std::string::npos);
    EXPECT_ERROR("out of memory", table.BeginLoad({{{0, std::nullopt, true, false}}, true}));
    EXPECT(Find(table, 0, ids) == before && table.Stats().own_rows == ids.size() - 70);
    Update(table, {Rule::kAssign}, {0}, {0}, Floats(8, 7));
    EXPECT(Find(table, 0, {0}) == Floats(8, 7));
  }
}

STORAGE_TEST(BadRequestsAreRefusedWhole) {
  const auto storage =
      make({Geometry(10, 2, Strategy::kMod), 1, ValueType::kFloat32, 1, false, false});
  Storage& table = *storage;
  const ColumnId weights = Initialize(table, "weights", {5}), slot = table.Attach("slot");
  EXPECT_ERROR("id -1 is negative", Update(table, {Rule::kAdd}, {weights}, {0, -1}, {1, 1}));
  EXPECT_ERROR("beyond the int64", Update(table, {Rule::kAdd}, {weights}, {0, INT64_MAX}, {1, 1}));
  EXPECT_ERROR("slot is uninitialized",
               Update(table, {Rule::kAdagrad, {1}}, {weights, slot}, {0}, {1}));
  EXPECT_ERROR("distinct", Update(table, {Rule::kAdagrad, {1}}, {weights, weights}, {0}, {1}));
  EXPECT_ERROR("not negative", table.Scale(weights, -1));
  EXPECT(Find(table, weights, {0}) == Floats{5} && table.Stats().own_rows == 0);
  Update(table, {Rule::kAdd}, {weights}, {}, {});
  EXPECT(Find(table, weights, {}).empty());
}

STORAGE_TEST(AnAbandonedLoadLeavesItsColumnUninitialized) {
  const auto storage = make(Unsharded(4, 1));
  Storage& table = *storage;
  const ColumnId weights = Initialize(table, "weights", {5}), slot = Initialize(table, "slot", {6});
  Update(table, {Rule::kAdd}, {slot}, {2}, {1});
  table.BeginLoad({{{weights, std::nullopt, true, false}}, true});
  EXPECT(!table.IsInitialized(weights));
  EXPECT(Find(table, slot, {1, 2}) == Floats{6, 7});
}

}  // namespace tfra_compat::testing
