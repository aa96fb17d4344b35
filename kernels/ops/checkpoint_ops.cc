// The kernels that take the place of SaveV2, RestoreV2 and LoadAndRemapMatrix.

#include <algorithm>
#include <map>

#include "kernels/checkpoint/as_tensor.h"
#include "kernels/checkpoint/restore.h"
#include "kernels/checkpoint/save.h"
#include "kernels/checkpoint/saved_range.h"
#include "kernels/ops/base_folder.h"
#include "kernels/ops/bundle_writer.h"
#include "kernels/ops/checkpoint_files.h"
#include "kernels/ops/checkpoint_folder.h"
#include "kernels/ops/resources.h"
#include "tensorflow/core/framework/node_def.pb.h"
#include "tensorflow/core/util/saved_tensor_slice_util.h"

namespace tfra_compat {
namespace {

using Names = std::vector<std::string>;

std::string PrefixInput(tf::OpKernelContext* context) {
  const tf::Tensor& prefix = context->input(0);
  if (prefix.NumElements() != 1) Fail(ErrorCode::kInvalidArgument, "the path is not one string");
  return prefix.unaligned_flat<tf::tstring>()(0);
}

void RequireInputs(tf::OpKernelConstruction* c, bool counts_agree) {
  if (!counts_agree)
    c->SetStatus(
        ErrorStatus(absl::StatusCode::kInvalidArgument, "there must be one name per input"));
}

// A Saver's description of a partition.
struct SliceSpec {
  explicit SliceSpec(const std::string& text) {
    Check(tf::checkpoint::ParseShapeAndSlice(text, &whole, &slice, &part));
  }
  tf::TensorShape whole, part;
  tf::TensorSlice slice;
};

// The items that share `key`, which are added in order of first use.
template <typename Key, typename Item>
std::vector<Item>& GroupOf(std::vector<std::pair<Key, std::vector<Item>>>& groups, const Key& key) {
  for (auto& group : groups) {
    if (group.first == key) return group.second;
  }
  return groups.emplace_back(key, std::vector<Item>()).second;
}

std::string StringAt(tf::OpKernelContext* context, int input, int64_t i) {
  if (i >= context->input(input).NumElements()) {
    Fail(ErrorCode::kInvalidArgument, "input ", input, " has too few strings");
  }
  return context->input(input).unaligned_flat<tf::tstring>()(i);
}

Reshard ReshardNamed(const std::string& name) {
  if (name == "never") return Reshard::kNever;
  if (name == "if_alike") return Reshard::kIfAlike;
  if (name == "mod") return Reshard::kFromMod;
  if (name == "div") return Reshard::kFromDiv;
  Fail(ErrorCode::kInvalidArgument, "there is no way to reshard called ", name);
}

// TensorFlow's kernel for a node of ours, which has further attributes, and may have more inputs.
std::unique_ptr<tf::OpKernel> StockKernel(tf::OpKernelConstruction* c, tf::NodeDef node,
                                          const char* op, int inputs, const Names& extra) {
  node.set_op(op);
  while (node.input_size() > inputs) node.mutable_input()->RemoveLast();
  for (const std::string& attribute : extra) node.mutable_attr()->erase(attribute);
  Status status;
  auto kernel = tf::CreateOpKernel(c->device_type(), c->device(), tf::cpu_allocator(), node,
                                   c->graph_def_version(), &status);
  c->SetStatus(status);
  return kernel;
}

class SaveKernel : public Kernel {
 public:
  explicit SaveKernel(tf::OpKernelConstruction* c)
      : Kernel(c),
        column_names_(Attr<Names>(c, "column_names")),
        tensor_names_(Attr<Names>(c, "tensor_names")),
        slices_(Attr<Names>(c, "shape_and_slices")),
        are_slices_(Attr<std::vector<bool>>(c, "columns_are_slices")),
        incremental_(Attr<bool>(c, "incremental")) {
    RequireInputs(c, column_names_.size() == static_cast<size_t>(Attr<int>(c, "N")) &&
                         tensor_names_.size() == num_inputs() - 1 - column_names_.size() &&
                         slices_.size() == tensor_names_.size() &&
                         are_slices_.size() == column_names_.size());
  }

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const std::string prefix = subject.checkpoint = PrefixInput(context);
    std::vector<std::pair<std::shared_ptr<Shard>, std::vector<NamedColumn>>> shards;
    for (size_t c = 0; c < column_names_.size(); ++c) {
      const ColumnRef column = ColumnInput(context, 1 + c, subject);
      // Before the writer makes any file.
      if (!column.storage().IsInitialized(column.id)) {
        Fail(ErrorCode::kFailedPrecondition, "the variable ", column_names_[c],
             " is uninitialized");
      }
      const StockAs stock = are_slices_[c] ? StockAs::kSlice : StockAs::kWholeTensor;
      GroupOf(shards, column.shard).push_back({column_names_[c], column.id, stock});
    }
    const std::string folder = IsPartOfExport(prefix) ? "" : FullFolderOf(prefix);
    for (const auto& [shard, columns] : shards) {
      subject.table = shard->table_name;
      shard->storage->WillSaveTo(folder);
    }

