// The parts that a table is made of.

#include <set>
#include <unordered_map>

#include "kernels/tests/float_table.h"
#include "kernels/tests/testing.h"

namespace tfra_compat::testing {

TEST(GeometryGivesEveryKeyItsOwnPlace) {
  std::mt19937_64 random(1);
  for (const Strategy strategy : {Strategy::kMod, Strategy::kDiv}) {
    for (const auto& [rows, shards] :
         {std::pair{3, 2}, {10, 1}, {1003, 3}, {2000000000, 7}, {4, 4}}) {
      const Geometry geometry(rows, shards, strategy);
      Ids keys = {0, -1, -2, rows - 1, rows, INT64_MAX, INT64_MIN, INT64_MIN + 1};
      for (int i = 0; i < 1000; ++i) keys.push_back(static_cast<int64_t>(random()) >> (i % 60));
      for (const int64_t key : keys) {
        const Geometry::Location at = geometry.Locate(key),
                                 base = geometry.Locate(FloorMod(key, rows));
        EXPECT(geometry.KeyAt(at.shard, at.index) == key);
        EXPECT(at.shard == base.shard &&
               FloorMod(at.index, geometry.RowsIn(at.shard)) == base.index);
      }
    }
  }
  EXPECT(!Geometry(10, 2, Strategy::kMod).KeyAt(0, INT64_MAX));
  EXPECT_ERROR("cannot be split", Geometry(2, 3, Strategy::kMod));
}

TEST(GeometryRoutesDeclaredIdsAsTensorFlowDocuments) {
  const auto shards_of = [](Strategy strategy) {
    std::vector<int> shards;
    for (int id = 0; id < 13; ++id) shards.push_back(Geometry(13, 5, strategy).Locate(id).shard);
    return shards;
  };
  EXPECT(shards_of(Strategy::kMod) == std::vector{0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0, 1, 2});
  EXPECT(shards_of(Strategy::kDiv) == std::vector{0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 4});
}

TEST(NoTwoRowsOfAPoolStartAlike) {
  Floats samples(256);
  std::iota(samples.begin(), samples.end(), 0);
  const Pool pool = PoolOf(samples);
  std::set<Floats> rows;
  for (int64_t row = 0; row < 256 * 128; ++row) {
    Floats drawn(4);  // Room for doubles, which the compiler cannot rule out.
    pool.Draw(row, 2, reinterpret_cast<char*>(drawn.data()));
    rows.insert(drawn);
  }
  EXPECT(rows.size() == 256 * 128);
  EXPECT_ERROR("power of two", PoolOf(Floats(3)));
  EXPECT_ERROR("power of two", PoolOf({}));
}

template <typename Narrow>
static void CheckRounding(uint16_t infinity) {
  const auto value_of = [](uint16_t bits) {
    Narrow narrow(0.0f);
    std::memcpy(static_cast<void*>(&narrow), &bits, sizeof(bits));
    return static_cast<float>(narrow);
  };
  const auto bits_of = [](float value) { return BitCast<uint16_t>(Narrow(value)); };
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = value_of(bits), high = value_of(bits + 1), middle = low + (high - low) / 2;
    EXPECT(low < high && bits_of(low) == bits && bits_of(-low) == (bits | 0x8000));
    EXPECT(bits_of(std::nextafter(middle, low)) == bits &&
           bits_of(std::nextafter(middle, high)) == bits + 1);
    EXPECT(bits_of(middle) == bits + (bits & 1));
  }
  EXPECT(bits_of(3.4e38f) == infinity && std::isinf(value_of(infinity)));
  EXPECT(std::isnan(static_cast<float>(Narrow(NAN))));
}

TEST(NarrowFloatsRoundToNearestEven) {
  CheckRounding<Float16>(0x7C00);
  CheckRounding<BFloat16>(0x7F80);
  EXPECT(BitCast<uint16_t>(Float16(1.5f)) == 0x3E00 && BitCast<uint16_t>(BFloat16(1.5f)) == 0x3FC0);
}

TEST(KeyIndexMatchesAMap) {
  std::mt19937_64 random(2);
  MemoryBudget budget(1 << 30);
  KeyIndex index;
  std::unordered_map<int64_t, Row> map;
  for (Row step = 0; step < 200000; ++step) {
    // Multiples of a large power of two defeat weak hashes.
    const auto key = static_cast<int64_t>((random() % 3000) << (step % 2 ? 52 : 0));
    const Row expected = map.count(key) ? map[key] : kNoRow;
    EXPECT(index.Find(key) == expected);
    if (random() % 3 == 0) {
      EXPECT(index.Erase(key) == expected);
      map.erase(key);
    } else if (expected == kNoRow) {
      index.Reserve(&budget, index.size() + 1);
      index.Insert(key, map[key] = step);
    }
    EXPECT(index.size() == map.size());
  }
}

