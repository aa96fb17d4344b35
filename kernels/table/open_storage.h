// Opens the Storage that `TableOptions(storage=...)` names.

#ifndef KERNELS_TABLE_OPEN_STORAGE_H_
#define KERNELS_TABLE_OPEN_STORAGE_H_

#include <memory>
#include <string>

#include "kernels/table/storage.h"

namespace tfra_compat {

struct StorageRequest {
  std::string location;  // "memory", "gpu", or a Redis URL with no password.
  ShardSpec spec;
  // For a storage that outlives the process: what other processes know the table by, the same for
  // all its shards, and the name under which this shard's weights will be attached.
  std::string table_name;
  std::string weights_name;
};

// Every storage but memory is in a library of its own, which is loaded on first use from the folder
// of this one. If it was not built, the error says what to install.
std::unique_ptr<Storage> OpenStorage(const StorageRequest& request);

// The function `name` of the library behind `location`.
void* StorageFunction(const std::string& location, const char* name);

// For a program that has Redis storage linked in. Only static initialisers may call it.
bool LinkRedisFunction(const char* name, void* function);

}  // namespace tfra_compat

// What such a library defines. It may throw TableError. The caller owns the result.
extern "C" tfra_compat::Storage* TfraCompatOpenStorage(const tfra_compat::StorageRequest& request);

#endif  // KERNELS_TABLE_OPEN_STORAGE_H_
