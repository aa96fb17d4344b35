#include "kernels/ops/bundle_writer.h"

#include <random>
#include <utility>

#include "absl/strings/match.h"
#include "kernels/ops/bundle_index.h"
#include "kernels/ops/checkpoint_folder.h"
#include "kernels/ops/support.h"
#include "tensorflow/core/lib/hash/crc32c.h"
#include "tensorflow/core/platform/path.h"
#include "tensorflow/core/util/saved_tensor_slice_util.h"
#include "tensorflow/core/util/tensor_bundle/naming.h"
#include "tensorflow/core/util/tensor_bundle/tensor_bundle.h"

namespace tfra_compat {
namespace {

std::string UniqueSuffix() {
  std::random_device random;
  return ".tempstate" + std::to_string(uint64_t{random()} << 32 | random());
}

tf::DataType DataTypeNamed(const std::string& name) {
  tf::DataType dtype;
  if (tf::DataTypeFromString(name, &dtype)) return dtype;
  Fail(ErrorCode::kInvalidArgument, "there is no type ", name);
}

}  // namespace

class BundleTensorWriter::Streamed final : public Appender {
 public:
  Streamed(BundleTensorWriter& writer, const StockTensor& tensor, size_t lane)
      : writer_(writer), tensor_(tensor) {
    Shape shape = tensor.whole.shape;
    if (tensor.slice) shape[0] = tensor.slice->count;
    entry_ = writer.NewEntry(DataTypeNamed(tensor.whole.dtype), ShapeOf(shape), lane);
  }

  void Append(const char* data, size_t bytes) override { writer_.Append(entry_, {data, bytes}); }

  void Commit() override {
    std::string key = tensor_.name;
    if (tensor_.slice) {
      // With every extent spelled out, as a Saver asks for it. TensorFlow then reads it in place.
      const Shape& shape = tensor_.whole.shape;
      tf::TensorSlice slice(shape.size());
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        slice.set_start(axis, axis == 0 ? tensor_.slice->start : 0);
        slice.set_length(axis, axis == 0 ? tensor_.slice->count : shape[axis]);
      }
      key = writer_.EnterSlice(key, entry_.dtype(), ShapeOf(shape), slice);
    }
    Attach(tensor_.alias, {}, entry_);
    // Facts are in the first data file, so their host must be too.
    if (entry_.shard_id() == 0) writer_.last_host_ = key;
    writer_.Enter(key, entry_);
    writer_.hosts_[tensor_.facts] = writer_.last_host_;
  }

 private:
  BundleTensorWriter& writer_;
  const StockTensor tensor_;
  tf::BundleEntryProto entry_;
};

BundleTensorWriter::BundleTensorWriter(const std::string& prefix) : prefix_(prefix) {
  bool renames;
  Check(env_.HasAtomicMove(prefix, &renames));
  if (renames) suffix_ = UniqueSuffix();
  const Status made = env_.CreateDir(std::string(tf::io::Dirname(prefix)));
  if (CodeOf(made) != absl::StatusCode::kAlreadyExists) Check(made);
  DataFile& first = files_.emplace_back();
  first.path = tf::DataFilename(prefix, 0, 1) + suffix_;
  Check(env_.NewWritableFile(first.path, &first.file));
}

BundleTensorWriter::~BundleTensorWriter() {
  if (finished_) return;
  for (DataFile& data : files_) {
    data.file.reset();
    env_.DeleteFile(data.path).IgnoreError();
  }
  if (!suffix_.empty()) env_.DeleteFile(tf::MetaFilename(prefix_) + suffix_).IgnoreError();
}

tf::BundleEntryProto BundleTensorWriter::NewEntry(tf::DataType dtype, const tf::TensorShape& shape,
                                                  size_t lane) {
  while (files_.size() <= lane) {
    DataFile& added = files_.emplace_back();
    added.path = tf::DataFilename(prefix_, 0, 1) + UniqueSuffix();
    Check(env_.NewWritableFile(added.path, &added.file));
  }
  tf::BundleEntryProto entry;
  entry.set_dtype(dtype);
  shape.AsProto(entry.mutable_shape());
  entry.set_shard_id(lane);
  entry.set_offset(files_[lane].size);
  entry.set_crc32c(tf::crc32c::Mask(0));
  return entry;
}

void BundleTensorWriter::Append(tf::BundleEntryProto& entry, absl::string_view bytes) {
  if (bytes.empty()) return;
  const uint32_t checksum = tf::crc32c::Unmask(entry.crc32c());
  entry.set_crc32c(tf::crc32c::Mask(tf::crc32c::Extend(checksum, bytes.data(), bytes.size())));
  entry.set_size(entry.size() + bytes.size());
  DataFile& data = files_[entry.shard_id()];
  Check(data.file->Append(bytes));
  data.size += bytes.size();
}

tf::BundleEntryProto& BundleTensorWriter::Enter(const std::string& key,
                                                tf::BundleEntryProto entry) {
  if (key.empty()) Fail(ErrorCode::kInvalidArgument, "a tensor has no name");
  if (const auto [at, is_new] = entries_.try_emplace(key, std::move(entry)); is_new)
    return at->second;
  // The key of a slice is no text.
  Fail(ErrorCode::kInvalidArgument, key[0] == '\0' ? "a partition" : key, " is written twice");
}

std::string BundleTensorWriter::EnterSlice(const std::string& name, tf::DataType dtype,
                                           const tf::TensorShape& whole,
                                           const tf::TensorSlice& slice) {
  tf::TensorShape part;
  Check(slice.SliceTensorShape(whole, &part));
  if (part == whole) return name;
  if (!entries_.count(name)) {
    tf::BundleEntryProto entry;
    entry.set_dtype(dtype);
    whole.AsProto(entry.mutable_shape());
    Enter(name, std::move(entry));
  } else if (const tf::BundleEntryProto& known = entries_[name];
             known.slices().empty() || known.dtype() != dtype ||
             tf::TensorShape(known.shape()) != whole) {
    Fail(ErrorCode::kInvalidArgument, "two variables are saved as ", name);
  }
  slice.AsProto(entries_[name].add_slices());
  return tf::checkpoint::EncodeTensorNameSlice(name, slice);
}

