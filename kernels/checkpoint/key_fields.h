// The record of how original values become the keys of a wide table.
// docs/contributing/checkpoint-format.md specifies it, and tfra_compat/checkpoints/key_fields.py
// makes its lines.

#ifndef KERNELS_CHECKPOINT_KEY_FIELDS_H_
#define KERNELS_CHECKPOINT_KEY_FIELDS_H_

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/checkpoint/tensor_file.h"

namespace tfra_compat {

class SavedTable;

// A run of rows that one kind of value is sent to.
struct KeyField {
  // Throws kDataLoss.
  static KeyField Parse(const std::string& line);

  bool is_hashed() const { return kind != "id"; }
  bool Overlaps(const KeyField& other) const { return first < other.end && other.first < end; }
  std::string Describe() const;

  std::string line, kind;
  int64_t first = 0, end = 0, buckets = 0;
  bool is_unmoved = false;  // The row is the bucket.
};

using KeyFields = std::vector<KeyField>;

// Empty if the table's keys are ids, or if it was saved with no record.
KeyFields SavedKeyFields(TensorReader& file, const SavedTable& table);

// Whether the key of this row's only value is the row itself, as a vocabulary's word has it.
bool IsPlainRow(const KeyFields& fields, int64_t row);

// The fields of one shard: those of the graphs that run it, and those that it was trained with.
class KeyRecord {
 public:
  explicit KeyRecord(int64_t declared_rows) : declared_rows_(declared_rows) {}

  // Each graph that runs the shard gives its fields. Throws if another makes other keys.
  void Join(const std::vector<std::string>& lines);

  // The fields of the variable `name`. Throws if the graphs would not find its rows.
  KeyFields CheckRestore(TensorReader& file, const std::string& name) const;
  // A graph may use only some of the fields, and still saves the rows of all.
  void Inherit(KeyFields restored);

  // `name` is the variable that holds the keys of the shard.
  void Save(const std::string& name, int shard, TensorWriter& file) const;

 private:
  const int64_t declared_rows_;
  mutable std::mutex mutex_;
  KeyFields own_, inherited_;
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_KEY_FIELDS_H_
