// The `.index` file of a tensor bundle, in memory.
//
// BundleReader keeps the file open and reads it again for each lookup. On an object store that is
// a request each time, or a buffer of 64 MiB. It also shows a damaged block as missing entries.

#ifndef KERNELS_OPS_BUNDLE_INDEX_H_
#define KERNELS_OPS_BUNDLE_INDEX_H_

#include <map>
#include <string>

#include "tensorflow/core/protobuf/tensor_bundle.pb.h"

namespace tfra_compat {

struct BundleIndex {
  static BundleIndex Read(const std::string& prefix);
  // With a `suffix` after the usual name, no reader takes it for a checkpoint yet.
  void Write(const std::string& prefix, const std::string& suffix = "") const;

  tensorflow::BundleHeaderProto header;
  // Each a serialized BundleEntryProto.
  std::map<std::string, std::string> entries;
};

}  // namespace tfra_compat

#endif  // KERNELS_OPS_BUNDLE_INDEX_H_
