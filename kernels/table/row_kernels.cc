#include "kernels/table/row_kernels.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

#include "kernels/table/integer_kernels.h"
#include "kernels/table/rule_math.h"

namespace tfra_compat {
namespace {

// Rows are handled in runs of this many elements, so that temporaries fit on the stack.
constexpr size_t kTile = 256;
// The usual widths are whole cache lines of floats, which need no loop and stay in registers.
constexpr size_t kLine = 16;

template <typename T>
const T* OperandAt(const Operands& operands, uint32_t position) {
  return reinterpret_cast<const T*>(operands.data + position * operands.stride);
}

// Elements [from, from + count) of an operand, summed along its chain. May return `buffer`.
template <typename Stored, typename T>
const T* LoadOperand(const Operands& operands, uint32_t position, size_t from, size_t count,
                     T* __restrict buffer) {
  const Stored* first = OperandAt<Stored>(operands, position) + from;
  uint32_t next = operands.next ? operands.next[position] : kEndOfChain;
  if constexpr (std::is_same_v<Stored, T>) {
    if (next == kEndOfChain) return first;
  }
  for (size_t i = 0; i < count; ++i) buffer[i] = static_cast<T>(first[i]);
  for (; next != kEndOfChain; next = operands.next[next]) {
    const Stored* more = OperandAt<Stored>(operands, next) + from;
    for (size_t i = 0; i < count; ++i) buffer[i] += static_cast<T>(more[i]);
  }
  return buffer;
}

template <typename T, typename Step>
void StepThrough(const Step& step, size_t count, const T* __restrict g, T* __restrict a,
                 T* __restrict b, T* __restrict c, T* __restrict d) {
  for (size_t i = 0; i < count; ++i) {
    if constexpr (std::is_invocable_v<Step, T, T&>) {
      step(g[i], a[i]);
    } else if constexpr (std::is_invocable_v<Step, T, T&, T&>) {
      step(g[i], a[i], b[i]);
    } else if constexpr (std::is_invocable_v<Step, T, T&, T&, T&>) {
      step(g[i], a[i], b[i], c[i]);
    } else {
      step(g[i], a[i], b[i], c[i], d[i]);
    }
  }
}

template <typename T>
T* Elements(char* cell, size_t from) {
  return cell ? reinterpret_cast<T*>(cell) + from : nullptr;
}

template <typename T>
void Apply(const RuleSettings& settings, const Operands& operands, const RowWork* work,
           size_t count) {
  T scalars[kMaxRuleScalars];
  std::copy(settings.scalars.begin(), settings.scalars.end(), scalars);
  rule_math::WithStep(settings.rule, scalars, settings.flag, [&](auto step) {
    const auto in_tiles_of = [&](auto tile) {
      for (const RowWork* row = work; row != work + count; ++row) {
        for (size_t from = 0; from < operands.width; from += tile) {
          const size_t n = tile == kTile ? std::min(kTile, operands.width - from) : tile;
          T buffer[decltype(tile)::value];
          StepThrough(step, n, LoadOperand<T>(operands, row->position, from, n, buffer),
                      Elements<T>(row->cells[0], from), Elements<T>(row->cells[1], from),
                      Elements<T>(row->cells[2], from), Elements<T>(row->cells[3], from));
        }
      }
    };
    if constexpr (std::is_same_v<T, float>) {
      if (operands.width % kLine == 0) return in_tiles_of(std::integral_constant<size_t, kLine>());
    }
    in_tiles_of(std::integral_constant<size_t, kTile>());
  });
}

// Steps shrink by a tenth each, so those after this one add up to about one rounding error.
template <typename T>
constexpr T kNegligibleRatio = std::numeric_limits<T>::epsilon() / 8;

template <typename T, bool kKeepsPeak>
bool MoveRow(const RuleSettings& settings, const MovingRow& row, size_t width, T* __restrict w,
             T* __restrict m, T* __restrict v, T* __restrict peak) {
  const auto& scalars = settings.scalars;
  const T rate = scalars[kRate], epsilon = scalars[kEpsilon];
  const T decay1 = row.decay[0], decay2 = row.decay[1];
  // Where the root of v fades faster than m, steps can grow again, and only epsilon bounds them.
  const T root_weight = scalars[kBeta1] * scalars[kBeta1] < scalars[kBeta2] ? 1 : 0;
  int moving = 0;
  for (size_t i = 0; i < width; ++i) {
    m[i] *= decay1;
    v[i] *= decay2;
    if constexpr (kKeepsPeak) peak[i] = std::max(peak[i], v[i]);
    const T root = std::sqrt(kKeepsPeak ? peak[i] : v[i]);
    w[i] -= rate * m[i] / (root + epsilon);
    moving |= std::fabs(m[i]) > kNegligibleRatio<T> * (root * root_weight + epsilon);
  }
  return moving != 0;
}

template <typename T>
void Move(const RuleSettings& settings, size_t width, MovingRow* rows, size_t count) {
  for (MovingRow* row = rows; row != rows + count; ++row) {
    const auto cell = [&](int column) { return Elements<T>(row->cells[column], 0); };
    row->still_moving =
        cell(3) ? MoveRow<T, true>(settings, *row, width, cell(0), cell(1), cell(2), cell(3))
                : MoveRow<T, false>(settings, *row, width, cell(0), cell(1), cell(2), nullptr);
  }
}

template <typename Stored, typename T>
void Scale(char* cell, size_t width, double factor) {
  Stored* values = reinterpret_cast<Stored*>(cell);
  const T by = factor;
  for (size_t i = 0; i < width; ++i)
    values[i] = static_cast<Stored>(static_cast<T>(values[i]) * by);
}

// kFunction and all that it calls, compiled for one instruction set.
template <InstructionSet, auto kFunction>
struct Compiled;

template <typename... Args, void (*kFunction)(Args...)>
struct Compiled<InstructionSet::kBaseline, kFunction> {
  __attribute__((flatten)) static void Call(Args... args) { kFunction(args...); }
};

template <typename... Args, void (*kFunction)(Args...)>
struct Compiled<InstructionSet::kAvx2, kFunction> {
  TFRA_COMPAT_AVX2 static void Call(Args... args) { kFunction(args...); }
};

// Calls `run(floats, from, count)` on float copies of 16-bit cells, and rounds the results back.
template <typename Stored, typename Run>
void ThroughFloats(char* const* cells, size_t width, Run&& run) {
  float buffers[kMaxRuleColumns][kTile];
  for (size_t from = 0; from < width; from += kTile) {
    const size_t n = std::min(kTile, width - from);
    char* floats[kMaxRuleColumns] = {};
    for (size_t c = 0; c < kMaxRuleColumns && cells[c]; ++c) {
      const Stored* stored = Elements<Stored>(cells[c], from);
      for (size_t i = 0; i < n; ++i) buffers[c][i] = static_cast<float>(stored[i]);
      floats[c] = reinterpret_cast<char*>(buffers[c]);
    }
    run(floats, from, n);
    for (size_t c = 0; c < kMaxRuleColumns && cells[c]; ++c) {
      Stored* stored = Elements<Stored>(cells[c], from);
      for (size_t i = 0; i < n; ++i) stored[i] = Stored(buffers[c][i]);
    }
  }
}

template <InstructionSet kSet, typename Stored>
void ApplyNarrow(const RuleSettings& settings, const Operands& operands, const RowWork* work,
                 size_t count) {
  for (const RowWork* row = work; row != work + count; ++row) {
    ThroughFloats<Stored>(row->cells, operands.width, [&](char** floats, size_t from, size_t n) {
      float buffer[kTile];
      const float* operand = LoadOperand<Stored>(operands, row->position, from, n, buffer);
      const RowWork tile{{floats[0], floats[1], floats[2], floats[3]}, 0};
      const Operands tile_operands{reinterpret_cast<const char*>(operand), 0, n, nullptr};
      Compiled<kSet, Apply<float>>::Call(settings, tile_operands, &tile, 1);
    });
  }
}

template <InstructionSet kSet, typename Stored>
void MoveNarrow(const RuleSettings& settings, size_t width, MovingRow* rows, size_t count) {
  for (MovingRow* row = rows; row != rows + count; ++row) {
    row->still_moving = false;
    ThroughFloats<Stored>(row->cells, width, [&](char** floats, size_t, size_t n) {
      MovingRow tile = *row;
      std::copy(floats, floats + kMaxRuleColumns, tile.cells);
      Compiled<kSet, Move<float>>::Call(settings, n, &tile, 1);
      row->still_moving |= tile.still_moving;
    });
  }
}

template <InstructionSet kSet>
RowKernels KernelsIn(ValueType type) {
  return VisitType(type, [](auto types) -> RowKernels {
    using Stored = typename decltype(types)::Stored;
    using T = typename decltype(types)::Computed;
    const auto scale = Compiled<kSet, Scale<Stored, T>>::Call;
    if constexpr (std::is_same_v<Stored, T>) {
      return {Compiled<kSet, Apply<T>>::Call, Compiled<kSet, Move<T>>::Call, scale};
    } else {
      return {ApplyNarrow<kSet, Stored>, MoveNarrow<kSet, Stored>, scale};
    }
  });
}

}  // namespace

InstructionSet BestInstructionSet() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return InstructionSet::kAvx2;
#endif
  return InstructionSet::kBaseline;
}

RowKernels KernelsFor(ValueType type, [[maybe_unused]] InstructionSet set) {
  if (!IsFloat(type)) return IntegerKernels(type);
#if defined(__x86_64__)
  if (set == InstructionSet::kAvx2) return KernelsIn<InstructionSet::kAvx2>(type);
#endif
  return KernelsIn<InstructionSet::kBaseline>(type);
}

}  // namespace tfra_compat
