// The same seeded operations on a table in memory and on the GPU, compared bit for bit.

#include <map>

#include "gpu/tests/on_device.h"
#include "kernels/tests/float_table.h"
#include "kernels/tests/storage_suite.h"

namespace tfra_compat::testing {
namespace {

using Random = std::mt19937_64;
constexpr ValueType kTypes[] = {ValueType::kFloat32, ValueType::kFloat16, ValueType::kBFloat16};
const std::vector<ColumnId> kColumns = {0, 1, 2, 3};

const bool registered = RegisterStorage("gpu", [](const ShardSpec& spec) { return OnGpu(spec); });

template <typename Stored>
std::string Narrowed(const Floats& values) {
  const std::vector<Stored> stored(values.begin(), values.end());
  return {reinterpret_cast<const char*>(stored.data()), stored.size() * sizeof(Stored)};
}

std::string StoredAs(ValueType type, const Floats& values) {
  return type == ValueType::kFloat32   ? Narrowed<float>(values)
         : type == ValueType::kFloat16 ? Narrowed<Float16>(values)
                                       : Narrowed<BFloat16>(values);
}

std::string RandomValues(Random& random, ValueType type, size_t count, float middle = 0) {
  Floats values = RandomFloats(random, count);
  for (float& value : values) value += middle;
  return StoredAs(type, values);
}

bool IsFinite(ValueType type, const std::string& bytes) {
  return VisitType(type, [&](auto types) {
    using Stored = typename decltype(types)::Stored;
    const auto* values = reinterpret_cast<const Stored*>(bytes.data());
    return std::all_of(values, values + bytes.size() / sizeof(Stored),
                       [](Stored value) { return std::isfinite(static_cast<float>(value)); });
  });
}

// Everything that a checkpoint would hold.
auto Contents(const Storage& table, const std::vector<ColumnId>& columns, size_t rows_per_chunk) {
  const size_t bytes = table.spec().row_bytes();
  std::map<std::pair<Level, int64_t>, std::string> rows;
  std::vector<std::string> samples;
  const auto pools = table.Scan(columns, rows_per_chunk, [&](const RowChunk& chunk) {
    EXPECT(chunk.keys.size > 0 && chunk.keys.size <= rows_per_chunk);
    for (size_t i = 0; i < chunk.keys.size; ++i) {
      std::string& row = rows[{chunk.level, chunk.keys.data[i]}];
      for (const char* values : chunk.values) row.append(values + i * bytes, bytes);
    }
  });
  for (const Pool& pool : pools) samples.push_back(pool.samples());
  const ShardStats stats = table.Stats();
  return std::tuple(rows, samples, stats.own_rows, stats.base_rows, stats.undeclared_rows);
}

struct Pair {
  explicit Pair(const ShardSpec& spec, size_t gpu_bytes = 0)
      : spec(spec), memory(spec), gpu(OnGpu(spec, gpu_bytes)) {}

  template <typename Work>
  void Both(Work&& work) {
    work(static_cast<Storage&>(memory));
    work(static_cast<Storage&>(*gpu));
  }

  // Slots start positive, so that roots of them exist. The last is large, for centred RMSProp.
  void Initialize(Random& random) {
    for (const ColumnId id : kColumns) {
      const Pool pool(spec.type, RandomValues(random, spec.type, 64, id < 2 ? id * 1.5 : 9));
      Both([&](Storage& table) {
        table.BeginLoad({{{table.Attach(std::to_string(id)), pool}}})->Commit();
      });
    }
  }

  std::string Read(const Storage& table, ColumnId column, const Ids& ids) const {
    std::string rows(ids.size() * spec.row_bytes(), '\0');
    table.Find(column, KeysOf(ids), rows.data(), nullptr);
    return rows;
  }

  bool ReadAlike(const Ids& ids) const {
    return std::all_of(kColumns.begin(), kColumns.end(),
                       [&](ColumnId id) { return Read(memory, id, ids) == Read(*gpu, id, ids); });
  }

