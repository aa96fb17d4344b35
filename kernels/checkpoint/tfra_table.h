// Reads a table that TensorFlow Recommenders Addons (TFRA) saved.
//
// TFRA writes each shard as `<flat name>_mht_<i>of<n>-keys` and `-values`, under some scope in the
// checkpoint or as raw files beside it. The flat name has `_` for every `/`. Each slot is a table
// of its own, with its keys in another order.

#ifndef KERNELS_CHECKPOINT_TFRA_TABLE_H_
#define KERNELS_CHECKPOINT_TFRA_TABLE_H_

#include <memory>
#include <string>
#include <vector>

#include "kernels/checkpoint/saved_table.h"

namespace tfra_compat {

struct TfraShardName {
  // Nothing, unless it is the name of a shard's keys.
  static std::optional<TfraShardName> Parse(const std::string& keys_name);
  std::string flat() const { return table.substr(table.rfind('/') + 1); }

  std::string table;  // With its scope.
  std::string stem;
  long long shard = 0, shards = 0, rank = 0, ranks = 1;
  bool is_raw_file = false;  // The stem ends in `_rank<r>_size<s>`.
};

class TfraTable {
 public:
  // Whether `file` itself has any shard of the variable or slot that TensorFlow calls `name`.
  static bool IsIn(TensorReader& file, const std::string& name);
  // Null if TFRA saved nothing for the variable or slot that TensorFlow calls `name`. Throws if
  // shards are missing, or if their rows are of another type or width. Raw files do not say how
  // large their keys are.
  static std::unique_ptr<TfraTable> Find(TensorReader& file, const std::string& name,
                                         ValueType type, size_t width,
                                         size_t raw_key_bytes = sizeof(int64_t));
  // What comes before "-keys" and "-values" in the names of its shards in `file` itself.
  static std::vector<std::string> StemsIn(TensorReader& file, const std::string& name);
  // For a table that TFRA may have had in Redis, where it leaves the rows out of a checkpoint.
  static void CheckIsNoStandIn(TensorReader& file, const std::string& name);

  int64_t rows() const { return rows_; }
  void Stream(const RowSink& sink) const;

 private:
  struct Shard {
    std::string stem;  // Before "-keys".
    int64_t rows;
    bool narrow_keys;
  };

  TfraTable(TensorReader& file, size_t row_bytes) : file_(file), row_bytes_(row_bytes) {}
  void AddShard(const std::string& stem, ValueType type, size_t width, size_t raw_key_bytes);

  TensorReader& file_;
  std::unique_ptr<TensorReader> raw_files_;  // Owns file_, if it is not the checkpoint.
  const size_t row_bytes_;
  std::vector<Shard> shards_;
  int64_t rows_ = 0;
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_TFRA_TABLE_H_
