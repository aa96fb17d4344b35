#include "kernels/ops/checkpoint_files.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "kernels/checkpoint/exported_table.h"
#include "kernels/ops/bundle_attachments.h"
#include "kernels/ops/bundle_index.h"
#include "kernels/ops/checkpoint_folder.h"
#include "kernels/ops/support.h"
#include "kernels/ops/tensorflow_versions.h"
#include "tensorflow/core/framework/versions.h"
#include "tensorflow/core/lib/hash/crc32c.h"
#include "tensorflow/core/util/saved_tensor_slice_util.h"
#include "tensorflow/core/util/tensor_bundle/naming.h"
#include "tensorflow/core/util/tensor_slice_reader.h"

namespace tfra_compat {
namespace {

using Visitor = std::function<void(RowRange, const char*)>;

tf::Tensor Allocate(tf::DataType dtype, const tf::TensorShape& shape) {
  tf::Tensor tensor(tf::cpu_allocator(), dtype, shape);
  if (!tensor.IsInitialized()) throw std::bad_alloc();
  return tensor;
}

// The rows of each slice in order, or nothing if some slice cuts through rows.
std::vector<RowRange> RangesOf(const std::vector<tf::TensorSlice>& slices,
                               const tf::TensorShape& shape) {
  std::vector<RowRange> ranges;
  for (const tf::TensorSlice& slice : slices) {
    tf::TensorShape part;
    Check(slice.SliceTensorShape(shape, &part));
    for (int axis = 1; axis < shape.dims(); ++axis) {
      if (part.dim_size(axis) != shape.dim_size(axis)) return {};
    }
    ranges.push_back({slice.start(0), part.dim_size(0)});
  }
  std::sort(ranges.begin(), ranges.end(), [](RowRange a, RowRange b) { return a.start < b.start; });
  for (size_t i = 1; i < ranges.size(); ++i) {
    if (ranges[i].start < ranges[i - 1].end()) Fail(ErrorCode::kDataLoss, "its partitions overlap");
  }
  return ranges;
}

BundleIndex WithAttached(BundleIndex index) {
  BundleEntries attached;
  tf::BundleEntryProto host;
  for (const auto& [key, entry] : index.entries) {
    if (host.ParseFromString(entry)) CollectAttached(host, attached);
  }
  for (const auto& [name, entry] : attached) index.entries[name] = entry.SerializeAsString();
  return index;
}

// BundleReader can only read a tensor whole, so this reads the data files itself.
class BundleFile final : public TensorReader {
 public:
  explicit BundleFile(const std::string& prefix)
      : prefix_(prefix),
        index_(WithAttached(BundleIndex::Read(prefix))),
        is_local_(SchemeOf(prefix).empty()) {
    Check(tf::CheckVersions(header_.version(), tf::kTensorBundleVersion,
                            tf::kTensorBundleMinProducer, "Checkpoint", "checkpoint"));
  }

  std::optional<TensorInfo> Find(const std::string& name) override {
    tf::BundleEntryProto entry;
    if (!Parse(name, &entry)) return std::nullopt;
    if (entry.slices().empty()) Open(name, entry);
    for (const tf::TensorSlice& slice : SlicesOf(entry)) Open(name, Entry(SliceKey(name, slice)));
    return TensorInfo{tf::DataTypeString(entry.dtype()), DimsOf(ShapeIn(entry))};
  }

  std::vector<std::string> NamesStartingWith(const std::string& prefix, size_t limit) override {
    std::vector<std::string> names;
    for (auto entry = index_.entries.lower_bound(prefix);
         entry != index_.entries.end() && names.size() < limit; ++entry) {
      if (!absl::StartsWith(entry->first, prefix)) break;
      // Not the entries that hold the partitions of another.
      if (entry->first[0] != '\0') names.push_back(entry->first);
    }
    return names;
  }

  std::vector<RowRange> StoredRanges(const std::string& name) override {
    const tf::BundleEntryProto entry = Entry(name);
    const std::vector<RowRange> ranges = RangesOf(SlicesOf(entry), ShapeIn(entry));
    return ranges.empty() ? std::vector<RowRange>{{0, ShapeIn(entry).dim_size(0)}} : ranges;
  }

  void Stream(const std::string& name, RowRange range, int64_t rows_per_chunk,
              const Visitor& visit) override {
    tf::BundleEntryProto entry = Entry(name);
    tf::TensorShape shape = ShapeIn(entry);
    const std::vector<tf::TensorSlice> slices = SlicesOf(entry);
    if (!slices.empty() && RangesOf(slices, shape).empty()) {
      tf::Tensor whole = Allocate(entry.dtype(), shape);
      tf::BundleReader bundle(tf::Env::Default(), prefix_);
      Check(bundle.status());
      Check(bundle.Lookup(name, &whole));
      return visit(range, BytesOf(whole));
    }
    const tf::DataType dtype = entry.dtype();
    for (const tf::TensorSlice& slice : slices) {
      if (slice.start(0) == range.start) entry = Entry(SliceKey(name, slice));
    }
    shape.set_dim(0, range.count);
    if (entry.dtype() != dtype || ShapeIn(entry) != shape) {
      Fail(ErrorCode::kDataLoss, "a partition of ", name, " does not fit the whole");
    }
    if (range.count == 0) return;
    const size_t row_bytes = entry.size() / range.count;
    std::string buffer;
    uint32_t checksum = 0;
    for (int64_t done = 0; done < range.count; done += rows_per_chunk) {
      const int64_t rows = std::min(rows_per_chunk, range.count - done);
      buffer.resize(rows * row_bytes);
      ReadPart(name, entry, done * row_bytes, &buffer, &checksum);
      visit({range.start + done, rows}, buffer.data());
    }
    CheckSum(name, entry, checksum);
  }

