// Columns, reads, removal and the supply of rows. The design is in table.h.

#include "gpu/table/table.h"

#include "kernels/table/requests.h"

namespace tfra_compat::gpu {
namespace {

template <typename To, size_t kCount>
To Chosen(const char* what, size_t choice, const To (&choices)[kCount]) {
  if (choice >= kCount) Fail(ErrorCode::kInvalidArgument, "there is no ", what, " ", choice);
  return choices[choice];
}

ShardSpec SpecOf(const tfra_gpu_config& config) {
  const Strategy strategy = config.div_strategy ? Strategy::kDiv : Strategy::kMod;
  ShardSpec spec{
      Geometry(config.declared_rows, config.shards, strategy),
      config.shard,
      Chosen("type", config.type, {ValueType::kFloat32, ValueType::kFloat16, ValueType::kBFloat16}),
      config.width,
      config.wide_keys != 0,
      config.negative_keys != 0};
  spec.fresh_ids = config.fresh_ids != 0;
  spec.policy.max_rows = config.max_rows;
  spec.policy.evict =
      Chosen("eviction", config.eviction, {Eviction::kNone, Eviction::kLru, Eviction::kLfu});
  if (spec.shard < 0 || spec.shard >= config.shards) {
    Fail(ErrorCode::kInvalidArgument, "there is no shard ", spec.shard, " among ", config.shards);
  }
  if (spec.width < 1 || spec.width > Table::kMaxRowBytes / SizeOf(spec.type)) {
    Fail(ErrorCode::kInvalidArgument, "a row holds from one value to ", Table::kMaxRowBytes,
         " bytes, not ", spec.width, " values");
  }
  if (config.max_rows < 0 || (config.max_rows > 0 && spec.policy.evict == Eviction::kNone)) {
    Fail(ErrorCode::kInvalidArgument, "max_rows must be 0, or positive with an order of eviction");
  }
  return spec;
}

}  // namespace

Table::Table(const tfra_gpu_config& config)
    : spec_(SpecOf(config)), device_(config), work_(device_), rows_(spec_, device_, work_) {}

std::unique_lock<std::mutex> Table::EnterUnsettled(Stream stream) {
  std::unique_lock lock(mutex_);
  device_.Enter(stream);
  rows_.Open();
  return lock;
}

std::unique_lock<std::mutex> Table::Enter(Stream stream) {
  std::unique_lock lock = EnterUnsettled(stream);
  rows_.Settle();
  return lock;
}

tfra_gpu_stats Table::Stats() {
  const std::lock_guard lock(mutex_);
  device_.CheckUnbroken();
  if (rows_.MostEnd() > rows_.end()) {
    device_.Enter(device_.stream());
    rows_.Settle();
  }
  const Counters& counts = rows_.counts();
  return {counts.own_rows,         rows_.has_base_data ? counts.base_rows : 0,
          counts.undeclared_rows,  device_.bytes(),
          device_.spilled_bytes(), new_keys_ + rows_.added_unread(),
          rows_.evicted()};
}

tfra_gpu_clock Table::Clock() {
  const std::lock_guard lock(mutex_);
  return rows_.clock;
}

int Table::Attach(const std::string& name) {
  const std::lock_guard lock(attaching_);
  const int count = column_count_;
  for (int id = 0; id < count; ++id) {
    if (columns_[id]->name == name) return id;
  }
  if (count == kMaxColumns) {
    Fail(ErrorCode::kResourceExhausted, "a table holds at most ", kMaxColumns - 1, " slots");
  }
  columns_[count] = std::make_unique<Column>(name, spec_.row_bytes());
  return column_count_++;
}

Column& Table::Attached(int id) const {
  if (id < 0 || id >= column_count_) Fail(ErrorCode::kInvalidArgument, "there is no column ", id);
  return *columns_[id];
}

Column& Table::Initialized(int id) const {
  Column& column = Attached(id);
  if (!column.initialized) RefuseUninitialized(column.name);
  return column;
}

Table::Columns Table::InitializedColumns() const {
  Columns columns;
  for (int id = 0, count = column_count_; id < count; ++id) {
    if (columns_[id]->initialized) columns.push_back(columns_[id].get());
  }
  return columns;
}

DeviceKeys Table::OnDevice(tfra_gpu_keys keys, bool needs_check) {
  Workspace::CheckSize(keys.count);
  if (needs_check && keys.place == TFRA_GPU_ON_HOST) CheckKeys(spec_, {keys.data, keys.count});
  return {work_.OnDevice(keys.data, keys.count, keys.place, work_.keys), keys.count,
          !needs_check || keys.place != TFRA_GPU_ON_DEVICE};
}

std::optional<size_t> Table::RowLimit() const {
  return spec_.policy.max_rows > 0 ? std::optional<size_t>(spec_.row_limit()) : std::nullopt;
}

void Table::Find(Stream stream, int id, tfra_gpu_keys given, char* rows, tfra_gpu_place place,
                 bool zeros_out_of_range) {
  const auto lock = EnterUnsettled(stream);
  const Column& column = Initialized(id);
  const DeviceKeys keys = OnDevice(given, !zeros_out_of_range);
  const size_t bytes = keys.size * spec_.row_bytes();
  char* const out = place != TFRA_GPU_ON_HOST ? rows : work_.values.ReserveScratch(device_, bytes);
  TableView table = rows_.view();
  table.zeros_out_of_range = zeros_out_of_range;
  // Only the answer of that check makes the host wait for a find on the device.
  const bool checks_keys =
      !keys.are_checked && (table.least_key != INT64_MIN || table.greatest_key != INT64_MAX);
  if (checks_keys) rows_.ResetFlags();
  device_.Launch(keys.size, FindRows{{}, table, column.view(), keys.data, out});
  if (checks_keys) rows_.ReadCounters(keys.data);
  if (out != rows) device_.Transfer(rows, out, bytes);
}

void Table::Reserve(size_t end, size_t keys, const Columns& columns) {
  try {
    rows_.Reserve(end, keys);
    for (Column* column : columns) column->Reserve(device_, end);
  } catch (...) {
    Trim();
    throw;
  }
}

void Table::Trim() noexcept {
  for (int id = 0, count = column_count_; id < count; ++id) columns_[id]->Trim(rows_.end());
  rows_.ReleaseIfEmpty();
}

void Table::ResetNewRows(size_t count, RowState level, const Columns& columns) {
  for (const Column* column : columns) {
    device_.Launch(count,
                   ResetCells{{}, rows_.view(), column->view(), {work_.sorted.data(), 0}, level});
  }
}

Runs Table::Claim(DeviceKeys keys, RowState level, const Columns& columns,
                  std::optional<size_t> limit) {
  work_.Reserve(keys.size);
  if (rows_.Probe(keys, level)) return rows_.SortByRow(keys.size);
  const size_t count = rows_.ListDistinct(keys, false);
  if (limit && rows_.SampleSize(*limit, count) > work_.capacity()) {
    // That loses the list, so start again.
    work_.Reserve(rows_.SampleSize(*limit, count));
    return Claim(keys, level, columns, limit);
  }
  const Counters& counts = rows_.counts();
  Reserve(rows_.EndAfter(count), count + counts.own_rows + counts.base_rows, columns);
  rows_.Add(keys.data, count, level);
  ResetNewRows(count, level, columns);
  if (!rows_.Probe(keys, level)) device_.Break("a key was not found after its insertion");
  return rows_.SortByRow(keys.size);
}

void Table::Remove(Stream stream, tfra_gpu_keys given) {
  const std::lock_guard removal(removal_);
  const auto lock = Enter(stream);
  const DeviceKeys keys = OnDevice(given);
  work_.Reserve(keys.size);
  rows_.Probe(keys, RowState::kOwn);
  rows_.Free({work_.rows.data(), 0}, rows_.ListDistinct(keys, true));
  if (spec_.wide && rows_.has_base_data) {
    rows_.Probe(keys, RowState::kBase);
    rows_.Free({work_.rows.data(), 0}, rows_.ListDistinct(keys, true, spec_.rows()));
  }
  has_every_base_row_ &= rows_.counts().base_rows == spec_.rows();
}

void Table::DropAllRows() {
  rows_.DropAll();
  has_every_base_row_ = has_no_room_to_spare_ = false;
}

void Table::Clear(Stream stream) {
  const std::lock_guard removal(removal_);
  const auto lock = Enter(stream);
  const bool keeps_initial_rows = has_every_base_row_ && !rows_.has_base_data;
  if (keeps_initial_rows) {
    work_.Reserve(std::min(rows_.end(), kWindow));
    rows_.DropOwn();
  } else {
    DropAllRows();
  }
  const auto most = keeps_initial_rows ? Column::Content::kInitialRows : Column::Content::kPool;
  for (Column* column : InitializedColumns()) column->content = std::min(column->content, most);
  Trim();
}

}  // namespace tfra_compat::gpu
