// Writes a shard in stock form, as the tensors that static variables would have saved, wherever
// that loses nothing. Each shard decides for itself, and the reader takes any mixture.
//
// A row and its slots must be from one moment, but tensors follow each other in a file. A shard of
// one chunk is therefore scanned into memory. A larger one is read a column at a time for as long
// as nothing writes to it. Once something has, it is read in one pass, each column into a lane of
// its own. Lanes are the exception because they add data files, which scripts copy by name.

#ifndef KERNELS_CHECKPOINT_STOCK_SAVE_H_
#define KERNELS_CHECKPOINT_STOCK_SAVE_H_

#include <optional>
#include <vector>

#include "kernels/checkpoint/shard_writer.h"

namespace tfra_compat {

// Writes the rows, and returns the pools. It may find on the way that they need their keys, and
// then writes those. Returns nothing, and writes nothing, if that is clear from the start.
std::optional<std::vector<Pool>> WriteStockRows(const Storage& storage,
                                                const std::vector<NamedColumn>& columns,
                                                ShardWriter& writer, TensorWriter& file);

// Copies a saved variable, each shard in the form that it has. Its bases are not in the file.
void CopyTable(TensorReader& source, const std::string& name, TensorWriter& target);

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_STOCK_SAVE_H_
