// Puts a new checkpoint under its prefix, so that the prefix holds a whole one at every moment.
//
// TensorFlow replaces the data files first and the index last, and its merge writes the index in
// place. A kill in between leaves an index that describes other data. So a save is written to a
// folder of its own, and the rename of its index is the one step at which it replaces the old one.
//
// The new data files must be there by then, beside the old ones. Their names end in their number,
// `.data-00000-of-00002`, which the index gives. So if both checkpoints have as many, the new one
// first goes in with one more, which holds no tensor. Where hard links make it free, it then goes
// in again under the usual names.

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <random>

#include "kernels/ops/bundle_index.h"
#include "kernels/ops/checkpoint_files.h"
#include "kernels/ops/checkpoint_folder.h"
#include "kernels/ops/support.h"
#include "tensorflow/core/platform/path.h"
#include "tensorflow/core/util/tensor_bundle/naming.h"
#include "tensorflow/core/util/tensor_bundle/tensor_bundle.h"

namespace tfra_compat {
namespace {

// The files of one checkpoint.
class BundleFiles {
 public:
  explicit BundleFiles(std::string prefix) : prefix_(std::move(prefix)) {}

  // How many data files the index names.
  int Count() const { return BundleIndex::Read(prefix_).header.num_shards(); }

  // Zero if there is no index, or a damaged one.
  int CountIfWhole() const {
    int count = 0;
    const Status status = Catching({}, [&] { count = IsBundle(prefix_) ? Count() : 0; });
    if (CodeOf(status) != absl::StatusCode::kDataLoss) Check(status);
    return count;
  }

  std::string Index() const {
    std::string bytes;
    Check(tf::ReadFileToString(&env_, tf::MetaFilename(prefix_), &bytes));
    return bytes;
  }

  // Makes `other` the same checkpoint with one more data file. Without hard links it takes the
  // files of this one, and false is returned.
  bool ShareWith(const BundleFiles& other, int count) const {
    bool linked = true;
    for (int i = 0; i < count; ++i) {
      const std::string from = Data(i, count), to = other.Data(i, count + 1);
      linked = linked && Link(from, to);
      if (!linked) Check(env_.RenameFile(from, to));
    }
    Check(tf::WriteStringToFile(&env_, other.Data(count, count + 1), kFiller));
    BundleIndex index = BundleIndex::Read(prefix_);
    index.header.set_num_shards(count + 1);
    index.Write(other.prefix_);
    return linked;
  }

  void MoveTo(const BundleFiles& other, int count) const {
    for (int i = 0; i < count; ++i) Check(env_.RenameFile(Data(i, count), other.Data(i, count)));
    Check(env_.RenameFile(tf::MetaFilename(prefix_), tf::MetaFilename(other.prefix_)));
  }

  // What stays costs only space, and goes when a Saver deletes the checkpoint.
  void DeleteDataOfOtherCounts(int count) const {
    const std::string folder(tf::io::Dirname(prefix_)), name(tf::io::Basename(prefix_));
    std::vector<std::string> files;
    env_.GetChildren(folder.empty() ? "." : folder, &files).IgnoreError();
    for (const std::string& file : files) {
      int number, of;
      if (file.size() <= name.size() ||
          std::sscanf(file.c_str() + name.size(), ".data-%5d-of-%5d", &number, &of) != 2) {
        continue;
      }
      if (0 <= number && number < of && of != count && file == tf::DataFilename(name, number, of)) {
        env_.DeleteFile(Data(number, of)).IgnoreError();
      }
    }
  }

 private:
  std::string Data(int number, int count) const { return tf::DataFilename(prefix_, number, count); }

  static bool Link(absl::string_view from, absl::string_view to) {
    absl::string_view scheme, host;
    tf::io::ParseURI(from, &scheme, &host, &from);
    tf::io::ParseURI(to, &scheme, &host, &to);
    if (!scheme.empty() && scheme != "file") return false;
    std::error_code error;
    std::filesystem::create_hard_link(std::string(from), std::string(to), error);
    return !error;
  }

  tf::Env& env_ = *tf::Env::Default();
  const std::string prefix_;
};

std::string PathInput(tf::OpKernelContext* context, int input) {
  const tf::Tensor& path = context->input(input);
  if (path.NumElements() != 1) Fail(ErrorCode::kInvalidArgument, "the path is not one string");
  return path.unaligned_flat<tf::tstring>()(0);
}

// An object store shows a file only when it is whole, and has to copy one to rename it.
// HasAtomicMove does not tell them apart: it is true for GCS and for every plugin, such as S3.
bool WritesInPlace(const std::string& path) {
  const std::string scheme = SchemeOf(path);
  return scheme.empty() || scheme == "hdfs" || scheme == "viewfs";
}

class StageSaveKernel : public Kernel {
 public:
  explicit StageSaveKernel(tf::OpKernelConstruction* c)
      : Kernel(c), merges_(Attr<bool>(c, "merges")) {}

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    std::string path = subject.checkpoint = PathInput(context, 0);
    const bool renames = merges_ && WritesInPlace(path);
    // A merge that misses a part fails before it writes, and would only leave the folder behind.
    const auto parts = context->input(1).unaligned_flat<tf::tstring>();
    const bool is_complete = std::all_of(parts.data(), parts.data() + parts.size(),
                                         [](const tf::tstring& part) { return IsBundle(part); });
    if (is_complete && (renames || IsBundle(path))) {
      // Named like the parts of a sharded Saver, which checkpoint_folder.cc sees through.
      std::random_device random;
      path += "_temp_" + std::to_string(uint64_t{random()} << 32 | random());
      Check(context->env()->RecursivelyCreateDir(path));
      path += "/part-00000-of-00001";
    }
    Output(context, 0, {})->scalar<tf::tstring>()() = path;
  }

  const bool merges_;
};

class PublishSaveKernel : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const std::string path = PathInput(context, 0);
    subject.checkpoint = PathInput(context, 1);
    if (path == subject.checkpoint) return;
    const BundleFiles staged(path), target(subject.checkpoint);
    const int old_count = target.CountIfWhole();
    int count = staged.Count();
    // An index has the checksums of the data, so under equal ones the old and the new files may
    // mix.
    if (old_count == count && target.Index() != staged.Index()) {
      const BundleFiles renumbered(path + "-renumbered");
      const bool linked = staged.ShareWith(renumbered, count);
      renumbered.MoveTo(target, count + 1);
      if (linked) {
        staged.MoveTo(target, count);
      } else {
        ++count;
      }
    } else {
      staged.MoveTo(target, count);
    }
    if (old_count > 0) target.DeleteDataOfOtherCounts(count);
    // By name, so that no input can make this op delete a folder of other files.
    context->env()->DeleteFile(tf::MetaFilename(path)).IgnoreError();
    context->env()->DeleteDir(std::string(tf::io::Dirname(path))).IgnoreError();
  }
};

TFRA_COMPAT_REGISTER(StageSave);
TFRA_COMPAT_REGISTER(PublishSave);

}  // namespace
}  // namespace tfra_compat
