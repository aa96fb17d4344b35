// Runs a Program on every row of a MemoryTable, and on its pools.
//
// It holds the shard alone, so it is atomic. It goes through the cells in the order of memory, with
// no regard to keys: free rows and the gaps of the run are written too, and only a sum leaves them
// out. A row's *place* is its number in that order.

#include <algorithm>
#include <numeric>

#include "kernels/table/memory_table.h"
#include "kernels/table/requests.h"
#include "kernels/table/sweep.h"

namespace tfra_compat {

class MemoryTable::Sweeper {
 public:
  Sweeper(MemoryTable& table, const SweepRequest& request)
      : table_(table),
        spec_(table.spec_),
        request_(request),
        structure_(table.structure_),
        rowless_(request, spec_) {
    for (const ColumnId id : request.columns) columns_.push_back(&table.Initialized(id));
    for (Column* column : columns_) {
      column->cells.StoreAll();
      SettleDecay(*column);
    }
    FindAddends();
  }

  void Write(const ParallelFor& parallel) {
    PoolSweep pools = Pools();
    pools.Run(*Interpreter::For(request_, spec_.type));
    RunOnRows(nullptr, parallel);
    for (size_t c = 0; c < columns_.size(); ++c) {
      if (!request_.program.Writes(c)) continue;
      columns_[c]->pool = pools.TakeTrained(c);
      columns_[c]->content = Column::Content::kData;
      if (columns_[c]->moving) columns_[c]->moving->stale.fill(true);
    }
    if (table_.changes_) table_.changes_->complete = false;
  }

  // A key of the batch counts as if it had the row that the update is about to give it.
  double Sum(const ParallelFor& parallel) {
    std::vector<bool> uncounted;
    const int64_t pool_rows = CountRows(uncounted);
    double sum = RunOnRows(uncounted.empty() ? nullptr : &uncounted, parallel);
    sum += rowless_.Run([&](ColumnId id, char* rows) {
      for (const int64_t key : rowless_.keys()) {
        const size_t segment = table_.SegmentOfKey(key);
        const Row base = table_.BaseRowOf(table_.segments_[segment], key);
        table_.Read(*table_.columns_[id], segment, key, base, rows);
        rows += table_.row_bytes_;
      }
    });
    if (pool_rows == 0) return sum;
    return sum + Pools().Run(*Interpreter::For(request_, spec_.type)) * pool_rows * spec_.width;
  }

 private:
  size_t PlaceOf(Row row) const {
    return row < table_.run_start_ ? row : table_.rows_issued_ + (row - table_.run_start_);
  }
  Row RowAt(size_t place) const {
    return place < table_.rows_issued_ ? place : table_.run_start_ + (place - table_.rows_issued_);
  }
  // How many rows lie one after another from that place on.
  size_t AdjacentFrom(size_t place) const {
    if (place >= table_.rows_issued_) return table_.RowsWithNumbers() - place;
    return std::min(ChunkedArray::AdjacentFrom(place), table_.rows_issued_ - place);
  }

  // With no update under way, the clocks of all segments have advanced by the same factors.
  void SettleDecay(Column& column) {
    if (!column.cells.stamps()) return;
    std::string samples = column.pool.samples();
    table_.kernels_.scale(samples.data(), samples.size() / SizeOf(spec_.type),
                          column.OwedDecay(0, kNoRow));
    for (size_t place = 0; place < table_.RowsWithNumbers(); ++place) {
      const Row row = RowAt(place);
      table_.kernels_.scale(column.cells.Writable(row), spec_.width, column.OwedDecay(0, row));
    }
    column.pool = Pool(spec_.type, std::move(samples));
    column.pool.MarkTrained();
    column.cells.DropStamps();
    column.clocks = {};
  }

  void FindAddends() {
    for (size_t g = 0; g < request_.gradients.size(); ++g) {
      const auto& [keys, rows] = request_.gradients[g];
      for (size_t i = 0; i < keys.size; ++i) {
        const int64_t key = keys.data[i];
        const Row row = table_.WritableRowOf(table_.segments_[table_.SegmentOfKey(key)], key);
        if (row == kNoRow) {
          rowless_.Add(g, i);
        } else {
          addends_.push_back({PlaceOf(row), g, rows + i * table_.row_bytes_});
        }
      }
    }
    SortByRow(addends_);
  }

  PoolSweep Pools() const {
    std::vector<const Pool*> pools;
    for (const Column* column : columns_) pools.push_back(&column->pool);
    return PoolSweep(request_, spec_.type, pools);
  }