void BundleTensorWriter::Start(const std::string& name, const std::string& shape_and_slice,
                               tf::DataType dtype, const tf::TensorShape& shape) {
  RequireWholeTensors();
  std::string key = name;
  if (!shape_and_slice.empty()) {
    tf::TensorShape whole, part;
    tf::TensorSlice slice;
    Check(tf::checkpoint::ParseShapeAndSlice(shape_and_slice, &whole, &slice, &part));
    if (part != shape) {
      Fail(ErrorCode::kInvalidArgument, name, " does not have the shape of its slice, ",
           shape_and_slice);
    }
    key = EnterSlice(name, dtype, whole, slice);
  }
  started_ = &Enter(key, NewEntry(dtype, shape, 0));
  missing_bytes_ = shape.num_elements() * tf::DataTypeSize(dtype);
}

void BundleTensorWriter::Continue(absl::string_view bytes) {
  if (bytes.size() > missing_bytes_) {
    Fail(ErrorCode::kInvalidArgument, "a tensor has more values than its shape says");
  }
  missing_bytes_ -= bytes.size();
  if (!bytes.empty()) Append(*started_, bytes);
}

void BundleTensorWriter::RequireWholeTensors() const {
  if (missing_bytes_ == 0) return;
  Fail(ErrorCode::kInvalidArgument, "a tensor has fewer values than its shape says");
}

void BundleTensorWriter::Add(const std::string& name, const std::string& shape_and_slice,
                             const tf::Tensor& tensor) {
  Start(name, shape_and_slice, tensor.dtype(), tensor.shape());
  if (!tf::DataTypeCanUseMemcpy(tensor.dtype())) return AddEncoded(tensor);
  // Training may be writing to the tensor, and the checksum must be that of what was stored.
  constexpr size_t kStep = 1 << 20;
  std::string copy;
  for (size_t at = 0, size = tensor.TotalBytes(); at < size; at += kStep) {
    Continue(copy.assign(BytesOf(tensor) + at, std::min(kStep, size - at)));
  }
}

// Strings and variants have encodings of their own, so TensorFlow writes them, to memory.
void BundleTensorWriter::AddEncoded(const tf::Tensor& tensor) {
  const std::string folder = "ram://tfra_compat" + UniqueSuffix(), scratch = folder + "/tensor";
  const std::string data = tf::DataFilename(scratch, 0, 1);
  tf::BundleEntryProto encoded;
  std::string bytes;
  tf::BundleWriter writer(&env_, scratch);
  writer.Add("tensor", tensor).IgnoreError();
  Status status = writer.Finish();
  if (status.ok()) {
    tf::BundleReader reader(&env_, scratch);
    if (status = reader.status(); status.ok()) {
      reader.Seek("tensor");
      encoded.ParseFromArray(reader.value().data(), reader.value().size());
      status = tf::ReadFileToString(&env_, data, &bytes);
    }
  }
  env_.DeleteFile(data).IgnoreError();
  env_.DeleteFile(tf::MetaFilename(scratch)).IgnoreError();
  env_.DeleteDir(folder).IgnoreError();
  Check(status);
  Append(*started_, bytes);
  started_->set_crc32c(encoded.crc32c());
}

void BundleTensorWriter::Write(const std::string& name, const TensorInfo& info, const void* data) {
  Start(name, "", DataTypeNamed(info.dtype), ShapeOf(info.shape));
  Continue({static_cast<const char*>(data), missing_bytes_});
}

std::unique_ptr<TensorWriter::Appender> BundleTensorWriter::Begin(const StockTensor& tensor,
                                                                  size_t lane) {
  return std::make_unique<Streamed>(*this, tensor, lane);
}

void BundleTensorWriter::AttachFacts() {
  for (const auto& [prefix, host] : hosts_) {
    auto fact = entries_.lower_bound(prefix);
    while (fact != entries_.end() && absl::StartsWith(fact->first, prefix)) {
      Attach(fact->first, fact->second, entries_.at(host));
      fact = entries_.erase(fact);
    }
  }
}

void BundleTensorWriter::WriteIndex() {
  BundleIndex index;
  index.header.set_num_shards(files_.size());
  index.header.set_endianness(tf::port::kLittleEndian ? index.header.LITTLE : index.header.BIG);
  index.header.mutable_version()->set_producer(tf::kTensorBundleVersion);
  index.header.mutable_version()->set_min_consumer(tf::kTensorBundleMinConsumer);
  for (const auto& [key, entry] : entries_) index.entries[key] = entry.SerializeAsString();
  index.Write(prefix_, suffix_);
  const std::string path = tf::MetaFilename(prefix_);
  if (!suffix_.empty()) Check(env_.RenameFile(path + suffix_, path));
}

void BundleTensorWriter::Finish() {
  RequireWholeTensors();
  AttachFacts();
  if (files_.front().size == 0) Check(files_.front().file->Append(kFiller));
  for (DataFile& data : files_) Check(std::exchange(data.file, nullptr)->Close());
  for (size_t lane = 0; lane < files_.size(); ++lane) {
    const std::string path = tf::DataFilename(prefix_, lane, files_.size());
    if (files_[lane].path != path) Check(env_.RenameFile(files_[lane].path, path));
    files_[lane].path = path;
  }
  WriteIndex();
  finished_ = true;
}

}  // namespace tfra_compat
