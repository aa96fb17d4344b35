#include "gpu/table/load.h"

#include <numeric>
#include <utility>

namespace tfra_compat::gpu {

using Content = Column::Content;

Table::Load::Load(Table& table, Stream stream, const tfra_gpu_plan& plan)
    : table_(table),
      device_(table.device_),
      work_(table.work_),
      rows_(table.rows_),
      stream_(stream),
      removal_(table.removal_),
      lock_(table.Enter(stream)) {
  const std::vector<tfra_gpu_column_plan> columns(plan.columns, plan.columns + plan.column_count);
  const ValueType type = table.spec_.type;
  std::vector<DevicePool> pools;
  bool dense = false;
  for (const tfra_gpu_column_plan& each : columns) {
    Column& column = *loading_.emplace_back(&table.Attached(each.column));
    dense |= each.every_base_row != 0;
    pools.push_back(each.pool ? DevicePool(device_, Pool(type, {each.pool, each.pool_bytes}))
                    : column.pool.samples.data() ? DevicePool()
                                                 : DevicePool(device_, Pool(type)));
  }
  all_ = loading_;
  Content others_hold = Content::kPool;
  for (Column* column : table.InitializedColumns()) {
    if (std::count(loading_.begin(), loading_.end(), column)) continue;
    others_.push_back(all_.emplace_back(column));
    others_hold = std::max(others_hold, column->content);
  }
  Reserve(plan, dense, others_hold);

  // Nothing below needs more device memory.
  DropRowsThatNobodyNeeds(others_hold);
  for (size_t c = 0; c < columns.size(); ++c) {
    Column& column = *loading_[c];
    column.initialized = false;
    if (pools[c].samples.data()) column.pool = std::move(pools[c]);
    column.content = !columns[c].initial_only    ? Content::kData
                     : columns[c].every_base_row ? Content::kInitialRows
                                                 : Content::kPool;
    ResetLevel(column, RowState::kBase);
  }
  if (dense && !table.has_every_base_row_) AddEveryBaseRow();
  rows_.has_base_data |= plan.has_base_data != 0;
}

Table::Load::~Load() {
  try {
    Resume();
    if (!committed_) others_.empty() ? table_.DropAllRows() : RebaseOwnRows();
  } catch (const std::exception&) {
    // Only CUDA can fail here, and the device reports that to every later call.
  }
  table_.Trim();
}

// Other tables, on other devices, may have been loaded in between.
void Table::Load::Resume() { device_.Enter(stream_); }

void Table::Load::Reserve(const tfra_gpu_plan& plan, bool dense, Content others_hold) {
  const bool keeps_rows = others_hold != Content::kPool;
  const bool has_run = keeps_rows && table_.has_every_base_row_;
  const auto bounded = [](size_t rows) { return std::min<size_t>(rows, kNoRow); };
  const size_t base_rows = has_run ? 0 : dense ? table_.spec_.rows() : plan.sparse_base_rows;
  const size_t end = (keeps_rows ? rows_.end() : 0) + bounded(base_rows) + bounded(plan.own_rows);
  const size_t window = std::min(std::max(end, rows_.end()), kWindow);
  work_.Reserve(window);
  if (dense) work_.keys.ReserveScratch(device_, window);
  // Until the old rows are dropped, the index must still hold them.
  const size_t keys = size_t{rows_.counts().own_rows} + rows_.counts().base_rows;
  table_.Reserve(end, std::max(end, keys), all_);
}

void Table::Load::DropRowsThatNobodyNeeds(Content others_hold) {
  if (others_hold == Content::kData) return;
  rows_.clock = {};
  if (others_hold == Content::kPool) return table_.DropAllRows();
  rows_.DropOwn();
  rows_.has_base_data = !table_.has_every_base_row_;
}

void Table::Load::AddEveryBaseRow() {
  const size_t rows = table_.spec_.rows();
  std::vector<int64_t> keys;
  for (size_t first = 0; first < rows; first += keys.size()) {
    keys.resize(std::min(kWindow, rows - first));
    std::iota(keys.begin(), keys.end(), first);
    const DeviceKeys window = table_.OnDevice({keys.data(), keys.size(), TFRA_GPU_ON_HOST});
    table_.Claim(window, RowState::kBase, all_, std::nullopt);
  }
  table_.has_every_base_row_ = true;
}

void Table::Load::ResetLevel(const Column& column, RowState level) {
  device_.Launch(rows_.end(), ResetCells{{}, rows_.view(), column.view(), {nullptr, 0}, level});
}

// Once the base level is complete, the own rows that other columns keep alive take their cells
// in the loaded columns from it. A declared id whose base row now holds data moves there.
void Table::Load::RebaseOwnRows() {
  if (std::exchange(rebased_, true) || rows_.counts().own_rows == 0) return;
  for (size_t next = 0; next < rows_.end(); next += work_.capacity()) {
    const Row first = next;
    const size_t count = rows_.Select(std::min(work_.capacity(), rows_.end() - first),
                                      SelectSuperseded{{}, rows_.view(), first, {}});
    for (const Column* column : others_) {
      device_.Launch(
          count, CopyToBaseRows{{}, rows_.view(), column->view(), first, work_.positions.data()});
    }
    rows_.Free({nullptr, first}, count);
  }
  for (const Column* column : loading_) ResetLevel(*column, RowState::kOwn);
}

void Table::Load::PutClock(const tfra_gpu_clock& clock) {
  // Far from overflow, whatever a damaged checkpoint says. Rows that stay must not lie ahead.
  const auto later = [](int64_t own, int64_t given) {
    return std::max(own, std::min(given, int64_t{1} << 62));
  };
  tfra_gpu_clock& own = rows_.clock;
  own = {{later(own.now.order, clock.now.order), 0, later(own.now.level, clock.now.level)},
         later(0, clock.steps_since_aging),
         later(0, clock.evictions_since_aging)};
}

void Table::Load::Put(const std::vector<int>& ids, const tfra_gpu_chunk& chunk) {
  Resume();
  Columns given;
  for (const int id : ids) {
    if (std::count(loading_.begin(), loading_.end(), given.emplace_back(&table_.Attached(id))))
      continue;
    Fail(ErrorCode::kInvalidArgument, given.back()->name, " is not being loaded");
  }
  const bool own = chunk.level == TFRA_GPU_OWN;
  const auto is_declared = [&](int64_t key) { return key >= 0 && key < table_.spec_.rows(); };
  if (own) {
    RebaseOwnRows();
  } else if (rebased_ || !std::all_of(chunk.keys, chunk.keys + chunk.count, is_declared)) {
    Fail(ErrorCode::kInvalidArgument, "base rows must be in range, and come before own rows");
  }
  const DeviceKeys keys = table_.OnDevice({chunk.keys, chunk.count, TFRA_GPU_ON_HOST});
  const Runs runs = table_.Claim(keys, own ? RowState::kOwn : RowState::kBase, all_, std::nullopt);
  const size_t bytes = chunk.count * table_.spec_.row_bytes();
  for (size_t c = 0; c < given.size(); ++c) {
    const char* values = work_.OnDevice(chunk.values[c], bytes, TFRA_GPU_ON_HOST, work_.values);
    device_.Launch(chunk.count, WriteCells{{}, given[c]->view(), runs, values});
  }
  if (!own || !chunk.usage || !rows_.is_ranked()) return;
  static_assert(sizeof(Usage) == sizeof(tfra_gpu_usage));
  const auto* usage = reinterpret_cast<const Usage*>(chunk.usage);
  device_.Launch(chunk.count,
                 WriteUsage{{},
                            rows_.usage(),
                            runs,
                            work_.OnDevice(usage, chunk.count, TFRA_GPU_ON_HOST, work_.usage)});
}

void Table::Load::Commit() {
  Resume();
  RebaseOwnRows();
  if (const std::optional<size_t> limit = table_.RowLimit()) {
    work_.Reserve(rows_.SampleSize(*limit, 0));
    rows_.EvictDownTo(*limit);
  }
  // Waits, so that no column reports itself initialised before a failure has shown.
  rows_.ReadCounters();
  for (Column* column : loading_) column->initialized = true;
  committed_ = true;
}

}  // namespace tfra_compat::gpu
