// Updates and decay, in the phases that table.h describes.

#include "gpu/table/table.h"
#include "kernels/table/requests.h"

namespace tfra_compat::gpu {
namespace {

RuleSettings CheckedSettings(const ShardSpec& spec, const tfra_gpu_request& request) {
  RuleSettings settings{RuleNamed(request.rule).rule, {}, request.flag != 0};
  std::copy_n(request.scalars, kMaxRuleScalars, settings.scalars.begin());
  if (request.offsets && request.keys.place != TFRA_GPU_ON_HOST) {
    Fail(ErrorCode::kInvalidArgument, "with offsets, the keys must be on the host");
  }
  // The keys are checked later. They are passed here only so that each one's offset is checked.
  const Keys keys{request.keys.data, request.offsets ? request.keys.count : 0};
  CheckUpdate(spec, {settings,
                     {request.columns, request.columns + request.column_count},
                     keys,
                     nullptr,
                     request.operand_stride,
                     request.operand_width,
                     request.offsets,
                     request.sum_duplicates != 0});
  if (request.operand_stride % SizeOf(spec.type) != 0) {
    Fail(ErrorCode::kInvalidArgument, "operands must be a whole number of elements apart");
  }
  return settings;
}

}  // namespace

OperandView Table::OperandsOf(const tfra_gpu_request& request) {
  const size_t count = request.keys.count, stride = request.operand_stride;
  const size_t last = (request.operand_is_scalar ? 1 : request.operand_width) * SizeOf(spec_.type);
  const size_t bytes = count == 0 ? 0 : (count - 1) * stride + last;
  const char* data = static_cast<const char*>(request.operands);
  return {work_.OnDevice(data, bytes, request.operands_place, work_.values), stride,
          request.operand_width,
          request.offsets ? work_.OnDevice(request.offsets, count, TFRA_GPU_ON_HOST, work_.offsets)
                          : nullptr,
          request.operand_is_scalar != 0};
}

bool Table::MakeRoomFor(size_t keys, const Columns& columns) {
  const auto has_room = [&] {
    const auto holds = [end = rows_.MostEnd() + keys](Column* each) {
      return each->capacity() >= end;
    };
    return rows_.HasRoomFor(keys) && std::all_of(columns.begin(), columns.end(), holds);
  };
  if (has_room()) return true;
  rows_.Settle();
  if (rows_.is_ranked() || rows_.EndAfter(keys) < rows_.end() + keys) return false;
  // An allocator may wait for seconds before it refuses, so it is not asked at every step.
  if (has_no_room_to_spare_) return has_room();
  try {
    Reserve(rows_.end() + keys, keys + rows_.counts().own_rows + rows_.counts().base_rows, columns);
  } catch (const TableError& error) {
    if (error.code() != ErrorCode::kResourceExhausted) throw;
    has_no_room_to_spare_ = true;
  }
  return has_room();
}

Runs Table::ClaimForUpdate(DeviceKeys keys, std::optional<size_t> limit) {
  const Columns columns = InitializedColumns();
  work_.Reserve(keys.size);
  if (keys.are_checked && MakeRoomFor(keys.size, columns)) {
    rows_.AddMissing(keys);
    ResetNewRows(keys.size, RowState::kOwn, columns);
    return rows_.SortByRow(keys.size);
  }
  rows_.Settle();
  const size_t rows_before = rows_.counts().own_rows;
  const Runs runs = Claim(keys, RowState::kOwn, columns, limit);
  new_keys_ += rows_.counts().own_rows - rows_before;
  return runs;
}

void Table::Update(Stream stream, const tfra_gpu_request& request) {
  const RuleSettings settings = CheckedSettings(spec_, request);
  const auto lock = EnterUnsettled(stream);
  Columns columns;
  for (size_t c = 0; c < request.column_count; ++c)
    columns.push_back(&Initialized(request.columns[c]));
  const bool moves_absent_rows = MovesAbsentRows(settings.rule);
  if (moves_absent_rows && !has_every_base_row_ && !columns[1]->pool.is_zero) {
    RefuseMovingPool(columns[1]->name);
  }
  const DeviceKeys keys = OnDevice(request.keys);
  const OperandView operands = OperandsOf(request);
  const bool is_linear = settings.rule == Rule::kAdd || settings.rule == Rule::kSub;
  const size_t tiles =
      request.sum_duplicates || (is_linear && !request.offsets) ? keys.size / kTile : 0;
  float* const tile_sums =
      tiles > 0 ? work_.tile_sums.ReserveScratch(device_, tiles * spec_.width) : nullptr;
  const std::optional<size_t> limit = RowLimit();
  const Runs runs = ClaimForUpdate(keys, limit);

  RuleView rule{settings.rule, settings.flag, {}, static_cast<int>(columns.size()), {}};
  std::copy(settings.scalars.begin(), settings.scalars.end(), rule.scalars);
  for (size_t c = 0; c < columns.size(); ++c) {
    rule.columns[c] = columns[c]->view();
    columns[c]->content = Column::Content::kData;
  }
  if (moves_absent_rows) {
    ScaleColumn(*columns[1], rule.scalars[kBeta1]);
    ScaleColumn(*columns[2], rule.scalars[kBeta2]);
  }
  device_.Launch(tiles, SumTiles{{}, spec_.type, runs, operands, tile_sums});
  device_.Launch(keys.size, ApplyRule{{},
                                      rule,
                                      spec_.type,
                                      spec_.width,
                                      runs,
                                      operands,
                                      request.sum_duplicates != 0,
                                      tile_sums});
  if (moves_absent_rows) device_.Launch(rows_.MostEnd(), MoveRows{{}, rows_.view(), rule});
  if (rows_.is_ranked()) rows_.NoteUse(runs, request.step);
  if (limit) rows_.EvictDownTo(*limit);
}

void Table::ScaleColumn(Column& column, float factor) {
  device_.Launch(rows_.MostEnd(), ScaleRows{{}, rows_.view(), column.view(), factor});
  const DevicePool& pool = column.pool;
  if (pool.is_zero) return;
  device_.Launch(size_t{1} << pool.bits, ScalePool{{}, spec_.type, pool.samples.data(), factor});
}

void Table::Scale(Stream stream, int column, double factor) {
  CheckScale(factor);
  const auto lock = EnterUnsettled(stream);
  ScaleColumn(Initialized(column), factor);
}

}  // namespace tfra_compat::gpu