TEST(KeyIndexMatchesAMapWhileItMovesToALargerArray) {
  std::mt19937_64 random(3);
  MemoryBudget budget(1 << 30);
  KeyIndex index;
  std::vector<Row> rows;  // By key.
  size_t size = 0, steps_with_two_arrays = 0, last_bytes = 0;
  const auto expect_all = [&] {
    size_t seen = 0;
    index.ForEach([&](int64_t key, Row row) { seen += rows[key] == row; });
    EXPECT(seen == size && index.size() == size);
    for (size_t key = 0; key < rows.size(); ++key) EXPECT(index.Find(key) == rows[key]);
  };
  for (size_t grown_at = 0; size < 200000;) {
    index.Reserve(&budget, size + 1);
    if (budget.used() > last_bytes) grown_at = rows.size();
    if (budget.used() < last_bytes) steps_with_two_arrays += rows.size() - grown_at;
    last_bytes = budget.used();
    if (size > 30000 && rows.size() == grown_at + 100) expect_all();
    rows.push_back(rows.size());
    index.Insert(rows.back(), rows.back());
    ++size;
    const size_t key = random() % rows.size();
    EXPECT(index.Find(key) == rows[key]);
    if (random() % 4 != 0) continue;
    size -= rows[key] != kNoRow;
    EXPECT(index.Erase(key) == std::exchange(rows[key], kNoRow));
  }
  EXPECT(steps_with_two_arrays > 1000);
  // A leap past the next size, in the middle of a move.
  while (budget.used() <= last_bytes) {
    last_bytes = budget.used();
    index.Reserve(&budget, ++size);
    rows.push_back(rows.size());
    index.Insert(rows.back(), rows.back());
  }
  index.Reserve(&budget, 3 * size);
  expect_all();
}

TEST(ChunkedArrayNeverMovesAnItem) {
  MemoryBudget budget(1 << 30);
  {
    ChunkedArray array(&budget, sizeof(Row));
    std::vector<const char*> addresses;
    for (Row row = 0; row < 100000; ++row) {
      array.Reserve(row + 1);
      array.As<Row>(row) = row;
      addresses.push_back(array.At(row));
    }
    array.Trim(100000);
    for (Row row = 0; row < 100000; ++row)
      EXPECT(array.At(row) == addresses[row] && array.As<Row>(row) == row);
    EXPECT(budget.used() <= 100000 * sizeof(Row) * 5 / 4);
  }
  EXPECT(budget.used() == 0);
}

TEST(EveryInstructionSetAndWidthGivesTheSameBits) {
  constexpr size_t kWidth = 301;  // More than a tile, and no multiple of a vector.
  constexpr size_t kLines = 288;  // Whole cache lines, which have a loop of their own.
  for (int number = 0; number <= static_cast<int>(Rule::kAmsgrad); ++number) {
    for (const bool flag : {false, true}) {
      const RuleSettings settings{
          static_cast<Rule>(number), {0.1, 0.5, 0.25, 0.125, -0.5, 0.01}, flag};
      const auto run = [&](InstructionSet set, size_t width) {
        Floats cells(4 * kWidth);
        for (size_t i = 0; i < cells.size(); ++i)
          cells[i] = 0.25f + i * 0.01f * (i >= 2 * kWidth ? 9 : 0.1f);
        std::mt19937_64 random(number);
        const Floats operands = RandomFloats(random, 2 * kWidth), before = cells;
        const uint32_t next[] = {1, kEndOfChain};
        RowWork work{};
        for (size_t c = 0; c < InfoOf(settings.rule).columns; ++c) {
          work.cells[c] = reinterpret_cast<char*>(&cells[c * kWidth]);
        }
        KernelsFor(ValueType::kFloat32, set)
            .apply(settings, {BytesOf(operands), kWidth * sizeof(float), width, next}, &work, 1);
        EXPECT(cells != before);
        std::string bits;
        for (size_t c = 0; c < 4; ++c) bits.append(BytesOf(cells) + c * kWidth * 4, kLines * 4);
        return std::pair(bits, std::string(BytesOf(cells), cells.size() * sizeof(float)));
      };
      const auto plain = run(InstructionSet::kBaseline, kWidth);
      EXPECT(run(BestInstructionSet(), kWidth) == plain);
      EXPECT(run(InstructionSet::kBaseline, kLines).first == plain.first);
      EXPECT(run(BestInstructionSet(), kLines).first == plain.first);
    }
  }
}

}  // namespace tfra_compat::testing
