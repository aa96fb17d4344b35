// The ops that tasks need to share a table, or to keep copies of one alike.

#include <algorithm>
#include <cstring>

#include "kernels/ops/resources.h"
#include "kernels/ops/signatures.h"

namespace tfra_compat {
namespace {

// `terms` says how a graph runs a table. The first task to claim the table on a server sets them
// there, and the op fails in every task that has others.
REGISTER_OP("TfraCompatClaim")
    .Attr("container: string")
    .Attr("table_name: string")
    .Attr("terms: list(string)")
    .SetIsStateful()
    .SetShapeFn(NoOutputs);

// Whether a variable of a table is initialised. It checks the terms, but claims and creates
// nothing, so a worker that waits for the chief cannot get in its way.
REGISTER_OP("TfraCompatProbe")
    .Input("static_is_initialized: bool")
    .Output("is_initialized: bool")
    .Attr("container: string")
    .Attr("table_name: string")
    .Attr("terms: list(string)")
    .Attr("shared_name: string")
    .Attr("swapped: bool")
    .SetIsStateful()
    .SetShapeFn(ScalarShape);

// All that a column holds, for a collective op to send. Empty unless `wanted`.
REGISTER_OP("TfraCompatPack")
    .Input("column: resource")
    .Input("wanted: bool")
    .Output("words: int64")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->UnknownShapeOfRank(1));
      return Status();
    });

// Replaces a column with a packed one, if `wanted`.
REGISTER_OP("TfraCompatUnpack")
    .Input("column: resource")
    .Input("wanted: bool")
    .Input("words: int64")
    .SetShapeFn(NoOutputs);

using Terms = std::vector<std::string>;

bool FlagInput(tf::OpKernelContext* context, int index) {
  const tf::Tensor& flag = context->input(index);
  if (flag.NumElements() != 1) Fail(ErrorCode::kInvalidArgument, "expected one flag");
  return flag.unaligned_flat<bool>()(0);
}

// Those of `terms` that `others` lacks.
std::string Difference(const Terms& terms, const Terms& others) {
  std::string text;
  for (const std::string& term : terms) {
    if (std::count(others.begin(), others.end(), term)) continue;
    text += (text.empty() ? "" : ", ") + term;
  }
  return text.empty() ? "the defaults" : text;
}

struct TermsResource : tf::ResourceBase {
  explicit TermsResource(Terms terms) : terms(std::move(terms)) {}
  std::string DebugString() const override { return Difference(terms, {}); }

  const Terms terms;
};

class TermsKernel : public Kernel {
 public:
  explicit TermsKernel(tf::OpKernelConstruction* c)
      : Kernel(c),
        container_(Attr<std::string>(c, "container")),
        table_name_(Attr<std::string>(c, "table_name")),
        terms_(Attr<Terms>(c, "terms")) {}

  bool IsExpensive() override { return false; }

 protected:
  // Null if there is none.
  template <typename Resource>
  tf::core::RefCountPtr<Resource> Find(tf::OpKernelContext* context,
                                       const std::string& name) const {
    Resource* resource = nullptr;
    context->resource_manager()->Lookup(Container(context), name, &resource).IgnoreError();
    return tf::core::RefCountPtr<Resource>(resource);
  }

  const std::string& Container(tf::OpKernelContext* context) const {
    return container_.empty() ? context->resource_manager()->default_container() : container_;
  }

  // Not FailedPrecondition: a worker can read that as "not initialised yet", and wait.
  void CheckTerms(tf::OpKernelContext* context, const TermsResource& claimed) const {
    if (claimed.terms == terms_) return;
    Fail(ErrorCode::kInvalidArgument, "the job on ", context->device()->name(), " runs it with (",
         Difference(claimed.terms, terms_), "), and this task with (",
         Difference(terms_, claimed.terms),
         "). Give every task the same model and the same tfra_compat options. To change them for "
         "the whole job, restart the servers too");
  }

  const std::string container_, table_name_;
  const Terms terms_;
};

class ClaimKernel : public TermsKernel {
  using TermsKernel::TermsKernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    subject.table = table_name_;
    TermsResource* claimed = nullptr;
    Check(context->resource_manager()->LookupOrCreate<TermsResource>(
        Container(context), table_name_, &claimed, [&](TermsResource** made) {
          *made = new TermsResource(terms_);
          return Status();
        }));
    const tf::core::ScopedUnref unref(claimed);
    CheckTerms(context, *claimed);
  }
};

