// The kernels that save and restore tables that a program holds directly.

#include <algorithm>
#include <list>
#include <map>

#include "kernels/checkpoint/explicit_table.h"
#include "kernels/checkpoint/save.h"
#include "kernels/ops/bundle_writer.h"
#include "kernels/ops/checkpoint_files.h"
#include "kernels/ops/explicit_resource.h"
#include "tensorflow/core/platform/path.h"

namespace tfra_compat {
namespace {

class ShardsKernel : public Kernel {
 public:
  explicit ShardsKernel(tf::OpKernelConstruction* c)
      : Kernel(c), all_slots_(Attr<bool>(c, "all_slots")) {
    const std::vector<ColumnSpec> columns = ColumnsAttr(c);
    const auto names = Attr<std::vector<std::string>>(c, "names");
    const bool well_formed = names.size() == columns.size() && columns.front().name.empty();
    for (size_t i = 0; well_formed && i < names.size(); ++i) {
      if (columns[i].name.empty()) columns_.emplace_back();
      columns_.back().push_back({columns[i], names[i]});
    }
    if (static_cast<int>(columns_.size()) != num_inputs() - 1) {
      c->SetStatus(
          ErrorStatus(absl::StatusCode::kInvalidArgument, "every shard must have named columns"));
    }
  }

 protected:
  static std::string PrefixInput(tf::OpKernelContext* context) {
    const std::vector<std::string_view> prefix = TextsIn(context->input(0));
    if (prefix.size() != 1) Fail(ErrorCode::kInvalidArgument, "the path is not one string");
    return std::string(prefix.front());
  }

  const bool all_slots_;
  std::vector<std::vector<SavedColumn>> columns_;  // By shard.
};

class ShardSaveKernel : public ShardsKernel {
  using ShardsKernel::ShardsKernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    subject.checkpoint = PrefixInput(context);
    const std::string folder(tf::io::Dirname(subject.checkpoint));
    if (!folder.empty()) Check(context->env()->RecursivelyCreateDir(folder));
    BundleTensorWriter file(subject.checkpoint);
    for (size_t s = 0; s < columns_.size(); ++s) {
      SaveExplicit(*ExplicitInput(context, 1 + s, subject)->shard, columns_[s], all_slots_, file);
    }
    subject.table.clear();
    file.Finish();
    Output(context, 0, {})->scalar<tf::tstring>()() = subject.checkpoint;
  }
};

// One shard that TFRA saved. TensorFlow reads a tensor of strings only whole.
void ReadPair(const std::string& prefix, const ExplicitResource& target, const std::string& stem,
              const ExplicitRestore::Sink& sink) {
  if (!IsBundle(prefix)) Fail(ErrorCode::kInvalidArgument, "TFRA's raw files cannot hold strings");
  tf::BundleReader bundle(tf::Env::Default(), prefix);
  Check(bundle.status());
  const auto read = [&](const std::string& name) {
    tf::DataType dtype;
    tf::TensorShape shape;
    Check(bundle.LookupDtypeAndShape(name, &dtype, &shape));
    tf::Tensor tensor(tf::cpu_allocator(), dtype, shape);
    if (!tensor.IsInitialized()) throw std::bad_alloc();
    Check(bundle.Lookup(name, &tensor));
    return tensor;
  };
  const tf::Tensor keys = read(stem + "-keys"), values = read(stem + "-values");
  target.CheckRows(keys, values);
  const std::vector<std::string_view> texts = TextsIn(values);
  sink(KeyTensor(keys).keys(), {BytesOf(values), texts.data()});
}

class ShardRestoreKernel : public ShardsKernel {
 public:
  explicit ShardRestoreKernel(tf::OpKernelConstruction* c)
      : ShardsKernel(c), merge_(Attr<bool>(c, "merge")), resuming_(Attr<bool>(c, "resuming")) {}

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const std::string prefix = subject.checkpoint = PrefixInput(context);
    std::vector<tf::core::RefCountPtr<ExplicitResource>> resources;
    std::map<ExplicitShard*, std::optional<ExplicitShard::Load>> loads;
    for (size_t s = 0; s < columns_.size(); ++s) {
      resources.push_back(ExplicitInput(context, 1 + s, subject));
      if (!loads.try_emplace(resources.back()->shard.get()).second) {
        Fail(ErrorCode::kInvalidArgument, "it is restored twice");
      }
    }
    // All at once, because workers start as soon as the variables are back. In the order of
    // addresses, so that two restores cannot deadlock.
    for (auto& [shard, load] : loads) load.emplace(*shard);

    subject.table.clear();
    const std::unique_ptr<TensorReader> file = OpenCheckpoint(prefix);
    std::list<std::pair<ExplicitShard*, ExplicitRestore>> restores;
    bool replaces_rows = false;
    for (size_t s = 0; s < columns_.size(); ++s) {
      ExplicitShard* shard = resources[s]->shard.get();
      subject.table = shard->spec().name;
      ExplicitShard::Load& load = *loads.at(shard);
      const bool yields = resuming_ && shard->spec().keeps_live_rows;
      const int number = shard->storage().spec().shard;
      if (yields && load.ResumeFromLiveRows(SavedPosition(*file, columns_[s][0].name, number))) {
        continue;
      }
      const auto read_pair = [&, s](const std::string& stem, const ExplicitRestore::Sink& sink) {
        ReadPair(prefix, *resources[s], stem, sink);
      };
      restores.emplace_back(
          std::piecewise_construct, std::tuple(shard),
          std::forward_as_tuple(*file, *shard, columns_[s], all_slots_, read_pair));
      using Purpose = Replacement::Purpose;
      if (!merge_) load.TryCopy(yields ? Purpose::kResume : Purpose::kRestore);
      replaces_rows |= !load.has_copy() && shard->size() > 0;
    }
    // Reading twice costs time. Loading into a copy would cost as much memory again.
    for (const auto& [shard, restore] : restores) {
      subject.table = shard->spec().name;
      if (replaces_rows) restore.Verify();
    }
    std::vector<ExplicitShard::Load*> done;
    for (const auto& [shard, restore] : restores) {
      subject.table = shard->spec().name;
      ExplicitShard::Load& load = *done.emplace_back(&*loads.at(shard));
      if (!merge_) load.DropInPlace();
      try {
        restore.Run(load);
      } catch (...) {
        if (!replaces_rows) load.DropInPlace();
        throw;
      }
    }
    const auto is_of_subject = [&](const auto& each) {
      return each.first->spec().name == subject.table;
    };
    if (!std::all_of(restores.begin(), restores.end(), is_of_subject)) subject.table.clear();
    ExplicitShard::Load::Publish(std::move(done));
  }

  const bool merge_, resuming_;
};

TFRA_COMPAT_REGISTER(ShardSave);
TFRA_COMPAT_REGISTER(ShardRestore);

}  // namespace
}  // namespace tfra_compat
