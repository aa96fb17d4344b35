// A table of tfra_gpu.h as a Storage.

#ifndef GPU_GPU_STORAGE_H_
#define GPU_GPU_STORAGE_H_

#include <memory>

#include "gpu/device_storage.h"

namespace tfra_compat::gpu {

// Throws the TableError of a status.
void Check(tfra_gpu_status status);

// With the keys and operands on the host. It points into `request`.
tfra_gpu_request RequestOf(const UpdateRequest& request);

class GpuStorage final : public DeviceStorage {
 public:
  GpuStorage(const ShardSpec& spec, const Placement& placement);

  tfra_gpu_table* table() const { return table_.get(); }

  const Placement& placement() const override { return placement_; }
  void FindAt(const Call& call, ColumnId column, Keys keys, char* rows) const override;
  void UpdateAt(const Call& call, const UpdateRequest& request, bool operand_is_scalar) override;

  const ShardSpec& spec() const override { return spec_; }
  ShardStats Stats() const override;
  ColumnId Attach(const std::string& name) override;
  bool IsInitialized(ColumnId column) const override;
  std::unique_ptr<Loader> BeginLoad(LoadPlan plan) override;
  void Find(ColumnId column, Keys keys, char* rows, const ParallelFor&) const override;
  void Update(const UpdateRequest& request, const ParallelFor&) override;
  void Scale(ColumnId column, double factor) override;
  void Remove(Keys keys) override;
  void Clear() override;
  std::vector<Pool> Scan(const std::vector<ColumnId>& columns, size_t rows_per_chunk,
                         const ChunkVisitor& visit) const override;
  std::optional<PolicyState> GetPolicyState() const override;

 private:
  const ShardSpec spec_;
  const Placement placement_;
  const std::unique_ptr<tfra_gpu_table, decltype(&tfra_gpu_destroy)> table_;
};

}  // namespace tfra_compat::gpu

#endif  // GPU_GPU_STORAGE_H_
