// The signature and shape function of every op. Only lowering makes these ops, except for
// TfraCompatTableCall, so they never reach a stored graph and are free to change.

#include "kernels/ops/signatures.h"

namespace tfra_compat {
namespace {

Status SomeRows(InferenceContext* c) { return RowsOf(c, c->UnknownShapeOfRank(1), 0); }

Status TwoLikeInput(InferenceContext* c) {
  c->set_output(0, c->input(0));
  c->set_output(1, c->input(0));
  return Status();
}

// Handles.

REGISTER_OP("TfraCompatColumn")
    .Output("column: resource")
    .Attr("container: string = ''")
    .Attr("shared_name: string")
    .Attr("shard_name: string")
    .Attr("table_name: string")
    .Attr(kDtype)
    .Attr("row_shape: shape")
    .Attr("declared_rows: int >= 1")
    .Attr("shards: int >= 1")
    .Attr("shard: int >= 0")
    .Attr(kStrategy)
    .Attr("wide: bool")
    .Attr("key_fields: list(string) = []")
    .Attr("negative_ids: bool")
    .Attr("out_of_range: {'', 'key', 'error', 'zeros'} = ''")
    .Attr("stock_prefers_gpu: bool = false")
    .Attr("why_bounded: string = ''")
    .Attr("storage: string = 'memory'")
    .Attr("stored_name: string = ''")
    .Attr("gpu_index: int >= 0 = 0")
    .Attr("gpu_bytes: int >= 0 = 0")
    .Attr("admit_after: int >= 1 = 1")
    .Attr("expire_after_steps: int >= 0 = 0")
    .Attr("max_rows: int >= 0 = 0")
    .Attr("evict: {'', 'lru', 'lfu'} = ''")
    .SetIsStateful()
    .SetShapeFn(ScalarShape);

REGISTER_OP("TfraCompatIsInitialized")
    .Input("column: resource")
    .Output("is_initialized: bool")
    .SetShapeFn(ScalarShape);

// Rows, by their index in a shard. With `nd`, the last axis of the ids also indexes into the row.

REGISTER_OP("TfraCompatFind")
    .Input("column: resource")
    .Input("ids: Tids")
    .Output("rows: dtype")
    .Attr(kDtype)
    .Attr(kIdType)
    .Attr("row_shape: shape")
    .Attr("nd: bool = false")
    .Attr("remote: bool = false")
    .SetShapeFn([](InferenceContext* c) {
      bool nd;
      TF_RETURN_IF_ERROR(c->GetAttr("nd", &nd));
      return nd ? UnknownShape(c) : RowsOf(c, c->input(1), 0);
    });

TFRA_COMPAT_REGISTER_UPDATE_OP("TfraCompatUpdate").Attr("nd: bool = false");

// The same two for whole rows of a table in GPU storage. They are not placed beside their handles.
// They check `ids` on the host and use `device_ids`, the same ids, so they need not wait for the
// GPU.

REGISTER_OP("TfraCompatGpuFind")
    .Input("column: resource")
    .Input("ids: Tids")
    .Input("device_ids: int64")
    .Output("rows: dtype")
    .Attr(kDtype)
    .Attr(kIdType)
    .Attr("row_shape: shape")
    .SetShapeFn([](InferenceContext* c) { return RowsOf(c, c->input(1), 0); });

TFRA_COMPAT_REGISTER_UPDATE_OP("TfraCompatGpuUpdate").Input("device_ids: int64");

// Whole columns.

// `initial_rows` is the whole initial value of a small table. `fed_rows` is empty, unless the user
// feeds the initial value. It may be a copy, as may the `rows` of an assignment: see column_copy.h.
REGISTER_OP("TfraCompatInitialize")
    .Input("column: resource")
    .Input("pool: dtype")
    .Input("fed_rows: dtype")
    .Input("initial_rows: N * dtype")
    .Attr(kDtype)
    .Attr("N: int >= 0")
    .SetShapeFn(NoOutputs);

REGISTER_OP("TfraCompatAssign")
    .Input("column: resource")
    .Input("rows: dtype")
    .Attr(kDtype)
    .SetShapeFn(NoOutputs);

REGISTER_OP("TfraCompatScale")
    .Input("column: resource")
    .Input("factor: dtype")
    .Attr(kDtype)
    .SetShapeFn(NoOutputs);

REGISTER_OP("TfraCompatReadDeclaredRows")
    .Input("column: resource")
    .Output("rows: dtype")
    .Attr(kDtype)
    .Attr("row_shape: shape")
    .SetShapeFn(SomeRows);

// The declared rows, or a copy where those would lose a key or waste memory. `refusal` says what
// they would lose.
REGISTER_OP("TfraCompatReadOrCopy")
    .Input("column: resource")
    .Output("value: dtype")
    .Output("refusal: string")
    .Attr(kDtype)
    .Attr("row_shape: shape")
    .SetShapeFn(UnknownShape);

REGISTER_OP("TfraCompatRowsOfCopy")
    .Input("copy: dtype")
    .Input("table_name: string")
    .Output("rows: dtype")
    .Attr(kDtype)
    .SetShapeFn(UnknownShape);

REGISTER_OP("TfraCompatReadWrittenRows")
    .Input("column: resource")
    .Output("rows: dtype")
    .Attr(kDtype)
    .Attr("row_shape: shape")
    .SetShapeFn(SomeRows);

// tfra_compat.table(). These take and give global keys, and each shard picks its own.

// What the user's graph holds. Lowering replaces it, and its own kernel only fails.
REGISTER_OP("TfraCompatTableCall")
    .Input("variables: Tvariables")
    .Input("arguments: Targuments")
    .Output("results: Tresults")
    .Attr("Tvariables: list(type) >= 1")
    .Attr("Targuments: list(type) >= 0")
    .Attr("Tresults: list(type) >= 0")
    .Attr(
        "method: {'size', 'stats', 'export', 'upsert', 'remove', 'clear', "
        "'keys_of', 'rows', 'levels', 'forget'}")
    .Attr("field: string = ''")
    .SetIsStateful()
    .SetShapeFn(UnknownShape);

REGISTER_OP("TfraCompatSize")
    .Input("column: resource")
    .Output("size: int64")
    .SetShapeFn(ScalarShape);

REGISTER_OP("TfraCompatExport")
    .Input("column: resource")
    .Output("keys: int64")
    .Output("rows: dtype")
    .Attr(kDtype)
    .Attr("row_shape: shape")
    .SetShapeFn([](InferenceContext* c) {
      const ShapeHandle keys = c->UnknownShapeOfRank(1);
      c->set_output(0, keys);
      return RowsOf(c, keys, 1);
    });

REGISTER_OP("TfraCompatUpsert")
    .Input("column: resource")
    .Input("keys: int64")
    .Input("rows: dtype")
    .Attr(kDtype)
    .SetShapeFn(NoOutputs);

REGISTER_OP("TfraCompatRemove")
    .Input("column: resource")
    .Input("keys: int64")
    .SetShapeFn(NoOutputs);

// These three take the keys of all shards, as Upsert and Remove do. `places` says which of them
// this shard answers for.
REGISTER_OP("TfraCompatRows")
    .Input("column: resource")
    .Input("keys: int64")
    .Output("places: int32")
    .Output("rows: dtype")
    .Attr(kDtype)
    .Attr("row_shape: shape")
    .SetShapeFn(UnknownShape);

// As numbers of `Level`.
REGISTER_OP("TfraCompatLevels")
    .Input("column: resource")
    .Input("keys: int64")
    .Output("places: int32")
    .Output("levels: int32")
    .SetShapeFn(UnknownShape);

// As Remove, and the next incremental save does not build on a base that has the rows.
REGISTER_OP("TfraCompatForget")
    .Input("column: resource")
    .Input("keys: int64")
    .Output("matched: int64")
    .SetShapeFn(ScalarShape);

REGISTER_OP("TfraCompatClear").Input("column: resource").SetShapeFn(NoOutputs);

// Ids.

TFRA_COMPAT_REGISTER_ROUTING_OP("TfraCompatRoute")
    .Output("shard: int32")
    .Output("index: Tids")
    .SetShapeFn(TwoLikeInput);

// Without `checks_range`, an id out of range gets index -1 of the first part.
REGISTER_OP("TfraCompatRouteConcatenated")
    .Input("ids: Tids")
    .Output("part: int32")
    .Output("index: Tids")
    .Attr(kIdType)
    .Attr("part_rows: list(int) >= 1")
    .Attr("checks_range: bool = true")
    .Attr("table_name: string")
    .SetShapeFn(TwoLikeInput);

REGISTER_OP("TfraCompatSortedUnique")
    .Input("ids: Tids")
    .Output("unique: Tids")
    .Output("positions: int32")
    .Attr(kIdType)
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->UnknownShapeOfRank(1));
      c->set_output(1, c->input(0));
      return Status();
    });

