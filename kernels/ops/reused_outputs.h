// Outputs in memory that earlier steps have used.
//
// malloc gives the kernel its free memory back once that is twice the size of a large tensor. A
// step with two such tensors then takes a fault for each 4 kB of them, which costs more than
// looking up the rows. So large outputs lie in huge pages, and some are kept for the next step.

#ifndef KERNELS_OPS_REUSED_OUTPUTS_H_
#define KERNELS_OPS_REUSED_OUTPUTS_H_

#include <vector>

#include "kernels/ops/support.h"

namespace tfra_compat {

// As Output, for a type of fixed size. Returns its bytes, which hold anything.
char* ReusedOutput(tf::OpKernelContext* context, int index, const std::vector<int64_t>& dims);

}  // namespace tfra_compat

#endif  // KERNELS_OPS_REUSED_OUTPUTS_H_