    subject.table.clear();
    BundleTensorWriter file(prefix);
    for (size_t i = 0; i < tensor_names_.size(); ++i) {
      const tf::Tensor& tensor = context->input(1 + column_names_.size() + i);
      file.Add(tensor_names_[i], slices_[i], tensor);
    }
    std::optional<BaseFolder> bases;
    if (incremental_ && !IsPartOfExport(prefix)) bases.emplace(prefix);
    for (const auto& [shard, columns] : shards) {
      subject.table = shard->table_name;
      Storage& storage = *shard->storage;
      storage.RemoveExpired();
      SaveRange(*shard->range, columns.front().name, storage.spec().shard, file);
      shard->keys->Save(columns.front().name, storage.spec().shard, file);
      if (bases) {
        const auto store = bases->StoreOf(columns.front().name, storage.spec());
        shard->saver->Save(storage, shard->row_shape, columns, file, *store);
      } else {
        SaveShard(storage, shard->row_shape, columns, file);
      }
    }
    subject.table.clear();
    file.Finish();
  }

  const Names column_names_, tensor_names_, slices_;
  const std::vector<bool> are_slices_;
  const bool incremental_;
};

class RestoreKernel : public Kernel {
 public:
  explicit RestoreKernel(tf::OpKernelConstruction* c)
      : Kernel(c),
        names_(Attr<Names>(c, "column_names")),
        why_fixed_size_(Attr<Names>(c, "why_fixed_size")),
        reshape_(Attr<bool>(c, "reshape")) {
    RequireInputs(c, names_.size() == static_cast<size_t>(Attr<int>(c, "N")) &&
                         static_cast<size_t>(num_inputs()) == 1 + 3 * names_.size());
  }

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const std::string prefix = subject.checkpoint = PrefixInput(context);
    std::map<std::string, std::vector<RestoreTarget>> targets;
    std::map<std::string, std::vector<std::shared_ptr<Shard>>> shards;
    std::map<std::string, std::vector<ColumnRef>> followers;  // By their name in the checkpoint.
    for (size_t c = 0; c < names_.size(); ++c) {
      const ColumnRef column = ColumnInput(context, 1 + c, subject);
      const tf::Tensor& samples = context->input(1 + names_.size() + c);
      std::optional<Pool> pool;
      if (samples.NumElements() > 0) pool = column.PoolFrom(samples);
      const Reshard reshard = ReshardNamed(StringAt(context, 1 + 2 * names_.size() + c, 0));
      targets[subject.table].push_back(
          {names_[c], &column.storage(), column.id, std::move(pool), reshape_, reshard});
      if (c < why_fixed_size_.size())
        targets[subject.table].back().why_fixed_size = why_fixed_size_[c];
      shards[subject.table].push_back(column.shard);
      if (!column.is_slot && !column.range().is_fixed()) followers[names_[c]].push_back(column);
    }

