// What every kernel needs: errors as exceptions that end in one place, types, and ids.

#ifndef KERNELS_OPS_SUPPORT_H_
#define KERNELS_OPS_SUPPORT_H_

#include <algorithm>
#include <exception>
#include <new>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kernels/ops/tensorflow_versions.h"
#include "kernels/table/error.h"
#include "kernels/table/storage.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/cpu_info.h"
#include "tensorflow/core/platform/threadpool.h"

namespace tfra_compat {

namespace tf = ::tensorflow;

struct StatusError {
  Status status;
};

inline void Check(Status status) {
  if (!status.ok()) throw StatusError{std::move(status)};
}

inline absl::StatusCode StatusCodeOf(ErrorCode code) {
  switch (code) {
    case ErrorCode::kInvalidArgument:
      return absl::StatusCode::kInvalidArgument;
    case ErrorCode::kFailedPrecondition:
      return absl::StatusCode::kFailedPrecondition;
    case ErrorCode::kResourceExhausted:
      return absl::StatusCode::kResourceExhausted;
    case ErrorCode::kNotFound:
      return absl::StatusCode::kNotFound;
    // Not Unavailable, on which MonitoredSession restarts for ever instead of raising.
    case ErrorCode::kUnreachable:
      return absl::StatusCode::kDeadlineExceeded;
    case ErrorCode::kPermissionDenied:
      return absl::StatusCode::kPermissionDenied;
    case ErrorCode::kUnimplemented:
      return absl::StatusCode::kUnimplemented;
    case ErrorCode::kInternal:
      return absl::StatusCode::kInternal;
    default:
      return absl::StatusCode::kDataLoss;
  }
}

// What a kernel is working on, for the start of its error message.
struct Subject {
  std::string table;
  std::string checkpoint;

  Status Error(absl::StatusCode code, absl::string_view cause) const {
    std::string where = table.empty() ? "" : "table '" + table + "': ";
    if (!checkpoint.empty()) where += "checkpoint '" + checkpoint + "': ";
    return ErrorStatus(code, "tfra_compat: " + where + std::string(cause));
  }
};

// Runs `work`. No exception may reach TensorFlow, where it would end the process.
template <typename Work>
Status Catching(const Subject& subject, Work&& work) {
  try {
    work();
    return Status();
  } catch (const StatusError& error) {
    // An input pipeline's end is the only OutOfRange that training loops expect, and swallow.
    const bool early_end = CodeOf(error.status) == absl::StatusCode::kOutOfRange;
    return subject.Error(early_end ? absl::StatusCode::kDataLoss : CodeOf(error.status),
                         MessageOf(error.status));
  } catch (const TableError& error) {
    return subject.Error(StatusCodeOf(error.code()), error.what());
  } catch (const std::bad_alloc&) {
    return subject.Error(absl::StatusCode::kResourceExhausted, "out of memory");
  } catch (const std::exception& error) {
    return subject.Error(absl::StatusCode::kInternal, error.what());
  }
}

// Threads for ops that mostly wait for a server. On TensorFlow's own, of which there is one for
// each core, they would hold up other ops and each other.
inline tf::thread::ThreadPool& WaitingThreads() {
  constexpr int kFewest = 16;
  static auto& pool =
      *new tf::thread::ThreadPool(tf::Env::Default(), {}, "tfra_compat_remote",
                                  std::max(kFewest, tf::port::MaxParallelism()), false);
  return pool;
}

// A kernel whose body may throw. It is asynchronous only if its table is remote, which its op may
// say with an attribute.
class Kernel : public tf::AsyncOpKernel {
 public:
  explicit Kernel(tf::OpKernelConstruction* c, bool is_remote = false)
      : AsyncOpKernel(c), is_remote_(is_remote) {
    if (c->HasAttr("remote")) c->SetStatus(c->GetAttr("remote", &is_remote_));
  }

  tf::AsyncOpKernel* AsAsync() final { return is_remote_ ? this : nullptr; }

  void Compute(tf::OpKernelContext* context) final {
    // A step that has failed still starts the ops that were ready. If a server is down, each of
    // them would wait out its own timeout.
    if (tf::CancellationManager* step = context->cancellation_manager();
        step && step->IsCancelled()) {
      return context->SetStatus(
          ErrorStatus(absl::StatusCode::kCancelled, "tfra_compat: the step was cancelled"));
    }
    Subject subject;
    // OP_REQUIRES_OK ends the process in an asynchronous kernel.
    OP_REQUIRES_OK_ASYNC(context, Catching(subject, [&] { Run(context, subject); }), [] {});
  }

