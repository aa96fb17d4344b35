// Implements tfra_gpu.h. No exception leaves it.

#include <new>
#include <string>

#include "gpu/table/load.h"
#include "gpu/table/table.h"
#include "gpu/tfra_gpu.h"

struct tfra_gpu_table : tfra_compat::gpu::Table {
  using Table::Table;
};

struct tfra_gpu_load : tfra_compat::gpu::Table::Load {
  using Load::Load;
};

namespace {

using tfra_compat::ErrorCode;

thread_local std::string last_error;

tfra_gpu_status StatusOf(ErrorCode code) {
  switch (code) {
    case ErrorCode::kInvalidArgument:
      return TFRA_GPU_INVALID_ARGUMENT;
    case ErrorCode::kFailedPrecondition:
      return TFRA_GPU_FAILED_PRECONDITION;
    case ErrorCode::kResourceExhausted:
      return TFRA_GPU_RESOURCE_EXHAUSTED;
    case ErrorCode::kUnimplemented:
      return TFRA_GPU_UNSUPPORTED;
    default:
      return TFRA_GPU_INTERNAL;
  }
}

template <typename Work>
tfra_gpu_status Catching(Work&& work) noexcept {
  try {
    work();
    return TFRA_GPU_OK;
  } catch (const tfra_compat::TableError& error) {
    last_error = error.what();
    return StatusOf(error.code());
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";
    return TFRA_GPU_RESOURCE_EXHAUSTED;
  } catch (const std::exception& error) {
    last_error = error.what();
    return TFRA_GPU_INTERNAL;
  }
}

}  // namespace

const char* tfra_gpu_last_error() { return last_error.c_str(); }

tfra_gpu_status tfra_gpu_check_device(int device) {
  return Catching([&] { tfra_compat::gpu::Device::Require(device); });
}

tfra_gpu_status tfra_gpu_create(const tfra_gpu_config* config, tfra_gpu_table** table) {
  return Catching([&] { *table = new tfra_gpu_table(*config); });
}

void tfra_gpu_destroy(tfra_gpu_table* table) { delete table; }

tfra_gpu_status tfra_gpu_get_stats(tfra_gpu_table* table, tfra_gpu_stats* stats) {
  return Catching([&] { *stats = table->Stats(); });
}

tfra_gpu_status tfra_gpu_attach(tfra_gpu_table* table, const char* name, int* column) {
  return Catching([&] { *column = table->Attach(name); });
}

tfra_gpu_status tfra_gpu_is_initialized(tfra_gpu_table* table, int column, int* is_initialized) {
  return Catching([&] { *is_initialized = table->IsInitialized(column); });
}

tfra_gpu_status tfra_gpu_find(tfra_gpu_table* table, void* stream, int column, tfra_gpu_keys keys,
                              void* rows, tfra_gpu_place rows_place) {
  return Catching([&] { table->Find(stream, column, keys, static_cast<char*>(rows), rows_place); });
}

tfra_gpu_status tfra_gpu_find_or_zeros(tfra_gpu_table* table, void* stream, int column,
                                       tfra_gpu_keys keys, void* rows, tfra_gpu_place rows_place) {
  return Catching(
      [&] { table->Find(stream, column, keys, static_cast<char*>(rows), rows_place, true); });
}

tfra_gpu_status tfra_gpu_update(tfra_gpu_table* table, void* stream,
                                const tfra_gpu_request* request) {
  return Catching([&] { table->Update(stream, *request); });
}

tfra_gpu_status tfra_gpu_scale(tfra_gpu_table* table, void* stream, int column, double factor) {
  return Catching([&] { table->Scale(stream, column, factor); });
}

tfra_gpu_status tfra_gpu_remove(tfra_gpu_table* table, void* stream, tfra_gpu_keys keys) {
  return Catching([&] { table->Remove(stream, keys); });
}

tfra_gpu_status tfra_gpu_clear(tfra_gpu_table* table, void* stream) {
  return Catching([&] { table->Clear(stream); });
}

tfra_gpu_status tfra_gpu_get_clock(tfra_gpu_table* table, tfra_gpu_clock* clock) {
  return Catching([&] { *clock = table->Clock(); });
}

tfra_gpu_status tfra_gpu_scan(tfra_gpu_table* table, void* stream, const int* columns,
                              size_t column_count, size_t rows_per_chunk,
                              tfra_gpu_visitor visitor) {
  return Catching(
      [&] { table->Scan(stream, {columns, columns + column_count}, rows_per_chunk, visitor); });
}

tfra_gpu_status tfra_gpu_begin_load(tfra_gpu_table* table, void* stream, const tfra_gpu_plan* plan,
                                    tfra_gpu_load** load) {
  return Catching([&] { *load = new tfra_gpu_load(*table, stream, *plan); });
}

tfra_gpu_status tfra_gpu_put_clock(tfra_gpu_load* load, const tfra_gpu_clock* clock) {
  return Catching([&] { load->PutClock(*clock); });
}

tfra_gpu_status tfra_gpu_put(tfra_gpu_load* load, const int* columns, size_t column_count,
                             const tfra_gpu_chunk* chunk) {
  return Catching([&] { load->Put({columns, columns + column_count}, *chunk); });
}

tfra_gpu_status tfra_gpu_commit(tfra_gpu_load* load) {
  return Catching([&] { load->Commit(); });
}

void tfra_gpu_end_load(tfra_gpu_load* load) { delete load; }
