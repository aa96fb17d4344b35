// Moves the elements of rows. Neighbouring lanes take neighbouring units, of 16 bytes where the
// addresses allow it.

#ifndef GPU_KERNELS_VALUES_H_
#define GPU_KERNELS_VALUES_H_

#include <cstddef>
#include <cstdint>

#include "gpu/kernels/group.h"
#include "kernels/table/value_type.h"

namespace tfra_compat::gpu {

template <typename T, int kCount>
struct __attribute__((may_alias, aligned(sizeof(T) * kCount))) Vector {
  T items[kCount];
};

IN_KERNEL bool IsAligned(const void* address, size_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

template <typename Unit>
IN_KERNEL void CopyUnits(const Group& group, char* to, const char* from, size_t bytes) {
  group.ForLanes([&](int lane) {
    for (size_t i = lane; i < bytes / sizeof(Unit); i += kLanes) {
      reinterpret_cast<Unit*>(to)[i] = reinterpret_cast<const Unit*>(from)[i];
    }
  });
}

IN_KERNEL void CopyRow(const Group& group, char* to, const char* from, size_t bytes) {
  const size_t bits = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes;
  if (bits % 16 == 0) return CopyUnits<Vector<uint32_t, 4>>(group, to, from, bytes);
  if (bits % 4 == 0) return CopyUnits<Vector<uint32_t, 1>>(group, to, from, bytes);
  CopyUnits<Vector<uint16_t, 1>>(group, to, from, bytes);
}

// What a lane computes on at a time. Elements past the end of a row are 1, and are never stored.
constexpr int kPack = 4;
using Pack = Vector<float, kPack>;

template <typename Stored>
IN_KERNEL Pack LoadAs(const char* row, size_t first, int count) {
  const Stored* from = reinterpret_cast<const Stored*>(row) + first;
  Pack pack;
  if (count == kPack && IsAligned(from, sizeof(Stored) * kPack)) {
    const auto stored = *reinterpret_cast<const Vector<Stored, kPack>*>(from);
    UNROLLED for (int i = 0; i < kPack; ++i) pack.items[i] = static_cast<float>(stored.items[i]);
  } else {
    UNROLLED for (int i = 0; i < kPack; ++i) pack.items[i] =
        i < count ? static_cast<float>(from[i]) : 1;
  }
  return pack;
}

template <typename Stored>
IN_KERNEL void StoreAs(char* row, size_t first, int count, const Pack& pack) {
  Stored* to = reinterpret_cast<Stored*>(row) + first;
  const float* x = pack.items;
  const Vector<Stored, kPack> stored{{Stored(x[0]), Stored(x[1]), Stored(x[2]), Stored(x[3])}};
  if (count == kPack && IsAligned(to, sizeof(stored))) {
    *reinterpret_cast<Vector<Stored, kPack>*>(to) = stored;
  } else {
    UNROLLED for (int i = 0; i < kPack; ++i) {
      if (i < count) to[i] = stored.items[i];
    }
  }
}

// The type is chosen at run time: a branch that all threads take alike costs far less than the
// memory behind it, and each kernel is compiled once.
IN_KERNEL Pack Load(ValueType type, const char* row, size_t first, int count) {
  if (type == ValueType::kFloat32) return LoadAs<float>(row, first, count);
  if (type == ValueType::kFloat16) return LoadAs<Float16>(row, first, count);
  return LoadAs<BFloat16>(row, first, count);
}

IN_KERNEL void Store(ValueType type, char* row, size_t first, int count, const Pack& pack) {
  if (type == ValueType::kFloat32) return StoreAs<float>(row, first, count, pack);
  if (type == ValueType::kFloat16) return StoreAs<Float16>(row, first, count, pack);
  StoreAs<BFloat16>(row, first, count, pack);
}

IN_KERNEL void Add(Pack& sum, const Pack& more) {
  UNROLLED for (int i = 0; i < kPack; ++i) sum.items[i] += more.items[i];
}

// As a Store and a Load would.
IN_KERNEL void RoundTo(ValueType type, Pack& pack) {
  if (type == ValueType::kFloat32) return;
  UNROLLED for (int i = 0; i < kPack; ++i) {
    float& x = pack.items[i];
    x = type == ValueType::kFloat16 ? static_cast<float>(Float16(x))
                                    : static_cast<float>(BFloat16(x));
  }
}

// Calls `work(first, count)` on all of a row of `width` elements, `most` at a time.
template <typename Work>
IN_KERNEL void ForPacks(const Group& group, size_t width, int most, Work work) {
  group.ForLanes([&](int lane) {
    for (size_t first = lane * most; first < width; first += kLanes * most) {
      work(first,
           width - first < static_cast<size_t>(most) ? static_cast<int>(width - first) : most);
    }
  });
}

}  // namespace tfra_compat::gpu

#endif  // GPU_KERNELS_VALUES_H_
