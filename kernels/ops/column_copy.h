// A copy of one column, for programs that fetch a variable and assign the value later.
//
// It is a checkpoint of that column, packed into a tensor of the column's type. So an assignment
// takes it through the input that otherwise brings the rows. It has one dimension more than those.

#ifndef KERNELS_OPS_COLUMN_COPY_H_
#define KERNELS_OPS_COLUMN_COPY_H_

#include "kernels/ops/resources.h"

namespace tfra_compat {

void OutputCopy(tf::OpKernelContext* context, int output, const ColumnRef& column);
bool IsCopy(const ColumnRef& column, const tf::Tensor& value);
// Afterwards, every key reads what it read in the column that was copied.
void LoadCopy(const ColumnRef& column, const tf::Tensor& copy);
// The declared rows of the column that was copied. It must have held no other key.
void OutputRowsOfCopy(tf::OpKernelContext* context, int output, const tf::Tensor& copy);

// Throws if a tensor of so many rows is larger than the machine's memory.
void RequireRoomForRows(int64_t rows, size_t row_bytes);

}  // namespace tfra_compat

#endif  // KERNELS_OPS_COLUMN_COPY_H_