    const std::unique_ptr<TensorReader> file = OpenCheckpoint(prefix);
    std::map<std::string, TableRestore> restores;
    bool replaces_values = false;
    for (auto& [table, of_table] : targets) {
      subject.table = table;
      const Shape& row_shape = shards[table].front()->row_shape;
      const auto added = restores.try_emplace(table, *file, std::move(of_table), row_shape);
      replaces_values |= added.first->second.ReplacesValues();
    }
    std::map<KeyRecord*, KeyFields> saved_fields;
    for (size_t c = 0; c < names_.size(); ++c) {
      const ColumnRef column = ColumnInput(context, 1 + c, subject);
      KeyFields fields = column.shard->keys->CheckRestore(*file, names_[c]);
      if (!column.is_slot) saved_fields[column.shard->keys.get()] = std::move(fields);
    }
    // Reading twice costs time. Loading into a copy would cost as much memory again.
    if (replaces_values) {
      for (const auto& [table, restore] : restores) subject.table = table, restore.Verify();
    }
    std::map<std::string, OutOfRange> modes;
    for (const auto& [name, columns] : followers) {
      const ColumnRef& first = columns.front();
      subject.table = first.shard->table_name;
      modes[name] = ModeAfterRestore(*file, name, first.range().usual());
    }
    const std::string folder = FullFolderOf(prefix);
    for (auto& [table, restore] : restores) subject.table = table, restore.Run(folder);
    for (auto& [record, fields] : saved_fields) record->Inherit(std::move(fields));
    for (const auto& [name, columns] : followers) {
      for (const ColumnRef& column : columns) column.range().Follow(modes[name]);
    }
  }

  const Names names_, why_fixed_size_;
  const bool reshape_;
};

class RestoreTensorsKernel : public tf::OpKernel {
 public:
  explicit RestoreTensorsKernel(tf::OpKernelConstruction* c)
      : tf::OpKernel(c),
        shards_(Attr<std::vector<int64_t>>(c, "shards")),
        strategies_(Attr<Names>(c, "strategies")),
        reshard_(Attr<Names>(c, "reshard")) {
    RequireInputs(c, shards_.size() == static_cast<size_t>(num_outputs()) &&
                         strategies_.size() == shards_.size() && reshard_.size() == shards_.size());
    stock_ = StockKernel(c, def(), "RestoreV2", 3, {"shards", "strategies", "reshard"});
  }

  // Unless a table is asked for, this is TensorFlow's own kernel.
  void Compute(tf::OpKernelContext* context) override {
    Subject subject;
    std::unique_ptr<TensorReader> file;
    const auto open = [&] { file = OpenIfItHoldsTables(context, subject); };
    if (!Catching(subject, open).ok() || !file) return stock_->Compute(context);
    OP_REQUIRES_OK(context, Catching(subject, [&] { ReadAll(context, *file, subject); }));
  }

 private:
  std::unique_ptr<TensorReader> OpenIfItHoldsTables(tf::OpKernelContext* context,
                                                    Subject& subject) const {
    subject.checkpoint = PrefixInput(context);
    if (context->input(1).NumElements() != num_outputs() ||
        context->input(2).NumElements() != num_outputs() || !IsBundle(subject.checkpoint)) {
      return nullptr;
    }
    std::unique_ptr<TensorReader> file = OpenCheckpoint(subject.checkpoint);
    for (int i = 0; i < num_outputs(); ++i) {
      if (IsSavedAsTable(*file, StringAt(context, 1, i))) return file;
    }
    return nullptr;
  }

  void ReadAll(tf::OpKernelContext* context, TensorReader& file, Subject& subject) const {
    tf::BundleReader bundle(tf::Env::Default(), subject.checkpoint);
    Check(bundle.status());
    for (int i = 0; i < num_outputs(); ++i) {
      const std::string name = StringAt(context, 1, i), slice = StringAt(context, 2, i);
      const bool is_table = IsSavedAsTable(file, name);
      subject.table = is_table ? name : "";
      if (is_table) {
        ReadTable(context, i, file, name, slice);
      } else {
        ReadTensor(context, i, bundle, name, slice);
      }
    }
  }