// Stands for an op that cannot be run on a table, and fails with `message`.
REGISTER_OP("TfraCompatRefuse")
    .Output("outputs: T")
    .Attr("T: list(type) >= 0")
    .Attr("message: string")
    .SetIsStateful()
    .SetShapeFn(UnknownShape);

// Checkpoints.

// SaveV2, with the columns in the same bundle.
REGISTER_OP("TfraCompatSave")
    .Input("prefix: string")
    .Input("columns: N * resource")
    .Input("tensors: dtypes")
    .Attr("N: int >= 1")
    .Attr("dtypes: list(type) >= 0")
    .Attr("column_names: list(string)")
    .Attr("columns_are_slices: list(bool)")
    .Attr("tensor_names: list(string)")
    .Attr("shape_and_slices: list(string)")
    .Attr("incremental: bool = false")
    .SetShapeFn(NoOutputs);

// Where to write the checkpoint that is to be `prefix`. With `merges`, MergeV2Checkpoints writes
// it, and fails unless the checkpoints `parts` exist.
REGISTER_OP("TfraCompatStageSave")
    .Input("prefix: string")
    .Input("parts: string")
    .Output("staged: string")
    .Attr("merges: bool")
    .SetIsStateful()
    .SetShapeFn(ScalarShape);

REGISTER_OP("TfraCompatPublishSave")
    .Input("staged: string")
    .Input("prefix: string")
    .SetIsStateful()
    .SetShapeFn(NoOutputs);

