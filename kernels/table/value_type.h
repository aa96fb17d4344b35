// The element types of a table. The 16-bit types are stored as such and computed as float.
// Integers and bool are only for tables that a program holds directly, and cannot be trained.

#ifndef KERNELS_TABLE_VALUE_TYPE_H_
#define KERNELS_TABLE_VALUE_TYPE_H_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/table/error.h"
#include "kernels/table/host_device.h"

namespace tfra_compat {

enum class ValueType : unsigned {
  kFloat32,
  kFloat64,
  kFloat16,
  kBFloat16,
  kInt8,
  kInt32,
  kInt64,
  kBool
};

constexpr bool IsFloat(ValueType type) { return type <= ValueType::kBFloat16; }

constexpr size_t SizeOf(ValueType type) {
  constexpr size_t kSizes[] = {4, 8, 2, 2, 1, 4, 8, 1};
  return kSizes[static_cast<int>(type)];
}

// As TensorFlow names it.
constexpr const char* NameOf(ValueType type) {
  constexpr const char* kNames[] = {"float", "double", "half",  "bfloat16",
                                    "int8",  "int32",  "int64", "bool"};
  return kNames[static_cast<int>(type)];
}

template <typename To, typename From>
HOST_DEVICE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// Drops the low `bits` of `value`, rounding to nearest and ties to even.
constexpr uint32_t RoundOff(uint32_t value, int bits) {
  return (value + ((1u << (bits - 1)) - 1) + ((value >> bits) & 1)) >> bits;
}

class BFloat16 {
 public:
  HOST_DEVICE explicit BFloat16(float value)
      : bits_(std::isnan(value) ? 0x7FC0 : RoundOff(BitCast<uint32_t>(value), 16)) {}
  HOST_DEVICE explicit operator float() const { return BitCast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

class Float16 {
 public:
  HOST_DEVICE explicit Float16(float value) {
    const float size = std::fabs(value);
    uint32_t magnitude;
    if (std::isnan(value)) {
      magnitude = kInfinity | 0x200;
    } else if (size >= 65520.0f) {
      magnitude = kInfinity;
    } else if (size < 0x1p-14f) {
      magnitude = static_cast<uint32_t>(std::nearbyint(size * 0x1p24f));
    } else {
      magnitude = RoundOff(BitCast<uint32_t>(size) - kBiasGap, 13);
    }
    bits_ = magnitude | (std::signbit(value) ? kSign : 0);
  }

  HOST_DEVICE explicit operator float() const {
    const uint32_t magnitude = bits_ & ~kSign;
    const float size = magnitude < 0x400        ? magnitude * 0x1p-24f
                       : magnitude < kInfinity  ? BitCast<float>((magnitude << 13) + kBiasGap)
                       : magnitude == kInfinity ? INFINITY
                                                : NAN;
    return bits_ & kSign ? -size : size;
  }

 private:
  static constexpr uint32_t kSign = 0x8000;
  static constexpr uint32_t kInfinity = 0x7C00;
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;
  uint16_t bits_;
};

template <typename StoredType, typename ComputedType>
struct TypePair {
  using Stored = StoredType;
  using Computed = ComputedType;
};

// Calls `visit` with the TypePair of a floating-point `type`.
template <typename Visitor>
auto VisitType(ValueType type, Visitor&& visit) {
  switch (type) {
    case ValueType::kFloat64:
      return visit(TypePair<double, double>());
    case ValueType::kFloat16:
      return visit(TypePair<Float16, float>());
    case ValueType::kBFloat16:
      return visit(TypePair<BFloat16, float>());
    case ValueType::kFloat32:
      return visit(TypePair<float, float>());
    default:
      Fail(ErrorCode::kInvalidArgument, "this needs floating-point values, not ", NameOf(type));
  }
}

}  // namespace tfra_compat

#endif  // KERNELS_TABLE_VALUE_TYPE_H_
