#include "gpu/gpu_storage.h"

#include <algorithm>
#include <exception>

#include "gpu/backend.h"
#include "kernels/table/requests.h"

namespace tfra_compat::gpu {
namespace {

static_assert(TFRA_GPU_INITIAL == static_cast<int>(Level::kInitial) &&
              TFRA_GPU_BASE == static_cast<int>(Level::kBase) &&
              TFRA_GPU_OWN == static_cast<int>(Level::kOwn));
static_assert(sizeof(tfra_gpu_request::scalars) == sizeof(RuleSettings::scalars));

tfra_gpu_keys OnHost(Keys keys) { return {keys.data, keys.size, TFRA_GPU_ON_HOST}; }

tfra_gpu_keys KeysOfCall(const ShardSpec& spec, const Call& call, Keys keys) {
  if (!call.device_keys) return OnHost(keys);
  if (!call.zeros_out_of_range) CheckKeys(spec, keys);
  return {call.device_keys, keys.size, TFRA_GPU_ON_DEVICE_CHECKED};
}

tfra_gpu_type TypeOf(ValueType type) {
  if (type == ValueType::kFloat32) return TFRA_GPU_FLOAT32;
  if (type == ValueType::kFloat16) return TFRA_GPU_FLOAT16;
  if (type == ValueType::kBFloat16) return TFRA_GPU_BFLOAT16;
  Fail(ErrorCode::kUnimplemented, "GPU storage holds float, half and bfloat16, not ", NameOf(type),
       ". Use storage='memory'");
}

tfra_gpu_table* Create(const ShardSpec& spec, const Placement& placement) {
  const Policy& policy = spec.policy;
  if (policy.admit_after > 1 || policy.expire_after_steps > 0) {
    Fail(ErrorCode::kUnimplemented, "GPU storage cannot honour ",
         policy.admit_after > 1 ? "admit_after" : "expire_after_steps");
  }
  const tfra_gpu_config config{placement.device,
                               TypeOf(spec.type),
                               spec.width,
                               spec.geometry.declared_rows(),
                               spec.geometry.shards(),
                               spec.shard,
                               spec.geometry.strategy() == Strategy::kDiv,
                               spec.wide,
                               spec.negative_keys,
                               spec.fresh_ids,
                               policy.max_rows,
                               policy.evict == Eviction::kNone  ? TFRA_GPU_EVICT_NONE
                               : policy.evict == Eviction::kLru ? TFRA_GPU_EVICT_LRU
                                                                : TFRA_GPU_EVICT_LFU,
                               placement.gpu_bytes,
                               placement.max_bytes,
                               placement.allocator};
  tfra_gpu_table* table = nullptr;
  Check(tfra_gpu_create(&config, &table));
  return table;
}

class GpuLoader final : public Loader {
 public:
  GpuLoader(tfra_gpu_table* table, void* stream, const LoadPlan& plan) {
    std::vector<tfra_gpu_column_plan> columns;
    for (const LoadPlan::Column& column : plan.columns) {
      const std::string* pool = column.pool ? &column.pool->samples() : nullptr;
      columns.push_back({column.id, pool ? pool->data() : nullptr, pool ? pool->size() : 0,
                         column.every_base_row, column.initial_only});
    }
    const tfra_gpu_plan whole{columns.data(), columns.size(), plan.has_base_data, plan.own_rows,
                              plan.sparse_base_rows};
    Check(tfra_gpu_begin_load(table, stream, &whole, &load_));
  }
  GpuLoader(const GpuLoader&) = delete;
  ~GpuLoader() override { tfra_gpu_end_load(load_); }

  void Put(const std::vector<ColumnId>& columns, const RowChunk& rows) override {
    const tfra_gpu_chunk chunk{static_cast<tfra_gpu_level>(rows.level), rows.keys.data,
                               rows.keys.size, rows.values.data(),
                               reinterpret_cast<const tfra_gpu_usage*>(rows.usage)};
    Check(tfra_gpu_put(load_, columns.data(), columns.size(), &chunk));
  }

  void PutPolicyState(const PolicyState& state) override {
    const tfra_gpu_clock clock{{state.now.order, 0, state.now.level},
                               state.steps_since_aging,
                               state.evictions_since_aging};
    Check(tfra_gpu_put_clock(load_, &clock));
  }

  void Commit() override { Check(tfra_gpu_commit(load_)); }

 private:
  tfra_gpu_load* load_ = nullptr;
};

// Carries the exceptions of a ChunkVisitor around the C interface.
struct Visit {
  const ChunkVisitor& visit;
  ValueType type;
  size_t columns;
  std::vector<Pool> pools = {};
  std::exception_ptr failure = nullptr;

  template <typename Work>
  static int Guarded(void* context, Work&& work) {
    Visit& self = *static_cast<Visit*>(context);
    try {
      work(self);
    } catch (...) {
      self.failure = std::current_exception();
    }
    return self.failure != nullptr;
  }

  static int OnChunk(void* context, const tfra_gpu_chunk* chunk) {
    return Guarded(context, [&](Visit& self) {
      std::vector<Usage> usage;
      for (size_t i = 0; chunk->usage && i < chunk->count; ++i) {
        usage.push_back({chunk->usage[i].order, chunk->usage[i].step, chunk->usage[i].level});
      }
      self.visit({static_cast<Level>(chunk->level),
                  {chunk->keys, chunk->count},
                  {chunk->values, chunk->values + self.columns},
                  chunk->usage ? usage.data() : nullptr});
    });
  }

