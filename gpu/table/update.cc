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
  // A kernel checks the keys. They are passed here only so that each one's offset is checked.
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

void Table::Update(Stream stream, const tfra_gpu_request& request) {
  const RuleSettings settings = CheckedSettings(spec_, request);
  const auto lock = Enter(stream);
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
  const size_t rows_before = rows_.counts().own_rows;
  const Runs runs = Claim(keys, RowState::kOwn, InitializedColumns(), limit);
  new_keys_ += rows_.counts().own_rows - rows_before;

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
  if (moves_absent_rows) device_.Launch(rows_.end(), MoveRows{{}, rows_.view(), rule});
  if (rows_.is_ranked()) rows_.NoteUse(runs, request.step);
  if (limit) rows_.EvictDownTo(*limit);
}

void Table::ScaleColumn(Column& column, float factor) {
  device_.Launch(rows_.end(), ScaleRows{{}, rows_.view(), column.view(), factor});
  const DevicePool& pool = column.pool;
  if (pool.is_zero) return;
  device_.Launch(size_t{1} << pool.bits, ScalePool{{}, spec_.type, pool.samples.data(), factor});
}

void Table::Scale(Stream stream, int column, double factor) {
  CheckScale(factor);
  const auto lock = Enter(stream);
  ScaleColumn(Initialized(column), factor);
}

}  // namespace tfra_compat::gpu
