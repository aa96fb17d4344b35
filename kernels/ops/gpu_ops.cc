// Lookups and updates that run on the GPU, and what a shard there needs of TensorFlow.
//
// A shard is a resource of the CPU device wherever its rows are, so all other ops serve it as they
// are, through host memory. These two take the handle from there, and leave rows on the GPU. They
// call only the GPU library's interface, so they need no CUDA to compile.

#include <dlfcn.h>

#include <atomic>
#include <map>
#include <mutex>

#include "gpu/device_storage.h"
#include "kernels/ops/gpu_device.h"
#include "kernels/ops/resources.h"
#include "kernels/ops/update_arguments.h"
#include "kernels/table/memory.h"
#include "kernels/table/open_storage.h"
#include "tensorflow/core/common_runtime/device_mgr.h"
#include "tensorflow/core/common_runtime/input_colocation_exemption_registry.h"
#include "tensorflow/core/framework/function.h"

namespace tfra_compat {
namespace {

// The memory of one GPU. Like its allocator and its stream, it lasts as long as the process.
class GpuMemory {
 public:
  static GpuMemory& Of(tf::Device& device) {
    static std::mutex mutex;
    static auto& all = *new std::map<tf::Allocator*, GpuMemory>;
    tf::Allocator* const allocator = device.GetAllocator({});
    const std::lock_guard lock(mutex);
    return all.try_emplace(allocator, allocator, device.attributes().memory_limit()).first->second;
  }

  GpuMemory(tf::Allocator* allocator, size_t bytes)
      : allocator_(allocator), shared_budget_(bytes / 2) {}

  // The cells of all tables that have no budget of their own leave half to the rest of the model.
  tfra_gpu_allocator Functions(bool shares_budget) {
    return shares_budget ? tfra_gpu_allocator{this, Allocate<true>, Release<true>}
                         : tfra_gpu_allocator{this, Allocate<false>, Release<false>};
  }

 private:
  template <bool kSharesBudget>
  static void* Allocate(void* context, size_t bytes, int may_spill) {
    GpuMemory& self = *static_cast<GpuMemory*>(context);
    const size_t counted = kSharesBudget && may_spill ? bytes : 0;
    const bool fits = (self.shared_bytes_ += counted) <= self.shared_budget_ || counted == 0;
    tf::AllocationAttributes attributes;
    attributes.retry_on_failure = !may_spill;
    void* memory =
        fits ? self.allocator_->AllocateRaw(tf::Allocator::kAllocatorAlignment, bytes, attributes)
             : nullptr;
    if (!memory) self.shared_bytes_ -= counted;
    return memory;
  }

  template <bool kSharesBudget>
  static void Release(void* context, void* memory, size_t bytes, int may_spill) {
    GpuMemory& self = *static_cast<GpuMemory*>(context);
    self.allocator_->DeallocateRaw(memory);
    if (kSharesBudget && may_spill) self.shared_bytes_ -= bytes;
  }

