#include "kernels/ops/base_folder.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "kernels/ops/bundle_index.h"
#include "kernels/ops/bundle_writer.h"
#include "kernels/ops/checkpoint_files.h"
#include "kernels/ops/checkpoint_folder.h"
#include "kernels/ops/support.h"
#include "tensorflow/core/platform/hash.h"
#include "tensorflow/core/platform/path.h"

namespace tfra_compat {
namespace {

std::string Hex(uint64_t value) {
  char digits[17];
  std::snprintf(digits, sizeof(digits), "%016llx", static_cast<unsigned long long>(value));
  return digits;
}

// `folder` ends in a slash.
void AddBasesNamedIn(const std::string& folder, std::set<std::string>& ids) {
  std::vector<std::string> files;
  Check(tf::Env::Default()->GetChildren(folder, &files));
  for (const std::string& file : files) {
    if (!absl::EndsWith(file, ".index")) continue;
    const std::string name = file.substr(0, file.rfind('.'));
    const Status status = Catching({}, [&] {
      for (const auto& [key, entry] : BundleIndex::Read(folder + name).entries) {
        if (const std::optional<std::string> id = BaseNamedBy(key)) ids.insert(*id);
      }
    });
    // The error does not say whether this is a checkpoint: one that is being copied here looks
    // damaged, and S3 reports most failures as NotFound. Only a checkpoint has data files.
    const auto is_data = [&](const std::string& each) {
      return absl::StartsWith(each, name + ".data-");
    };
    if (!status.ok() && std::any_of(files.begin(), files.end(), is_data)) {
      Fail(ErrorCode::kFailedPrecondition, "the checkpoint ", folder, name, " cannot be read (",
           absl::StripPrefix(MessageOf(status), "tfra_compat: "), ")");
    }
  }
}

}  // namespace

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
    const Status status = Catching({}, [&] {
      for (const std::string& file : folder_.files_) {
        const std::string id = file.substr(0, file.find('.'));
        if (id == id_in_use || !Owns(id) || folder_.Referenced().count(id)) continue;
        Check(tf::Env::Default()->DeleteFile(BasePath(folder_.checkpoint_, file)));
      }
    });
    // The save itself is good, and a base too many costs only space.
    if (!status.ok()) LOG(WARNING) << MessageOf(status) << ". Old bases were not deleted.";
  }

 private:
  // Shard 0 also owns what a run with more shards left.
  bool Owns(const std::string& id) const {
    if (!absl::StartsWith(id, table_)) return false;
    const long shard = std::strtol(id.c_str() + table_.size(), nullptr, 10);
    return shard == spec_.shard || (spec_.shard == 0 && shard >= spec_.geometry.shards());
  }

  BaseFolder& folder_;
  const std::string table_;
  const ShardSpec spec_;
};

BaseFolder::BaseFolder(const std::string& prefix) : checkpoint_(FinalPlaceOf(prefix)) {
  const Status status = tf::Env::Default()->GetChildren(BasePath(checkpoint_, ""), &files_);
  if (CodeOf(status) != absl::StatusCode::kNotFound) Check(status);
}

std::unique_ptr<BaseStore> BaseFolder::StoreOf(const std::string& name, const ShardSpec& spec) {
  return std::make_unique<Store>(*this, name, spec);
}

// From the files, since a Saver also keeps checkpoints that its state file no longer lists.
const std::set<std::string>& BaseFolder::Referenced() {
  if (referenced_) return *referenced_;
  std::set<std::string> ids;
  // To an object store `a/` and `a//` are two folders. Their checkpoints share the bases in `a/`.
  const std::string as_spelled = checkpoint_.substr(0, checkpoint_.rfind('/') + 1);
  std::set<std::string> folders{Beside(checkpoint_, "/")};
  if (!SchemeOf(checkpoint_).empty()) folders.insert(as_spelled);
  for (const std::string& folder : folders) AddBasesNamedIn(folder, ids);
  return referenced_.emplace(std::move(ids));
}

}  // namespace tfra_compat
