// Every kernel. A backend instantiates its Launch for each.

#ifndef GPU_KERNELS_ALL_H_
#define GPU_KERNELS_ALL_H_

#include "gpu/kernels/copy_kernels.h"
#include "gpu/kernels/eviction_kernels.h"
#include "gpu/kernels/index_kernels.h"
#include "gpu/kernels/update_kernels.h"

// clang-format off
#define TFRA_GPU_KERNELS(X)                                                                    \
  X(Iota) X(Probe) X(Elect) X(SelectElected) X(SelectByState) X(SelectSuperseded) X(AddRows)   \
  X(CountUnreadRows) X(IndexRows) X(UnindexRows) X(MarkFreed) X(ForgetFreed)                   \
  X(FindRows) X(ResetCells) X(CopyToBaseRows) X(WriteCells) X(GatherCells) X(GatherWords)    \
  X(GatherDense) X(SumTiles) X(ApplyRule) X(MoveRows) X(ScaleRows) X(ScalePool)                \
  X(NoteUse) X(WriteUsage) X(RankByAge) X(RankByCount)
// clang-format on

#endif  // GPU_KERNELS_ALL_H_
