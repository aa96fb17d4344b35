// The ops of tables that a program holds directly.
//
// These are stored in users' graphs and SavedModels, so a definition here never changes, except to
// gain an attribute with a default. Nor do the names of rules, or the shard that a key goes to.
//
// `columns` names the weights with "" and slots by their names. A slot is made when it is first
// used, from its entry in `initials`. Numbers in string attributes are little-endian bytes.

#include "kernels/ops/signatures.h"

namespace tfra_compat {
namespace {

constexpr char kKeyType[] = "key_dtype: {int64, int32, string}";
constexpr char kValueType[] =
    "dtype: {float, double, half, bfloat16, int8, int32, int64, bool, string}";
constexpr char kDim[] = "dim: int >= 1";
constexpr char kColumns[] = "columns: list(string)";
constexpr char kInitials[] = "initials: list(string)";
constexpr char kRemote[] = "remote: bool = false";  // It changes no result: see Kernel.

// Output `rows` has a row for each of `keys`, and output `others` has their shape.
Status ShapesFor(InferenceContext* c, ShapeHandle keys, int rows, int others) {
  int64_t dim;
  ShapeHandle shape;
  TF_RETURN_IF_ERROR(c->GetAttr("dim", &dim));
  TF_RETURN_IF_ERROR(c->Concatenate(keys, c->Vector(dim), &shape));
  c->set_output(rows, shape);
  if (others < c->num_outputs()) c->set_output(others, keys);
  return Status();
}

// Without a `shared_name`, each run makes a shard that lives as long as its handle. A shard that is
// `process_wide` outlives Sessions. Handles that share a shard must agree on its `description`.
// `initial` is the samples of a pool, or one row. For strings it has an entry for each value.
// `max_rows` is of all shards together, and 0 for no limit.
REGISTER_OP("TfraCompatShardHandle")
    .Output("shard_handle: resource")
    .Attr("container: string = ''")
    .Attr("shared_name: string = ''")
    .Attr("process_wide: bool = false")
    .Attr("table_name: string")
    .Attr("description: string = ''")
    .Attr(kKeyType)
    .Attr(kValueType)
    .Attr(kDim)
    .Attr("declared_rows: int >= 1")
    .Attr("shards: int >= 1")
    .Attr("shard: int >= 0")
    .Attr("initial: list(string) >= 1")
    .Attr("initial_is_row: bool = false")
    .Attr("storage: string = 'memory'")
    .Attr("keeps_live_rows: bool = false")
    .Attr("max_rows: int = 0")
    .Attr("evict: {'lru', 'lfu'} = 'lru'")
    .SetIsStateful()
    .SetShapeFn(ScalarShape);

REGISTER_OP("TfraCompatShardOf")
    .Input("keys: key_dtype")
    .Output("shard: int32")
    .Attr(kKeyType)
    .Attr("declared_rows: int >= 1")
    .Attr("shards: int >= 1")
    .SetShapeFn(UnchangedShape);

REGISTER_OP("TfraCompatShardFind")
    .Input("shard: resource")
    .Input("keys: key_dtype")
    .Output("rows: dtype")
    .Attr(kKeyType)
    .Attr(kValueType)
    .Attr(kDim)
    .Attr(kColumns)
    .Attr(kInitials)
    .Attr(kRemote)
    .SetShapeFn([](InferenceContext* c) { return ShapesFor(c, c->input(1), 0, 1); });

REGISTER_OP("TfraCompatShardFindWithExists")
    .Input("shard: resource")
    .Input("keys: key_dtype")
    .Output("rows: dtype")
    .Output("exists: bool")
    .Attr(kKeyType)
    .Attr(kValueType)
    .Attr(kDim)
    .Attr(kColumns)
    .Attr(kInitials)
    .Attr(kRemote)
    .SetShapeFn([](InferenceContext* c) { return ShapesFor(c, c->input(1), 0, 1); });

// Except for "assign", a rule applies once to the sum of the operands of equal keys.
REGISTER_OP("TfraCompatShardUpdate")
    .Input("shard: resource")
    .Input("keys: key_dtype")
    .Input("operands: dtype")
    .Input("scalars: double")
    .Attr(kKeyType)
    .Attr(kValueType)
    .Attr(kColumns)
    .Attr(kInitials)
    .Attr("rule: string")
    .Attr("flag: bool = false")
    .Attr(kRemote)
    .SetShapeFn(NoOutputs);

REGISTER_OP("TfraCompatShardRemove")
    .Input("shard: resource")
    .Input("keys: key_dtype")
    .Attr(kKeyType)
    .SetShapeFn(NoOutputs);

REGISTER_OP("TfraCompatShardClear").Input("shard: resource").SetShapeFn(NoOutputs);

REGISTER_OP("TfraCompatShardSize")
    .Input("shard: resource")
    .Output("size: int64")
    .SetShapeFn(ScalarShape);

REGISTER_OP("TfraCompatShardExport")
    .Input("shard: resource")
    .Output("keys: key_dtype")
    .Output("rows: dtype")
    .Attr(kKeyType)
    .Attr(kValueType)
    .Attr(kDim)
    .Attr(kColumns)
    .Attr(kInitials)
    .SetShapeFn([](InferenceContext* c) { return ShapesFor(c, c->UnknownShapeOfRank(1), 1, 0); });

// These two list the columns of all the shards in a row, each shard's beginning with its weights.
// `names` has their names in the checkpoint. `all_slots` adds the slots that are not listed.

REGISTER_OP("TfraCompatShardSave")
    .Input("prefix: string")
    .Input("shards: N * resource")
    .Output("saved_prefix: string")
    .Attr("N: int >= 1")
    .Attr(kColumns)
    .Attr(kInitials)
    .Attr("names: list(string)")
    .Attr("all_slots: bool = false")
    .SetShapeFn(ScalarShape);

// With `merge`, keys that the checkpoint lacks stay. When `resuming`, a shard that
// `keeps_live_rows` is loaded only if it is empty.
REGISTER_OP("TfraCompatShardRestore")
    .Input("prefix: string")
    .Input("shards: N * resource")
    .Attr("N: int >= 1")
    .Attr(kColumns)
    .Attr(kInitials)
    .Attr("names: list(string)")
    .Attr("all_slots: bool = false")
    .Attr("merge: bool = false")
    .Attr("resuming: bool = false")
    .SetShapeFn(NoOutputs);

// The knowledge bank: string keys and float32 rows in one shard.

// Gives fewer than k keys for each query if the shard has no more.
REGISTER_OP("TfraCompatShardTopK")
    .Input("shard: resource")
    .Input("queries: float")
    .Input("k: int64")
    .Output("keys: string")
    .Output("scores: float")
    .Attr("cosine: bool = false")
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle queries;
      TF_RETURN_IF_ERROR(c->WithRank(c->input(1), 2, &queries));
      for (int i : {0, 1}) c->set_output(i, c->Matrix(c->Dim(queries, 0), c->UnknownDim()));
      return Status();
    });

// `positives` is padded with "". An example that has none gets only "", with a count of 1.
REGISTER_OP("TfraCompatShardSample")
    .Input("shard: resource")
    .Input("positives: string")
    .Input("count: int64")
    .Input("seed: int64")
    .Output("keys: string")
    .Output("labels: float")
    .Output("expected_counts: float")
    .Attr("log_uniform: bool = false")
    .Attr("unique: bool = false")
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle positives;
      TF_RETURN_IF_ERROR(c->WithRank(c->input(1), 2, &positives));
      for (int i : {0, 1, 2}) c->set_output(i, c->Matrix(c->Dim(positives, 0), c->UnknownDim()));
      return Status();
    });

}  // namespace
}  // namespace tfra_compat
