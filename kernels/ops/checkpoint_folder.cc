#include "kernels/ops/checkpoint_folder.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <random>

#include "kernels/ops/checkpoint_files.h"
#include "kernels/ops/support.h"
#include "kernels/ops/tensorflow_versions.h"
#include "tensorflow/core/platform/hash.h"
#include "tensorflow/core/platform/path.h"

namespace tfra_compat {
namespace {

tf::Env& Files() { return *tf::Env::Default(); }

std::string FolderOf(const std::string& path) {
  const std::string folder(tf::io::Dirname(path));
  return folder.empty() ? "." : folder;
}

std::string Beside(const std::string& path, const std::string& name) {
  return tf::io::JoinPath(FolderOf(path), name);
}

bool StartsWith(const std::string& text, const std::string& prefix) {
  return text.compare(0, prefix.size(), prefix) == 0;
}

// A sharded Saver writes to `<checkpoint>_temp/part-<i>-of-<n>`, and then moves the files up.
std::string FinalPlaceOf(const std::string& prefix) {
  const std::string folder = FolderOf(prefix), name(tf::io::Basename(prefix));
  const bool temporary = StartsWith(name, "part-") && name.find("-of-") != std::string::npos &&
                         tf::io::Basename(folder).find("_temp") != std::string::npos;
  return temporary ? folder : prefix;
}

std::string Hex(uint64_t value) {
  char digits[17];
  std::snprintf(digits, sizeof(digits), "%016llx", static_cast<unsigned long long>(value));
  return digits;
}

class RawFiles final : public TensorReader {
 public:
  explicit RawFiles(const std::string& folder) : folder_(folder) {
    Check(Files().GetChildren(folder, &names_));
    std::sort(names_.begin(), names_.end());
  }

  std::optional<TensorInfo> Find(const std::string& name) override {
    if (!std::binary_search(names_.begin(), names_.end(), name)) return std::nullopt;
    return TensorInfo{"uint8", {SizeOf(name)}};
  }

  std::vector<std::string> NamesStartingWith(const std::string& prefix, size_t limit) override {
    std::vector<std::string> names;
    for (const std::string& name : names_) {
      if (names.size() < limit && StartsWith(name, prefix)) names.push_back(name);
    }
    return names;
  }

  std::vector<RowRange> StoredRanges(const std::string& name) override {
    return {{0, SizeOf(name)}};
  }

  void Stream(const std::string& name, RowRange range, int64_t bytes_per_chunk,
              const std::function<void(RowRange, const char*)>& visit) override {
    std::unique_ptr<tf::RandomAccessFile> file;
    Check(Files().NewRandomAccessFile(tf::io::JoinPath(folder_, name), &file));
    std::string buffer;
    for (int64_t at = range.start; at < range.end(); at += buffer.size()) {
      buffer.resize(std::min(bytes_per_chunk, range.end() - at));
      absl::string_view bytes;
      Check(ReadAt(*file, at, buffer.size(), &bytes, buffer.data()));
      visit({at, static_cast<int64_t>(bytes.size())}, bytes.data());
    }
  }

  void Read(const std::string& name, std::string* bytes) override {
    Check(tf::ReadFileToString(&Files(), tf::io::JoinPath(folder_, name), bytes));
  }

 private:
  // Remembered, so that what was checked is what is read.
  int64_t SizeOf(const std::string& name) {
    const auto [known, is_new] = sizes_.try_emplace(name, 0);
    if (is_new) Check(Files().GetFileSize(tf::io::JoinPath(folder_, name), &known->second));
    return known->second;
  }

