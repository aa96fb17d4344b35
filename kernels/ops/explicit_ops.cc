// The kernels of tables that a program holds directly: handles, and rows by key.

#include <algorithm>
#include <map>

#include "kernels/checkpoint/format.h"
#include "kernels/ops/explicit_resource.h"
#include "kernels/ops/reused_outputs.h"
#include "kernels/table/memory_dictionary.h"
#include "kernels/table/open_storage.h"

namespace tfra_compat {
namespace {

ValueType StoredTypeOf(tf::DataType dtype) {
  switch (dtype) {
    case tf::DT_INT8:
      return ValueType::kInt8;
    case tf::DT_INT32:
      return ValueType::kInt32;
    case tf::DT_INT64:
      return ValueType::kInt64;
    case tf::DT_BOOL:
    case tf::DT_STRING:
      return ValueType::kBool;
    default:
      return ValueTypeOf(dtype);
  }
}

Geometry GeometryAttrs(tf::OpKernelConstruction* c) {
  return {Attr<int64_t>(c, "declared_rows"), Attr<int64_t>(c, "shards"), Strategy::kMod};
}

class ShardHandleKernel : public Kernel {
 public:
  explicit ShardHandleKernel(tf::OpKernelConstruction* c)
      : Kernel(c),
        container_(Attr<std::string>(c, "container")),
        shared_name_(Attr<std::string>(c, "shared_name")),
        storage_(Attr<std::string>(c, "storage")),
        process_wide_(Attr<bool>(c, "process_wide")),
        key_dtype_(Attr<tf::DataType>(c, "key_dtype")),
        dtype_(Attr<tf::DataType>(c, "dtype")) {
    spec_.name = Attr<std::string>(c, "table_name");
    c->SetStatus(Catching({spec_.name, ""}, [&] { ReadSpecs(c); }));
  }

  bool IsExpensive() override { return storage_ != "memory"; }

 private:
  void ReadSpecs(tf::OpKernelConstruction* c) {
    spec_.key_type = key_dtype_ == tf::DT_STRING  ? KeyType::kString
                     : key_dtype_ == tf::DT_INT32 ? KeyType::kInt32
                                                  : KeyType::kInt64;
    spec_.hash = HashOfKey;
    spec_.keeps_live_rows = Attr<bool>(c, "keeps_live_rows");
    spec_.dim = Attr<int64_t>(c, "dim");
    const auto initial = Attr<std::vector<std::string>>(c, "initial");
    const bool texts = dtype_ == tf::DT_STRING;
    if (texts) {
      if (storage_ != "memory")
        Fail(ErrorCode::kInvalidArgument, "only memory holds string values");
      spec_.initial_texts = initial;
      spec_.initial.assign(1, '\0');
    } else {
      spec_.initial = initial.at(0);
      spec_.initial_is_row = Attr<bool>(c, "initial_is_row");
    }
    shard_ = {GeometryAttrs(c),
              Attr<int>(c, "shard"),
              StoredTypeOf(dtype_),
              static_cast<size_t>(texts ? 1 : spec_.dim),
              key_dtype_ == tf::DT_STRING,
              true};
    if (const int64_t max_rows = Attr<int64_t>(c, "max_rows")) {
      // A storage does not say which rows it evicts, so their strings would stay.
      if (texts || key_dtype_ == tf::DT_STRING || max_rows < shard_->geometry.shards()) {
        Fail(ErrorCode::kInvalidArgument,
             "a limit on rows needs a row for each shard, and keys and values that are no strings");
      }
      shard_->policy.max_rows = max_rows;
      shard_->policy.evict =
          Attr<std::string>(c, "evict") == "lfu" ? Eviction::kLfu : Eviction::kLru;
    }
    const std::string description = Attr<std::string>(c, "description");
    contract_ = tf::DataTypeString(key_dtype_) + " to " +
                Describe({tf::DataTypeString(dtype_), {spec_.dim}}) + ", shard " +
                std::to_string(shard_->shard) + " of " + std::to_string(shard_->geometry.shards()) +
                (spec_.initial_is_row ? ", one initial row" : "") + shard_->policy.Describe() +
                (description.empty() ? "" : ", " + description);
  }

