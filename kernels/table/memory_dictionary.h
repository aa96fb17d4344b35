// A Dictionary in host memory.
//
// A KeyIndex leads from an index to the cell of its string, and a short string lies in the cell
// itself. The rare strings that found their home taken are also listed by text, so that a search
// never probes and an erasure leaves no tombstone.

#ifndef KERNELS_TABLE_MEMORY_DICTIONARY_H_
#define KERNELS_TABLE_MEMORY_DICTIONARY_H_

#include <map>

#include "kernels/table/chunked_array.h"
#include "kernels/table/dictionary.h"
#include "kernels/table/key_index.h"
#include "kernels/table/shared_mutex.h"

namespace tfra_compat {

class MemoryDictionary final : public Dictionary {
 public:
  explicit MemoryDictionary(int64_t stride) : stride_(stride) {}
  ~MemoryDictionary() override { Clear(); }

  void Find(const std::string_view* texts, std::vector<int64_t>& indices) const override;
  void Insert(const std::string_view* texts, std::vector<int64_t>& indices) override;
  void Erase(const std::string_view* texts, const std::vector<int64_t>& indices) override;
  std::vector<std::optional<std::string>> TextsOf(Keys indices) const override;
  void Clear() override;

  // Of the index and the cells, without the long strings.
  size_t bytes() const { return budget_.used(); }

 private:
  class Cell;
  static constexpr size_t kCellBytes = 32;

  Cell& CellAt(Row row) const;
  const Cell* CellOf(Row row) const;  // Null for kNoRow.
  std::optional<int64_t> IndexOf(std::string_view text, int64_t home, const Cell* at_home) const;
  // Replaces the homes of the strings that it knows, and returns the positions of the others.
  std::vector<size_t> Resolve(const std::string_view* texts, std::vector<int64_t>& indices) const;
  int64_t Add(std::string_view text, int64_t home);

  const int64_t stride_;
  MemoryBudget budget_{PhysicalMemoryBytes()};
  mutable SharedMutex mutex_;
  KeyIndex index_;
  ChunkedArray cells_{&budget_, kCellBytes};
  Row cells_issued_ = 0;
  Row first_free_ = kNoRow;  // Each free cell holds the number of the next.
  std::map<std::string, int64_t, std::less<>> displaced_;
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_MEMORY_DICTIONARY_H_
