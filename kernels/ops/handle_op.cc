// The kernel that stands for a variable: it opens the shard, and gives the handle of a column.

#include <atomic>
#include <mutex>

#include "kernels/ops/gpu_device.h"
#include "kernels/ops/resources.h"
#include "kernels/table/open_storage.h"

namespace tfra_compat {
namespace {

Policy PolicyOf(tf::OpKernelConstruction* c) {
  const auto evict = Attr<std::string>(c, "evict");
  return {Attr<int64_t>(c, "admit_after"), Attr<int64_t>(c, "expire_after_steps"),
          Attr<int64_t>(c, "max_rows"),
          evict.empty()    ? Eviction::kNone
          : evict == "lru" ? Eviction::kLru
                           : Eviction::kLfu};
}

std::optional<OutOfRange> OutOfRangeNamed(const std::string& name) {
  if (name.empty()) return std::nullopt;
  return name == "key"     ? OutOfRange::kKey
         : name == "error" ? OutOfRange::kError
                           : OutOfRange::kZeros;
}

class ColumnKernel : public Kernel {
 public:
  explicit ColumnKernel(tf::OpKernelConstruction* c)
      : Kernel(c),
        container_(Attr<std::string>(c, "container")),
        column_name_(Attr<std::string>(c, "shared_name")),
        shard_name_(Attr<std::string>(c, "shard_name")),
        table_name_(Attr<std::string>(c, "table_name")),
        location_(Attr<std::string>(c, "storage")),
        stored_name_(Attr<std::string>(c, "stored_name")),
        out_of_range_(Attr<std::string>(c, "out_of_range")),
        why_bounded_(Attr<std::string>(c, "why_bounded")),
        key_fields_(Attr<std::vector<std::string>>(c, "key_fields")),
        stock_prefers_gpu_(Attr<bool>(c, "stock_prefers_gpu")),
        gpu_index_(Attr<int>(c, "gpu_index")),
        gpu_bytes_(Attr<int64_t>(c, "gpu_bytes")),
        dtype_(Attr<tf::DataType>(c, "dtype")),
        row_shape_(Attr<tf::TensorShape>(c, "row_shape")) {
    c->SetStatus(Catching({table_name_, ""}, [&] {
      const Geometry geometry(Attr<int64_t>(c, "declared_rows"), Attr<int64_t>(c, "shards"),
                              StrategyNamed(Attr<std::string>(c, "strategy")));
      spec_ = {geometry,
               Attr<int>(c, "shard"),
               ValueTypeOf(dtype_),
               static_cast<size_t>(row_shape_.num_elements()),
               Attr<bool>(c, "wide"),
               Attr<bool>(c, "negative_ids"),
               PolicyOf(c),
               !Attr<bool>(c, "wide")};
      contract_ = Contract();
    }));
  }

  bool IsExpensive() override { return false; }

 private:
  // Looks the resource up on every run, because Session.reset can drop it at any time.
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    subject.table = table_name_;
    tf::ResourceMgr& resources = *context->resource_manager();
    const std::string& container = container_.empty() ? resources.default_container() : container_;
    ColumnResource* column = nullptr;
    if (!resources.Lookup(container, column_name_, &column).ok()) {
      column = Create(context, container);
    }
    const tf::core::ScopedUnref unref(column);
    CheckContract(*column->column.shard);
    if (!has_joined_) column->column.shard->keys->Join(key_fields_), has_joined_ = true;
    std::call_once(handle_made_, [&] {
      handle_ = tf::Tensor(tf::DT_RESOURCE, tf::TensorShape());
      handle_.scalar<tf::ResourceHandle>()() =
          tf::MakeResourceHandle<ColumnResource>(context, container, column_name_);
    });
    context->set_output(0, handle_);
  }

  ColumnResource* Create(tf::OpKernelContext* context, const std::string& container) const {
    tf::ResourceMgr& resources = *context->resource_manager();
    ShardResource* shard = nullptr;
    if (!resources.Lookup(container, shard_name_, &shard).ok()) {
      const OutOfRange usual = stock_prefers_gpu_ && HasGpu(context) ? OutOfRange::kZeros
                               : why_bounded_.empty()                ? OutOfRange::kKey
                                                                     : OutOfRange::kError;
      const auto fresh = std::make_shared<Shard>(Shard{
          table_name_, contract_, dtype_, DimsOf(row_shape_),
          location_ == "gpu" ? OpenOnGpu(context, *spec_, gpu_index_, gpu_bytes_)
                             : OpenStorage({location_, *spec_, stored_name_, shard_name_}),
          std::make_unique<IdRange>(*spec_, OutOfRangeNamed(out_of_range_), usual, why_bounded_)});
      shard = Share<ShardResource>(resources, container, shard_name_, fresh);
    }
    const tf::core::ScopedUnref unref(shard);
    CheckContract(*shard->shard);
    shard->shard->keys->Join(key_fields_);
    const ColumnRef column{shard->shard, shard->shard->storage->Attach(column_name_),
                           column_name_ != shard_name_};
    return Share<ColumnResource>(resources, container, column_name_, column);
  }

  template <typename Resource, typename Content>
  static Resource* Share(tf::ResourceMgr& resources, const std::string& container,
                         const std::string& name, const Content& content) {
    Resource* resource = nullptr;
    Check(resources.LookupOrCreate<Resource>(container, name, &resource, [&](Resource** made) {
      *made = new Resource(content);
      return Status();
    }));
    return resource;
  }

  std::string Contract() const {
    const Geometry& geometry = spec_->geometry;
    std::string text =
        Describe({NameOf(spec_->type), WithRows(geometry.declared_rows(), DimsOf(row_shape_))});
    if (geometry.shards() > 1) {
      text += geometry.strategy() == Strategy::kMod ? ", 'mod'" : ", 'div'";
      text +=
          " partition " + std::to_string(spec_->shard) + " of " + std::to_string(geometry.shards());
    }
    text += spec_->wide ? ", without hash buckets" : ", keyed by ids";
    if (!out_of_range_.empty()) text += ", out_of_range='" + out_of_range_ + "'";
    if (location_ != "memory") text += ", in " + location_;
    return text + (spec_->negative_keys ? ", with negative ids" : "") + spec_->policy.Describe();
  }

  void CheckContract(const Shard& shard) const {
    if (shard.contract == contract_) return;
    Fail(ErrorCode::kFailedPrecondition, "another Session made it as (", shard.contract,
         "), but this graph needs (", contract_,
         "). Give every task the same model and the same tfra_compat options");
  }

  const std::string container_, column_name_, shard_name_, table_name_, location_, stored_name_;
  const std::string out_of_range_, why_bounded_;
  const std::vector<std::string> key_fields_;
  const bool stock_prefers_gpu_;
  const int gpu_index_;
  const int64_t gpu_bytes_;
  const tf::DataType dtype_;
  const tf::TensorShape row_shape_;
  std::optional<ShardSpec> spec_;
  std::string contract_;
  std::atomic<bool> has_joined_ = false;
  std::once_flag handle_made_;
  tf::Tensor handle_;
};

TFRA_COMPAT_REGISTER(Column);

}  // namespace
}  // namespace tfra_compat
