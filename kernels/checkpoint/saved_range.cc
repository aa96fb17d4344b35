#include "kernels/checkpoint/saved_range.h"

namespace tfra_compat {
namespace {

std::string ZerosMark(const std::string& name, int shard) {
  return ShardPrefix(name, shard) + "zeros_out_of_range";
}

}  // namespace

void SaveRange(const IdRange& range, const std::string& name, int shard, TensorWriter& file) {
  if (range.mode() == OutOfRange::kZeros) file.Write(ZerosMark(name, shard), {"uint8", {0}}, "");
}

bool ReadZerosOutOfRange(TensorReader& file, const SavedShard& shard) {
  return file.Find(ZerosMark(shard.keys_from, shard.header.shard)).has_value();
}

OutOfRange ModeAfterRestore(TensorReader& file, const std::string& name, OutOfRange usual) {
  // What is neither our table nor a stock tensor is TFRA's, where every id is a key.
  if (!IsSavedAsTable(file, name)) return file.Find(name) ? usual : OutOfRange::kKey;
  SavedTable table(file, name);
  if (ReadZerosOutOfRange(file, table.FirstShard())) return OutOfRange::kZeros;
  if (usual == OutOfRange::kKey) return usual;
  for (int shard = 0; shard < table.geometry().shards(); ++shard) {
    // A Saver may hold only some of the partitions.
    if (!file.Find(ShardPrefix(name, shard) + "header")) continue;
    if (table.HoldsUndeclaredKeys(shard)) return OutOfRange::kKey;
  }
  return usual;
}

}  // namespace tfra_compat
