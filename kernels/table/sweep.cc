#include "kernels/table/sweep.h"

#include <algorithm>
#include <utility>

namespace tfra_compat {

TakenRows::TakenRows(const ShardSpec& spec, size_t keys)
    : rows_(spec.rows()), fresh_ids_(spec.fresh_ids) {
  // Clearing so many bits takes about as long as inserting one key, and no more memory.
  constexpr size_t kBitsPerKey = 512;
  if (static_cast<size_t>(rows_) / kBitsPerKey <= keys) {
    bits_.resize(rows_);
  } else {
    set_.reserve(keys);
  }
}

PoolSweep::PoolSweep(const SweepRequest& request, ValueType type,
                     const std::vector<const Pool*>& pools)
    : type_(type) {
  for (size_t c = 0; c < pools.size(); ++c) {
    if (request.program.Reads(c)) size_ = std::max(size_, size_t{1} << pools[c]->bits());
  }
  for (size_t c = 0; c < pools.size(); ++c) {
    const bool is_read = request.program.Reads(c);
    // Rows walk pools of different sizes differently, so their samples would not pair up.
    if (is_read && pools[c]->bits() > 0 && size_t{1} << pools[c]->bits() != size_) {
      Fail(ErrorCode::kFailedPrecondition, "its variables have pools of ", size_, " and of ",
           size_t{1} << pools[c]->bits(), " values. Initialize or restore them together");
    }
    std::string& samples = samples_.emplace_back();
    samples.reserve(size_ * SizeOf(type));
    samples.assign(is_read ? pools[c]->samples() : std::string(SizeOf(type), '\0'));
    while (samples.size() < size_ * SizeOf(type)) samples += samples;
  }
}

double PoolSweep::Run(Interpreter& interpreter) {
  Stretch stretch{{}, 1, size_};
  for (std::string& samples : samples_) stretch.cells.push_back(samples.data());
  return interpreter.Run(stretch) / size_;
}

Pool PoolSweep::TakeTrained(size_t column) {
  Pool pool(type_, std::move(samples_[column]));
  pool.MarkTrained();
  return pool;
}

void SortByRow(std::vector<Addend>& addends) {
  std::stable_sort(addends.begin(), addends.end(),
                   [](const Addend& a, const Addend& b) { return a.row < b.row; });
}

void LooseRows::Add(size_t gradient, size_t position) {
  const SparseGradient& from = request_.gradients[gradient];
  const auto [entry, is_new] = row_of_key_.try_emplace(from.keys.data[position], keys_.size());
  if (is_new) keys_.push_back(entry->first);
  addends_.push_back({entry->second, gradient, from.rows + position * spec_.row_bytes()});
}

double LooseRows::Run(const std::function<void(ColumnId, char*)>& read, char* results) {
  if (keys_.empty()) return 0;
  SortByRow(addends_);
  std::vector<std::vector<char>> cells;
  Stretch stretch{{}, keys_.size(), spec_.width, 0, &addends_, nullptr, results};
  for (const ColumnId column : request_.columns) {
    stretch.cells.push_back(cells.emplace_back(keys_.size() * spec_.row_bytes()).data());
    read(column, stretch.cells.back());
  }
  return Interpreter::For(request_, spec_.type)->Run(stretch);
}

double SumByScanning(const Storage& storage, const SweepRequest& request) {
  if (!request.gradients.empty()) {
    Fail(ErrorCode::kUnimplemented, "this storage cannot sum a gradient over all its rows");
  }
  const ShardSpec& spec = storage.spec();
  TakenRows taken(spec, storage.Stats().own_rows);
  int64_t pool_rows = spec.rows();
  storage.Scan({}, Storage::kScannedBytes / sizeof(int64_t), [&](const RowChunk& chunk) {
    if (chunk.level != Level::kOwn) return;
    for (const int64_t key : chunk.keys) pool_rows -= taken.Add(key).has_value();
  });

  const auto interpreter = Interpreter::For(request, spec.type);
  double sum = 0;
  const auto add = [&](const RowChunk& chunk) {
    std::vector<bool> uncounted(chunk.keys.size);
    for (size_t i = 0; chunk.level != Level::kOwn && i < chunk.keys.size; ++i) {
      uncounted[i] = taken.Has(chunk.keys.data[i]);
      pool_rows -= !uncounted[i];
    }
    Stretch stretch{{}, chunk.keys.size, spec.width, 0, nullptr, &uncounted};
    for (const char* cells : chunk.values) stretch.cells.push_back(const_cast<char*>(cells));
    sum += interpreter->Run(stretch);
  };
  const size_t rows_per_chunk = Storage::kScannedBytes / spec.row_bytes() + 1;
  const std::vector<Pool> pools = storage.Scan(request.columns, rows_per_chunk, add);
  if (pool_rows <= 0) return sum;
  std::vector<const Pool*> pointers;
  for (const Pool& pool : pools) pointers.push_back(&pool);
  return sum + PoolSweep(request, spec.type, pointers).Run(*interpreter) * pool_rows * spec.width;
}

}  // namespace tfra_compat