  // Looks the resource up on every run, because Session.reset can drop it at any time.
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    subject.table = spec_.name;
    tf::ResourceHandle& handle = Output(context, 0, {})->scalar<tf::ResourceHandle>()();
    if (shared_name_.empty()) {
      handle = tf::ResourceHandle::MakeRefCountingHandle(Create(), context->device()->name());
      return;
    }
    tf::ResourceMgr& resources = *context->resource_manager();
    const std::string& container = container_.empty() ? resources.default_container() : container_;
    ExplicitResource* found = nullptr;
    if (!resources.Lookup(container, shared_name_, &found).ok()) {
      const tf::core::RefCountPtr<ExplicitResource> made(process_wide_ ? OfProcess() : Create());
      Check(resources.LookupOrCreate<ExplicitResource>(container, shared_name_, &found,
                                                       [&](ExplicitResource** resource) {
                                                         (*resource = made.get())->Ref();
                                                         return Status();
                                                       }));
    }
    const tf::core::ScopedUnref unref(found);
    if (found->contract != contract_) {
      Fail(ErrorCode::kFailedPrecondition, "it already exists as (", found->contract,
           "), but this program needs (", contract_, ")");
    }
    handle = tf::MakeResourceHandle<ExplicitResource>(context, container, shared_name_);
  }

  ExplicitResource* OfProcess() const {
    static std::mutex mutex;
    static auto& resources = *new std::map<std::string, ExplicitResource*>;
    const std::lock_guard lock(mutex);
    ExplicitResource*& resource = resources[shared_name_];
    if (!resource) resource = Create();
    resource->Ref();
    return resource;
  }

  ExplicitResource* Create() const {
    auto storage = OpenStorage({storage_, *shard_, spec_.name, spec_.name});
    auto dictionary = key_dtype_ == tf::DT_STRING ? OpenDictionary() : nullptr;
    return new ExplicitResource(
        std::make_shared<ExplicitShard>(spec_, std::move(storage), std::move(dictionary)),
        key_dtype_, dtype_, contract_);
  }

  std::unique_ptr<Dictionary> OpenDictionary() const {
    if (storage_ == "memory") return std::make_unique<MemoryDictionary>(shard_->rows());
    void* open = StorageFunction(storage_, "TfraCompatOpenDictionary");
    return std::unique_ptr<Dictionary>(reinterpret_cast<decltype(&TfraCompatOpenDictionary)>(open)(
        {storage_, *shard_, spec_.name, spec_.name}));
  }

  const std::string container_, shared_name_, storage_;
  const bool process_wide_;
  const tf::DataType key_dtype_, dtype_;
  ExplicitSpec spec_{};
  std::optional<ShardSpec> shard_;
  std::string contract_;
};

class ShardOfKernel : public Kernel {
 public:
  explicit ShardOfKernel(tf::OpKernelConstruction* c) : Kernel(c) {
    c->SetStatus(Catching({}, [&] { router_.emplace(GeometryAttrs(c), HashOfKey); }));
  }

 private:
  void Run(tf::OpKernelContext* context, Subject&) override {
    const KeyTensor tensor(context->input(0));
    const AnyKeys keys = tensor.keys();
    auto shards = Output(context, 0, DimsOf(context->input(0).shape()))->flat<int32_t>();
    for (size_t i = 0; i < keys.size; ++i) shards(i) = router_->Locate(keys, i).shard;
  }

  std::optional<Router> router_;
};

// A kernel on some columns of the shard of its first input.
class ColumnsKernel : public Kernel {
 public:
  explicit ColumnsKernel(tf::OpKernelConstruction* c) : Kernel(c), columns_(ColumnsAttr(c)) {}

 protected:
  const std::vector<ColumnSpec> columns_;
};

class ShardFindKernel : public ColumnsKernel {
  using ColumnsKernel::ColumnsKernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const auto resource = ExplicitInput(context, 0, subject);
    resource->CheckTypes(input_type(1), output_type(0));
    ExplicitShard& shard = *resource->shard;
    const ColumnId column = shard.Column(columns_.front());
    const KeyTensor keys(context->input(1));
    Shape shape = DimsOf(context->input(1).shape());
    bool* exists = num_outputs() > 1 ? Output(context, 1, shape)->flat<bool>().data() : nullptr;
    shape.push_back(shard.spec().dim);
    if (!shard.holds_texts()) {
      char* rows = ReusedOutput(context, 0, shape);
      return shard.Find(column, keys.keys(), rows, exists, ThreadsOf(context));
    }
    tf::Tensor* rows = Output(context, 0, shape);
    const std::vector<std::string> texts = shard.FindTexts(keys.keys(), exists);
    std::copy(texts.begin(), texts.end(), rows->flat<tf::tstring>().data());
  }
};

using ShardFindWithExistsKernel = ShardFindKernel;