  void Read(const std::string& name, std::string* bytes) override {
    const tf::BundleEntryProto entry = Entry(name);
    Open(name, entry);
    bytes->resize(entry.size());
    uint32_t checksum = 0;
    ReadPart(name, entry, 0, bytes, &checksum);
    CheckSum(name, entry, checksum);
  }

  void ReadOn(const std::string& name, size_t size, ReadPosition& at, std::string* bytes) override {
    const tf::BundleEntryProto entry = Entry(name);
    bytes->resize(size);
    ReadPart(name, entry, at.offset, bytes, &at.checksum);
    at.offset += size;
    if (at.offset >= static_cast<uint64_t>(entry.size())) CheckSum(name, entry, at.checksum);
  }

  std::unique_ptr<TensorReader> OpenBase(const std::string& id) override {
    const std::string base = BasePath(prefix_, id);
    if (!IsBundle(base)) {
      Fail(ErrorCode::kDataLoss, "it is an incremental save, and its base ", base,
           " is missing. Keep or copy that folder together with the checkpoint");
    }
    return std::make_unique<BundleFile>(base);
  }

  std::unique_ptr<TensorReader> OpenRawFiles() override {
    const std::string folder = RawFolderBeside(prefix_);
    return folder.empty() ? nullptr : OpenRawFilesIn(folder);
  }

  std::vector<std::string> SliceSpecs(const std::string& name) override {
    const tf::BundleEntryProto entry = Entry(name);
    std::string shape;
    for (const int64_t size : DimsOf(ShapeIn(entry))) shape += std::to_string(size) + " ";
    std::vector<std::string> specs;
    for (const tf::TensorSlice& slice : SlicesOf(entry))
      specs.push_back(shape + slice.DebugString());
    return specs;
  }

 private:
  struct DataFile {
    std::string path;
    std::unique_ptr<tf::RandomAccessFile> file;
    uint64_t size;
  };

  bool Parse(const std::string& key, tf::BundleEntryProto* entry) {
    const auto found = index_.entries.find(key);
    if (found == index_.entries.end()) return false;
    if (!entry->ParseFromString(found->second)) Fail(ErrorCode::kDataLoss, "its index is damaged");
    return true;
  }

  tf::BundleEntryProto Entry(const std::string& key) {
    tf::BundleEntryProto entry;
    if (!Parse(key, &entry))
      Fail(ErrorCode::kDataLoss, "its index lacks an entry that it refers to");
    return entry;
  }

  static tf::TensorShape ShapeIn(const tf::BundleEntryProto& entry) {
    tf::TensorShape shape;
    Check(tf::TensorShape::BuildTensorShape(entry.shape(), &shape));
    return shape;
  }

  static std::vector<tf::TensorSlice> SlicesOf(const tf::BundleEntryProto& entry) {
    std::vector<tf::TensorSlice> slices(entry.slices_size());
    for (size_t i = 0; i < slices.size(); ++i) {
      Check(tf::TensorSlice::BuildTensorSlice(entry.slices(i), &slices[i]));
    }
    return slices;
  }

  static std::string SliceKey(const std::string& name, const tf::TensorSlice& slice) {
    return tf::checkpoint::EncodeTensorNameSlice(name, slice);
  }

  // The file that holds the entry, once it is known to hold all of it.
  DataFile& Open(const std::string& name, const tf::BundleEntryProto& entry) {
    if ((header_.endianness() == tf::BundleHeaderProto::LITTLE) != tf::port::kLittleEndian) {
      Fail(ErrorCode::kFailedPrecondition, "it was written with the other byte order");
    }
    const int64_t element_size = tf::DataTypeSize(entry.dtype());
    const bool size_fits =
        element_size == 0 || (entry.size() % element_size == 0 &&
                              entry.size() / element_size == ShapeIn(entry).num_elements());
    if (!size_fits || entry.size() < 0 || entry.offset() < 0 || entry.shard_id() < 0 ||
        entry.shard_id() >= header_.num_shards()) {
      Fail(ErrorCode::kDataLoss, "its index entry for ", name, " is damaged");
    }
    DataFile& data = files_[entry.shard_id()];
    if (data.path.empty()) {
      const std::string path = tf::DataFilename(prefix_, entry.shard_id(), header_.num_shards());
      Check(tf::Env::Default()->GetFileSize(path, &data.size));
      // An open local file can still be read after a Saver has deleted it.
      if (is_local_) Check(tf::Env::Default()->NewRandomAccessFile(path, &data.file));
      data.path = path;
    }
    if (static_cast<uint64_t>(entry.offset()) + entry.size() > data.size) {
      Fail(ErrorCode::kDataLoss, data.path, " is truncated: it ends before ", name, " does");
    }
    return data;
  }