  void ReadTable(tf::OpKernelContext* context, int i, TensorReader& file, const std::string& name,
                 const std::string& slice) const {
    Shape whole = SavedTable(file, name).shape(), part = whole;
    int64_t start = 0;
    if (!slice.empty()) {
      const SliceSpec spec(slice);
      whole = DimsOf(spec.whole);
      part = DimsOf(spec.part);
      if (whole.empty() || !std::equal(whole.begin() + 1, whole.end(), part.begin() + 1)) {
        Fail(ErrorCode::kInvalidArgument, "it can be restored only into partitions of whole rows");
      }
      start = spec.slice.start(0);
    }
    SavedTable table(file, name, ValueTypeOf(output_type(i)), whole);
    const SavedShard& first = table.FirstShard();
    const Geometry reader(whole[0], shards_[i], StrategyNamed(strategies_[i]));
    Reshard reshard = ReshardNamed(reshard_[i]);
    if (slice.empty() && SlotName::IsOwnVariable(name, first.keys_from, first.header.shard)) {
      start = table.geometry().OffsetOf(first.header.shard);
      part[0] = table.geometry().RowsIn(first.header.shard);
      if (GoesById(reshard, table.geometry(), reader)) {
        const bool is_mod = table.geometry().strategy() == Strategy::kMod;
        RequireRowsToStay(is_mod ? Reshard::kFromMod : Reshard::kFromDiv, name, reader);
      }
      reshard = Reshard::kNever;
    }
    ReadAsTensor(file, name, ValueTypeOf(output_type(i)), whole, reader, reshard, {start, part[0]},
                 BytesOf(Output(context, i, part)));
  }

  void ReadTensor(tf::OpKernelContext* context, int i, tf::BundleReader& bundle,
                  const std::string& name, const std::string& slice) const {
    tf::DataType dtype;
    tf::TensorShape shape;
    Check(bundle.LookupDtypeAndShape(name, &dtype, &shape));
    if (dtype != output_type(i) || (!slice.empty() && SliceSpec(slice).whole != shape)) {
      Fail(ErrorCode::kInvalidArgument, name, " was saved as ",
           Describe({tf::DataTypeString(dtype), DimsOf(shape)}), ", which the variable is not");
    }
    if (slice.empty()) return Check(bundle.Lookup(name, Output(context, i, DimsOf(shape))));
    const SliceSpec spec(slice);
    Check(bundle.LookupSlice(name, spec.slice, Output(context, i, DimsOf(spec.part))));
  }

  const std::vector<int64_t> shards_;
  const Names strategies_, reshard_;
  std::unique_ptr<tf::OpKernel> stock_;
};

class LoadAndRemapMatrixKernel : public tf::OpKernel {
 public:
  explicit LoadAndRemapMatrixKernel(tf::OpKernelConstruction* c)
      : tf::OpKernel(c),
        rows_(Attr<int64_t>(c, "num_rows")),
        columns_(Attr<int64_t>(c, "num_cols")),
        shards_(Attr<int64_t>(c, "shards")),
        strategy_(StrategyNamed(Attr<std::string>(c, "strategy"))),
        stock_(StockKernel(c, def(), "LoadAndRemapMatrix", 5, {"shards", "strategy"})) {}

