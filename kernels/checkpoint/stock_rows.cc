#include "kernels/checkpoint/stock_rows.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "kernels/checkpoint/saved_policy.h"

namespace tfra_compat {

StockRows::StockRows(TensorReader& file, std::vector<const SavedShard*> shards, size_t row_bytes,
                     bool own, bool usage)
    : file_(file),
      shards_(std::move(shards)),
      header_(shards_.front()->header),
      rows_(header_.geometry.RowsIn(header_.shard)),
      row_bytes_(row_bytes),
      own_(own),
      usage_(usage),
      is_listed_(header_.own.chunks > 0 ? rows_ : 0),
      positions_(shards_.size()),
      pieces_(shards_.size()) {
  for (int64_t chunk = 0; chunk < header_.own.chunks; ++chunk) {
    for (const int64_t index : OwnIndices(chunk)) {
      if (is_listed_[index]) Fail(ErrorCode::kDataLoss, OwnChunk(chunk), "keys repeats a key");
      is_listed_[index] = true;
    }
  }
  if (usage && is_listed_.empty() && header_.own.rows > 0) {
    Fail(ErrorCode::kDataLoss, "a part of it is missing: ", OwnChunk(0), "usage");
  }
}

std::string StockRows::OwnChunk(int64_t chunk) const {
  return ChunkPrefix(shards_.front()->keys_from, header_.shard, true, chunk);
}

std::vector<int64_t> StockRows::OwnIndices(int64_t chunk) const {
  std::vector<int64_t> keys = ReadSavedKeys(file_, OwnChunk(chunk) + "keys", header_, true);
  for (int64_t& key : keys) key = header_.geometry.Locate(key).index;
  return keys;
}

bool StockRows::Advance() {
  if (piece_.end() == rows_) return false;
  piece_ = {piece_.end(), std::min(RowsPerPiece(row_bytes_), rows_ - piece_.end())};
  for (size_t c = 0; c < shards_.size(); ++c) {
    file_.ReadOn(StockRowsName(shards_[c]->name, header_.shard), piece_.count * row_bytes_,
                 positions_[c], &pieces_[c]);
  }
  return true;
}

bool StockRows::Next(const RowSink& sink) {
  if (own_ && !is_listed_.empty()) return NextListed(sink);
  if (own_ ? header_.own.rows > 0 : shards_.front()->has_base_rows_in_tensor) {
    return NextInOrder(sink);
  }
  // The tensor only repeats the pool. It is still what stock TensorFlow reads, so it is verified.
  while (!own_ && header_.own.rows == 0 && Advance()) continue;
  return false;
}

bool StockRows::NextInOrder(const RowSink& sink) {
  do {
    if (!Advance()) return false;
    indices_.resize(piece_.count);
    std::iota(indices_.begin(), indices_.end(), piece_.start);
    if (is_listed_.empty()) break;
    const auto is_listed = [this](int64_t index) { return is_listed_[index]; };
    indices_.erase(std::remove_if(indices_.begin(), indices_.end(), is_listed), indices_.end());
    for (std::string& piece : pieces_) {
      for (size_t i = 0; i < indices_.size(); ++i) {
        std::memmove(&piece[i * row_bytes_], &piece[(indices_[i] - piece_.start) * row_bytes_],
                     row_bytes_);
      }
    }
  } while (indices_.empty());
  Deliver(pieces_, sink);
  return true;
}

bool StockRows::NextListed(const RowSink& sink) {
  if (chunk_ == header_.own.chunks) {
    // The checksums come at the end.
    while (Advance()) continue;
    return false;
  }
  indices_ = OwnIndices(chunk_);
  std::vector<size_t> order(indices_.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [this](size_t a, size_t b) { return indices_[a] < indices_[b]; });
  std::vector<std::string> buffers(shards_.size(), std::string(order.size() * row_bytes_, '\0'));
  for (const size_t i : order) {
    while (indices_[i] >= piece_.end()) Advance();
    const int64_t row = indices_[i] - piece_.start;
    if (row < 0) Fail(ErrorCode::kDataLoss, OwnChunk(chunk_), "keys is out of order");
    for (size_t c = 0; c < buffers.size(); ++c) {
      std::memcpy(&buffers[c][i * row_bytes_], &pieces_[c][row * row_bytes_], row_bytes_);
    }
  }
  if (usage_) ReadUsage(file_, OwnChunk(chunk_), order.size(), &buffers.emplace_back());
  ++chunk_;
  Deliver(buffers, sink);
  return true;
}

void StockRows::Deliver(const std::vector<std::string>& buffers, const RowSink& sink) const {
  std::vector<const char*> values;
  for (const std::string& bytes : buffers) values.push_back(bytes.data());
  sink({indices_.data(), indices_.size()}, values);
}

}  // namespace tfra_compat
