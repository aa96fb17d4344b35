#include "kernels/checkpoint/saved_range.h"

#include "kernels/checkpoint/format.h"
#include "kernels/checkpoint/saved_table.h"

namespace tfra_compat {
namespace {

std::string ZerosMark(const std::string& name, int shard) {
  return ShardPrefix(name, shard) + "zeros_out_of_range";
}

}  // namespace

void SaveRange(const IdRange& range, const std::string& name, int shard, TensorWriter& file) {
  if (range.mode() == OutOfRange::kZeros) file.Write(ZerosMark(name, shard), {"uint8", {0}}, "");
}

OutOfRange ModeAfterRestore(TensorReader& file, const std::string& name, ValueType type,
                            OutOfRange usual) {
  // What is neither our table nor a stock tensor is TFRA's, where every id is a key.
  if (!IsSavedAsTable(file, name)) return file.Find(name) ? usual : OutOfRange::kKey;
  SavedTable table(file, name, type, SavedTable::DeclaredShape(file, name));
  const SavedShard& first = table.FirstShard();
  if (file.Find(ZerosMark(first.keys_from, first.header.shard))) return OutOfRange::kZeros;
  if (usual == OutOfRange::kKey) return usual;
  for (int shard = 0; shard < table.geometry().shards(); ++shard) {
    // A Saver may hold only some of the partitions.
    if (!file.Find(ShardPrefix(name, shard) + "header")) continue;
    if (table.HoldsUndeclaredKeys(shard)) return OutOfRange::kKey;
  }
  return usual;
}

}  // namespace tfra_compat