class ProbeKernel : public TermsKernel {
 public:
  explicit ProbeKernel(tf::OpKernelConstruction* c)
      : TermsKernel(c),
        shared_name_(Attr<std::string>(c, "shared_name")),
        swapped_(Attr<bool>(c, "swapped")) {}

 private:
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    subject.table = table_name_;
    if (const auto claimed = Find<TermsResource>(context, table_name_)) {
      CheckTerms(context, *claimed);
    }
    bool answer = FlagInput(context, 0);
    if (swapped_) {
      if (answer) {
        Fail(ErrorCode::kInvalidArgument, context->device()->name(),
             " holds it as a static variable, and this task swaps it. Start every task under "
             "`tfra-compat run` with the same options, and restart the servers");
      }
      const auto found = Find<ColumnResource>(context, shared_name_);
      answer = found && found->column.storage().IsInitialized(found->column.id);
    }
    Output(context, 0, {})->scalar<bool>()() = answer;
  }

  const std::string shared_name_;
  const bool swapped_;
};

// A packed column is a series of blocks, each a count of bytes and those bytes padded to a word.
// The pool comes first, then the storage's position, whether ids out of range read zeros, and the
// state of the policy in three blocks: its clocks, and each generation of waiting keys. Then each
// chunk of rows has four: its level, keys, values and usage. Both ends run this build, so the
// layout is free to change.
constexpr size_t kWord = sizeof(int64_t);

using Words = std::vector<int64_t>;

void AppendBlock(Words& words, const void* data, size_t bytes) {
  words.push_back(bytes);
  words.resize(words.size() + WordsFor(bytes));
  if (bytes > 0) std::memcpy(&words[words.size() - WordsFor(bytes)], data, bytes);
}

// The slots leave it to the weights, and send empty blocks.
void AppendPolicy(Words& words, const std::optional<PolicyState>& given) {
  const PolicyState none, &state = given ? *given : none;
  const int64_t clocks[] = {state.now.order,         state.now.step,
                            state.now.level,         state.global_step,
                            state.steps_since_aging, state.evictions_since_aging};
  AppendBlock(words, clocks, given ? sizeof(clocks) : 0);
  for (const auto& keys : state.waiting) {
    AppendBlock(words, keys.data(), keys.size() * sizeof(PolicyState::Waiting));
  }
}

class PackKernel : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const ColumnRef column = ColumnInput(context, 0, subject);
    std::vector<Words> blocks(1);
    if (FlagInput(context, 1)) {
      const size_t row_bytes = column.spec().row_bytes();
      const auto append = [&](const RowChunk& chunk) {
        Words& words = blocks.emplace_back();
        const auto level = static_cast<int64_t>(chunk.level);
        const size_t usage_bytes =
            chunk.usage && !column.is_slot ? chunk.keys.size * sizeof(Usage) : 0;
        words.reserve(5 + chunk.keys.size + WordsFor(chunk.keys.size * row_bytes + usage_bytes));
        AppendBlock(words, &level, kWord);
        AppendBlock(words, chunk.keys.data, chunk.keys.size * kWord);
        AppendBlock(words, chunk.values[0], chunk.keys.size * row_bytes);
        AppendBlock(words, chunk.usage, usage_bytes);
      };
      const Pool pool = column.storage().Scan({column.id}, RowsPerChunk(row_bytes), append)[0];
      AppendBlock(blocks[0], pool.samples().data(), pool.samples().size());
      const std::string position = column.storage().Position();
      AppendBlock(blocks[0], position.data(), position.size());
      const char reads_zeros = true;
      AppendBlock(blocks[0], &reads_zeros, column.range().mode() == OutOfRange::kZeros);
      AppendPolicy(blocks[0], column.is_slot ? std::nullopt : column.storage().GetPolicyState());
    }
    int64_t size = 0;
    for (const Words& words : blocks) size += words.size();
    int64_t* out = Output(context, 0, {size})->flat<int64_t>().data();
    for (Words& words : blocks) {
      out = std::copy(words.begin(), words.end(), out);
      words = Words();
    }
  }
};

