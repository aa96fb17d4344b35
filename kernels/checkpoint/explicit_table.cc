#include "kernels/checkpoint/explicit_table.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "kernels/checkpoint/save.h"
#include "kernels/checkpoint/saved_table.h"
#include "kernels/checkpoint/tfra_table.h"

namespace tfra_compat {
namespace {

// The length of the key of a row that has none, because it was being removed.
constexpr int64_t kNoText = -1;

// Strings as two tensors: `<stem>_lengths` and `<stem>_bytes`.
template <typename Texts>
void WriteTexts(TensorWriter& file, const std::string& stem, const Texts& texts) {
  std::vector<int64_t> lengths;
  std::string bytes;
  for (const std::optional<std::string_view> text : texts) {
    lengths.push_back(text ? static_cast<int64_t>(text->size()) : kNoText);
    if (text) bytes += *text;
  }
  file.Write(stem + "_lengths", {"int64", WithRows(lengths.size(), {})}, lengths.data());
  file.Write(stem + "_bytes", {"uint8", WithRows(bytes.size(), {})}, bytes.data());
}

// The views point into `bytes`. That of a missing text has no data.
std::vector<std::string_view> ReadTexts(TensorReader& file, const std::string& stem, size_t count,
                                        std::string& bytes) {
  const std::optional<TensorInfo> info = file.Find(stem + "_lengths");
  if (!info || info->dtype != "int64" || info->shape != WithRows(count, {}) ||
      !file.Find(stem + "_bytes")) {
    Fail(ErrorCode::kDataLoss, stem, "_lengths or its bytes are missing, or do not fit the rows");
  }
  std::string lengths;
  file.Read(stem + "_lengths", &lengths);
  file.Read(stem + "_bytes", &bytes);
  std::vector<std::string_view> texts(count);
  std::string_view rest = bytes;
  for (size_t i = 0; i < count; ++i) {
    int64_t length;
    std::memcpy(&length, lengths.data() + i * sizeof(length), sizeof(length));
    if (length == kNoText) continue;
    if (static_cast<uint64_t>(length) > rest.size()) {
      Fail(ErrorCode::kDataLoss, stem, "_bytes is too short");
    }
    texts[i] = rest.substr(0, length);
    rest.remove_prefix(length);
  }
  return texts;
}

// Writes the strings of each chunk beside its keys.
class TextWriter final : public TensorWriter {
 public:
  TextWriter(const ExplicitShard& shard, const std::string& name, TensorWriter& file)
      : shard_(shard), name_(name), file_(file) {}

  void Write(const std::string& name, const TensorInfo& info, const void* data) override {
    file_.Write(name, info, data);
    const ShardSpec& spec = shard_.storage().spec();
    const std::string chunk = ChunkPrefix(name_, spec.shard, true, chunks_);
    if (name != chunk + "keys") return;
    ++chunks_;
    const auto* keys = static_cast<const int64_t*>(data);
    std::vector<int64_t> indices(keys, keys + info.shape[0]);
    for (int64_t& key : indices) key = spec.geometry.Locate(key).index;
    const Keys all{indices.data(), indices.size()};
    if (shard_.spec().key_type == KeyType::kString) {
      WriteTexts(file_, chunk + "key", shard_.TextsOf(all));
    }
    if (shard_.holds_texts()) WriteTexts(file_, chunk + "value", shard_.ValueTextsOf(all));
  }