  void ComputeAsync(tf::OpKernelContext* context, DoneCallback done) final {
    WaitingThreads().Schedule([this, context, done = std::move(done)] {
      Compute(context);
      done();
    });
  }

 protected:
  virtual void Run(tf::OpKernelContext* context, Subject& subject) = 0;

 private:
  bool is_remote_;
};

#define TFRA_COMPAT_REGISTER(op) \
  REGISTER_KERNEL_BUILDER(Name("TfraCompat" #op).Device(tf::DEVICE_CPU), op##Kernel)

// A failure is left in `construction`, and TensorFlow then discards the kernel.
template <typename T>
T Attr(tf::OpKernelConstruction* construction, absl::string_view name) {
  T value{};
  construction->SetStatus(construction->GetAttr(name, &value));
  return value;
}

inline ParallelFor ThreadsOf(tf::OpKernelContext* context) {
  return [context](size_t tasks, const std::function<void(size_t)>& task) {
    // The table has already judged that the work is worth splitting.
    constexpr int64_t kCyclesPerTask = 1 << 20;
    const auto schedule = AdaptiveSchedule<tf::thread::ThreadPool>(kCyclesPerTask);
    context->device()->tensorflow_cpu_worker_threads()->workers->ParallelFor(
        tasks, schedule, [&](int64_t first, int64_t last) {
          for (int64_t i = first; i < last; ++i) task(i);
        });
  };
}

inline ValueType ValueTypeOf(tf::DataType dtype) {
  switch (dtype) {
    case tf::DT_FLOAT:
      return ValueType::kFloat32;
    case tf::DT_DOUBLE:
      return ValueType::kFloat64;
    case tf::DT_HALF:
      return ValueType::kFloat16;
    case tf::DT_BFLOAT16:
      return ValueType::kBFloat16;
    default:
      Fail(ErrorCode::kInvalidArgument, "a table cannot hold ", tf::DataTypeString(dtype));
  }
}

inline Strategy StrategyNamed(const std::string& name) {
  return name == "mod" ? Strategy::kMod : Strategy::kDiv;
}

// Not tensor_data(), which in newer versions of TensorFlow ends the process on strings.
inline const char* BytesOf(const tf::Tensor& tensor) { return static_cast<char*>(tensor.data()); }
inline char* BytesOf(tf::Tensor* tensor) { return const_cast<char*>(BytesOf(*tensor)); }

// How many elements of an int64 tensor hold so many bytes.
inline size_t WordsFor(size_t bytes) { return (bytes + sizeof(int64_t) - 1) / sizeof(int64_t); }

inline std::vector<int64_t> DimsOf(const tf::TensorShape& shape) {
  const auto dims = shape.dim_sizes();
  return {dims.begin(), dims.end()};
}

inline tf::TensorShape ShapeOf(const std::vector<int64_t>& dims) {
  tf::TensorShape shape;
  Check(tf::TensorShape::BuildTensorShape(dims, &shape));
  return shape;
}

inline tf::Tensor* Output(tf::OpKernelContext* context, int index,
                          const std::vector<int64_t>& dims) {
  tf::Tensor* output = nullptr;
  Check(context->allocate_output(index, ShapeOf(dims), &output));
  return output;
}

// An int32 or int64 tensor, as int64.
class Ids {
 public:
  explicit Ids(const tf::Tensor& tensor) {
    const size_t size = tensor.NumElements();
    if (tensor.dtype() == tf::DT_INT64) {
      keys_ = {reinterpret_cast<const int64_t*>(BytesOf(tensor)), size};
      return;
    }
    const auto* narrow = reinterpret_cast<const int32_t*>(BytesOf(tensor));
    widened_.assign(narrow, narrow + size);
    keys_ = {widened_.data(), size};
  }
  Ids(const Ids&) = delete;

  Keys keys() const { return keys_; }

 private:
  std::vector<int64_t> widened_;
  Keys keys_;
};

}  // namespace tfra_compat

#endif  // KERNELS_OPS_SUPPORT_H_
