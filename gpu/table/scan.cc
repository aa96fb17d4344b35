// Streams the rows to the host while the table goes on training. They come in the order of their
// numbers and in full chunks, so a table that was just restored saves the same bytes again.

#include "gpu/table/table.h"

namespace tfra_compat::gpu {

class Table::Scanner {
 public:
  Scanner(Table& table, Stream stream, const std::vector<int>& ids, size_t rows_per_chunk,
          const tfra_gpu_visitor& visitor)
      : table_(table), stream_(stream), visitor_(visitor), removal_(table.removal_) {
    const auto lock = table.Enter(stream);
    for (const int id : ids) columns_.push_back(&table.Initialized(id));
    end_ = table.rows_.end();
    capacity_ = std::max<size_t>(std::min(rows_per_chunk, end_), 1);
    values_.resize(ids.size());
    table.rows_.BeginScan();
    has_base_rows_ = table.rows_.counts().base_rows > 0;
    are_initial_ = table.has_every_base_row_ && !table.rows_.has_base_data;
  }

  ~Scanner() {
    const std::lock_guard lock(table_.mutex_);
    table_.rows_.EndScan();
  }

  void Run() {
    if (has_base_rows_ && !VisitLevel(are_initial_ ? TFRA_GPU_INITIAL : TFRA_GPU_BASE)) return;
    if (!VisitLevel(TFRA_GPU_OWN)) return;
    for (const std::string& samples : Pools()) {
      if (visitor_.pool(visitor_.context, samples.data(), samples.size())) return;
    }
  }

 private:
  // These two return whether to go on.
  bool VisitLevel(tfra_gpu_level level) {
    for (size_t next = 0; next < end_;) {
      next = Collect(level == TFRA_GPU_OWN, next);
      if (keys_.size() == capacity_ && !Flush(level)) return false;
    }
    return keys_.empty() || Flush(level);
  }

  // Holds no lock that training needs: the visitor may be writing to a slow file system.
  bool Flush(tfra_gpu_level level) {
    std::vector<const char*> values;
    for (const std::vector<char>& column : values_) values.push_back(column.data());
    std::vector<tfra_gpu_usage> usage;
    for (size_t i = 0; i < orders_.size(); ++i) usage.push_back({orders_[i], 0, levels_[i]});
    const tfra_gpu_chunk chunk{level, keys_.data(), keys_.size(), values.data(),
                               usage.empty() ? nullptr : usage.data()};
    if (visitor_.chunk(visitor_.context, &chunk)) return false;
    for (std::vector<int64_t>* words : {&keys_, &orders_, &levels_}) words->clear();
    for (std::vector<char>& column : values_) column.clear();
    return true;
  }

  // Adds rows of one window to the chunk, and returns the first that it has not looked at.
  size_t Collect(bool own, Row first) {
    const auto lock = table_.Enter(stream_);
    Rows& rows = table_.rows_;
    Workspace& work = table_.work_;
    const size_t window = std::min({end_ - first, std::max<size_t>(2 * capacity_, 1024), kWindow});
    work.Reserve(window);
    // Only an eviction can have freed a row since the scan began.
    const RowState state = own ? RowState::kOwn : RowState::kBase;
    const size_t found = rows.Select(
        window, SelectByState{{}, rows.view(), first, state, own ? RowState::kFreed : state, {}});
    const size_t count = std::min(found, capacity_ - keys_.size());
    if (count == 0) return first + window;

    AppendWords(rows.view().index.keys + first, count, keys_);
    if (own && rows.is_ranked()) {
      AppendWords(rows.usage().orders + first, count, orders_);
      AppendWords(rows.usage().levels + first, count, levels_);
    }
    const size_t bytes = count * table_.spec_.row_bytes();
    char* const staged = work.values.ReserveScratch(table_.device_, bytes);
    for (size_t c = 0; c < columns_.size(); ++c) {
      table_.device_.Launch(
          count, GatherCells{{}, columns_[c]->view(), first, work.positions.data(), staged});
      Append(staged, bytes, values_[c]);
    }
    uint32_t next = window;
    if (count < found) table_.device_.Transfer(&next, work.positions.data() + count, sizeof(next));
    return size_t{first} + next;
  }

  void AppendWords(const int64_t* by_row, size_t count, std::vector<int64_t>& to) {
    Workspace& work = table_.work_;
    int64_t* const staged = work.keys.ReserveScratch(table_.device_, count);
    table_.device_.Launch(count, GatherWords{{}, by_row, work.positions.data(), staged});
    Append(staged, count, to);
  }

  template <typename T>
  void Append(const T* on_device, size_t count, std::vector<T>& to) {
    to.resize(to.size() + count);
    table_.device_.Transfer(to.data() + to.size() - count, on_device, count * sizeof(T));
  }

  std::vector<std::string> Pools() {
    const auto lock = table_.Enter(stream_);
    std::vector<std::string> pools;
    for (const Column* column : columns_) {
      std::string& samples =
          pools.emplace_back(SizeOf(table_.spec_.type) << column->pool.bits, '\0');
      table_.device_.Transfer(samples.data(), column->pool.samples.data(), samples.size());
    }
    return pools;
  }

  Table& table_;
  const Stream stream_;
  const tfra_gpu_visitor& visitor_;
  const std::lock_guard<std::mutex> removal_;
  Columns columns_;
  size_t end_, capacity_;
  bool has_base_rows_, are_initial_;
  std::vector<int64_t> keys_, orders_, levels_;
  std::vector<std::vector<char>> values_;
};

void Table::Scan(Stream stream, const std::vector<int>& columns, size_t rows_per_chunk,
                 const tfra_gpu_visitor& visitor) {
  Scanner(*this, stream, columns, rows_per_chunk, visitor).Run();
}

}  // namespace tfra_compat::gpu