  const std::string folder_;
  std::vector<std::string> names_;
  std::map<std::string, uint64_t> sizes_;
};

}  // namespace

std::string FullFolderOf(const std::string& prefix) {
  const std::string folder = FolderOf(FinalPlaceOf(prefix));
  if (folder.find("://") != std::string::npos) return folder;
  std::error_code error;
  const auto full = std::filesystem::weakly_canonical(std::filesystem::absolute(folder), error);
  return error ? folder : full.string();
}

bool IsPartOfExport(const std::string& prefix) {
  const std::string place = FinalPlaceOf(prefix), name(tf::io::Basename(place));
  return tf::io::Basename(FolderOf(place)) == "variables" &&
         (name == "variables" || StartsWith(name, "variables_temp"));
}

std::string BasePath(const std::string& checkpoint, const std::string& id) {
  return tf::io::JoinPath(Beside(checkpoint, "tfra_compat_bases"), id);
}

// The id of a base is `<hash of the name>-<shard>-<random>`, and its files are `<id>.<anything>`.
class BaseFolder::Store final : public BaseStore {
 public:
  Store(BaseFolder& folder, const std::string& name, const ShardSpec& spec)
      : folder_(folder), table_(Hex(tf::Hash64(name)) + "-"), spec_(spec) {}

  bool Has(const std::string& id) override {
    return std::count(folder_.files_.begin(), folder_.files_.end(), id + ".index");
  }

  std::string Create(const std::function<void(TensorWriter&)>& write) override {
    std::random_device random;
    const std::string id =
        table_ + std::to_string(spec_.shard) + "-" + Hex(uint64_t{random()} << 32 | random());
    BundleTensorWriter file(BasePath(folder_.checkpoint_, id));
    write(file);
    file.Finish();
    return id;
  }

  void Sweep(const std::string& id_in_use) override {
    const absl::Status status = Catching({}, [&] {
      for (const std::string& file : folder_.files_) {
        const std::string id = file.substr(0, file.find('.'));
        if (id == id_in_use || !Owns(id) || folder_.Referenced().count(id)) continue;
        Check(Files().DeleteFile(BasePath(folder_.checkpoint_, file)));
      }
    });
    // The save itself is good, and a base too many costs only space.
    if (!status.ok()) LOG(WARNING) << status.message() << ". Old bases were not deleted.";
  }

 private:
  // Shard 0 also owns what a run with more shards left.
  bool Owns(const std::string& id) const {
    if (!StartsWith(id, table_)) return false;
    const long shard = std::strtol(id.c_str() + table_.size(), nullptr, 10);
    return shard == spec_.shard || (spec_.shard == 0 && shard >= spec_.geometry.shards());
  }

  BaseFolder& folder_;
  const std::string table_;
  const ShardSpec spec_;
};

BaseFolder::BaseFolder(const std::string& prefix) : checkpoint_(FinalPlaceOf(prefix)) {
  const absl::Status status = Files().GetChildren(BasePath(checkpoint_, ""), &files_);
  if (!absl::IsNotFound(status)) Check(status);
}

std::unique_ptr<BaseStore> BaseFolder::StoreOf(const std::string& name, const ShardSpec& spec) {
  return std::make_unique<Store>(*this, name, spec);
}

// From the files, since a Saver also keeps checkpoints that its state file no longer lists.
const std::set<std::string>& BaseFolder::Referenced() {
  if (referenced_) return *referenced_;
  std::vector<std::string> files;
  Check(Files().GetChildren(FolderOf(checkpoint_), &files));
  std::set<std::string> ids;
  for (const std::string& file : files) {
    if (tf::io::Extension(file) != "index") continue;
    const auto checkpoint = OpenCheckpoint(Beside(checkpoint_, file.substr(0, file.rfind('.'))));
    for (const std::string& name : checkpoint->NamesStartingWith("", SIZE_MAX)) {
      if (const std::optional<std::string> id = BaseNamedBy(name)) ids.insert(*id);
    }
  }
  return referenced_.emplace(std::move(ids));
}

std::unique_ptr<TensorReader> OpenRawFilesIn(const std::string& folder) {
  return std::make_unique<RawFiles>(folder);
}

std::unique_ptr<TensorReader> OpenRawFilesBeside(const std::string& checkpoint) {
  const std::string name(tf::io::Basename(checkpoint)), step = name.substr(name.rfind('-') + 1);
  for (const std::string& suffix : {"-" + step, std::string()}) {
    const std::string folder = Beside(checkpoint, "TFRADynamicEmbedding" + suffix);
    if (Files().IsDirectory(folder).ok()) return OpenRawFilesIn(folder);
  }
  return nullptr;
}

}  // namespace tfra_compat
