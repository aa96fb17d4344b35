#include "kernels/table/program.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <locale>
#include <sstream>
#include <string_view>
#include <type_traits>

namespace tfra_compat {
namespace {

// Calls `visit(name, function)` for each elementwise op. lowering/uses/expressions.py lists them
// too.
template <typename T, typename Visitor>
void ForEachArithmetic(Visitor&& visit) {
  visit("Abs", [](T a) { return std::fabs(a); });
  visit("Add", [](T a, T b) { return a + b; });
  visit("DivNoNan", [](T a, T b) { return b == 0 ? 0 : a / b; });
  visit("Equal", [](T a, T b) -> T { return a == b; });
  visit("Exp", [](T a) { return std::exp(a); });
  visit("Greater", [](T a, T b) -> T { return a > b; });
  visit("GreaterEqual", [](T a, T b) -> T { return a >= b; });
  visit("IsFinite", [](T a) -> T { return std::isfinite(a); });
  visit("IsInf", [](T a) -> T { return std::isinf(a); });
  visit("IsNan", [](T a) -> T { return std::isnan(a); });
  visit("Log", [](T a) { return std::log(a); });
  // TensorFlow's two hand on a NaN from either side.
  visit("Maximum", [](T a, T b) { return a < b || b != b ? b : a; });
  visit("Minimum", [](T a, T b) { return b < a || b != b ? b : a; });
  visit("Mul", [](T a, T b) { return a * b; });
  visit("MulNoNan", [](T a, T b) { return b == 0 ? 0 : a * b; });
  visit("Neg", [](T a) { return -a; });
  visit("Pow", [](T a, T b) { return b == 1 ? a : b == 2 ? a * a : std::pow(a, b); });
  visit("RealDiv", [](T a, T b) { return a / b; });
  visit("Select", [](T condition, T a, T b) { return condition != 0 ? a : b; });
  visit("Sign", [](T a) -> T { return a > 0 ? 1 : a < 0 ? -1 : a; });
  visit("Sqrt", [](T a) { return std::sqrt(a); });
  visit("Sub", [](T a, T b) { return a - b; });
  visit("Tanh", [](T a) { return std::tanh(a); });
}

template <typename T, typename Function>
constexpr size_t kArity = std::is_invocable_v<Function, T>      ? 1
                          : std::is_invocable_v<Function, T, T> ? 2
                                                                : 3;

class InstructionText {
 public:
  explicit InstructionText(const std::string& text) : text_(text), words_(text) {
    words_.imbue(std::locale::classic());
  }

  template <typename T>
  T Next() {
    T value{};
    if (!(words_ >> value)) Refuse();
    return value;
  }

  std::vector<size_t> Indices(size_t count, size_t limit) {
    std::vector<size_t> indices(count);
    for (size_t& index : indices) {
      if ((index = Next<size_t>()) >= limit) Refuse();
    }
    return indices;
  }

  bool IsAtEnd() { return words_.eof(); }

  [[noreturn]] void Refuse() const {
    Fail(ErrorCode::kInvalidArgument, "'", text_, "' is not an instruction of this program");
  }

 private:
  const std::string& text_;
  std::istringstream words_;
};

template <typename Stored, typename T>
class TypedInterpreter : public Interpreter {
 public:
  TypedInterpreter(const SweepRequest& request, InstructionSet set)
      : program_(request.program),
        instructions_(program_.instructions()),
        kernels_(KernelsFor(sizeof(T) == 8 ? ValueType::kFloat64 : ValueType::kFloat32, set)),
        memory_(new T[(instructions_.size() + request.columns.size()) * kElements]),
        values_(instructions_.size()),
        cells_(request.columns.size()),
        settings_(instructions_.size()),
        sums_(program_.IsReadOnly()) {
    for (size_t at = 0; at < instructions_.size(); ++at) {
      const Program::Instruction& each = instructions_[at];
      values_[at] = Tile(at);
      if (each.kind == Kind::kScalar) std::fill_n(Tile(at), kElements, request.scalars[each.code]);
      if (each.kind == Kind::kNumber) std::fill_n(Tile(at), kElements, each.number);
      if (each.kind != Kind::kApply) continue;
      settings_[at] = each.settings;
      for (size_t i = 0; i < each.scalars.size(); ++i) {
        settings_[at].scalars[i] = request.scalars[each.scalars[i]];
      }
      Validate(settings_[at]);
    }
  }

 protected:
  double RunTiles(const Stretch& stretch) {
    double sum = 0;
    const size_t elements = stretch.rows * stretch.width;
    for (size_t from = 0; from < elements; from += kElements) {
      const size_t count = std::min(kElements, elements - from);
      OpenCells(stretch, from, count);
      for (size_t at = 0; at < instructions_.size(); ++at) Execute(at, stretch, from, count);
      CloseCells(stretch, from, count);
      if (stretch.results) Narrow(values_.back(), count, stretch.results, from);
      if (sums_) sum += SumOfLast(stretch, from, count);
    }
    return sum;
  }

