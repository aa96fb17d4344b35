// Programs on a whole shard, against plain loops over what its keys read.

#include "kernels/table/sweep.h"

#include <set>

#include "kernels/tests/float_table.h"
#include "kernels/tests/testing.h"

namespace tfra_compat::testing {
namespace {

constexpr int64_t kDeclared = 700;
constexpr size_t kWidth = 37;

// Momentum with a penalty. The second store needs the weights as they were before the first.
const Program kStep({"load 0", "load 1", "scattered 0", "scalar 0", "Mul 1 3", "Add 4 2", "Sub 0 5",
                     "store 0 6", "Add 5 0", "store 1 8"},
                    2, 1, 1);
const Program kSquares({"load 0", "Mul 0 0"}, 1, 0, 0);

double SumOfSquares(const Floats& values) {
  return std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
}

void ExpectStep(MemoryTable& table, const Ids& batch, const Ids& all, std::mt19937_64& random) {
  const Floats gradient = RandomFloats(random, batch.size() * kWidth);
  Floats w = Find(table, 0, all), m = Find(table, 1, all);
  for (size_t at = 0; at < w.size(); ++at) {
    float g = 0;
    for (size_t i = 0; i < batch.size(); ++i) {
      if (batch[i] == all[at / kWidth]) g += gradient[i * kWidth + at % kWidth];
    }
    const float step = m[at] * 0.5f + g;
    m[at] = step + w[at];
    w[at] -= step;
  }
  table.Sweep({kStep, {0, 1}, {0.5}, {{KeysOf(batch), BytesOf(gradient)}}}, OnFourThreads);
  EXPECT(Near(Find(table, 0, all), w, 1e-6) && Near(Find(table, 1, all), m, 1e-6));
}

}  // namespace

TEST(ASweepChangesEveryLevelAndASumCountsEachRowOnce) {
  std::mt19937_64 random(1);
  for (const bool wide : {false, true}) {
    for (const bool has_base_rows : {false, true}) {
      ShardSpec spec = Unsharded(kDeclared, kWidth, wide);
      spec.fresh_ids = !wide;
      MemoryTable table(spec);
      // With a constant, the pool's mean is what each of its rows holds.
      Initialize(table, "w", {0.25});
      Initialize(table, "m", {0.125});
      if (has_base_rows) Assign(table, 0, RandomFloats(random, kDeclared * kWidth));
      const Ids all = Range(3 * kDeclared);
      std::set<int64_t> stored;
      for (int step = 0; step < 6; ++step) {
        Ids batch(60);
        for (int64_t& key : batch) stored.insert(key = random() % (2 * kDeclared));
        if (step % 2 == 1) table.Scale(step / 2 % 2, 0.5);
        ExpectStep(table, batch, all, random);
        table.Remove(KeysOf({batch[0], batch[1]}));
        stored.erase(batch[0]), stored.erase(batch[1]);

        Ids terms(stored.begin(), stored.end());
        for (int64_t row = 0; row < kDeclared; ++row) {
          const bool is_taken = stored.count(row) || (wide && stored.count(row + kDeclared));
          if (!is_taken) terms.push_back(row);
        }
        const double expected = SumOfSquares(Find(table, 0, terms));
        for (const double sum :
             {*table.Sum({kSquares, {0}}, OnFourThreads), SumByScanning(table, {kSquares, {0}})}) {
          EXPECT(std::fabs(sum / expected - 1) < 1e-6);
        }
      }
    }
  }
}

TEST(SweepsLookupsAndScansRunTogether) {
  MemoryTable table(Unsharded(1 << 20, kWidth));
  Initialize(table, "w", {0});
  const Program add({"load 0", "scattered 0", "Add 0 1", "number 2", "Add 2 3", "store 0 4"}, 1, 0,
                    1);
  const Floats ones(2 * kWidth, 1);
  OnFourThreads(400, [&](size_t i) {
    const Ids batch{0, static_cast<int64_t>(i + 1)};
    table.Sweep({add, {0}, {}, {{KeysOf(batch), BytesOf(ones)}}}, nullptr);
    Find(table, 0, batch);
    if (i % 50 == 0) SumByScanning(table, {kSquares, {0}});
  });
  const Floats rows = Find(table, 0, {0, 400, 401});
  EXPECT(rows[0] == 1200 && rows[kWidth] == 801 && rows[2 * kWidth] == 800);
}

TEST(AProgramThatMakesNoSenseIsRefused) {
  for (const char* line : {"", "load 1", "load -1", "Mul 0", "Mul 0 1", "Neg 0 0", "scalar 0",
                           "Gather 0", "apply adam 0 0 0 0 0", "number x"}) {
    EXPECT_ERROR("not an instruction", Program({"load 0", line}, 1, 0, 0));
  }
  MemoryTable table(Unsharded(kDeclared, kWidth));
  Initialize(table, "w", {1, 2});
  Initialize(table, "m", {1, 2, 3, 4});
  EXPECT_ERROR("pools of 4 and of 2", table.Sweep({kStep, {0, 1}, {0.5}, {{}}}, nullptr));
}

}  // namespace tfra_compat::testing