  static int OnPool(void* context, const char* samples, size_t bytes) {
    return Guarded(context, [&](Visit& self) {
      self.pools.emplace_back(self.type, std::string(samples, bytes));
    });
  }
};

}  // namespace

void Check(tfra_gpu_status status) {
  if (status == TFRA_GPU_OK) return;
  constexpr ErrorCode kCodes[] = {ErrorCode::kInvalidArgument, ErrorCode::kFailedPrecondition,
                                  ErrorCode::kResourceExhausted, ErrorCode::kUnimplemented,
                                  ErrorCode::kInternal};
  throw TableError(kCodes[status - TFRA_GPU_INVALID_ARGUMENT], tfra_gpu_last_error());
}

tfra_gpu_request RequestOf(const UpdateRequest& request) {
  tfra_gpu_request result{};
  result.rule = InfoOf(request.settings.rule).name.data();
  std::copy(request.settings.scalars.begin(), request.settings.scalars.end(), result.scalars);
  result.flag = request.settings.flag;
  result.columns = request.columns.data();
  result.column_count = request.columns.size();
  result.keys = OnHost(request.keys);
  result.operands = request.operands;
  result.operands_place = TFRA_GPU_ON_HOST;
  result.operand_stride = request.operand_stride;
  result.operand_width = request.operand_width;
  result.offsets = request.offsets;
  result.sum_duplicates = request.sum_duplicates;
  result.step = request.training_step ? *request.training_step + 1 : 0;
  return result;
}

GpuStorage::GpuStorage(const ShardSpec& spec, const Placement& placement)
    : spec_(spec), placement_(placement), table_(Create(spec, placement), tfra_gpu_destroy) {}

ShardStats GpuStorage::Stats() const {
  tfra_gpu_stats own;
  Check(tfra_gpu_get_stats(table(), &own));
  ShardStats stats{own.own_rows, own.base_rows, own.undeclared_rows, own.bytes};
  stats.new_keys = own.new_keys;
  stats.evicted_rows = own.evicted_rows;
  return stats;
}

ColumnId GpuStorage::Attach(const std::string& name) {
  ColumnId column;
  Check(tfra_gpu_attach(table(), name.c_str(), &column));
  return column;
}

bool GpuStorage::IsInitialized(ColumnId column) const {
  int is_initialized;
  Check(tfra_gpu_is_initialized(table(), column, &is_initialized));
  return is_initialized;
}

std::unique_ptr<Loader> GpuStorage::BeginLoad(LoadPlan plan) {
  return std::make_unique<GpuLoader>(table(), placement_.stream, plan);
}

void GpuStorage::Find(ColumnId column, Keys keys, char* rows, const ParallelFor&) const {
  FindAt({placement_.stream, nullptr, TFRA_GPU_ON_HOST}, column, keys, rows);
}

void GpuStorage::FindAt(const Call& call, ColumnId column, Keys keys, char* rows) const {
  const auto find = call.zeros_out_of_range ? tfra_gpu_find_or_zeros : tfra_gpu_find;
  Check(find(table(), call.stream, column, KeysOfCall(spec_, call, keys), rows, call.values));
}

void GpuStorage::Update(const UpdateRequest& request, const ParallelFor&) {
  UpdateAt({placement_.stream, nullptr, TFRA_GPU_ON_HOST}, request, false);
}

void GpuStorage::UpdateAt(const Call& call, const UpdateRequest& request, bool operand_is_scalar) {
  tfra_gpu_request converted = RequestOf(request);
  converted.keys = KeysOfCall(spec_, call, request.keys);
  converted.operands_place = call.values;
  converted.operand_is_scalar = operand_is_scalar;
  Check(tfra_gpu_update(table(), call.stream, &converted));
}

void GpuStorage::Scale(ColumnId column, double factor) {
  Check(tfra_gpu_scale(table(), placement_.stream, column, factor));
}

void GpuStorage::Remove(Keys keys) {
  Check(tfra_gpu_remove(table(), placement_.stream, OnHost(keys)));
}

void GpuStorage::Clear() { Check(tfra_gpu_clear(table(), placement_.stream)); }

std::vector<Pool> GpuStorage::Scan(const std::vector<ColumnId>& columns, size_t rows_per_chunk,
                                   const ChunkVisitor& visit) const {
  Visit state{visit, spec_.type, columns.size()};
  Check(tfra_gpu_scan(table(), placement_.stream, columns.data(), columns.size(), rows_per_chunk,
                      {&state, Visit::OnChunk, Visit::OnPool}));
  if (state.failure) std::rethrow_exception(state.failure);
  return std::move(state.pools);
}

std::optional<PolicyState> GpuStorage::GetPolicyState() const {
  if (!spec_.policy.RanksRows()) return std::nullopt;
  tfra_gpu_clock clock;
  Check(tfra_gpu_get_clock(table(), &clock));
  PolicyState state;
  state.now = {clock.now.order, clock.now.step, clock.now.level};
  state.steps_since_aging = clock.steps_since_aging;
  state.evictions_since_aging = clock.evictions_since_aging;
  return state;
}

}  // namespace tfra_compat::gpu

const char* TfraCompatGpuDeviceType() { return tfra_compat::gpu::backend::kDeviceType; }

void TfraCompatRequireGpu() { tfra_compat::gpu::Check(tfra_gpu_check_device(0)); }

tfra_compat::gpu::DeviceStorage* TfraCompatOpenGpuStorage(
    const tfra_compat::ShardSpec& spec, const tfra_compat::gpu::Placement& placement) {
  return new tfra_compat::gpu::GpuStorage(spec, placement);
}
