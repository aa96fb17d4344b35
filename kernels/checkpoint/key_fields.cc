#include "kernels/checkpoint/key_fields.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "kernels/checkpoint/saved_table.h"

namespace tfra_compat {
namespace {

constexpr int64_t kLongestKeyRecord = 1 << 26;

std::string KeyRecordName(const std::string& name, int shard) {
  return ShardPrefix(name, shard) + "key_fields";
}

// What `stored` has where `field` needs something else. Empty if it fits.
std::string Misfit(const KeyField& field, const KeyFields& stored, int64_t rows) {
  if (stored.empty()) {
    // Tables that were saved with no record had only such fields.
    return field.is_unmoved && field.buckets == rows ? "" : "all rows by one hash";
  }
  std::string other;
  for (const KeyField& each : stored) {
    const bool are_plain = !field.is_hashed() && !each.is_hashed();
    if (each.line == field.line) return "";
    if (!are_plain && other.empty() && each.Overlaps(field)) other = each.Describe();
  }
  return other;
}

}  // namespace

KeyField KeyField::Parse(const std::string& line) {
  KeyField field;
  field.line = line;
  std::istringstream words(line);
  std::string scale, offset;
  words >> field.first >> field.end >> field.kind;
  if (words && field.is_hashed()) words >> field.buckets >> scale >> offset;
  if (!words || field.first >= field.end || (field.is_hashed() && field.buckets < 1)) {
    Fail(ErrorCode::kDataLoss, "its record of how keys are made is damaged");
  }
  field.is_unmoved = scale == "1" && offset == "0";
  return field;
}

std::string KeyField::Describe() const {
  const std::string source =
      is_hashed() ? kind + " with " + std::to_string(buckets) + " buckets" : "plain ids";
  return "rows " + std::to_string(first) + " to " + std::to_string(end - 1) + " by " + source;
}

KeyFields SavedKeyFields(TensorReader& file, const SavedTable& table) {
  const std::string name = KeyRecordName(table.KeysFrom(table.first_shard()), table.first_shard());
  if (!table.wide() || !file.Find(name)) return {};
  if (LengthOfVector(file, name, "uint8") > kLongestKeyRecord) {
    Fail(ErrorCode::kDataLoss, name, " is too long");
  }
  std::string text;
  file.Read(name, &text);
  std::istringstream lines(text);
  KeyFields fields;
  for (std::string line; std::getline(lines, line);) fields.push_back(KeyField::Parse(line));
  return fields;
}

bool IsPlainRow(const KeyFields& fields, int64_t row) {
  bool is_hashed = fields.empty();
  for (const KeyField& field : fields) {
    if (row < field.first || row >= field.end) continue;
    // They overlap only where the hash follows a vocabulary of unknown size.
    if (!field.is_hashed()) return true;
    is_hashed = true;
  }
  return !is_hashed;
}

void KeyRecord::Join(const std::vector<std::string>& lines) {
  const std::lock_guard lock(mutex_);
  KeyFields added;
  for (const std::string& line : lines) {
    const auto is_same = [&](const KeyField& each) { return each.line == line; };
    if (std::any_of(own_.begin(), own_.end(), is_same)) continue;
    const KeyField& field = added.emplace_back(KeyField::Parse(line));
    for (const KeyFields* known : {&own_, &inherited_}) {
      const std::string other = known->empty() ? "" : Misfit(field, *known, declared_rows_);
      if (other.empty()) continue;
      Fail(ErrorCode::kFailedPrecondition, "this graph reaches ", field.Describe(),
           ", and another Session reaches ", other, ", so their keys differ. Give every task the ",
           "same model and the same tfra_compat options");
    }
  }
  own_.insert(own_.end(), added.begin(), added.end());
}

KeyFields KeyRecord::CheckRestore(TensorReader& file, const std::string& name) const {
  const std::lock_guard lock(mutex_);
  if (own_.empty() || !IsSavedAsTable(file, name)) return {};
  const SavedTable table(file, name);
  if (!table.wide()) return {};
  const KeyFields saved = SavedKeyFields(file, table);
  for (const KeyField& field : own_) {
    const std::string other = Misfit(field, saved, declared_rows_);
    if (other.empty()) continue;
    Fail(ErrorCode::kFailedPrecondition, name, " was trained with other keys than this graph ",
         "makes: it reaches ", field.Describe(), ", and training reached ", other,
         ". Compute the ids as training did, with the same options. To go back to buckets, use ",
         "tfra-compat convert --to static");
  }
  return saved;
}

void KeyRecord::Inherit(KeyFields restored) {
  const std::lock_guard lock(mutex_);
  inherited_ = std::move(restored);
}

void KeyRecord::Save(const std::string& name, int shard, TensorWriter& file) const {
  const std::lock_guard lock(mutex_);
  std::set<std::string> lines;
  for (const KeyFields* known : {&own_, &inherited_}) {
    for (const KeyField& field : *known) lines.insert(field.line);
  }
  std::string text;
  for (const std::string& line : lines) text += line + "\n";
  if (text.empty()) return;
  file.Write(KeyRecordName(name, shard), {"uint8", {static_cast<int64_t>(text.size())}},
             text.data());
}

}  // namespace tfra_compat
