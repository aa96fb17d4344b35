// The C interface of a hash table in GPU memory: one shard, with a column for the weights and one
// for each optimizer slot. kernels/table/storage.h says what its levels and operations mean.
//
// Threads. Any thread may call, and the calls on one table take turns. A call leaves the table's
// device current on its thread.
// Streams. All work goes to the `stream` that is given: a cudaStream_t, other than
// cudaStreamPerThread. A call may return before its work on device memory is done, but never before
// it is done with host memory. A call on another stream than the last first waits for the device.
// Errors. A call that fails leaves the table as it was, except as tfra_gpu_begin_load says. After
// TFRA_GPU_INTERNAL the rows can no longer be trusted, so every later use of them fails too.

#ifndef GPU_TFRA_GPU_H_
#define GPU_TFRA_GPU_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tfra_gpu_table tfra_gpu_table;
typedef struct tfra_gpu_load tfra_gpu_load;

typedef enum {
  TFRA_GPU_OK,
  TFRA_GPU_INVALID_ARGUMENT,
  TFRA_GPU_FAILED_PRECONDITION,
  TFRA_GPU_RESOURCE_EXHAUSTED,
  TFRA_GPU_UNSUPPORTED,
  TFRA_GPU_INTERNAL
} tfra_gpu_status;

// Why the last call on this thread failed.
const char* tfra_gpu_last_error(void);

// TFRA_GPU_UNSUPPORTED if the driver, the GPU or kernels for it are missing.
tfra_gpu_status tfra_gpu_check_device(int device);

typedef enum { TFRA_GPU_FLOAT32, TFRA_GPU_FLOAT16, TFRA_GPU_BFLOAT16 } tfra_gpu_type;
typedef enum { TFRA_GPU_EVICT_NONE, TFRA_GPU_EVICT_LRU, TFRA_GPU_EVICT_LFU } tfra_gpu_eviction;

// Device memory from a framework. With null functions it comes from cudaMalloc.
typedef struct {
  void* context;
  // Gives memory aligned to 16 bytes, or null. With `may_spill`, the host's is used instead.
  void* (*allocate)(void* context, size_t bytes, int may_spill);
  void (*release)(void* context, void* memory, size_t bytes, int may_spill);
} tfra_gpu_allocator;

typedef struct {
  int device;
  tfra_gpu_type type;
  size_t width;           // Elements in a row.
  int64_t declared_rows;  // Of all shards.
  int shards, shard;
  int div_strategy, wide_keys, negative_keys, fresh_ids;
  int64_t max_rows;  // Of all shards. 0 is no limit.
  tfra_gpu_eviction eviction;
  size_t gpu_bytes;  // Cells past this go to pinned host memory. 0 is no limit.
  size_t max_bytes;  // Of the whole table, in both places. 0 is no limit.
  tfra_gpu_allocator allocator;
} tfra_gpu_config;

tfra_gpu_status tfra_gpu_create(const tfra_gpu_config* config, tfra_gpu_table** table);
// Waits for the table's last stream, which must still exist.
void tfra_gpu_destroy(tfra_gpu_table* table);

typedef struct {
  size_t own_rows, base_rows, undeclared_rows;
  size_t bytes, spilled_bytes;
  uint64_t new_keys, evicted_rows;
} tfra_gpu_stats;

tfra_gpu_status tfra_gpu_get_stats(tfra_gpu_table* table, tfra_gpu_stats* stats);

// The column of that name. A new one is uninitialised until it is loaded.
tfra_gpu_status tfra_gpu_attach(tfra_gpu_table* table, const char* name, int* column);
tfra_gpu_status tfra_gpu_is_initialized(tfra_gpu_table* table, int column, int* is_initialized);

// Rows.

typedef enum {
  TFRA_GPU_ON_DEVICE,
  TFRA_GPU_ON_HOST,
  // For keys that the caller has found valid, as CheckKeys in kernels/table/requests.h does. Other
  // keys on the device are checked there, and the call waits for the answer.
  TFRA_GPU_ON_DEVICE_CHECKED
} tfra_gpu_place;

typedef struct {
  const int64_t* data;
  size_t count;  // At most 2^30.
  tfra_gpu_place place;
} tfra_gpu_keys;

tfra_gpu_status tfra_gpu_find(tfra_gpu_table* table, void* stream, int column, tfra_gpu_keys keys,
                              void* rows, tfra_gpu_place rows_place);