// A column whose initializer has no pool gets an empty tensor in `pools`. Here and below, `reshard`
// is "never", "if_alike", "mod" or "div": see kernels/checkpoint/reshard.h. A column whose
// `why_fixed_size` is an empty string also takes a variable that was saved with fewer rows.
REGISTER_OP("TfraCompatRestore")
    .Input("prefix: string")
    .Input("columns: N * resource")
    .Input("pools: dtypes")
    .Input("reshard: N * string")
    .Attr("N: int >= 1")
    .Attr("dtypes: list(type)")
    .Attr("column_names: list(string)")
    .Attr("reshape: bool = false")
    .Attr("why_fixed_size: list(string) = []")
    .SetShapeFn(NoOutputs);

// RestoreV2 that also reads tables, as tensors. For each tensor, `shards` and `strategies` say how
// the graph partitions its variable.
REGISTER_OP("TfraCompatRestoreTensors")
    .Input("prefix: string")
    .Input("tensor_names: string")
    .Input("shape_and_slices: string")
    .Output("tensors: dtypes")
    .Attr("dtypes: list(type)")
    .Attr("shards: list(int)")
    .Attr("strategies: list(string)")
    .Attr("reshard: list(string)")
    .SetIsStateful()
    .SetShapeFn(UnknownShape);

// LoadAndRemapMatrix that also reads tables. `by_id` says whether it took `row_remapping` for ids.
// Otherwise that counts the rows of the tensor that a static variable would have saved.
REGISTER_OP("TfraCompatLoadAndRemapMatrix")
    .Input("ckpt_path: string")
    .Input("old_tensor_name: string")
    .Input("row_remapping: int64")
    .Input("col_remapping: int64")
    .Input("initializing_values: float")
    .Input("reshard: string")
    .Output("output_matrix: float")
    .Output("by_id: bool")
    .Attr("num_rows: int >= 0")
    .Attr("num_cols: int >= 1")
    .Attr("max_rows_in_memory: int = -1")
    .Attr("shards: int >= 1")
    .Attr(kStrategy)
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) {
      int64_t rows, columns;
      TF_RETURN_IF_ERROR(c->GetAttr("num_rows", &rows));
      TF_RETURN_IF_ERROR(c->GetAttr("num_cols", &columns));
      c->set_output(0, c->Matrix(rows, columns));
      c->set_output(1, c->Scalar());
      return Status();
    });

}  // namespace
}  // namespace tfra_compat