 private:
  using Kind = Program::Kind;
  static constexpr size_t kElements = 512;
  static constexpr bool kIsNarrow = !std::is_same_v<Stored, T>;

  T* Tile(size_t number) const { return memory_.get() + number * kElements; }

  static void Narrow(const T* values, size_t count, char* cells, size_t from) {
    Stored* out = reinterpret_cast<Stored*>(cells) + from;
    for (size_t i = 0; i < count; ++i) out[i] = static_cast<Stored>(values[i]);
  }

  void OpenCells(const Stretch& stretch, size_t from, size_t count) {
    for (size_t c = 0; c < cells_.size(); ++c) {
      Stored* stored = reinterpret_cast<Stored*>(stretch.cells[c]) + from;
      if constexpr (kIsNarrow) {
        cells_[c] = Tile(instructions_.size() + c);
        for (size_t i = 0; i < count; ++i) cells_[c][i] = static_cast<T>(stored[i]);
      } else {
        cells_[c] = stored;
      }
    }
  }

  void CloseCells(const Stretch& stretch, size_t from, size_t count) {
    for (size_t c = 0; kIsNarrow && c < cells_.size(); ++c) {
      if (program_.Writes(c)) Narrow(cells_[c], count, stretch.cells[c], from);
    }
  }

  void Execute(size_t at, const Stretch& stretch, size_t from, size_t count) {
    const Program::Instruction& each = instructions_[at];
    if (each.kind == Kind::kLoad && each.outlives_cell) {
      std::copy_n(cells_[each.columns[0]], count, Tile(at));
    } else if (each.kind == Kind::kLoad) {
      values_[at] = cells_[each.columns[0]];
    } else if (each.kind == Kind::kScattered) {
      Scatter(each.code, stretch, from, count, Tile(at));
    } else if (each.kind == Kind::kArithmetic) {
      Compute(each, count, Tile(at));
    } else if (each.kind == Kind::kStore) {
      std::copy_n(values_[each.values[0]], count, cells_[each.columns[0]]);
    } else if (each.kind == Kind::kApply) {
      RowWork work{};
      for (size_t c = 0; c < each.columns.size(); ++c) {
        work.cells[c] = reinterpret_cast<char*>(cells_[each.columns[c]]);
      }
      const char* gradient = reinterpret_cast<const char*>(values_[each.values[0]]);
      kernels_.apply(settings_[at], {gradient, 0, count, nullptr}, &work, 1);
    }
  }

  void Compute(const Program::Instruction& each, size_t count, T* __restrict out) const {
    const auto operand = [&](size_t i) { return values_[each.values[i % each.values.size()]]; };
    const T *a = operand(0), *b = operand(1), *c = operand(2);
    size_t code = 0;
    ForEachArithmetic<T>([&](const char*, auto function) {
      if (code++ != each.code) return;
      for (size_t i = 0; i < count; ++i) {
        if constexpr (kArity<T, decltype(function)> == 1) {
          out[i] = function(a[i]);
        } else if constexpr (kArity<T, decltype(function)> == 2) {
          out[i] = function(a[i], b[i]);
        } else {
          out[i] = function(a[i], b[i], c[i]);
        }
      }
    });
  }

  static void Scatter(size_t gradient, const Stretch& stretch, size_t from, size_t count, T* out) {
    std::fill_n(out, count, T{0});
    if (!stretch.addends) return;
    const size_t width = stretch.width, first = stretch.first_row + from / width;
    auto addend = std::partition_point(stretch.addends->begin(), stretch.addends->end(),
                                       [&](const Addend& each) { return each.row < first; });
    for (; addend != stretch.addends->end(); ++addend) {
      const size_t start = (addend->row - stretch.first_row) * width;
      if (start >= from + count) break;
      if (addend->gradient != gradient) continue;
      const Stored* values = reinterpret_cast<const Stored*>(addend->values);
      const size_t end = std::min(start + width, from + count);
      for (size_t i = std::max(start, from); i < end; ++i) {
        out[i - from] += static_cast<T>(values[i - start]);
      }
    }
  }

  double SumOfLast(const Stretch& stretch, size_t from, size_t count) const {
    const T* values = values_.back();
    if (!stretch.uncounted) return SumOf(values, count);
    double sum = 0;
    size_t start = from;  // Of the counted elements that are not in the sum yet.
    for (size_t row = from / stretch.width; row * stretch.width < from + count; ++row) {
      if (!(*stretch.uncounted)[stretch.first_row + row]) continue;
      const size_t end = row * stretch.width;
      if (end > start) sum += SumOf(values + start - from, end - start);
      start = end + stretch.width;
    }
    return start < from + count ? sum + SumOf(values + start - from, from + count - start) : sum;
  }

