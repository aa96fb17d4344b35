#include "kernels/table/open_storage.h"

#include <dlfcn.h>
#include <unistd.h>

#include <map>

#include "kernels/table/memory_table.h"

namespace tfra_compat {
namespace {

struct Library {
  const char* storage;
  const char* file;
  const char* needs;
};

constexpr Library kGpu{"GPU", "_gpu.so", "the CUDA toolkit, with nvcc on the PATH"};
constexpr Library kRedis{"Redis", "_redis.so",
                         "hiredis (libhiredis-dev on Debian, libhiredis on conda-forge)"};

const Library& LibraryOf(const std::string& location) {
  if (location == "gpu") return kGpu;
  if (location.rfind("redis", 0) == 0) return kRedis;
  Fail(ErrorCode::kInvalidArgument, "storage must be 'memory', 'gpu' or a Redis URL");
}

std::string OwnFolder() {
  Dl_info info{};
  const std::string path = dladdr(&kGpu, &info) && info.dli_fname ? info.dli_fname : "";
  return path.substr(0, path.rfind('/') + 1);
}

std::map<std::string, void*>& LinkedRedisFunctions() {
  static auto* const functions = new std::map<std::string, void*>;
  return *functions;
}

}  // namespace

bool LinkRedisFunction(const char* name, void* function) {
  return LinkedRedisFunctions().emplace(name, function).second;
}

void* StorageFunction(const std::string& location, const char* name) {
  const Library& library = LibraryOf(location);
  if (const auto& linked = LinkedRedisFunctions(); &library == &kRedis && linked.count(name)) {
    return linked.at(name);
  }
  const std::string path = OwnFolder() + library.file;
  if (access(path.c_str(), F_OK) != 0) {
    Fail(ErrorCode::kUnimplemented, "this package was built without ", library.storage,
         " storage. Install ", library.needs, ", and then run `tfra-compat doctor`");
  }
  // Never closed: the tables that it makes may live until the process ends.
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* function = handle ? dlsym(handle, name) : nullptr;
  if (!function) {
    const char* cause = dlerror();
    Fail(ErrorCode::kUnimplemented, library.storage, " storage does not load: ", cause ? cause : "",
         ". It needs ", library.needs);
  }
  return function;
}

std::unique_ptr<Storage> OpenStorage(const StorageRequest& request) {
  if (request.location == "memory")
    return std::make_unique<MemoryTable>(request.spec, PhysicalMemoryBytes(), request.weights_name);
  // It needs one of TensorFlow's devices, so kernels/ops/gpu_device.h opens it.
  if (request.location == "gpu") {
    Fail(ErrorCode::kUnimplemented, "GPU storage holds only swapped tables. Use storage='memory'");
  }
  void* open = StorageFunction(request.location, "TfraCompatOpenStorage");
  return std::unique_ptr<Storage>(
      reinterpret_cast<decltype(&TfraCompatOpenStorage)>(open)(request));
}

}  // namespace tfra_compat
