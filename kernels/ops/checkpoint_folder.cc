#include "kernels/ops/checkpoint_folder.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "absl/strings/match.h"
#include "kernels/ops/support.h"
#include "kernels/ops/tensorflow_versions.h"
#include "tensorflow/core/platform/path.h"

namespace tfra_compat {
namespace {

tf::Env& Files() { return *tf::Env::Default(); }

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
      if (names.size() < limit && absl::StartsWith(name, prefix)) names.push_back(name);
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

std::string SchemeOf(const std::string& path) {
  absl::string_view scheme, host, rest;
  tf::io::ParseURI(path, &scheme, &host, &rest);
  return scheme == "file" ? "" : std::string(scheme);
}

std::string FolderOf(const std::string& path) {
  const std::string folder(tf::io::Dirname(path));
  return folder.empty() ? "." : folder;
}

std::string Beside(const std::string& path, const std::string& name) {
  return tf::io::JoinPath(FolderOf(path), name);
}

// A sharded Saver writes to `<checkpoint>_temp/part-<i>-of-<n>`, and then moves the files up.
std::string FinalPlaceOf(const std::string& prefix) {
  const std::string folder = FolderOf(prefix), name(tf::io::Basename(prefix));
  const bool temporary = absl::StartsWith(name, "part-") &&
                         name.find("-of-") != std::string::npos &&
                         tf::io::Basename(folder).find("_temp") != std::string::npos;
  return temporary ? folder : prefix;
}

std::string FullFolderOf(const std::string& prefix) {
  const std::string folder = FolderOf(FinalPlaceOf(prefix));
  if (folder.find("://") != std::string::npos) return folder;
  std::error_code error;
  const auto full = std::filesystem::weakly_canonical(std::filesystem::absolute(folder), error);
  return error ? folder : full.string();
}

bool IsPartOfExport(const std::string& prefix) {
  const std::string place = FinalPlaceOf(prefix), name(tf::io::Basename(place));
  // On S3 a Saver keeps its parts beside the checkpoint, as `<checkpoint>.part-<i>-of-<n>`.
  return tf::io::Basename(FolderOf(place)) == "variables" &&
         (name == "variables" || absl::StartsWith(name, "variables_temp") ||
          absl::StartsWith(name, "variables.part-"));
}

std::string BasePath(const std::string& checkpoint, const std::string& id) {
  return tf::io::JoinPath(Beside(checkpoint, "tfra_compat_bases"), id);
}

std::unique_ptr<TensorReader> OpenRawFilesIn(const std::string& folder) {
  return std::make_unique<RawFiles>(folder);
}

std::string RawFolderBeside(const std::string& checkpoint) {
  const std::string name(tf::io::Basename(checkpoint)), step = name.substr(name.rfind('-') + 1);
  for (const std::string& suffix : {"-" + step, std::string()}) {
    const std::string folder = Beside(checkpoint, "TFRADynamicEmbedding" + suffix);
    if (Files().IsDirectory(folder).ok()) return folder;
  }
  return "";
}

}  // namespace tfra_compat