class ShardUpdateKernel : public ColumnsKernel {
 public:
  explicit ShardUpdateKernel(tf::OpKernelConstruction* c)
      : ColumnsKernel(c), flag_(Attr<bool>(c, "flag")) {
    c->SetStatus(Catching({}, [&] { rule_ = RuleNamed(Attr<std::string>(c, "rule")); }));
  }

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const auto resource = ExplicitInput(context, 0, subject);
    const tf::Tensor& operands = context->input(2);
    resource->CheckRows(context->input(1), operands);
    const auto scalars = context->input(3).unaligned_flat<double>();
    if (static_cast<size_t>(scalars.size()) != rule_.scalars || columns_.size() != rule_.columns) {
      Fail(ErrorCode::kInvalidArgument, rule_.name, " takes ", rule_.scalars, " scalars and ",
           rule_.columns - 1, " slots");
    }
    RuleSettings settings{rule_.rule, {}, flag_};
    std::copy_n(scalars.data(), scalars.size(), settings.scalars.begin());
    ExplicitShard& shard = *resource->shard;
    std::vector<ColumnId> ids;
    for (const ColumnSpec& column : columns_) ids.push_back(shard.Column(column));
    shard.Update(settings, std::move(ids), KeyTensor(context->input(1)).keys(),
                 {BytesOf(operands), TextsIn(operands).data()}, ThreadsOf(context));
  }

  const bool flag_;
  RuleInfo rule_{};
};

class ShardRemoveKernel : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const auto resource = ExplicitInput(context, 0, subject);
    resource->CheckTypes(input_type(1), resource->dtype);
    resource->shard->Remove(KeyTensor(context->input(1)).keys());
  }
};

class ShardClearKernel : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    ExplicitInput(context, 0, subject)->shard->Clear();
  }
};

class ShardSizeKernel : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    Output(context, 0, {})->scalar<int64_t>()() = ExplicitInput(context, 0, subject)->shard->size();
  }
};

class ShardExportKernel : public ColumnsKernel {
  using ColumnsKernel::ColumnsKernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const auto resource = ExplicitInput(context, 0, subject);
    resource->CheckTypes(output_type(0), output_type(1));
    ExplicitShard& shard = *resource->shard;
    const size_t row_bytes = shard.storage().spec().row_bytes();
    const int64_t dim = shard.spec().dim;
    KeyList keys;
    std::string bytes;
    std::vector<std::string> texts;
    bytes.reserve(shard.size() * row_bytes);
    const auto collect = [&](KeyList& more, AnyRows rows) {
      if (rows.texts) texts.insert(texts.end(), rows.texts, rows.texts + more.size() * dim);
      if (rows.bytes) bytes.append(rows.bytes, more.size() * row_bytes);
      keys.numbers.insert(keys.numbers.end(), more.numbers.begin(), more.numbers.end());
      std::move(more.texts.begin(), more.texts.end(), std::back_inserter(keys.texts));
    };
    shard.Export(shard.Column(columns_.front()), RowsPerChunk(row_bytes), collect);

    tf::Tensor* out = Output(context, 0, WithRows(keys.size(), {}));
    if (out->dtype() == tf::DT_STRING) {
      std::copy(keys.texts.begin(), keys.texts.end(), out->flat<tf::tstring>().data());
    } else if (out->dtype() == tf::DT_INT32) {
      std::copy(keys.numbers.begin(), keys.numbers.end(), out->flat<int32_t>().data());
    } else {
      std::copy(keys.numbers.begin(), keys.numbers.end(), out->flat<int64_t>().data());
    }
    out = Output(context, 1, WithRows(keys.size(), {dim}));
    if (shard.holds_texts()) {
      std::copy(texts.begin(), texts.end(), out->flat<tf::tstring>().data());
    } else {
      std::copy(bytes.begin(), bytes.end(), BytesOf(out));
    }
  }
};

TFRA_COMPAT_REGISTER(ShardHandle);
TFRA_COMPAT_REGISTER(ShardOf);
TFRA_COMPAT_REGISTER(ShardFind);
TFRA_COMPAT_REGISTER(ShardFindWithExists);
TFRA_COMPAT_REGISTER(ShardUpdate);
TFRA_COMPAT_REGISTER(ShardRemove);
TFRA_COMPAT_REGISTER(ShardClear);
TFRA_COMPAT_REGISTER(ShardSize);
TFRA_COMPAT_REGISTER(ShardExport);

}  // namespace
}  // namespace tfra_compat
