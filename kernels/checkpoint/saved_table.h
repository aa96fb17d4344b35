// Reads a variable that was saved as a table. Nothing in the file is trusted.

#ifndef KERNELS_CHECKPOINT_SAVED_TABLE_H_
#define KERNELS_CHECKPOINT_SAVED_TABLE_H_

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/checkpoint/format.h"
#include "kernels/checkpoint/tensor_file.h"
#include "kernels/table/key_index.h"

namespace tfra_compat {

// Takes global keys, and the rows of one or more variables for them.
using RowSink = std::function<void(Keys, const std::vector<const char*>& values)>;

struct SavedShard {
  std::string name;
  ShardHeader header;
  std::string keys_from;
  Pool pool;
  std::string base;  // Its id, in an incremental save.
  bool is_stock = false;
  // In stock form: where the tensor has no own row, it has a base row, and not one of the pool.
  bool has_base_rows_in_tensor = false;
};

class StockRows;

bool IsSavedAsTable(TensorReader& file, const std::string& name);
int64_t LengthOfVector(TensorReader& file, const std::string& name, const std::string& dtype);
// Throws unless they belong to the shard and, if so asked, to the declared rows.
std::vector<int64_t> ReadSavedKeys(TensorReader& file, const std::string& name,
                                   const ShardHeader& header, bool only_declared);

// For readers that have no place for some keys.
void RefuseWideKeys(const SavedShard& shard);
void RefuseUndeclaredKeys(const std::string& name, Keys keys, int64_t declared_rows,
                          const char* reader);

class SavedTable {
 public:
  class Rows;

  // Reads only the first header.
  SavedTable(TensorReader& file, std::string name);
  // Throws unless the variable was declared with this type and shape.
  SavedTable(TensorReader& file, std::string name, ValueType type, const Shape& shape);

  ValueType type() const { return type_; }
  Shape shape() const { return WithRows(geometry().declared_rows(), first_.row_shape); }
  const Geometry& geometry() const { return first_.geometry; }
  bool wide() const { return first_.wide; }
  // A Saver may hold only some of the partitions, so this need not be 0.
  int first_shard() const { return first_.shard; }
  // The variable that holds the keys of a shard. For a slot, the weights.
  std::string KeysFrom(int shard) const;

  // Checks that every chunk of the shard is in the file, without reading the rows.
  const SavedShard& Shard(int shard);
  const SavedShard& FirstShard() { return Shard(first_.shard); }

  // The own or the base rows of shards that have the same keys_from and number. With
  // `usage`, the sink gets the Usage of the rows as one more of its values.
  void Stream(const std::vector<const SavedShard*>& shards, bool own, const RowSink& sink,
              bool usage = false) const;
  // Reads only keys. A base counts whole, also with the keys that were removed since.
  bool HoldsUndeclaredKeys(int shard);
  // Every base row of the shard, as its pool has it.
  void StreamPool(const SavedShard& shard, const RowSink& sink) const;
  // Every row that the shard's ids read. An id may come several times, and its last row counts.
  // Whole hashes are refused, unless the sink will pass over them.
  void StreamAllLevels(const SavedShard& shard, const RowSink& sink,
                       bool skips_hashes = false) const;

 private:
  std::string BaseOf(const SavedShard& shard) const;
  // Returns how many rows the chunks hold.
  int64_t CheckChunks(const SavedShard& shard, bool own) const;
  void CheckRowCounts(const SavedShard& shard) const;
  void CheckStockForm(SavedShard& shard) const;

  TensorReader& file_;
  const std::string name_;
  const ShardHeader first_;
  const ValueType type_;
  size_t width_ = 1;
  std::map<int, SavedShard> shards_;
};

// What SavedTable::Stream gives, for a caller that asks for one chunk at a time.
class SavedTable::Rows {
 public:
  Rows(const SavedTable& table, std::vector<const SavedShard*> shards, bool own, bool usage);
  ~Rows();

  // Calls `sink` once, or else returns false. Damage can throw as late as then.
  bool Next(const RowSink& sink);

 private:
  void OpenBase();
  // The rows of the base that were neither written nor removed since.
  bool NextUnchanged(const RowSink& sink);
  bool NextOfTensor(const RowSink& sink);

  const SavedTable& table_;
  const std::vector<const SavedShard*> shards_;
  const ShardHeader& header_;
  const bool own_, usage_;
  int64_t chunk_ = 0, rows_ = 0;
  std::vector<bool> seen_;
  std::vector<std::string> buffers_;
  MemoryBudget budget_{PhysicalMemoryBytes()};
  KeyIndex superseded_;
  // Opened only for as long as it is read, because a model can have thousands of shards.
  std::unique_ptr<TensorReader> full_file_;
  std::list<SavedTable> full_tables_;
  std::unique_ptr<Rows> unchanged_;
  std::unique_ptr<StockRows> tensor_;
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_SAVED_TABLE_H_