  bool HoldAlike(size_t rows_per_chunk) const {
    return Contents(memory, kColumns, rows_per_chunk) == Contents(*gpu, kColumns, rows_per_chunk);
  }

  void Update(Random& random, const RuleSettings& settings, const Ids& ids, bool sum) {
    // Positive, so that dividing by them does not overflow.
    const std::string operands = RandomValues(random, spec.type, ids.size() * spec.width,
                                              settings.rule == Rule::kDiv ? 2 : 0);
    const std::vector<ColumnId> columns(kColumns.begin(),
                                        kColumns.begin() + InfoOf(settings.rule).columns);
    Both([&](Storage& table) {
      table.Update({settings, columns, KeysOf(ids), operands.data(), spec.row_bytes(), spec.width,
                    nullptr, sum},
                   nullptr);
    });
  }

  const ShardSpec spec;
  MemoryTable memory;
  const std::unique_ptr<gpu::GpuStorage> gpu;
};

Ids RandomIds(Random& random, size_t count, int64_t least, int64_t end) {
  Ids ids(count);
  for (int64_t& id : ids) id = least + random() % (end - least);
  return ids;
}

// Some columns, from any of the levels, as a checkpoint or a warm start would bring them.
void RandomLoad(Random& random, Pair& pair) {
  const ShardSpec& spec = pair.spec;
  const int kind = random() % 4;
  const bool dense = kind < 2, initial = kind == 0;
  const Ids base =
      dense ? Range(spec.rows()) : RandomIds(random, kind == 2 ? 9 : 0, 0, spec.rows());
  const Ids own = RandomIds(random, random() % 2 * 30, -40, 90);
  LoadPlan plan{{}, !initial && !base.empty(), own.size(), base.size()};
  std::vector<ColumnId> columns;
  std::vector<std::string> values;
  for (const ColumnId id : kColumns) {
    if (random() % 4 == 0) continue;
    const Pool pool(spec.type, RandomValues(random, spec.type, 1 << random() % 5));
    plan.columns.push_back({id, pool, dense, own.empty() && !plan.has_base_data});
    columns.push_back(id);
    values.push_back(RandomValues(random, spec.type, (base.size() + own.size()) * spec.width));
  }
  pair.Both([&](Storage& table) {
    const auto loader = table.BeginLoad(plan);
    RowChunk chunk{initial ? Level::kInitial : Level::kBase, KeysOf(base), {}};
    for (const std::string& each : values) chunk.values.push_back(each.data());
    loader->Put(columns, chunk);
    for (const char*& each : chunk.values) each += base.size() * spec.row_bytes();
    loader->Put(columns, {Level::kOwn, KeysOf(own), chunk.values});
    loader->Commit();
  });
}

}  // namespace

// Adam's sweep is compared in the storage suite: a table in memory rounds its decay otherwise.
TEST(GpuGivesTheBitsOfMemoryUnderEveryRule) {
  Random random(1);
  for (int rule = 0; !MovesAbsentRows(static_cast<Rule>(rule)); ++rule) {
    for (const ValueType type : kTypes) {
      for (const size_t width : {1, 7, 36}) {
        Pair pair({Geometry(1000, 1, Strategy::kDiv), 0, type, width, false, true});
        pair.Initialize(random);
        for (int step = 0; step < 4; ++step) {
          RuleSettings settings{
              static_cast<Rule>(rule), {0.125, 0.75, 0.5, 0.25, 0.125, 0.0625}, step % 2 == 0};
          if (settings.rule == Rule::kFtrl) settings.scalars[4] = -0.5;
          pair.Update(random, settings, RandomIds(random, 40, -5, 20), step < 2);
        }
        // A GPU gives NaN other bits, and equal NaNs would prove little.
        Expect(IsFinite(type, pair.Read(pair.memory, 0, Range(20))) && pair.HoldAlike(16), __FILE__,
               __LINE__, InfoOf(static_cast<Rule>(rule)).name, NameOf(type), width);
      }
    }
  }
}

// CUDA's pow is within a few roundings of the host's.
TEST(GpuIsNearMemoryUnderFtrlWithAnyPowerAndAmsgrad) {
  for (const RuleSettings& settings :
       {RuleSettings{Rule::kFtrl, {0.1, 0.01, 0.01, 0.01, -0.3}},
        RuleSettings{Rule::kAmsgrad, {0.01, 0.9, 0.99, 0.1, 0.01, 1e-7}}}) {
    Random random(2);
    Pair pair(Unsharded(100, 5));
    pair.Both([&](Storage& table) {
      for (const char* name : {"w", "a", "b", "c"})
        Initialize(table, name, {settings.rule == Rule::kFtrl ? 0.5f : 0});
    });
    for (int step = 0; step < 30; ++step)
      pair.Update(random, settings, RandomIds(random, 6, 0, 20), true);
    for (const ColumnId id : kColumns)
      EXPECT(Near(Find(*pair.gpu, id, Range(20)), Find(pair.memory, id, Range(20)), 1e-4));
  }
}

// Long runs are summed in another order. Small whole numbers have the same sum in any.
TEST(GpuFollowsMemoryOnIdsThatFillABatch) {
  Random random(7);
  for (const ValueType type : kTypes) {
    Pair pair({Geometry(10, 1, Strategy::kDiv), 0, type, 37, false, true});
    pair.Both([&](Storage& table) {
      for (const char* name : {"w", "a", "b", "c"}) {
        table.BeginLoad({{{table.Attach(name), Pool(type)}}})->Commit();
      }
    });
    Ids ids;
    for (const int count : {128, 127, 129, 1, 256, 700, 200}) ids.insert(ids.end(), count, count);
    for (const Rule rule : {Rule::kAssign, Rule::kAdd, Rule::kSub, Rule::kMax, Rule::kMomentum}) {
      for (const bool sum : {false, true}) {
        Floats values(ids.size() * pair.spec.width);
        for (float& value : values) value = random() % 8 ? 0 : random() % 2 ? 1 : -1;
        const std::string operands = StoredAs(type, values);
        const std::vector<ColumnId> columns(kColumns.begin(),
                                            kColumns.begin() + InfoOf(rule).columns);
        pair.Both([&](Storage& table) {
          table.Update({{rule, {0.5, 0.5}},
                        columns,
                        KeysOf(ids),
                        operands.data(),
                        pair.spec.row_bytes(),
                        pair.spec.width,
                        nullptr,
                        sum},
                       nullptr);
        });
        Expect(pair.HoldAlike(4), __FILE__, __LINE__, NameOf(type), InfoOf(rule).name, sum);
        std::shuffle(ids.begin(), ids.end(), random);
      }
    }
  }
}

TEST(GpuFollowsMemoryThroughLoadsAndRemovals) {
  for (uint64_t seed = 0; seed < 24; ++seed) {
    Random random(seed);
    const Geometry geometry(61, 1 + seed % 4, seed % 8 < 4 ? Strategy::kMod : Strategy::kDiv);
    const int shard = random() % geometry.shards();
    Pair pair({geometry, shard, kTypes[seed % 3], 1 + random() % 9, random() % 2 == 0, true},
              seed % 2 * 2000);
    pair.Initialize(random);
    for (int step = 0; step < 60; ++step) {
      const Ids ids = RandomIds(random, random() % 50, -40, 90);
      const int kind = random() % 16;
      if (kind < 7) pair.Update(random, {Rule::kMomentum, {0.5, 0.25}}, ids, kind % 2);
      if (kind >= 7 && kind < 10) pair.Both([&](Storage& table) { table.Remove(KeysOf(ids)); });
      if (kind >= 10 && kind < 15) RandomLoad(random, pair);
      if (kind == 15) pair.Both([](Storage& table) { table.Clear(); });
      Expect(pair.ReadAlike(RandomIds(random, 60, -40, 90)) && pair.HoldAlike(1 + random() % 40),
             __FILE__, __LINE__, "seed", seed, "step", step, "kind", kind);
    }
  }
}

TEST(GpuFollowsMemoryWhileGrowingAndSpilling) {
  Random random(3);
  constexpr size_t kBudget = 1 << 20;
  Pair pair(Unsharded(1 << 20, 8), kBudget);
  pair.Initialize(random);
  for (int step = 0; step < 8; ++step) {
    Ids ids = RandomIds(random, 8000, -40000, 40000);
    for (size_t i = 0; i < ids.size(); i += 99) ids[i] = i % 2 ? INT64_MIN : INT64_MAX;
    pair.Update(random, {Rule::kAdagrad, {0.1}, true}, ids, step % 2);
    ids = RandomIds(random, 6000, -40000, 40000);
    pair.Both([&](Storage& table) { table.Remove(KeysOf(ids)); });
  }
  EXPECT(pair.ReadAlike(RandomIds(random, 20000, -40000, 40000)) && pair.HoldAlike(5000));
  const tfra_gpu_stats stats = StatsOf(*pair.gpu);
  const size_t cell_bytes = stats.own_rows * kColumns.size() * pair.spec.row_bytes();
  EXPECT(cell_bytes > 2 * kBudget && stats.spilled_bytes >= cell_bytes - kBudget);
  EXPECT(stats.bytes - stats.spilled_bytes < kBudget + 64 * stats.own_rows);
}

TEST(GpuFollowsMemoryOnPartsOfRows) {
  for (const ValueType type : kTypes) {
    Random random(4);
    Pair pair({Geometry(10, 1, Strategy::kDiv), 0, type, 23, false, true});
    pair.Initialize(random);
    const Ids ids = RandomIds(random, 60, 0, 5);
    std::vector<size_t> offsets;
    while (offsets.size() < ids.size()) offsets.push_back(random() % 21);
    const std::string operands = RandomValues(random, type, ids.size() * 3);
    for (const size_t stride : {size_t{0}, 3 * SizeOf(type)}) {
      pair.Both([&](Storage& table) {
        UpdateRequest request{{Rule::kAdd}, {0}, KeysOf(ids),   operands.data(),
                              stride,       3,   offsets.data()};
        table.Update(request, nullptr);
        const std::vector<size_t> too_far(ids.size(), 21);
        request.offsets = too_far.data();
        EXPECT_ERROR("do not fit", table.Update(request, nullptr));
      });
    }
    EXPECT(pair.HoldAlike(4));
  }
}

TEST(GpuRefusesTheKeysThatMemoryRefuses) {
  for (const Strategy strategy : {Strategy::kMod, Strategy::kDiv}) {
    for (const int shard : {0, 1, 2}) {
      const Geometry geometry(11, 3, strategy);
      Pair pair({geometry, shard, ValueType::kFloat32, 1, false, shard != 1});
      pair.Both([](Storage& table) { Initialize(table, "w", {1, 2}); });
      int refused = 0;
      for (const int64_t near :
           {INT64_MIN / 11 * pair.spec.rows(), int64_t{0}, INT64_MAX / 11 * pair.spec.rows()}) {
        for (int64_t index = near - 9; index < near + 9; ++index) {
          const std::string error = ErrorOf([&] { Find(pair.memory, 0, {0, index}); });
          EXPECT(ErrorOf([&] { Find(*pair.gpu, 0, {0, index}); }) == error);
          refused += error != "no error";
        }
      }
      EXPECT(refused > 4 && refused < 50);
    }
  }
}

}  // namespace tfra_compat::testing
