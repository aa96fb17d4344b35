// Vectorised arithmetic on rows. Each kernel is compiled for plain CPUs and for AVX2, and chosen at
// run time. Neither fuses multiplies and adds, so both give the same bits.

#ifndef KERNELS_TABLE_ROW_KERNELS_H_
#define KERNELS_TABLE_ROW_KERNELS_H_

#include <cstddef>
#include <cstdint>

#include "kernels/table/rules.h"
#include "kernels/table/value_type.h"

namespace tfra_compat {

constexpr uint32_t kEndOfChain = UINT32_MAX;

struct RowWork {
  char* cells[kMaxRuleColumns];
  uint32_t position;  // Of its operand.
};

struct Operands {
  const char* data;
  size_t stride;  // Bytes from one position to the next. 0 gives all positions the same operand.
  size_t width;   // Elements in an operand.
  // If set, the operand is the sum over position, next[position], ... up to kEndOfChain.
  const uint32_t* next;
};

struct MovingRow {
  char* cells[kMaxRuleColumns];
  double decay[2];    // Still owed by the two moments.
  bool still_moving;  // Output.
};

struct RowKernels {
  void (*apply)(const RuleSettings&, const Operands&, const RowWork*, size_t count);
  // Decays Adam's moments and moves the weights. A row stops moving once all its later steps
  // together are below the rounding error of one ordinary step.
  void (*move)(const RuleSettings&, size_t width, MovingRow*, size_t count);
  void (*scale)(char* cell, size_t width, double factor);
};

enum class InstructionSet { kBaseline, kAvx2 };

// Compiles a function, and all that it calls, for AVX2. Other processors never choose it.
#if defined(__x86_64__)
#define TFRA_COMPAT_AVX2 __attribute__((target("avx2"), flatten))
#else
#define TFRA_COMPAT_AVX2
#endif

InstructionSet BestInstructionSet();
RowKernels KernelsFor(ValueType type, InstructionSet set = BestInstructionSet());

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_ROW_KERNELS_H_