class BlockReader {
 public:
  explicit BlockReader(const tf::Tensor& words) : rest_(words.tensor_data()) {}

  bool AtEnd() const { return rest_.empty(); }

  absl::string_view Next() {
    Require(!AtEnd());
    const auto bytes = *reinterpret_cast<const uint64_t*>(rest_.data());
    Require(bytes <= rest_.size() - kWord);
    const absl::string_view block = rest_.substr(kWord, bytes);
    rest_.remove_prefix(kWord * (1 + WordsFor(bytes)));
    return block;
  }

  std::optional<PolicyState> NextPolicy() {
    const absl::string_view block = Next();
    PolicyState state;
    for (auto& keys : state.waiting) {
      const absl::string_view waiting = Next();
      const auto* first = reinterpret_cast<const PolicyState::Waiting*>(waiting.data());
      keys.assign(first, first + waiting.size() / sizeof(*first));
    }
    if (block.empty()) return std::nullopt;
    Require(block.size() == 6 * kWord);
    const auto* clocks = reinterpret_cast<const int64_t*>(block.data());
    return PolicyState{{clocks[0], clocks[1], clocks[2]},
                       clocks[3],
                       clocks[4],
                       clocks[5],
                       std::move(state.waiting)};
  }

  RowChunk NextChunk(size_t row_bytes) {
    const absl::string_view level = Next(), keys = Next(), values = Next(), usage = Next();
    const size_t rows = keys.size() / kWord;
    Require(level.size() == kWord && keys.size() == rows * kWord);
    Require(values.size() % row_bytes == 0 && values.size() / row_bytes == rows);
    Require(usage.empty() || usage.size() == rows * sizeof(Usage));
    const auto number = *reinterpret_cast<const uint64_t*>(level.data());
    Require(number <= static_cast<uint64_t>(Level::kOwn));
    return {static_cast<Level>(number),
            {reinterpret_cast<const int64_t*>(keys.data()), rows},
            {values.data()},
            usage.empty() ? nullptr : reinterpret_cast<const Usage*>(usage.data())};
  }

 private:
  static void Require(bool holds) {
    if (holds) return;
    Fail(ErrorCode::kInvalidArgument,
         "what another task sent is not a copy of it. Give every task the same model and the same "
         "version of tfra_compat");
  }

  absl::string_view rest_;
};

class UnpackKernel : public Kernel {
  using Kernel::Kernel;
  void Run(tf::OpKernelContext* context, Subject& subject) override {
    const ColumnRef column = ColumnInput(context, 0, subject);
    if (!FlagInput(context, 1)) return;
    const ShardSpec& spec = column.spec();
    BlockReader reader(context->input(2));
    LoadPlan plan{{{column.id, Pool(spec.type, std::string(reader.Next()))}}};
    // With no folder, this tells a shared storage whose copy it is.
    plan.checkpoint_position = std::string(reader.Next());
    const OutOfRange mode = reader.Next().empty() ? OutOfRange::kKey : OutOfRange::kZeros;
    const std::optional<PolicyState> policy = reader.NextPolicy();
    std::vector<RowChunk> chunks;
    size_t base_rows = 0;
    while (!reader.AtEnd()) {
      const RowChunk& chunk = chunks.emplace_back(reader.NextChunk(spec.row_bytes()));
      (chunk.level == Level::kOwn ? plan.own_rows : base_rows) += chunk.keys.size;
      plan.has_base_data |= chunk.level == Level::kBase;
      plan.columns[0].initial_only &= chunk.level == Level::kInitial;
    }
    plan.columns[0].every_base_row = base_rows == static_cast<size_t>(spec.rows());
    if (!plan.columns[0].every_base_row) plan.sparse_base_rows = base_rows;

    const auto loader = column.storage().BeginLoad(std::move(plan));
    if (policy) loader->PutPolicyState(*policy);
    for (const RowChunk& chunk : chunks) loader->Put({column.id}, chunk);
    loader->Commit();
    column.range().Follow(mode);
  }
};

TFRA_COMPAT_REGISTER(Claim);
TFRA_COMPAT_REGISTER(Probe);
TFRA_COMPAT_REGISTER(Pack);
TFRA_COMPAT_REGISTER(Unpack);

}  // namespace
}  // namespace tfra_compat