  tf::Allocator* const allocator_;
  const size_t shared_budget_;
  std::atomic<size_t> shared_bytes_{0};
};

// From the process, if the library is linked into it, and otherwise from _gpu.so.
template <typename Function>
Function* GpuFunction(const char* name) {
  void* const linked = dlsym(RTLD_DEFAULT, name);
  return reinterpret_cast<Function*>(linked ? linked : StorageFunction("gpu", name));
}

const tf::DeviceMgr& DevicesOf(tf::OpKernelContext* context) {
  const tf::FunctionLibraryRuntime* runtime = context->function_library();
  if (runtime && runtime->device_mgr()) return *runtime->device_mgr();
  Fail(ErrorCode::kFailedPrecondition, "GPU storage cannot be used where this op runs");
}

void* StreamOf(const tf::DeviceBase::AcceleratorDeviceInfo& info) {
  return info.stream ? NativeStream(*info.stream) : nullptr;
}

// As ColumnInput, for a handle of another device of this process.
ColumnRef HostColumnInput(tf::OpKernelContext* context, int input, Subject& subject) {
  if (context->input(input).NumElements() != 1) {
    Fail(ErrorCode::kInvalidArgument, "input ", input, " is not one handle");
  }
  const tf::ResourceHandle& handle = tf::HandleFromInput(context, input);
  tf::Device* host = nullptr;
  if (!DevicesOf(context).LookupDevice(handle.device(), &host).ok()) {
    Fail(ErrorCode::kInvalidArgument, handle.name(), " is on ", handle.device(),
         ", but is used on ", context->device()->name(),
         ". Place it on a task that has a GPU, with tf.device");
  }
  ColumnResource* resource = nullptr;
  Check(host->resource_manager()->Lookup(handle.container(), handle.name(), &resource));
  const tf::core::ScopedUnref unref(resource);
  subject.table = resource->column.shard->table_name;
  return resource->column;
}

gpu::DeviceStorage& StorageOf(const ColumnRef& column) {
  if (auto* storage = dynamic_cast<gpu::DeviceStorage*>(&column.storage())) return *storage;
  Fail(ErrorCode::kInvalidArgument, "it is not in GPU storage");
}

// TensorFlow may run these ops on the CPU, beside an op that must.
gpu::Call CallOf(tf::OpKernelContext* context, const gpu::DeviceStorage& storage, Keys keys) {
  const tf::Tensor& device_ids = context->input(context->num_inputs() - 1);
  if (static_cast<size_t>(device_ids.NumElements()) != keys.size) {
    Fail(ErrorCode::kInvalidArgument, "device_ids must be the same as ids");
  }
  const gpu::Placement& placement = storage.placement();
  if (context->device()->attributes().device_type() == tf::DEVICE_CPU) {
    return {placement.stream, nullptr, TFRA_GPU_ON_HOST};
  }
  const auto* info = context->device()->tensorflow_accelerator_device_info();
  if (!info || info->gpu_id != placement.device) {
    Fail(ErrorCode::kInvalidArgument, "it is on another GPU than ", context->device()->name(),
         ". Place it with tf.device");
  }
  return {StreamOf(*info), reinterpret_cast<const int64_t*>(BytesOf(device_ids)),
          TFRA_GPU_ON_DEVICE};
}

Shape ShapeOfRows(const ColumnRef& column, const tf::Tensor& ids) {
  Shape shape = DimsOf(ids.shape());
  shape.insert(shape.end(), column.shard->row_shape.begin(), column.shard->row_shape.end());
  return shape;
}

// The tensor in host memory. It waits for the GPU.
tf::Tensor OnHost(tf::OpKernelContext* context, const tf::Tensor& tensor, tfra_gpu_place place) {
  if (place == TFRA_GPU_ON_HOST || tensor.NumElements() == 0) return tensor;
  tf::AllocatorAttributes attributes;
  attributes.set_on_host(true);
  attributes.set_gpu_compatible(true);
  tf::Tensor copy;
  Check(context->allocate_temp(tensor.dtype(), tensor.shape(), &copy, attributes));
  Check(context->op_device_context()->CopyDeviceTensorToCPUSync(
      &tensor, "", static_cast<tf::Device*>(context->device()), &copy));
  return copy;
}

class GpuFindKernel : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const ColumnRef column = HostColumnInput(context, 0, subject);
    column.CheckType(output_type(0));
    const gpu::DeviceStorage& storage = StorageOf(column);
    const tf::Tensor& ids = context->input(1);
    const Ids keys(ids);
    gpu::Call call = CallOf(context, storage, keys.keys());
    call.zeros_out_of_range = column.range().mode() == OutOfRange::kZeros;
    if (column.range().mode() == OutOfRange::kError) column.range().Drops(keys.keys());
    storage.FindAt(call, column.id, keys.keys(),
                   BytesOf(Output(context, 0, ShapeOfRows(column, ids))));
  }
};

