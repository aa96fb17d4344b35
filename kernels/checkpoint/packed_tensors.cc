// After a mark, each tensor is its name, type, rank, dimensions and data. A number takes 8 bytes.
// Text and data follow their length, and are padded to a multiple of 8.

#include "kernels/checkpoint/packed_tensors.h"

#include <algorithm>
#include <cstring>

#include "kernels/table/value_type.h"

namespace tfra_compat {
namespace {

constexpr std::string_view kPackedMark = "tfra_compat:pack";

size_t PaddingAfter(size_t size) { return -size % sizeof(int64_t); }

[[noreturn]] void RefusePacked() { Fail(ErrorCode::kDataLoss, "its copy is damaged"); }

size_t PackedSize(const TensorInfo& info) {
  size_t size = info.dtype == "uint8";
  for (unsigned type = 0; type <= static_cast<unsigned>(ValueType::kBool); ++type) {
    if (info.dtype == NameOf(ValueType{type})) size = SizeOf(ValueType{type});
  }
  if (size == 0) RefusePacked();
  for (const int64_t dim : info.shape) {
    if (dim < 0 || __builtin_mul_overflow(size, dim, &size)) RefusePacked();
  }
  return size;
}

}  // namespace

TensorPacker::TensorPacker() { pieces_.emplace_back(kPackedMark); }

void TensorPacker::Write(const std::string& name, const TensorInfo& info, const void* data) {
  AddBytes(name);
  AddBytes(info.dtype);
  AddNumber(info.shape.size());
  for (const int64_t dim : info.shape) AddNumber(dim);
  AddBytes({static_cast<const char*>(data), PackedSize(info)});
}

void TensorPacker::AddNumber(int64_t number) {
  pieces_.emplace_back(reinterpret_cast<const char*>(&number), sizeof(number));
}

void TensorPacker::AddBytes(std::string_view bytes) {
  AddNumber(bytes.size());
  pieces_.emplace_back(bytes.begin(), bytes.end());
  pieces_.emplace_back(PaddingAfter(bytes.size()), '\0');
}

size_t TensorPacker::size() const {
  size_t size = 0;
  for (const std::string& piece : pieces_) size += piece.size();
  return size;
}

void TensorPacker::MoveTo(char* out) {
  for (; !pieces_.empty(); pieces_.pop_front()) {
    out = std::copy(pieces_.front().begin(), pieces_.front().end(), out);
  }
}

bool PackedTensors::AreIn(std::string_view bytes) {
  return bytes.substr(0, kPackedMark.size()) == kPackedMark;
}

PackedTensors::PackedTensors(std::string_view bytes) : unread_(bytes) {
  if (Take(kPackedMark.size()) != kPackedMark) RefusePacked();
  while (!unread_.empty()) {
    Entry& entry = entries_[std::string(TakeBytes())];
    entry.info = {std::string(TakeBytes()), {}};
    for (int64_t rank = TakeNumber(); rank > 0; --rank) entry.info.shape.push_back(TakeNumber());
    entry.bytes = TakeBytes();
    if (entry.bytes.size() != PackedSize(entry.info)) RefusePacked();
  }
}

std::string_view PackedTensors::Take(size_t size) {
  if (size > unread_.size()) RefusePacked();
  const std::string_view taken = unread_.substr(0, size);
  unread_.remove_prefix(size);
  return taken;
}

int64_t PackedTensors::TakeNumber() {
  int64_t number;
  std::memcpy(&number, Take(sizeof(number)).data(), sizeof(number));
  return number;
}

std::string_view PackedTensors::TakeBytes() {
  const std::string_view bytes = Take(TakeNumber());
  Take(PaddingAfter(bytes.size()));
  return bytes;
}

const PackedTensors::Entry& PackedTensors::At(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) RefusePacked();
  return found->second;
}

std::optional<TensorInfo> PackedTensors::Find(const std::string& name) {
  return entries_.count(name) ? std::optional(At(name).info) : std::nullopt;
}

std::vector<std::string> PackedTensors::NamesStartingWith(const std::string& prefix, size_t limit) {
  std::vector<std::string> names;
  for (auto at = entries_.lower_bound(prefix); at != entries_.end() && names.size() < limit; ++at) {
    if (at->first.compare(0, prefix.size(), prefix) != 0) break;
    names.push_back(at->first);
  }
  return names;
}

// Only a static variable is read in ranges, and none is ever packed.
std::vector<RowRange> PackedTensors::StoredRanges(const std::string&) { RefusePacked(); }

void PackedTensors::Stream(const std::string&, RowRange, int64_t,
                           const std::function<void(RowRange, const char*)>&) {
  RefusePacked();
}

void PackedTensors::Read(const std::string& name, std::string* bytes) { *bytes = At(name).bytes; }

}  // namespace tfra_compat
