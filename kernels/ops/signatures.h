// What the definitions of ops share. An op that is stored in graphs spells out its own types, so
// that no change here can alter them.

#ifndef KERNELS_OPS_SIGNATURES_H_
#define KERNELS_OPS_SIGNATURES_H_

#include <vector>

#include "kernels/ops/tensorflow_versions.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tfra_compat {

namespace tf = ::tensorflow;
using tf::shape_inference::InferenceContext;
using tf::shape_inference::NoOutputs;
using tf::shape_inference::ScalarShape;
using tf::shape_inference::ShapeHandle;
using tf::shape_inference::UnchangedShape;
using tf::shape_inference::UnknownShape;

inline constexpr char kDtype[] = "dtype: {float, double, half, bfloat16}";
inline constexpr char kIdType[] = "Tids: {int32, int64}";
inline constexpr char kStrategy[] = "strategy: {'mod', 'div'}";

// Sets output `index` to `leading` followed by the attribute `row_shape`.
inline Status RowsOf(InferenceContext* c, ShapeHandle leading, int index) {
  tf::PartialTensorShape row_shape;
  ShapeHandle shape;
  TF_RETURN_IF_ERROR(c->GetAttr("row_shape", &row_shape));
  TF_RETURN_IF_ERROR(c->MakeShapeFromPartialTensorShape(row_shape, &shape));
  TF_RETURN_IF_ERROR(c->Concatenate(leading, shape, &shape));
  c->set_output(index, shape);
  return Status();
}

inline Status RowsOfFirstInput(InferenceContext* c) { return RowsOf(c, c->input(0), 0); }

inline Status UpdateShape(InferenceContext* c) {
  std::vector<ShapeHandle> scalars;
  TF_RETURN_IF_ERROR(c->input("scalars", &scalars));
  for (ShapeHandle& scalar : scalars) TF_RETURN_IF_ERROR(c->WithRank(scalar, 0, &scalar));
  return Status();
}

// What UpdateArguments reads. More inputs and attributes may follow.
#define TFRA_COMPAT_REGISTER_UPDATE_OP(name) \
  REGISTER_OP(name)                          \
      .Input("columns: N * resource")        \
      .Input("ids: Tids")                    \
      .Input("operands: dtype")              \
      .Input("scalars: Tscalars")            \
      .Attr("N: int >= 1")                   \
      .Attr(kDtype)                          \
      .Attr(kIdType)                         \
      .Attr("Tscalars: list(type) >= 0")     \
      .Attr("rule: string")                  \
      .Attr("flag: bool = false")            \
      .Attr("sum_duplicates: bool = false")  \
      .Attr("remote: bool = false")          \
      .SetShapeFn(UpdateShape)

// An op that deals ids out to the partitions of a table. See router.h.
#define TFRA_COMPAT_REGISTER_ROUTING_OP(name)  \
  REGISTER_OP(name)                            \
      .Input("ids: Tids")                      \
      .Attr(kIdType)                           \
      .Attr("declared_rows: int >= 1")         \
      .Attr("shards: int >= 1")                \
      .Attr(kStrategy)                         \
      .Attr("table_name: string = ''")         \
      .Attr("refuses_large_ids: bool = false") \
      .Attr("refuses_negative_ids: bool = false")

}  // namespace tfra_compat

#endif  // KERNELS_OPS_SIGNATURES_H_
