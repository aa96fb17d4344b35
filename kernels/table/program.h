// Arithmetic on a whole table, as what it does to one element.
//
// A program is a list of instructions in text. Each gives a value, which later ones name by its
// place in the list:
//
//   load C                    The element of column C, as it is at that point.
//   scalar S                  Scalar input S.
//   number X                  The constant X.
//   scattered G               The sum of what sparse gradient G has for this element's key, or 0.
//   Mul A B, Sqrt A, ...      TensorFlow's op of that name. True is 1, and false is 0.
//   store C A                 Writes value A to column C.
//   apply RULE FLAG A C... S...   A rule of rules.h, with gradient A, on columns C with scalars S.
//
// An Interpreter runs one instruction over a tile of elements at a time. Tiles stay in the cache,
// so a program passes over the table's memory once, however long it is.

#ifndef KERNELS_TABLE_PROGRAM_H_
#define KERNELS_TABLE_PROGRAM_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kernels/table/row_kernels.h"
#include "kernels/table/storage.h"

namespace tfra_compat {

class Program {
 public:
  enum class Kind { kLoad, kScalar, kNumber, kScattered, kArithmetic, kStore, kApply };

  struct Instruction {
    Kind kind;
    size_t code = 0;  // Which scalar, gradient or arithmetic.
    std::vector<size_t> values = {}, columns = {}, scalars = {};
    double number = 0;
    RuleSettings settings = {};
    bool outlives_cell = false;  // A load whose value is used after its column is written.
  };

  // Throws kInvalidArgument unless the text is a program for so many inputs.
  Program(const std::vector<std::string>& text, size_t columns, size_t scalars, size_t gradients);

  const std::vector<Instruction>& instructions() const { return instructions_; }
  bool Writes(size_t column) const { return writes_[column]; }
  // Whether the column's old value matters.
  bool Reads(size_t column) const { return reads_[column]; }
  bool IsReadOnly() const;

 private:
  std::vector<Instruction> instructions_;
  std::vector<bool> reads_, writes_;
};

struct SparseGradient {
  Keys keys;
  const char* rows;
};

// A program, and its inputs in one step.
struct SweepRequest {
  const Program& program;
  std::vector<ColumnId> columns;
  std::vector<double> scalars = {};
  std::vector<SparseGradient> gradients = {};
  std::optional<uint64_t> training_step = std::nullopt;  // As in UpdateRequest.
};

// One row of a sparse gradient, and the row of the table that it belongs to.
struct Addend {
  size_t row;
  size_t gradient;
  const char* values;
};

// Rows that lie one after another in every column.
struct Stretch {
  std::vector<char*> cells;  // By column, where they start.
  size_t rows, width;
  size_t first_row = 0;
  // In the order of rows. Those of other rows are passed over.
  const std::vector<Addend>* addends = nullptr;
  const std::vector<bool>* uncounted = nullptr;  // By row: left out of the sum.
  char* results = nullptr;                       // If set, gets the program's last value.
};

// For one thread.
class Interpreter {
 public:
  // Throws kInvalidArgument for the scalars that a rule refuses.
  static std::unique_ptr<Interpreter> For(const SweepRequest& request, ValueType type,
                                          InstructionSet set = BestInstructionSet());

  virtual ~Interpreter() = default;
  // Returns the sum of the last value of a program that only reads.
  virtual double Run(const Stretch& stretch) noexcept = 0;
};

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_PROGRAM_H_