  // Unless it reads a table, or a tensor by id, this is TensorFlow's own kernel.
  void Compute(tf::OpKernelContext* context) override {
    Subject subject;
    Reshard reshard = Reshard::kNever;
    const auto start = [&] {
      reshard = ReshardNamed(StringAt(context, 5, 0));
      Output(context, 1, {})->scalar<bool>()() = StrategyOfTensor(reshard).has_value();
    };
    OP_REQUIRES_OK(context, Catching(subject, start));
    std::unique_ptr<TensorReader> file;
    const auto open = [&] {
      subject.checkpoint = PrefixInput(context);
      if (context->input(1).NumElements() != 1) return;
      subject.table = StringAt(context, 1, 0);
      auto opened = OpenCheckpoint(subject.checkpoint);
      if (StrategyOfTensor(reshard) || IsSavedAsTable(*opened, subject.table)) {
        file = std::move(opened);
      }
    };
    const Status opened = Catching(subject, open);
    // The stock kernel would go by position.
    if (StrategyOfTensor(reshard)) OP_REQUIRES_OK(context, opened);
    if (!file) return stock_->Compute(context);
    OP_REQUIRES_OK(context,
                   Catching(subject, [&] { Remap(context, *file, subject.table, reshard); }));
  }

 private:
  static Shape MatrixShape(TensorReader& file, const std::string& name) {
    const std::optional<TensorInfo> info = file.Find(name);
    if (!info && !IsSavedAsTable(file, name)) {
      Fail(ErrorCode::kNotFound, "Key ", name, " not found in checkpoint");
    }
    const Shape shape = info ? info->shape : SavedTable(file, name).shape();
    if (shape.size() != 2) Fail(ErrorCode::kInvalidArgument, "only a matrix can be remapped");
    return shape;
  }

  void Remap(tf::OpKernelContext* context, TensorReader& file, const std::string& name,
             Reshard reshard) const {
    const Shape saved = MatrixShape(file, name);
    if (IsSavedAsTable(file, name)) {
      const Geometry reader(saved[0], std::min(shards_, saved[0]), strategy_);
      const SavedTable table(file, name, ValueType::kFloat32, saved);
      context->mutable_output(1)->scalar<bool>()() = GoesById(reshard, table.geometry(), reader);
    }
    const Ids row_ids(context->input(2)), column_ids(context->input(3));
    const Keys old_rows = row_ids.keys(), old_columns = column_ids.keys();
    const auto is_absent = [&](int64_t column) { return column >= saved[1]; };
    if (static_cast<int64_t>(old_rows.size) != rows_ ||
        (old_columns.size ? static_cast<int64_t>(old_columns.size) : saved[1]) != columns_ ||
        std::any_of(old_columns.begin(), old_columns.end(), is_absent)) {
      Fail(ErrorCode::kInvalidArgument, "it was saved as ", Describe({"float", saved}),
           ", which does not remap to ", Describe({"float", {rows_, columns_}}));
    }
    tf::Tensor gathered;
    Check(context->allocate_temp(tf::DT_FLOAT, ShapeOf({rows_, saved[1]}), &gathered));
    GatherSavedRows(file, name, ValueType::kFloat32, saved, reshard, old_rows, BytesOf(&gathered));

    const auto from = gathered.matrix<float>();
    const auto fresh = context->input(4).unaligned_flat<float>();
    auto to = Output(context, 0, {rows_, columns_})->matrix<float>();
    int64_t used = 0;
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t column = 0; column < columns_; ++column) {
        const int64_t old_column = old_columns.size ? old_columns.data[column] : column;
        if (old_rows.data[row] >= 0 && old_column >= 0) {
          to(row, column) = from(row, old_column);
        } else if (used++ < fresh.size()) {
          to(row, column) = fresh(used - 1);
        }
      }
    }
    if (used != fresh.size()) {
      Fail(ErrorCode::kInvalidArgument, used, " values are new, but ", fresh.size(), " were given");
    }
  }

  const int64_t rows_, columns_, shards_;
  const Strategy strategy_;
  const std::unique_ptr<tf::OpKernel> stock_;
};

TFRA_COMPAT_REGISTER(Save);
TFRA_COMPAT_REGISTER(Restore);
TFRA_COMPAT_REGISTER(RestoreTensors);
TFRA_COMPAT_REGISTER(LoadAndRemapMatrix);

}  // namespace
}  // namespace tfra_compat
