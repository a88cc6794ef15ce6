// Sixteen values side by side: the points of a leaf, or the children of a node.
#pragma once

#include "primitives/cpu/simd.h"
#include "spatial/point.h"

namespace pointattn::spatial {
inline namespace POINTATTN_TARGET {

constexpr int kRowBits = 4, kRow = 1 << kRowBits;

// A bit for each lane in which a <= b.
template <typename V>
POINTATTN_INLINE uint32_t lanes_at_most(V a, V b) {
  constexpr int kCount = sizeof(V) / sizeof(a[0]);
#if defined(__AVX512F__)
  if constexpr (kCount == 16) {
    return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
  } else {
    return _mm512_cmp_pd_mask(a, b, _CMP_LE_OQ);
  }
#elif defined(__AVX2__)
  if constexpr (kCount == 8) {
    return _mm256_movemask_ps((__m256)(a <= b));
  } else {
    return _mm256_movemask_pd((__m256d)(a <= b));
  }
#else
  uint32_t mask = 0;
  for (int i = 0; i < kCount; ++i) mask |= uint32_t{a[i] <= b[i]} << i;
  return mask;
#endif
}

template <typename T>
struct alignas(64) Row {
  using V = Vector<T, kLanes<T>>;
  static constexpr int kParts = kRow / kLanes<T>;

  T values[kRow];

  POINTATTN_INLINE static V splat(T value) { return value - V{}; }

  // The row whose registers are f(0), f(1) and so on.
  template <typename F>
  POINTATTN_INLINE static Row of(F f) {
    Row row;
    for (int p = 0; p < kParts; ++p) store<kLanes<T>>(row.values + p * kLanes<T>, f(p));
    return row;
  }

  POINTATTN_INLINE T& operator[](int i) { return values[i]; }
  POINTATTN_INLINE T operator[](int i) const { return values[i]; }
  POINTATTN_INLINE V part(int p) const { return load<kLanes<T>>(values + p * kLanes<T>); }

  // A bit for each value that is at most the other row's.
  POINTATTN_INLINE uint32_t at_most(const Row& other) const {
    uint32_t mask = 0;
    for (int p = 0; p < kParts; ++p) mask |= lanes_at_most(part(p), other.part(p)) << p * kLanes<T>;
    return mask;
  }

  POINTATTN_INLINE static Row all(T value) {
    return of([&](int) POINTATTN_INLINE_LAMBDA { return splat(value); });
  }

  template <typename F>
  POINTATTN_INLINE T fold(F f) const {
    V folded = part(0);
    for (int p = 1; p < kParts; ++p) folded = f(folded, part(p));
    return fold_lanes<T, kLanes<T>>(folded, f);
  }

  POINTATTN_INLINE T least() const {
    return fold([](auto a, auto b) POINTATTN_INLINE_LAMBDA { return lesser(a, b); });
  }

  POINTATTN_INLINE T greatest() const {
    return fold([](auto a, auto b) POINTATTN_INLINE_LAMBDA { return greater(a, b); });
  }
};

// Removes the lowest bit of `mask`, and returns its position.
POINTATTN_INLINE int pop_lane(uint32_t& mask) {
  const int lane = std::countr_zero(mask);
  mask &= mask - 1;
  return lane;
}

}  // namespace POINTATTN_TARGET
}  // namespace pointattn::spatial