class GpuUpdateKernel : public Kernel {
 public:
  explicit GpuUpdateKernel(tf::OpKernelConstruction* c) : Kernel(c), arguments_(c) {}

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    auto [weights, request] = arguments_.Read(context, subject, HostColumnInput);
    const tf::Tensor& ids = arguments_.ids(context);
    const Ids keys(ids);
    request.keys = keys.keys();
    const bool is_scalar = arguments_.OperandIsScalar(context, ShapeOfRows(weights, ids));
    if (is_scalar) request.operand_stride = 0;
    gpu::DeviceStorage& storage = StorageOf(weights);
    const gpu::Call call = CallOf(context, storage, request.keys);
    if (!weights.range().Drops(request.keys)) return storage.UpdateAt(call, request, is_scalar);

    // The GPU's kernels cannot skip a key, so a batch that has one to drop goes through the host.
    const tf::Tensor operands = OnHost(context, arguments_.operands(context), call.values);
    std::string row;
    for (size_t i = 0; is_scalar && i < request.operand_width; ++i)
      row += std::string(operands.tensor_data());
    request.operands = is_scalar ? row.data() : BytesOf(operands);
    weights.Update(request, nullptr);
  }

  const UpdateArguments arguments_;
};

// TensorFlow's macro names it without its namespace.
namespace input_colocation_exemption_registration = tf::input_colocation_exemption_registration;

// DEVICE_DEFAULT is every device. The placer prefers a GPU, and where there is none the table says
// what is missing.
#define TFRA_COMPAT_REGISTER_ON_GPU(op, on_host)         \
  REGISTER_INPUT_COLOCATION_EXEMPTION("TfraCompat" #op); \
  REGISTER_KERNEL_BUILDER(                               \
      Name("TfraCompat" #op).Device(tf::DEVICE_DEFAULT).on_host.HostMemory("ids"), op##Kernel)

TFRA_COMPAT_REGISTER_ON_GPU(GpuFind, HostMemory("column"));
TFRA_COMPAT_REGISTER_ON_GPU(GpuUpdate, HostMemory("columns").HostMemory("scalars"));

}  // namespace

bool HasGpu(tf::OpKernelContext* context) {
  const tf::FunctionLibraryRuntime* runtime = context->function_library();
  if (!runtime || !runtime->device_mgr()) return false;
  for (const tf::Device* device : runtime->device_mgr()->ListDevices()) {
    // The placer puts nothing on XLA's devices unless it is told to.
    const std::string& type = device->attributes().device_type();
    const bool is_xla = type.rfind("XLA_", 0) == 0 || type.rfind("TPU", 0) == 0;
    if (!is_xla && device->tensorflow_accelerator_device_info()) return true;
  }
  return false;
}

std::unique_ptr<Storage> OpenOnGpu(tf::OpKernelContext* context, const ShardSpec& spec,
                                   int gpu_index, size_t gpu_bytes) {
  const auto open = GpuFunction<decltype(TfraCompatOpenGpuStorage)>("TfraCompatOpenGpuStorage");
  const std::string type =
      GpuFunction<decltype(TfraCompatGpuDeviceType)>("TfraCompatGpuDeviceType")();
  const std::string name = type + ":" + std::to_string(gpu_index);
  tf::Device* device = nullptr;
  if (!DevicesOf(context).LookupDevice(name, &device).ok() ||
      !device->tensorflow_accelerator_device_info()) {
    GpuFunction<decltype(TfraCompatRequireGpu)>("TfraCompatRequireGpu")();
    Fail(ErrorCode::kUnimplemented,
         "GPU storage cannot be used: CUDA sees a GPU, but TensorFlow has no device ", name,
         ". Install tensorflow[and-cuda], and check the Session's device_count and "
         "visible_device_list");
  }
  const auto& info = *device->tensorflow_accelerator_device_info();
  const size_t max_bytes = PhysicalMemoryBytes() + device->attributes().memory_limit();
  return std::unique_ptr<Storage>(
      open(spec, {info.gpu_id, StreamOf(info), GpuMemory::Of(*device).Functions(gpu_bytes == 0),
                  gpu_bytes, max_bytes}));
}

}  // namespace tfra_compat
