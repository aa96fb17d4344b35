// BundleWriter takes only whole tensors, which may be larger than memory. So this moves the bytes
// of each entry itself. An entry that does not change keeps its checksum, and so any damage shows.

#include "kernels/ops/bundle_copy.h"

#include <algorithm>
#include <map>

#include "kernels/ops/bundle_attachments.h"
#include "kernels/ops/bundle_index.h"
#include "kernels/ops/support.h"
#include "tensorflow/core/lib/hash/crc32c.h"
#include "tensorflow/core/util/saved_tensor_slice_util.h"
#include "tensorflow/core/util/tensor_bundle/naming.h"

namespace tfra_compat {
namespace {

class BundleCopy {
 public:
  BundleCopy(const std::string& source, const std::string& target)
      : source_(source), target_(target), index_(BundleIndex::Read(source)) {
    Check(env_.NewWritableFile(tf::DataFilename(target, 0, 1), &out_));
  }

  void Run(const TensorEdits& edits) {
    for (const auto& [name, edit] : edits) {
      edited_[name] = {&edit, 0};
      if (!index_.entries.count(name)) continue;
      const tf::BundleEntryProto whole = Parse(index_.entries.at(name));
      for (const tf::TensorSliceProto& stored : whole.slices()) {
        tf::TensorSlice slice;
        Check(tf::TensorSlice::BuildTensorSlice(stored, &slice));
        edited_[tf::checkpoint::EncodeTensorNameSlice(name, slice)] = {&edit, slice.start(0)};
      }
    }
    BundleIndex copy{index_.header, {}};
    copy.header.set_num_shards(1);
    for (const auto& [key, bytes] : index_.entries) {
      const TensorEdit& edit = *EditOf(key).first;
      if (edit.is_deleted) continue;
      copy.entries[edit.new_name.value_or(key)] = CopyWithAttached(key, Parse(bytes));
    }
    Check(out_->Close());
    copy.Write(target_);
  }

 private:
  static constexpr int64_t kBlockBytes = 8 << 20;

  // The edit of an entry's tensor, and the row of it at which the entry begins.
  using Edit = std::pair<const TensorEdit*, int64_t>;

  Edit EditOf(const std::string& key) const {
    const auto found = edited_.find(key);
    return found == edited_.end() ? Edit{&no_edit_, 0} : found->second;
  }

  static tf::BundleEntryProto Parse(const std::string& bytes) {
    tf::BundleEntryProto entry;
    if (!entry.ParseFromString(bytes)) Fail(ErrorCode::kDataLoss, "its index is damaged");
    return entry;
  }

  // Returns the new entry.
  std::string CopyWithAttached(const std::string& key, tf::BundleEntryProto host) {
    BundleEntries attached;
    CollectAttached(host, attached);
    host.DiscardUnknownFields();
    const std::string bare = host.SerializeAsString();
    Edit edit = EditOf(key);
    for (auto& [name, entry] : attached) {
      if (entry.SerializeAsString() != bare) continue;
      // It is a second name of the host.
      entry.Clear();
      if (edited_.count(name)) edit = EditOf(name);
    }
    if (host.slices().empty()) CopyEntry(key, *edit.first, edit.second, host);
    for (auto& [name, entry] : attached) {
      const TensorEdit& own = *EditOf(name).first;
      if (own.is_deleted) continue;
      if (entry.dtype() != tf::DT_INVALID) CopyEntry(name, own, 0, entry);
      Attach(own.new_name.value_or(name), entry, host);
    }
    return host.SerializeAsString();
  }

  void CopyEntry(const std::string& key, const TensorEdit& edit, int64_t first_row,
                 tf::BundleEntryProto& entry) {
    const tf::BundleEntryProto old = entry;
    const int64_t rows = old.shape().dim_size() > 0 ? old.shape().dim(0).size() : 0;
    const auto begin = edit.rows.lower_bound(first_row);
    const auto end = edit.rows.lower_bound(first_row + rows);
    const int64_t start = written_;
    read_ = old.offset(), old_checksum_ = new_checksum_ = 0;
    block_ = {};
    int64_t kept_rows = rows;
    for (auto each = begin; each != end; ++each) {
      const int64_t row_bytes = old.size() / rows;
      const int64_t at = old.offset() + (each->first - first_row) * row_bytes;
      if (each->second && static_cast<int64_t>(each->second->size()) != row_bytes) {
        Fail(ErrorCode::kUnimplemented, "a variable that is split by columns cannot be edited");
      }
      ReadUpTo(at, old, true);
      ReadUpTo(at + row_bytes, old, false);
      each->second ? Append(*each->second) : void(--kept_rows);
    }
    ReadUpTo(old.offset() + old.size(), old, true);
    entry.set_shard_id(0);
    entry.set_offset(start);
    if (begin == end) return;
    if (tf::crc32c::Unmask(old.crc32c()) != old_checksum_) {
      Fail(ErrorCode::kDataLoss, "the checksum of ", key[0] ? key : "a partition", " is wrong");
    }
    entry.set_size(written_ - start);
    entry.set_crc32c(tf::crc32c::Mask(new_checksum_));
    entry.mutable_shape()->mutable_dim(0)->set_size(kept_rows);
  }

  void ReadUpTo(int64_t end, const tf::BundleEntryProto& entry, bool copies) {
    while (read_ < end) {
      if (block_.empty()) ReadBlock(entry);
      const absl::string_view part = block_.substr(0, end - read_);
      if (copies) Append(part);
      block_.remove_prefix(part.size());
      read_ += part.size();
    }
  }

  void ReadBlock(const tf::BundleEntryProto& entry) {
    const std::string path =
        tf::DataFilename(source_, entry.shard_id(), index_.header.num_shards());
    std::unique_ptr<tf::RandomAccessFile>& file = files_[entry.shard_id()];
    if (!file) Check(env_.NewRandomAccessFile(path, &file));
    const size_t bytes = std::min(kBlockBytes, entry.offset() + entry.size() - read_);
    Check(ReadAt(*file, read_, bytes, &block_, buffer_.data()));
    if (block_.size() != bytes) Fail(ErrorCode::kDataLoss, path, " is truncated");
    old_checksum_ = tf::crc32c::Extend(old_checksum_, block_.data(), block_.size());
  }

  void Append(absl::string_view bytes) {
    Check(out_->Append(bytes));
    new_checksum_ = tf::crc32c::Extend(new_checksum_, bytes.data(), bytes.size());
    written_ += bytes.size();
  }

  tf::Env& env_ = *tf::Env::Default();
  const std::string source_, target_;
  const BundleIndex index_;
  std::map<std::string, Edit> edited_;
  const TensorEdit no_edit_{};
  std::map<int, std::unique_ptr<tf::RandomAccessFile>> files_;
  std::unique_ptr<tf::WritableFile> out_;
  std::string buffer_ = std::string(kBlockBytes, '\0');
  int64_t written_ = 0;

  // Of the entry that is being copied.
  absl::string_view block_;  // What has been read from `read_` on.
  int64_t read_ = 0;
  uint32_t old_checksum_ = 0, new_checksum_ = 0;
};

}  // namespace

void CopyBundle(const std::string& source, const std::string& target, const TensorEdits& edits) {
  BundleCopy(source, target).Run(edits);
}

}  // namespace tfra_compat
