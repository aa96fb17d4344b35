// What the ops that deal ids out to partitions share.

#ifndef KERNELS_OPS_ROUTER_H_
#define KERNELS_OPS_ROUTER_H_

#include "kernels/ops/support.h"
#include "kernels/table/id_range.h"

namespace tfra_compat {

class RoutingKernel : public Kernel {
 public:
  explicit RoutingKernel(tf::OpKernelConstruction* c)
      : Kernel(c),
        table_name_(Attr<std::string>(c, "table_name")),
        refuses_large_ids_(Attr<bool>(c, "refuses_large_ids")),
        refuses_negative_ids_(Attr<bool>(c, "refuses_negative_ids")) {
    c->SetStatus(Catching({}, [&] {
      geometry_.emplace(Attr<int64_t>(c, "declared_rows"), Attr<int64_t>(c, "shards"),
                        StrategyNamed(Attr<std::string>(c, "strategy")));
    }));
  }

 protected:
  const Geometry& geometry() const { return *geometry_; }

  // Each shard checks its own ids too, but by then another may have been updated.
  void CheckRange(Keys ids, Subject& subject) const {
    if (!refuses_large_ids_ && !refuses_negative_ids_) return;
    subject.table = table_name_;
    const int64_t rows = geometry_->declared_rows();
    for (const int64_t id : ids) {
      if (id < 0 ? refuses_negative_ids_ : id >= rows && refuses_large_ids_) {
        RefuseIdOutOfRange(id, rows);
      }
    }
  }

 private:
  const std::string table_name_;
  const bool refuses_large_ids_, refuses_negative_ids_;
  std::optional<Geometry> geometry_;
};

}  // namespace tfra_compat

#endif  // KERNELS_OPS_ROUTER_H_