  // Marks the rows that are no term of a sum, and returns how many declared rows read the pool.
  int64_t CountRows(std::vector<bool>& uncounted) const {
    const auto leave_out = [&](Row row) {
      if (uncounted.empty()) uncounted.resize(table_.RowsWithNumbers());
      uncounted[PlaceOf(row)] = true;
    };
    if (table_.run_start_ != kNoRow && !table_.dense_start_) {
      uncounted.resize(table_.rows_issued_, false);
      uncounted.resize(table_.RowsWithNumbers(), true);
      for (const Segment& segment : table_.segments_) {
        segment.base.ForEach([&](int64_t, Row row) { uncounted[PlaceOf(row)] = false; });
      }
    }
    for (size_t i = 0; i < table_.free_count_; ++i) leave_out(table_.free_rows_.As<Row>(i));
    size_t own = 0, undeclared = 0, base = table_.dense_start_ ? table_.rows_ : 0;
    for (const Segment& segment : table_.segments_) {
      own += segment.own.size();
      undeclared += segment.undeclared;
      base += segment.base.size();
    }
    int64_t pool_rows = table_.rows_ - base;
    const std::vector<int64_t>& arriving = rowless_.keys();
    // No two ids share a base row, so unless that is stored, counting them is enough.
    if (spec_.fresh_ids && base == 0) {
      const auto is_declared = [&](int64_t key) { return table_.IsDeclared(key); };
      return pool_rows - (own - undeclared) -
             std::count_if(arriving.begin(), arriving.end(), is_declared);
    }
    TakenRows taken(spec_, own + arriving.size());
    const auto take = [&](const Segment& segment, int64_t key) {
      const std::optional<int64_t> local_row = taken.Add(key);
      if (!local_row) return;
      const Row base = table_.BaseRowOf(segment, *local_row);
      if (base == kNoRow) {
        --pool_rows;
      } else {
        leave_out(base);
      }
    };
    for (const Segment& segment : table_.segments_) {
      segment.own.ForEach([&](int64_t key, Row) { take(segment, key); });
    }
    for (const int64_t key : arriving) take(table_.segments_[table_.SegmentOfKey(key)], key);
    return pool_rows;
  }

  // How the rows are shared out does not depend on the threads, so neither does the sum.
  double RunOnRows(const std::vector<bool>* uncounted, const ParallelFor& parallel) const {
    constexpr size_t kMostTasks = 64, kLeastTaskBytes = 256 << 10;
    const size_t rows = table_.RowsWithNumbers(),
                 bytes = rows * table_.row_bytes_ * columns_.size();
    const size_t tasks = std::clamp<size_t>(bytes / kLeastTaskBytes, 1, kMostTasks);
    // All memory comes first, so that no failure can leave half of the rows written.
    std::vector<std::unique_ptr<Interpreter>> interpreters;
    for (size_t i = 0; i < tasks; ++i)
      interpreters.push_back(Interpreter::For(request_, spec_.type));
    std::vector<Stretch> stretches(
        tasks, {std::vector<char*>(columns_.size()), 0, spec_.width, 0, &addends_, uncounted});
    std::vector<double> sums(tasks);
    RunTasks(parallel, tasks, bytes, [&](size_t task) {
      Stretch& stretch = stretches[task];
      const size_t end = rows * (task + 1) / tasks;
      for (size_t place = rows * task / tasks; place < end; place += stretch.rows) {
        stretch.first_row = place;
        stretch.rows = std::min(end - place, AdjacentFrom(place));
        for (size_t c = 0; c < columns_.size(); ++c) {
          stretch.cells[c] = columns_[c]->cells.Writable(RowAt(place));
        }
        sums[task] += interpreters[task]->Run(stretch);
      }
    });
    return std::accumulate(sums.begin(), sums.end(), 0.0);
  }

  MemoryTable& table_;
  const ShardSpec& spec_;
  const SweepRequest& request_;
  const std::lock_guard<SharedMutex> structure_;
  std::vector<Column*> columns_;
  std::vector<Addend> addends_;
  LooseRows rowless_;
};

void MemoryTable::Sweep(const SweepRequest& request, const ParallelFor& parallel) {
  // It refuses bad scalars, before any key has a row.
  Interpreter::For(request, spec_.type);
  const Writing writing(*this);
  // An assignment may be a variable's first.
  LoadPlan first_values;
  for (size_t c = 0; c < request.columns.size(); ++c) {
    const ColumnId id = request.columns[c];
    if (IsInitialized(id)) continue;
    if (request.program.Reads(c)) RefuseUninitialized(columns_[id]->name);
    first_values.columns.push_back({id, std::nullopt});
  }
  if (!first_values.columns.empty()) BeginLoad(first_values)->Commit();
  std::vector<int64_t> keys;
  for (const SparseGradient& each : request.gradients) {
    keys.insert(keys.end(), each.keys.begin(), each.keys.end());
  }
  // Adding zeros gives the batch its rows, as the policy allows. The gradient of a key that is
  // still without one is dropped.
  for (size_t c = 0; !request.gradients.empty() && c < request.columns.size(); ++c) {
    if (!request.program.Writes(c)) continue;
    const std::string zeros(row_bytes_, '\0');
    UpdateRequest arrival{
        {Rule::kAdd}, {request.columns[c]}, {keys.data(), keys.size()}, zeros.data(), 0,
        spec_.width};
    arrival.sum_duplicates = true;
    arrival.training_step = request.training_step;
    Update(arrival, parallel);
    break;
  }
  Sweeper(*this, request).Write(parallel);
}

std::optional<double> MemoryTable::Sum(const SweepRequest& request, const ParallelFor& parallel) {
  for (const SparseGradient& each : request.gradients) CheckKeys(spec_, each.keys);
  return Sweeper(*this, request).Sum(parallel);
}

}  // namespace tfra_compat
