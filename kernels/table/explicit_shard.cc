#include "kernels/table/explicit_shard.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

namespace tfra_compat {
namespace {

Keys KeysOf(const std::vector<int64_t>& indices) { return {indices.data(), indices.size()}; }

}  // namespace

ExplicitShard::ExplicitShard(ExplicitSpec spec, std::unique_ptr<Storage> storage,
                             std::unique_ptr<Dictionary> dictionary)
    : spec_(std::move(spec)),
      storage_(std::move(storage)),
      dictionary_(std::move(dictionary)),
      router_(storage_->spec().geometry, spec_.hash) {
  if ((holds_texts() && static_cast<int64_t>(spec_.initial_texts.size()) != spec_.dim) ||
      (spec_.initial_is_row && spec_.initial.size() != storage_->spec().row_bytes())) {
    Fail(ErrorCode::kInvalidArgument, "its initial row does not have ", spec_.dim, " values");
  }
  Column({});
}

template <typename Use>
void ExplicitShard::WithInitialValues(const ColumnSpec& column, Use&& use) const {
  const ShardSpec& shard = storage_->spec();
  if (!column.name.empty() || !spec_.initial_is_row) {
    return use(Pool(shard.type, column.name.empty() ? spec_.initial : column.initial), nullptr);
  }
  // No pool gives all keys one row, so such a table declares few base rows and fills them.
  std::vector<int64_t> base_rows(shard.rows());
  std::iota(base_rows.begin(), base_rows.end(), 0);
  std::string values;
  for (int64_t row = 0; row < shard.rows(); ++row) values += spec_.initial;
  const RowChunk rows{Level::kInitial, KeysOf(base_rows), {values.data()}};
  use(Pool(shard.type), &rows);
}

ColumnId ExplicitShard::Attach(const ColumnSpec& column) {
  return storage_->Attach(spec_.name + (column.name.empty() ? "" : "/") + column.name);
}

ColumnId ExplicitShard::Column(const ColumnSpec& column) {
  {
    const std::shared_lock lock(columns_mutex_);
    if (const auto found = columns_.find(column.name); found != columns_.end()) {
      return found->second;
    }
  }
  if (holds_texts() && !column.name.empty()) {
    Fail(ErrorCode::kInvalidArgument, "a table of strings has no slots");
  }
  const std::lock_guard lock(columns_mutex_);
  const ColumnId id = Attach(column);
  if (!storage_->IsInitialized(id)) {
    WithInitialValues(column, [&](const Pool& pool, const RowChunk* rows) {
      const auto loader = storage_->BeginLoad({{{id, pool, rows != nullptr}}});
      if (rows) loader->Put({id}, *rows);
      loader->Commit();
    });
  }
  if (columns_.emplace(column.name, id).second) column_specs_.push_back(column);
  return id;
}

std::map<std::string, ColumnId> ExplicitShard::Columns() const {
  const std::shared_lock lock(columns_mutex_);
  return columns_;
}

std::vector<int64_t> ExplicitShard::HomesOf(AnyKeys keys) const {
  std::vector<int64_t> indices(keys.size);
  const int shard = storage_->spec().shard;
  for (size_t i = 0; i < keys.size; ++i) {
    const Geometry::Location at = router_.Locate(keys, i);
    if (at.shard != shard) {
      Fail(ErrorCode::kInvalidArgument, "shard ", shard, " was given a key of shard ", at.shard);
    }
    indices[i] = at.index;
  }
  return indices;
}

std::vector<int64_t> ExplicitShard::IndicesOf(AnyKeys keys) const {
  std::vector<int64_t> indices = HomesOf(keys);
  if (dictionary_) dictionary_->Find(keys.texts, indices);
  return indices;
}

std::vector<std::optional<std::string>> ExplicitShard::TextsOf(Keys indices) const {
  return dictionary_->TextsOf(indices);
}

void ExplicitShard::Find(ColumnId column, AnyKeys keys, char* rows, bool* exists,
                         const ParallelFor& parallel) const {
  const std::shared_lock lock(keys_);
  // Again if another process has restored the shard between two of these reads.
  uint64_t replacements;
  do {
    replacements = storage_->Replacements();
    const std::vector<int64_t> indices = IndicesOf(keys);
    // First, so that a key that is said to exist never comes with its initial row.
    if (exists) storage_->Contains(KeysOf(indices), exists);
    storage_->Find(column, KeysOf(indices), rows, parallel);
  } while ((exists || dictionary_) && storage_->Replacements() != replacements);
}

std::vector<std::string> ExplicitShard::FindTexts(AnyKeys keys, bool* exists) const {
  const std::shared_lock lock(keys_);
  const std::vector<int64_t> indices = IndicesOf(keys);
  if (exists) storage_->Contains(KeysOf(indices), exists);
  return ReadTexts(KeysOf(indices));
}

std::vector<std::string> ExplicitShard::ValueTextsOf(Keys indices) const {
  const std::shared_lock lock(keys_);
  return ReadTexts(indices);
}

std::vector<std::string> ExplicitShard::ReadTexts(Keys indices) const {
  std::vector<std::string> texts;
  for (const int64_t index : indices) {
    const auto found = text_rows_.find(index);
    const auto& row = found == text_rows_.end() ? spec_.initial_texts : found->second;
    texts.insert(texts.end(), row.begin(), row.end());
  }
  return texts;
}

void ExplicitShard::Update(const RuleSettings& settings, std::vector<ColumnId> columns,
                           AnyKeys keys, AnyRows operands, const ParallelFor& parallel) {
  const ValueType type = storage_->spec().type;
  const bool adds_integers = settings.rule == Rule::kAdd && type != ValueType::kBool;
  if (!IsFloat(type) && settings.rule != Rule::kAssign && !adds_integers) {
    Fail(ErrorCode::kInvalidArgument, "the rule '", InfoOf(settings.rule).name,
         "' does not apply to ", holds_texts() ? "string" : NameOf(type), " values");
  }
  Validate(settings);
  if (holds_texts()) {
    const std::lock_guard lock(keys_);
    return Write(settings, std::move(columns), keys, operands, parallel);
  }
  const std::shared_lock lock(keys_);
  Write(settings, std::move(columns), keys, operands, parallel);
}

void ExplicitShard::Write(const RuleSettings& settings, std::vector<ColumnId> columns, AnyKeys keys,
                          AnyRows operands, const ParallelFor& parallel) {
  std::vector<int64_t> indices = HomesOf(keys);
  if (dictionary_) dictionary_->Insert(keys.texts, indices);
  const ShardSpec& shard = storage_->spec();
  UpdateRequest request{settings,       std::move(columns), KeysOf(indices),
                        operands.bytes, shard.row_bytes(),  shard.width};
  request.sum_duplicates = settings.rule != Rule::kAssign;
  if (holds_texts()) {
    request.operands = "\1";
    request.operand_stride = 0;
  }
  storage_->Update(request, parallel);
  for (size_t i = 0; holds_texts() && i < keys.size; ++i) {
    const std::string_view* row = operands.texts + i * spec_.dim;
    text_rows_.insert_or_assign(indices[i], std::vector<std::string>(row, row + spec_.dim));
  }
}

void ExplicitShard::Remove(AnyKeys keys) {
  const std::lock_guard removal(removal_);
  const std::lock_guard lock(keys_);
  const std::vector<int64_t> indices = IndicesOf(keys);
  storage_->Remove(KeysOf(indices));
  for (const int64_t index : indices) text_rows_.erase(index);
  if (dictionary_) dictionary_->Erase(keys.texts, HomesOf(keys));
}

void ExplicitShard::Clear() {
  Load load(*this);
  load.TryCopy(Replacement::Purpose::kClear);
  load.DropInPlace();
  Load::Publish({&load});
}

void ExplicitShard::DropAll() {
  storage_->Clear();
  text_rows_ = decltype(text_rows_)();
  if (dictionary_) dictionary_->Clear();
}

std::unique_lock<std::mutex> ExplicitShard::KeepKeysForScan() const {
  return std::unique_lock(removal_);
}

std::shared_lock<SharedMutex> ExplicitShard::KeepKeys() const { return std::shared_lock(keys_); }

void ExplicitShard::Export(ColumnId column, size_t rows_per_chunk, const Visitor& visit) const {
  const std::lock_guard removal(removal_);
  const ShardSpec& shard = storage_->spec();
  storage_->Scan({column}, rows_per_chunk, [&](const RowChunk& chunk) {
    if (chunk.level != Level::kOwn) return;
    KeyList keys;
    std::string kept;
    if (dictionary_) {
      std::vector<std::optional<std::string>> texts = TextsOf(chunk.keys);
      for (size_t i = 0; i < texts.size(); ++i) {
        if (!texts[i]) continue;
        keys.texts.push_back(std::move(*texts[i]));
        kept.append(chunk.values[0] + i * shard.row_bytes(), shard.row_bytes());
      }
    } else {
      for (const int64_t index : chunk.keys) {
        keys.numbers.push_back(shard.geometry.KeyAt(shard.shard, index).value());
      }
    }
    if (!holds_texts()) return visit(keys, {dictionary_ ? kept.data() : chunk.values[0]});
    const std::vector<std::string> values = ValueTextsOf(chunk.keys);
    const std::vector<std::string_view> views(values.begin(), values.end());
    visit(keys, {nullptr, views.data()});
  });
}

void ExplicitShard::Load::TryCopy(Replacement::Purpose purpose) {
  copy_ = shard_.storage_->BeginReplacement(purpose);
  if (!copy_) return;
  clears_ = purpose == Replacement::Purpose::kClear;
  if (shard_.dictionary_ && !clears_) additions_ = shard_.dictionary_->BeginAdditions();
  // The storage may have lost them.
  const std::shared_lock lock(shard_.columns_mutex_);
  for (const ColumnSpec& column : shard_.column_specs_) AddColumn(column);
}

void ExplicitShard::Load::DropInPlace() {
  if (!copy_) shard_.DropAll();
}

void ExplicitShard::Load::AddColumn(const ColumnSpec& column) {
  if (!copy_) return void(shard_.Column(column));
  shard_.WithInitialValues(column, [&](const Pool& pool, const RowChunk* rows) {
    copy_->AddColumn(shard_.Attach(column), pool, rows);
  });
  added_.push_back(column);
}

void ExplicitShard::Load::Publish(std::vector<Load*> loads) {
  const auto is_in_place = [](const Load* load) { return !load->copy_; };
  loads.erase(std::remove_if(loads.begin(), loads.end(), is_in_place), loads.end());
  const auto place = [](const Load* load) {
    return std::tie(load->shard_.spec_.name, load->shard_.storage_->spec().shard);
  };
  std::sort(loads.begin(), loads.end(), [&](Load* a, Load* b) { return place(a) < place(b); });
  for (Load* load : loads) {
    load->copy_->Prepare();
    if (load->additions_) load->additions_->Check();
  }
  for (Load* load : loads) load->copy_->Publish(load == loads.back());
  for (Load* load : loads) {
    if (load->additions_) load->additions_->Finish();
    if (load->clears_ && load->shard_.dictionary_) load->shard_.dictionary_->Clear();
    load->copy_->Finish();
  }
  for (Load* load : loads) load->copy_.reset();
  for (Load* load : loads) {
    for (const ColumnSpec& column : load->added_) load->shard_.Column(column);
  }
}

std::vector<int64_t> ExplicitShard::Load::IndicesInCopy(AnyKeys keys) {
  std::vector<int64_t> indices = shard_.HomesOf(keys);
  if (additions_) additions_->Insert(keys.texts, indices);
  return indices;
}

void ExplicitShard::Load::Write(ColumnId column, AnyKeys keys, AnyRows rows) {
  if (!copy_) return shard_.Write({}, {column}, keys, rows, nullptr);
  copy_->Put(column, {Level::kOwn, KeysOf(IndicesInCopy(keys)), {rows.bytes}});
}

void ExplicitShard::Load::Put(const ColumnSpec& column, AnyKeys keys, AnyRows rows) {
  const ShardSpec& shard = shard_.storage_->spec();
  std::vector<size_t> positions;
  std::vector<int64_t> numbers;
  std::vector<std::string_view> texts;
  const auto select_keys = [&]() -> AnyKeys {
    numbers.clear();
    texts.clear();
    for (const size_t i : positions) {
      keys.texts ? texts.push_back(keys.texts[i]) : numbers.push_back(keys.numbers[i]);
    }
    return {keys.texts ? nullptr : numbers.data(), keys.texts ? texts.data() : nullptr,
            positions.size()};
  };
  for (size_t i = 0; i < keys.size; ++i) {
    if (shard_.router_.Locate(keys, i).shard == shard.shard) positions.push_back(i);
  }
  if (!column.name.empty()) {
    const std::unique_ptr<bool[]> exists(new bool[positions.size()]);
    copy_ ? copy_->Contains(KeysOf(IndicesInCopy(select_keys())), exists.get())
          : shard_.storage_->Contains(KeysOf(shard_.IndicesOf(select_keys())), exists.get());
    size_t kept = 0;
    for (size_t i = 0; i < positions.size(); ++i) {
      if (exists[i]) positions[kept++] = positions[i];
    }
    positions.resize(kept);
  }
  const ColumnId id = shard_.Attach(column);
  if (positions.size() == keys.size) return Write(id, keys, rows);

  const int64_t dim = shard_.spec_.dim;
  std::string bytes;
  std::vector<std::string_view> value_texts;
  for (const size_t i : positions) {
    if (rows.texts) {
      value_texts.insert(value_texts.end(), rows.texts + i * dim, rows.texts + (i + 1) * dim);
    } else {
      bytes.append(rows.bytes + i * shard.row_bytes(), shard.row_bytes());
    }
  }
  Write(id, select_keys(), {bytes.data(), value_texts.data()});
}

}  // namespace tfra_compat