  // GCS keeps a buffer of 64 MiB for each open file, so only the last two stay open.
  tf::RandomAccessFile& ForReading(DataFile& data) {
    if (!is_local_ && &data != last_) {
      if (before_last_ && before_last_ != &data) before_last_->file.reset();
      before_last_ = std::exchange(last_, &data);
    }
    if (!data.file) Check(tf::Env::Default()->NewRandomAccessFile(data.path, &data.file));
    return *data.file;
  }

  void ReadPart(const std::string& name, const tf::BundleEntryProto& entry, uint64_t offset,
                std::string* buffer, uint32_t* checksum) {
    if (buffer->empty()) return;
    absl::string_view result;
    Check(ReadAt(ForReading(Open(name, entry)), entry.offset() + offset, buffer->size(), &result,
                 buffer->data()));
    if (result.data() != buffer->data()) buffer->assign(result);
    *checksum = tf::crc32c::Extend(*checksum, buffer->data(), buffer->size());
  }

  void CheckSum(const std::string& name, const tf::BundleEntryProto& entry, uint32_t checksum) {
    if (tf::crc32c::Unmask(entry.crc32c()) == checksum) return;
    Fail(ErrorCode::kDataLoss, "the checksum of ", name, " in ", Open(name, entry).path,
         " does not match");
  }

  const std::string prefix_;
  const BundleIndex index_;
  const tf::BundleHeaderProto& header_ = index_.header;
  const bool is_local_;
  std::map<int, DataFile> files_;
  DataFile *last_ = nullptr, *before_last_ = nullptr;
};

// The V1 format, which only ever holds static variables.
class SliceFile final : public TensorReader {
 public:
  explicit SliceFile(const std::string& pattern) : reader_(pattern) { Check(reader_.status()); }

  std::optional<TensorInfo> Find(const std::string& name) override {
    tf::TensorShape shape;
    tf::DataType dtype;
    if (!reader_.HasTensor(name, &shape, &dtype)) return std::nullopt;
    return TensorInfo{tf::DataTypeString(dtype), DimsOf(shape)};
  }

  std::vector<std::string> NamesStartingWith(const std::string& prefix, size_t limit) override {
    std::vector<std::string> names;
    for (const auto& [name, unused] : reader_.Tensors()) {
      if (name.rfind(prefix, 0) == 0) names.push_back(name);
    }
    std::sort(names.begin(), names.end());
    names.resize(std::min(limit, names.size()));
    return names;
  }

  std::vector<RowRange> StoredRanges(const std::string& name) override {
    const tf::checkpoint::TensorSliceSet& stored = *reader_.Tensors().at(name);
    std::vector<tf::TensorSlice> slices;
    for (const auto& [unused, info] : stored.Slices()) slices.push_back(info.slice);
    const std::vector<RowRange> ranges = RangesOf(slices, stored.shape());
    return ranges.empty() ? std::vector<RowRange>{{0, stored.shape().dim_size(0)}} : ranges;
  }

  void Stream(const std::string& name, RowRange range, int64_t, const Visitor& visit) override {
    const tf::checkpoint::TensorSliceSet& stored = *reader_.Tensors().at(name);
    tf::TensorShape shape = stored.shape();
    shape.set_dim(0, range.count);
    tf::TensorSlice slice(shape.dims());
    slice.set_start(0, range.start);
    slice.set_length(0, range.count);
    tf::Tensor rows = Allocate(stored.type(), shape);
    if (!Copy<float>(name, slice, rows) && !Copy<double>(name, slice, rows) &&
        !Copy<Eigen::half>(name, slice, rows)) {
      Fail(ErrorCode::kDataLoss, "the rows of ", name, " cannot be read");
    }
    visit(range, BytesOf(rows));
  }

  void Read(const std::string& name, std::string*) override {
    Fail(ErrorCode::kDataLoss, "a checkpoint in the V1 format cannot hold ", name);
  }

 private:
  template <typename T>
  bool Copy(const std::string& name, const tf::TensorSlice& slice, tf::Tensor& out) {
    return out.dtype() == tf::DataTypeToEnum<T>::value &&
           reader_.CopySliceData(name, slice, out.flat<T>().data());
  }

  tf::checkpoint::TensorSliceReader reader_;
};

}  // namespace

bool IsBundle(const std::string& prefix) {
  const Status status = tf::Env::Default()->FileExists(tf::MetaFilename(prefix));
  if (CodeOf(status) != absl::StatusCode::kNotFound) Check(status);
  return status.ok();
}

std::unique_ptr<TensorReader> OpenCheckpoint(const std::string& prefix) {
  if (IsBundle(prefix)) return WithExportedTables(std::make_unique<BundleFile>(prefix));
  if (tf::Env::Default()->IsDirectory(prefix).ok()) return OpenRawFilesIn(prefix);
  return std::make_unique<SliceFile>(prefix);
}

}  // namespace tfra_compat
