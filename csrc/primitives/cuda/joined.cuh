// The fragments and matrices of fragments.cuh in the products of warpgroup.cuh. With kJoins, four
// warps take a product together, in the background. Otherwise each takes its own at once.
#pragma once

#include "primitives/cuda/fragments.cuh"
#include "primitives/cuda/warpgroup.cuh"

namespace pointattn {

// Tells the compiler that all lanes have the same `x`. It then computes with it once for a warp,
// and a branch on it may hold a product.
__device__ __forceinline__ unsigned uniform(unsigned x) {
  return __shfl_sync(kAllLanes, x, 0);
}

__device__ __forceinline__ int warp_index() {
  return uniform(threadIdx.x / kWarp);
}

// The factor that begins at this place.
template <typename T, int kRows, int kColumns>
__device__ __forceinline__ uint64_t describe(const Matrix<T, kRows, kColumns, true>& matrix,
                                             unsigned row, unsigned column) {
  const uint64_t start = Swizzled<8>::describe(reinterpret_cast<const uint4*>(&matrix), kRows * 8);
  return start >> 32 << 32 | uint32_t(start) + (column / 64 * kRows + row) * 8 + column % 64 / 8;
}

// Of an array of Accumulator.
template <typename Sums>
__device__ __forceinline__ auto& as_floats(Sums& sums) {
  return reinterpret_cast<float (&)[1][sizeof(Sums) / sizeof(float)]>(sums);
}

// Calls f, which adds products to `sums`. Nothing else may touch those before finish_products().
template <bool kJoins, typename F, typename... Sums>
__device__ __forceinline__ void start_products(F f, Sums&... sums) {
  if constexpr (kJoins) (hold(as_floats(sums)), ...), begin_products();
  f();
  if constexpr (kJoins) end_products();
}

template <bool kJoins, typename... Sums>
__device__ __forceinline__ void finish_products(Sums&... sums) {
  if constexpr (kJoins) wait_for_products(as_floats(sums)...);
}

template <bool kJoins, typename F, typename... Sums>
__device__ __forceinline__ void with_products(F f, Sums&... sums) {
  start_products<kJoins>(f, sums...), finish_products<kJoins>(sums...);
}

}  // namespace pointattn
