#include "kernels/table/memory_dictionary.h"

#include <algorithm>
#include <cstring>
#include <memory>

namespace tfra_compat {

class MemoryDictionary::Cell {
 public:
  std::string_view text() const { return {IsLong() ? Held<char*>() : bytes_, size_}; }
  Row next_free() const { return Held<Row>(); }

  // `copy` is null for a text that fits.
  void Fill(std::string_view text, std::unique_ptr<char[]> copy) noexcept {
    size_ = text.size();
    std::copy(text.begin(), text.end(), copy ? copy.get() : bytes_);
    if (copy) Hold(copy.release());
  }

  void Free(Row next) noexcept {
    if (IsLong()) delete[] Held<char*>();
    size_ = 0;
    Hold(next);
  }

  static constexpr size_t kRoom = kCellBytes - sizeof(uint32_t);

 private:
  bool IsLong() const { return size_ > kRoom; }

  template <typename T>
  T Held() const {
    T value;
    std::memcpy(&value, bytes_, sizeof(value));
    return value;
  }

  template <typename T>
  void Hold(T value) {
    std::memcpy(bytes_, &value, sizeof(value));
  }

  char bytes_[kRoom];
  uint32_t size_;
};

inline MemoryDictionary::Cell& MemoryDictionary::CellAt(Row row) const {
  return cells_.As<Cell>(row);
}

inline const MemoryDictionary::Cell* MemoryDictionary::CellOf(Row row) const {
  return row == kNoRow ? nullptr : &CellAt(row);
}

inline std::optional<int64_t> MemoryDictionary::IndexOf(std::string_view text, int64_t home,
                                                        const Cell* at_home) const {
  if (at_home && at_home->text() == text) return home;
  const auto found = displaced_.find(text);
  return found == displaced_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<size_t> MemoryDictionary::Resolve(const std::string_view* texts,
                                              std::vector<int64_t>& indices) const {
  // How many keys lie between asking for some memory and using it.
  constexpr size_t kAhead = 16, kInFlight = 4 * kAhead;
  const size_t count = indices.size();
  const KeyIndex::Bucket* homes[kInFlight];
  const Cell* cells[kInFlight];
  std::vector<size_t> unknown;
  const std::shared_lock lock(mutex_);
  // Before a stage has begun, its position has wrapped around.
  for (size_t step = 0; step < count + 3 * kAhead; ++step) {
    if (step < count) homes[step % kInFlight] = index_.Prefetch(indices[step]);
    if (const size_t i = step - kAhead; i < count) KeyIndex::PrefetchOverflow(homes[i % kInFlight]);
    if (const size_t i = step - 2 * kAhead; i < count) {
      PrefetchLine(cells[i % kInFlight] = CellOf(index_.Find(indices[i], homes[i % kInFlight])));
    }
    if (const size_t i = step - 3 * kAhead; i < count) {
      if (const std::optional<int64_t> index =
              IndexOf(texts[i], indices[i], cells[i % kInFlight])) {
        indices[i] = *index;
      } else {
        unknown.push_back(i);
      }
    }
  }
  return unknown;
}

void MemoryDictionary::Find(const std::string_view* texts, std::vector<int64_t>& indices) const {
  for (const size_t i : Resolve(texts, indices)) indices[i] %= stride_;
}

void MemoryDictionary::Insert(const std::string_view* texts, std::vector<int64_t>& indices) {
  const std::vector<size_t> unknown = Resolve(texts, indices);
  if (unknown.empty()) return;
  const std::lock_guard lock(mutex_);
  for (const size_t i : unknown) {
    // It may have come meanwhile, from this batch or from another thread.
    const std::optional<int64_t> index =
        IndexOf(texts[i], indices[i], CellOf(index_.Find(indices[i])));
    indices[i] = index ? *index : Add(texts[i], indices[i]);
  }
}

int64_t MemoryDictionary::Add(std::string_view text, int64_t home) {
  if (text.size() > UINT32_MAX) Fail(ErrorCode::kInvalidArgument, "a key is 4 GB or longer");
  if (first_free_ == kNoRow && cells_issued_ == kNoRow) {
    Fail(ErrorCode::kResourceExhausted, "a shard holds fewer than 2^32 keys. Use more shards");
  }
  if (first_free_ == kNoRow) cells_.Reserve(size_t{cells_issued_} + 1);
  index_.Reserve(&budget_, index_.size() + 1);
  std::unique_ptr<char[]> copy(text.size() > Cell::kRoom ? new char[text.size()] : nullptr);
  int64_t index = home;
  while (index_.Find(index) != kNoRow) index += stride_;
  if (index != home) displaced_.emplace(text, index);
  // Nothing below can fail.
  const Row row = first_free_ == kNoRow
                      ? cells_issued_++
                      : std::exchange(first_free_, CellAt(first_free_).next_free());
  CellAt(row).Fill(text, std::move(copy));
  index_.Insert(index, row);
  return index;
}

void MemoryDictionary::Erase(const std::string_view* texts, const std::vector<int64_t>& homes) {
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < homes.size(); ++i) {
    const std::optional<int64_t> index = IndexOf(texts[i], homes[i], CellOf(index_.Find(homes[i])));
    if (!index) continue;
    if (*index != homes[i]) displaced_.erase(displaced_.find(texts[i]));
    const Row row = index_.Erase(*index);
    CellAt(row).Free(std::exchange(first_free_, row));
  }
}

std::vector<std::optional<std::string>> MemoryDictionary::TextsOf(Keys indices) const {
  std::vector<std::optional<std::string>> texts(indices.size);
  const std::shared_lock lock(mutex_);
  for (size_t i = 0; i < indices.size; ++i) {
    const Row row = index_.Find(indices.data[i]);
    if (row != kNoRow) texts[i].emplace(CellAt(row).text());
  }
  return texts;
}

void MemoryDictionary::Clear() {
  const std::lock_guard lock(mutex_);
  for (Row row = 0; row < cells_issued_; ++row) CellAt(row).Free(kNoRow);
  index_ = KeyIndex();
  cells_.Trim(0);
  cells_issued_ = 0;
  first_free_ = kNoRow;
  displaced_.clear();
}

}  // namespace tfra_compat
