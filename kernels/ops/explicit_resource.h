// An ExplicitShard as a TensorFlow resource, and tensors as its keys and rows.

#ifndef KERNELS_OPS_EXPLICIT_RESOURCE_H_
#define KERNELS_OPS_EXPLICIT_RESOURCE_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/ops/support.h"
#include "kernels/table/explicit_shard.h"
#include "tensorflow/core/framework/resource_mgr.h"

namespace tfra_compat {

inline std::vector<std::string_view> TextsIn(const tf::Tensor& tensor) {
  if (tensor.dtype() != tf::DT_STRING) return {};
  const auto texts = tensor.unaligned_flat<tf::tstring>();
  std::vector<std::string_view> views(texts.size());
  for (size_t i = 0; i < views.size(); ++i) views[i] = {texts(i).data(), texts(i).size()};
  return views;
}

// A view of a tensor of int32, int64 or strings.
class KeyTensor {
 public:
  explicit KeyTensor(const tf::Tensor& tensor) : texts_(TextsIn(tensor)) {
    if (tensor.dtype() != tf::DT_STRING) numbers_.emplace(tensor);
  }

  AnyKeys keys() const {
    return numbers_ ? AnyKeys{numbers_->keys().data, nullptr, numbers_->keys().size}
                    : AnyKeys{nullptr, texts_.data(), texts_.size()};
  }

 private:
  const std::vector<std::string_view> texts_;
  std::optional<Ids> numbers_;
};

struct ExplicitResource : tf::ResourceBase {
  ExplicitResource(std::shared_ptr<ExplicitShard> shard, tf::DataType key_dtype, tf::DataType dtype,
                   std::string contract)
      : shard(std::move(shard)),
        key_dtype(key_dtype),
        dtype(dtype),
        contract(std::move(contract)) {}

  std::string DebugString() const override { return shard->spec().name + ": " + contract; }

  void CheckTypes(tf::DataType of_keys, tf::DataType of_values) const {
    if (of_keys == key_dtype && of_values == dtype) return;
    Fail(ErrorCode::kInvalidArgument, "it maps ", tf::DataTypeString(key_dtype), " to ",
         tf::DataTypeString(dtype), ", not ", tf::DataTypeString(of_keys), " to ",
         tf::DataTypeString(of_values));
  }

  void CheckRows(const tf::Tensor& keys, const tf::Tensor& rows) const {
    CheckTypes(keys.dtype(), rows.dtype());
    std::vector<int64_t> shape = DimsOf(keys.shape());
    shape.push_back(shard->spec().dim);
    if (DimsOf(rows.shape()) == shape) return;
    Fail(ErrorCode::kInvalidArgument, "the values must have shape ", ShapeOf(shape).DebugString(),
         " to match their keys, not ", rows.shape().DebugString());
  }

  const std::shared_ptr<ExplicitShard> shard;
  const tf::DataType key_dtype, dtype;
  const std::string contract;  // All that two graphs must agree on to share the shard, in words.
};

// The shard behind a handle. From here on, errors name its table.
inline tf::core::RefCountPtr<ExplicitResource> ExplicitInput(tf::OpKernelContext* context,
                                                             int input, Subject& subject) {
  if (context->input(input).NumElements() != 1) {
    Fail(ErrorCode::kInvalidArgument, "input ", input, " is not one handle");
  }
  tf::core::RefCountPtr<ExplicitResource> resource;
  Check(tf::LookupResource(context, tf::HandleFromInput(context, input), &resource));
  subject.table = resource->shard->spec().name;
  return resource;
}

// The attributes `columns` and `initials`. Has at least one entry.
inline std::vector<ColumnSpec> ColumnsAttr(tf::OpKernelConstruction* c) {
  const auto names = Attr<std::vector<std::string>>(c, "columns");
  const auto initials = Attr<std::vector<std::string>>(c, "initials");
  if (names.empty() || names.size() != initials.size()) {
    c->SetStatus(ErrorStatus(absl::StatusCode::kInvalidArgument,
                             "there must be columns, and a value for each"));
    return {{}};
  }
  std::vector<ColumnSpec> columns;
  for (size_t i = 0; i < names.size(); ++i) columns.push_back({names[i], initials[i]});
  return columns;
}

}  // namespace tfra_compat

#endif  // KERNELS_OPS_EXPLICIT_RESOURCE_H_