  static double SumOf(const T* values, size_t count) {
    constexpr size_t kLanes = 16;
    T lanes[kLanes] = {};
    size_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] += values[i + lane];
    }
    double sum = 0;
    for (const T lane : lanes) sum += lane;
    for (; i < count; ++i) sum += values[i];
    return sum;
  }

  const Program& program_;
  const std::vector<Program::Instruction>& instructions_;
  const RowKernels kernels_;
  const std::unique_ptr<T[]> memory_;
  std::vector<const T*> values_;  // By instruction.
  std::vector<T*> cells_;         // By column.
  std::vector<RuleSettings> settings_;
  const bool sums_;
};

template <typename Stored, typename T>
struct BaselineInterpreter final : TypedInterpreter<Stored, T> {
  using TypedInterpreter<Stored, T>::TypedInterpreter;
  __attribute__((flatten)) double Run(const Stretch& stretch) noexcept override {
    return this->RunTiles(stretch);
  }
};

template <typename Stored, typename T>
struct Avx2Interpreter final : TypedInterpreter<Stored, T> {
  using TypedInterpreter<Stored, T>::TypedInterpreter;
  TFRA_COMPAT_AVX2 double Run(const Stretch& stretch) noexcept override {
    return this->RunTiles(stretch);
  }
};

}  // namespace

Program::Program(const std::vector<std::string>& text, size_t columns, size_t scalars,
                 size_t gradients)
    : reads_(columns), writes_(columns) {
  if (text.empty()) Fail(ErrorCode::kInvalidArgument, "a program needs an instruction");
  // By column, how many instructions there were after its last write.
  std::vector<size_t> written_at(columns);
  for (const std::string& line : text) {
    InstructionText words(line);
    const std::string name = words.Next<std::string>();
    const size_t at = instructions_.size();
    Instruction each{Kind::kArithmetic};
    if (name == "load") {
      each.kind = Kind::kLoad;
      each.columns = words.Indices(1, columns);
    } else if (name == "scalar" || name == "scattered") {
      each.kind = name == "scalar" ? Kind::kScalar : Kind::kScattered;
      each.code = words.Indices(1, name == "scalar" ? scalars : gradients)[0];
    } else if (name == "number") {
      each.kind = Kind::kNumber;
      each.number = words.Next<double>();
    } else if (name == "store") {
      each.kind = Kind::kStore;
      each.columns = words.Indices(1, columns);
      each.values = words.Indices(1, at);
    } else if (name == "apply") {
      const RuleInfo& rule = RuleNamed(words.Next<std::string>());
      each.kind = Kind::kApply;
      each.settings = {rule.rule, {}, words.Next<bool>()};
      each.values = words.Indices(1, at);
      each.columns = words.Indices(rule.columns, columns);
      each.scalars = words.Indices(rule.scalars, scalars);
      if (MovesAbsentRows(rule.rule)) words.Refuse();
    } else {
      size_t code = 0;
      ForEachArithmetic<float>([&](const char* known, auto function) {
        if (name == known) {
          each.code = code;
          each.values = words.Indices(kArity<float, decltype(function)>, at);
        }
        ++code;
      });
      if (each.values.empty()) words.Refuse();
    }
    if (!words.IsAtEnd()) words.Refuse();

    for (const size_t column : each.columns) {
      if (std::count(each.columns.begin(), each.columns.end(), column) > 1) words.Refuse();
      if (each.kind != Kind::kStore && !writes_[column]) reads_[column] = true;
      if (each.kind != Kind::kLoad) writes_[column] = true, written_at[column] = at + 1;
    }
    for (const size_t value : each.values) {
      Instruction& source = instructions_[value];
      if (source.kind == Kind::kStore || source.kind == Kind::kApply) words.Refuse();
      source.outlives_cell |= source.kind == Kind::kLoad && written_at[source.columns[0]] > value;
    }
    instructions_.push_back(std::move(each));
  }
}

bool Program::IsReadOnly() const {
  return std::find(writes_.begin(), writes_.end(), true) == writes_.end();
}

std::unique_ptr<Interpreter> Interpreter::For(const SweepRequest& request, ValueType type,
                                              InstructionSet set) {
  return VisitType(type, [&](auto types) -> std::unique_ptr<Interpreter> {
    using Stored = typename decltype(types)::Stored;
    using T = typename decltype(types)::Computed;
    // Converting the 16-bit types takes longer than their arithmetic.
    if constexpr (std::is_same_v<Stored, T>) {
      if (set == InstructionSet::kAvx2) {
        return std::make_unique<Avx2Interpreter<Stored, T>>(request, set);
      }
    }
    return std::make_unique<BaselineInterpreter<Stored, T>>(request, set);
  });
}

}  // namespace tfra_compat
