#include "kernels/ops/streamed_bundle.h"

#include "kernels/ops/bundle_index.h"
#include "kernels/ops/checkpoint_folder.h"
#include "tensorflow/core/lib/hash/crc32c.h"
#include "tensorflow/core/util/saved_tensor_slice_util.h"
#include "tensorflow/core/util/tensor_bundle/naming.h"
#include "tensorflow/core/util/tensor_bundle/tensor_bundle.h"

namespace tfra_compat {

StreamedBundle::StreamedBundle(const std::string& prefix) : prefix_(prefix) {
  Check(tf::Env::Default()->RecursivelyCreateDir(FolderOf(prefix)));
  Check(tf::Env::Default()->NewWritableFile(tf::DataFilename(prefix, 0, 1), &data_));
}

void StreamedBundle::Begin(const std::string& name, const std::string& shape_and_slice,
                           tf::DataType dtype, const tf::TensorShape& shape) {
  RequireWholeTensors();
  if (name.empty() || !tf::DataTypeCanUseMemcpy(dtype)) {
    Fail(ErrorCode::kInvalidArgument, "only a named tensor of numbers can be streamed");
  }
  std::string key = name;
  if (!shape_and_slice.empty()) {
    tf::TensorShape whole, part;
    tf::TensorSlice slice;
    Check(tf::checkpoint::ParseShapeAndSlice(shape_and_slice, &whole, &slice, &part));
    if (part != shape) {
      Fail(ErrorCode::kInvalidArgument, name, " does not have the shape of ", shape_and_slice);
    }
    if (part != whole) {
      const auto [listing, is_new] = entries_.try_emplace(name);
      if (!is_new && listing->second.slices().empty()) {
        Fail(ErrorCode::kInvalidArgument, name, " is written twice");
      }
      listing->second.set_dtype(dtype);
      whole.AsProto(listing->second.mutable_shape());
      slice.AsProto(listing->second.add_slices());
      key = tf::checkpoint::EncodeTensorNameSlice(name, slice);
    }
  }
  const auto [entry, is_new] = entries_.try_emplace(key);
  if (!is_new) Fail(ErrorCode::kInvalidArgument, name, " is written twice");
  current_ = &entry->second;
  current_->set_dtype(dtype);
  shape.AsProto(current_->mutable_shape());
  current_->set_offset(written_);
  current_->set_size(shape.num_elements() * tf::DataTypeSize(dtype));
  current_->set_crc32c(tf::crc32c::Mask(0));
  end_of_current_ = written_ + current_->size();
}

void StreamedBundle::Append(absl::string_view bytes) {
  if (bytes.empty()) return;
  if (static_cast<int64_t>(bytes.size()) > end_of_current_ - written_) {
    Fail(ErrorCode::kInvalidArgument, "a tensor has more values than its shape says");
  }
  Check(data_->Append(bytes));
  written_ += bytes.size();
  const uint32_t so_far = tf::crc32c::Unmask(current_->crc32c());
  current_->set_crc32c(tf::crc32c::Mask(tf::crc32c::Extend(so_far, bytes.data(), bytes.size())));
}

void StreamedBundle::Finish() {
  RequireWholeTensors();
  if (written_ == 0) Check(data_->Append(kFiller));
  Check(data_->Close());
  BundleIndex index;
  index.header.set_num_shards(1);
  index.header.set_endianness(tf::port::kLittleEndian ? tf::BundleHeaderProto::LITTLE
                                                      : tf::BundleHeaderProto::BIG);
  index.header.mutable_version()->set_producer(tf::kTensorBundleVersion);
  index.header.mutable_version()->set_min_consumer(tf::kTensorBundleMinConsumer);
  for (const auto& [key, entry] : entries_) index.entries[key] = entry.SerializeAsString();
  index.Write(prefix_);
}

void StreamedBundle::RequireWholeTensors() const {
  if (written_ == end_of_current_) return;
  Fail(ErrorCode::kInvalidArgument, "a tensor has fewer values than its shape says");
}

}  // namespace tfra_compat
