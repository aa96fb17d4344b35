// A TensorFlow device that stands in for a GPU, over the backend on host threads. TensorFlow places
// ops on it, copies tensors to and from it, and honours HostMemory, as it does for a GPU.

#include <algorithm>

#include "gpu/backend.h"
#include "gpu/tests/backend_host.h"
#include "tensorflow/core/common_runtime/local_device.h"
#include "tensorflow/core/framework/device_factory.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/public/session_options.h"

namespace tfra_compat::gpu {
namespace {

namespace tf = ::tensorflow;

char* BytesOf(const tf::Tensor& tensor) { return const_cast<char*>(tensor.tensor_data().data()); }

class Copier : public tf::DeviceContext {
 public:
  void CopyCPUTensorToDevice(const tf::Tensor* from, tf::Device* device, tf::Tensor* to,
                             tf::StatusCallback done, bool) const override {
    CopyTensorInSameDevice(from, device, to, std::move(done));
  }

  void CopyDeviceTensorToCPU(const tf::Tensor* from, absl::string_view, tf::Device* device,
                             tf::Tensor* to, tf::StatusCallback done) override {
    CopyTensorInSameDevice(from, device, to, std::move(done));
  }

  void CopyTensorInSameDevice(const tf::Tensor* from, tf::Device*, tf::Tensor* to,
                              tf::StatusCallback done) const override {
    std::copy_n(BytesOf(*from), from->TotalBytes(), BytesOf(*to));
    done(absl::Status());
  }
};

class StandIn : public tf::LocalDevice {
 public:
  static constexpr int64_t kMemoryBytes = 1 << 20;

  StandIn(const tf::SessionOptions& options, const std::string& name)
      : LocalDevice(options, BuildDeviceAttributes(name, tf::DeviceType(backend::kDeviceType),
                                                   tf::Bytes(kMemoryBytes), {})) {
    info_.default_context = copier_.get();
    info_.gpu_id = 0;
    set_tensorflow_accelerator_device_info(&info_);
  }

  // Unlike a GPU's, its allocator and its copies know nothing of the stream, so each op ends its
  // work.
  void Compute(tf::OpKernel* kernel, tf::OpKernelContext* context) override {
    kernel->Compute(context);
    backend::RunQueuedWork();
  }

  absl::Status Sync() override { return absl::Status(); }
  tf::Allocator* GetAllocator(tf::AllocatorAttributes) override { return tf::cpu_allocator(); }

  absl::Status TryGetDeviceContext(tf::DeviceContext** context) override {
    (*context = copier_.get())->Ref();
    return absl::Status();
  }

  absl::Status MakeTensorFromProto(const tf::TensorProto& proto, tf::AllocatorAttributes,
                                   tf::Tensor* tensor) override {
    return tensor->FromProto(proto) ? absl::Status() : absl::InvalidArgumentError("bad tensor");
  }

  void CopyTensorInSameDevice(const tf::Tensor* from, tf::Tensor* to, const tf::DeviceContext*,
                              tf::StatusCallback done) override {
    copier_->CopyTensorInSameDevice(from, this, to, std::move(done));
  }

 private:
  const tf::core::RefCountPtr<Copier> copier_{new Copier};
  AcceleratorDeviceInfo info_;
};

class Factory : public tf::DeviceFactory {
  absl::Status ListPhysicalDevices(std::vector<std::string>* devices) override {
    devices->push_back(std::string("/physical_device:") + backend::kDeviceType + ":0");
    return absl::Status();
  }

  absl::Status CreateDevices(const tf::SessionOptions& options, const std::string& task,
                             std::vector<std::unique_ptr<tf::Device>>* devices) override {
    const auto& counts = options.config.device_count();
    if (counts.count(backend::kDeviceType) && counts.at(backend::kDeviceType) == 0)
      return absl::Status();
    devices->push_back(
        std::make_unique<StandIn>(options, task + "/device:" + backend::kDeviceType + ":0"));
    return absl::Status();
  }
};

constexpr int kPriorityOfGpus = 210;
REGISTER_LOCAL_DEVICE_FACTORY(backend::kDeviceType, Factory, kPriorityOfGpus);

}  // namespace
}  // namespace tfra_compat::gpu
