// Tensors whose index entries are kept inside the entry of another tensor, their host.
//
// They are fields that BundleEntryProto does not define. TensorFlow keeps such fields when it
// merges bundles, and otherwise passes over them. So no stock program lists an attached tensor, and
// one that writes the host anew drops them all. docs/contributing/checkpoint-format.md is the
// specification.

#ifndef KERNELS_OPS_BUNDLE_ATTACHMENTS_H_
#define KERNELS_OPS_BUNDLE_ATTACHMENTS_H_

#include <map>
#include <string>

#include "kernels/table/error.h"
#include "tensorflow/core/protobuf/tensor_bundle.pb.h"

namespace tfra_compat {

using BundleEntries = std::map<std::string, tensorflow::BundleEntryProto>;

// Far from the numbers that TensorFlow gives its own fields.
constexpr int kAttachedNameField = 746372, kAttachedEntryField = 746373;

// The tensor must be in the data file of the host. An empty `entry` gives the host a second name.
inline void Attach(const std::string& name, const tensorflow::BundleEntryProto& entry,
                   tensorflow::BundleEntryProto& host) {
  auto& fields = *host.GetReflection()->MutableUnknownFields(&host);
  fields.AddLengthDelimited(kAttachedNameField, name);
  // TensorFlow 2.22 does not export the overload that takes a temporary.
  const std::string serialized = entry.SerializeAsString();
  fields.AddLengthDelimited(kAttachedEntryField, serialized);
}

// Adds what is attached to `host`, as ordinary entries.
inline void CollectAttached(const tensorflow::BundleEntryProto& host, BundleEntries& entries) {
  const auto& fields = host.GetReflection()->GetUnknownFields(host);
  std::string name;
  for (int i = 0; i < fields.field_count(); ++i) {
    const auto& field = fields.field(i);
    if (field.type() != field.TYPE_LENGTH_DELIMITED) continue;
    const std::string bytes(field.length_delimited());
    if (field.number() == kAttachedNameField) name = bytes;
    if (field.number() != kAttachedEntryField) continue;
    tensorflow::BundleEntryProto& entry = entries[name];
    if (bytes.empty()) {
      entry = host;
      entry.DiscardUnknownFields();
    } else if (name.empty() || !entry.ParseFromString(bytes)) {
      Fail(ErrorCode::kDataLoss, "its index is damaged");
    }
    // A merge renumbers the data files, and knows only of the host.
    entry.set_shard_id(host.shard_id());
  }
}

}  // namespace tfra_compat

#endif  // KERNELS_OPS_BUNDLE_ATTACHMENTS_H_