 private:
  const ExplicitShard& shard_;
  const std::string& name_;
  TensorWriter& file_;
  int64_t chunks_ = 0;
};

void StreamShard(TensorReader& file, const ExplicitShard& target, const SavedTable& table,
                 const SavedShard& saved, const ExplicitRestore::Sink& sink) {
  const size_t row_bytes = target.storage().spec().row_bytes(), dim = target.spec().dim;
  int64_t chunks = 0;
  table.Stream({&saved}, true, [&](Keys keys, const std::vector<const char*>& values) {
    const std::string chunk = ChunkPrefix(saved.keys_from, saved.header.shard, true, chunks++);
    std::string key_bytes, value_bytes;
    std::vector<std::string_view> value_texts;
    if (target.holds_texts()) {
      value_texts = ReadTexts(file, chunk + "value", keys.size * dim, value_bytes);
    }
    const auto rows_from = [&](size_t i) {
      return target.holds_texts() ? AnyRows{nullptr, value_texts.data() + i * dim}
                                  : AnyRows{values[0] + i * row_bytes};
    };
    if (target.spec().key_type != KeyType::kString) {
      return sink({keys.data, nullptr, keys.size}, rows_from(0));
    }
    const std::vector<std::string_view> texts =
        ReadTexts(file, chunk + "key", keys.size, key_bytes);
    for (size_t first = 0, end = 0; first < keys.size; first = ++end) {
      while (end < keys.size && texts[end].data()) ++end;
      sink({nullptr, texts.data() + first, end - first}, rows_from(first));
    }
  });
}

void CheckKinds(TensorReader& file, const ExplicitShard& target, const SavedShard& saved) {
  const ShardHeader& header = saved.header;
  const std::string chunk = ChunkPrefix(saved.keys_from, header.shard, true, 0);
  if (header.own.rows == 0 && (header.base.rows == 0 || header.base_rows_are_initial)) return;
  const bool text_keys = file.Find(chunk + "key_bytes").has_value();
  if (header.wide && !text_keys) {
    Fail(ErrorCode::kInvalidArgument, saved.name, " is keyed by hashes, so its keys are unknown");
  }
  if (text_keys != (target.spec().key_type == KeyType::kString)) {
    Fail(ErrorCode::kInvalidArgument, saved.name, " was saved with ",
         text_keys ? "string" : "integer", " keys");
  }
  if (file.Find(chunk + "value_bytes").has_value() != target.holds_texts()) {
    Fail(ErrorCode::kInvalidArgument, saved.name, " was saved with values of another type");
  }
}

}  // namespace

void SaveExplicit(ExplicitShard& shard, const std::vector<SavedColumn>& columns, bool all_slots,
                  TensorWriter& file) {
  std::vector<NamedColumn> named;
  for (const SavedColumn& saved : columns)
    named.push_back({saved.name, shard.Column(saved.column)});
  const std::string& name = columns.front().name;
  for (const auto& [slot, id] : shard.Columns()) {
    const auto is_listed = [id = id](const NamedColumn& column) { return column.id == id; };
    if (all_slots && std::none_of(named.begin(), named.end(), is_listed)) {
      named.push_back({name + "/" + slot, id});
    }
  }
  const auto lock = shard.KeepKeysForScan();
  TextWriter writer(shard, name, file);
  SaveShard(shard.storage(), WithRows(shard.storage().spec().width, {}), named, writer);
}

ExplicitRestore::ExplicitRestore(TensorReader& file, const ExplicitShard& shard,
                                 std::vector<SavedColumn> columns, bool all_slots,
                                 const PairReader& read_pair)
    : file_(file), shard_(shard) {
  if (all_slots) AddOtherSlots(columns);
  for (const SavedColumn& saved : columns) {
    IsSavedAsTable(file, saved.name) ? PlanOurs(saved) : PlanTfra(saved, read_pair);
  }
}

void ExplicitRestore::AddOtherSlots(std::vector<SavedColumn>& columns) const {
  const std::string scope = columns.front().name + "/", end = ShardPrefix("", 0) + "keys_from";
  for (const std::string& tensor : file_.NamesStartingWith(scope, SIZE_MAX)) {
    const size_t at = tensor.rfind(end);
    if (at == std::string::npos || at < scope.size()) continue;
    const std::string name = tensor.substr(0, at);
    std::string keys_from;
    file_.Read(tensor, &keys_from);
    const auto is_listed = [&](const SavedColumn& column) { return column.name == name; };
    if (keys_from + "/" != scope || std::any_of(columns.begin(), columns.end(), is_listed))
      continue;
    SavedTable table(file_, name, shard_.storage().spec().type, SavedTable(file_, name).shape());
    columns.push_back({{name.substr(scope.size()), table.FirstShard().pool.samples()}, name});
  }
}

void ExplicitRestore::PlanOurs(const SavedColumn& saved) {
  const ShardSpec& spec = shard_.storage().spec();
  const Shape shape = SavedTable(file_, saved.name).shape();
  const Shape row_shape(shape.begin() + 1, shape.end());
  if (row_shape != WithRows(spec.width, {})) {
    Fail(ErrorCode::kInvalidArgument, saved.name, " was saved with rows of shape",
         Describe({"", row_shape}), ", not [", shard_.spec().dim, "]");
  }
  const auto table = std::make_shared<SavedTable>(file_, saved.name, spec.type, shape);
  for (int number = 0; number < table->geometry().shards(); ++number) {
    if (table->geometry().RoutesLike(spec.geometry) && number != spec.shard) continue;
    const SavedShard* source = &table->Shard(number);
    CheckKinds(file_, shard_, *source);
    const auto stream = [this, table, source](const Sink& sink) {
      // The ids of a swapped table that still have the rows of a static checkpoint.
      if (!source->header.base_rows_are_initial) {
        table->Stream({source}, false, [&](Keys keys, const std::vector<const char*>& values) {
          sink({keys.data, nullptr, keys.size}, {values[0]});
        });
      }
      StreamShard(file_, shard_, *table, *source, sink);
    };
    sources_.push_back({saved.column, stream});
  }
}

void ExplicitRestore::PlanTfra(const SavedColumn& saved, const PairReader& read_pair) {
  const ShardSpec& spec = shard_.storage().spec();
  const KeyType key_type = shard_.spec().key_type;
  const size_t planned = sources_.size();
  if (shard_.spec().keeps_live_rows) TfraTable::CheckIsNoStandIn(file_, saved.name);
  if (key_type == KeyType::kString || shard_.holds_texts()) {
    for (const std::string& stem : TfraTable::StemsIn(file_, saved.name)) {
      sources_.push_back({saved.column, [=](const Sink& sink) { read_pair(stem, sink); }});
    }
  } else if (const std::shared_ptr<TfraTable> table = TfraTable::Find(
                 file_, saved.name, spec.type, spec.width, key_type == KeyType::kInt32 ? 4 : 8)) {
    const auto stream = [table](const Sink& sink) {
      table->Stream([&](Keys keys, const std::vector<const char*>& values) {
        sink({keys.data, nullptr, keys.size}, {values[0]});
      });
    };
    sources_.push_back({saved.column, stream});
  }
  if (sources_.size() > planned) return;
  if (file_.Find(saved.name)) {
    Fail(ErrorCode::kInvalidArgument, saved.name, " was saved as a static variable. Read it with ",
         "tf.train.load_variable, and upsert its rows");
  }
  Fail(ErrorCode::kNotFound, "Key ", saved.name, " not found in checkpoint");
}

void ExplicitRestore::CheckKeys(AnyKeys keys) const {
  for (size_t i = 0; shard_.spec().key_type == KeyType::kInt32 && i < keys.size; ++i) {
    if (keys.numbers[i] == static_cast<int32_t>(keys.numbers[i])) continue;
    Fail(ErrorCode::kInvalidArgument, "it holds the key ", keys.numbers[i], ", which is no int32");
  }
}

void ExplicitRestore::Verify() const {
  for (const Source& source : sources_)
    source.stream([&](AnyKeys keys, AnyRows) { CheckKeys(keys); });
}

void ExplicitRestore::Run(ExplicitShard::Load& load) const {
  for (const Source& source : sources_) {
    load.AddColumn(source.column);
    source.stream([&](AnyKeys keys, AnyRows rows) {
      CheckKeys(keys);
      load.Put(source.column, keys, rows);
    });
  }
}

}  // namespace tfra_compat