// The same, but a key beyond the declared rows reads zeros, and so does a negative one that is not
// allowed.
tfra_gpu_status tfra_gpu_find_or_zeros(tfra_gpu_table* table, void* stream, int column,
                                       tfra_gpu_keys keys, void* rows, tfra_gpu_place rows_place);

typedef struct {
  const char* rule;  // As kernels/table/rules.cc names it. "assign" is an upsert.
  double scalars[6];
  int flag;
  const int* columns;  // The weights, then the slots in the rule's order.
  size_t column_count;
  tfra_gpu_keys keys;
  const void* operands;
  tfra_gpu_place operands_place;
  size_t operand_stride;  // In bytes. 0 gives every key the same operand.
  size_t operand_width;   // In elements.
  int operand_is_scalar;  // One element stands for all of an operand.
  // For operands narrower than a row: the element at which each one starts. They and the keys are
  // then on the host.
  const size_t* offsets;
  int sum_duplicates;  // Otherwise the operands of equal keys apply in turn.
  uint64_t step;       // Consecutive updates with the same nonzero value are one use of a row.
} tfra_gpu_request;

tfra_gpu_status tfra_gpu_update(tfra_gpu_table* table, void* stream,
                                const tfra_gpu_request* request);
tfra_gpu_status tfra_gpu_scale(tfra_gpu_table* table, void* stream, int column, double factor);
tfra_gpu_status tfra_gpu_remove(tfra_gpu_table* table, void* stream, tfra_gpu_keys keys);
tfra_gpu_status tfra_gpu_clear(tfra_gpu_table* table, void* stream);

// Whole columns. Everything here is in host memory.

typedef enum { TFRA_GPU_INITIAL, TFRA_GPU_BASE, TFRA_GPU_OWN } tfra_gpu_level;

// As Usage in kernels/table/policy.h.
typedef struct {
  int64_t order, step, level;
} tfra_gpu_usage;

typedef struct {
  tfra_gpu_usage now;
  int64_t steps_since_aging, evictions_since_aging;
} tfra_gpu_clock;

tfra_gpu_status tfra_gpu_get_clock(tfra_gpu_table* table, tfra_gpu_clock* clock);

typedef struct {
  tfra_gpu_level level;
  const int64_t* keys;
  size_t count;
  const char* const* values;    // For each column, `count` rows.
  const tfra_gpu_usage* usage;  // Of own rows in a table that evicts, or null.
} tfra_gpu_chunk;

// Either function may return nonzero to end the scan, which is no error.
typedef struct {
  void* context;
  int (*chunk)(void* context, const tfra_gpu_chunk* chunk);
  int (*pool)(void* context, const char* samples, size_t bytes);  // Last, for each column.
} tfra_gpu_visitor;

// Finds and updates go on while a chunk is visited. Removals and loads wait for the end.
tfra_gpu_status tfra_gpu_scan(tfra_gpu_table* table, void* stream, const int* columns,
                              size_t column_count, size_t rows_per_chunk, tfra_gpu_visitor visitor);

// As LoadPlan in kernels/table/storage.h.
typedef struct {
  int column;
  const char* pool;  // Null keeps the pool that it has.
  size_t pool_bytes;
  int every_base_row, initial_only;
} tfra_gpu_column_plan;

typedef struct {
  const tfra_gpu_column_plan* columns;
  size_t column_count;
  int has_base_data;
  size_t own_rows, sparse_base_rows;
} tfra_gpu_plan;

// Drops the old values of the columns, and holds the table until the same thread ends the load.
// Without a commit before that, the columns end up uninitialised.
tfra_gpu_status tfra_gpu_begin_load(tfra_gpu_table* table, void* stream, const tfra_gpu_plan* plan,
                                    tfra_gpu_load** load);
// Before any chunk with usage.
tfra_gpu_status tfra_gpu_put_clock(tfra_gpu_load* load, const tfra_gpu_clock* clock);
// Own rows must come last.
tfra_gpu_status tfra_gpu_put(tfra_gpu_load* load, const int* columns, size_t column_count,
                             const tfra_gpu_chunk* chunk);
tfra_gpu_status tfra_gpu_commit(tfra_gpu_load* load);
void tfra_gpu_end_load(tfra_gpu_load* load);

#ifdef __cplusplus
}
#endif

#endif  // GPU_TFRA_GPU_H_
