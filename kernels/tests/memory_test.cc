// The memory under a table, and how it is taken as the table grows.

#include <map>

#include "kernels/table/pages.h"
#include "kernels/tests/float_table.h"
#include "kernels/tests/testing.h"

namespace tfra_compat::testing {

TEST(BlocksComeZeroedAndNeverOverlap) {
  std::atomic<bool> sound{true};
  OnFourThreads(4, [&](size_t seed) {
    std::mt19937_64 random(seed);
    std::vector<std::pair<Block, std::string>> held(20);
    MemoryBudget budget(SIZE_MAX);
    for (int turn = 0; turn < 300; ++turn) {
      auto& [block, content] = held[random() % held.size()];
      if (block.data() && content != std::string_view(block.data(), content.size())) sound = false;
      content.assign(1 + (random() % (2 * kHugePage) >> random() % 12), '\0');
      block = Block(&budget, content.size());
      if (content != std::string_view(block.data(), content.size())) sound = false;
      content.assign(content.size(), static_cast<char>(1 + random() % 255));
      content.copy(block.data(), content.size());
    }
    held.clear();
    if (budget.used() != 0) sound = false;
  });
  EXPECT(sound);
}

TEST(SmallBlocksShareHugePagesAndTheirGapsJoin) {
  MemoryBudget budget(SIZE_MAX);
  const auto page_of = [](const Block& block) {
    return reinterpret_cast<uintptr_t>(block.data()) / kHugePage;
  };
  std::map<uintptr_t, std::vector<Block>> by_page;
  for (int i = 0; i < 32; ++i) {
    Block block(&budget, kHugePage / 8);
    by_page[page_of(block)].push_back(std::move(block));
  }
  EXPECT(by_page.size() == 4);
  auto& [page, blocks] = *by_page.begin();
  for (const int i : {2, 4, 3}) blocks[i] = Block();
  EXPECT(page_of(Block(&budget, kHugePage / 8 * 3)) == page);
}

TEST(IndexesThatFillTogetherGrowApart) {
  MemoryBudget budget(SIZE_MAX);
  std::array<KeyIndex, kSegments> indexes;
  size_t most_at_once = 0, growths = 0;
  for (size_t keys = 1; keys < 30000; ++keys) {
    size_t grown = 0;
    for (KeyIndex& index : indexes) {
      const size_t before = budget.used();
      index.Reserve(&budget, keys);
      grown += keys > 10000 && budget.used() != before;
    }
    most_at_once = std::max(most_at_once, grown);
    growths += grown;
  }
  EXPECT(growths >= 2 * kSegments && growths <= 3 * kSegments && most_at_once <= 3);
}

TEST(TablesTakeTheSameBytesInWhicheverOrderTheyGrow) {
  const auto bytes_of_another = [] {
    MemoryTable table(Unsharded(10, 1));
    Initialize(table, "w", {1});
    Update(table, {Rule::kAdd}, {0}, Range(5000), Floats(5000, 1));
    return table.Stats().bytes;
  };
  const size_t first = bytes_of_another();
  for (int turn = 0; turn < 4; ++turn) EXPECT(bytes_of_another() == first);
}

}  // namespace tfra_compat::testing
