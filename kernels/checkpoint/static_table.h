// Reads a variable that stock TensorFlow saved, as rows by id.

#ifndef KERNELS_CHECKPOINT_STATIC_TABLE_H_
#define KERNELS_CHECKPOINT_STATIC_TABLE_H_

#include <string>
#include <vector>

#include "kernels/checkpoint/reshard.h"
#include "kernels/checkpoint/saved_table.h"

namespace tfra_compat {

class StaticTable {
 public:
  // Throws unless the variable has this type and shape. Unless `reshard` names the strategy of
  // its partitions, a row belongs to the id that `reader` has at its position. With `reshape`, any
  // shape of as many elements will do.
  StaticTable(TensorReader& file, std::string name, ValueType type, const Shape& shape,
              const Geometry& reader, Reshard reshard, bool reshape = false);

  // Which id each row of the saved tensor belongs to.
  const Geometry& layout() const { return layout_; }
  const std::vector<RowRange>& ranges() const { return ranges_; }

  // Takes one of ranges().
  void Stream(RowRange range, const RowSink& sink) const;

 private:
  void StreamReshaped(const RowSink& sink) const;

  TensorReader& file_;
  const std::string name_;
  size_t row_bytes_;
  std::vector<RowRange> ranges_;
  Geometry layout_;
  size_t saved_row_bytes_ = 0;  // Set if the saved shape is another.
};

}  // namespace tfra_compat

#endif  // KERNELS_CHECKPOINT_STATIC_TABLE_H_
