// The products of a warp's own fragments with a chunk of others. With kJoins, four warps of a
// Hopper GPU take them together.
#pragma once

#include "attention/window/cuda/plain_chunks.cuh"

namespace pointattn::attention::window {

template <int kFragments, int kCount>
__device__ __forceinline__ auto& as_floats(Accumulator (&sums)[kFragments][kCount]) {
  return reinterpret_cast<float (&)[kFragments][8 * kCount]>(sums);
}

// Calls f, which adds products to `sums`, and waits for those that the warps take together.
template <bool kJoins, typename F, typename... Sums>
__device__ __forceinline__ void with_products(F f, Sums&... sums) {
  if constexpr (kJoins) (hold(as_floats(sums)), ...), begin_products();
  f();
  if constexpr (kJoins) end_products(), wait_for_products(as_floats(sums)...);
}

// sums[f][n] += own[f] . the n-th fragment of others from `row` on
template <bool kJoins, typename T, int kFragments, int kCount, int kDepth, typename Others>
__device__ __forceinline__ void dot_others(Accumulator (&sums)[kFragments][kCount],
                                           const Parts<T> (&own)[kFragments][kDepth],
                                           const Others& others, int row) {
  if constexpr (kJoins) {
#pragma unroll
    for (int i = 0; i < kDepth * kFragments; ++i) {
      const int d = i / kFragments, f = i % kFragments;
      start_product<T, false>(as_floats(sums)[f], own[f][d].of[0],
                              others.describe(row, d * kFragment));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kDepth * kCount; ++i) {
      const int d = i / kCount, n = i % kCount;
      const auto factor = others.template factor<false>(row + n * kFragment, d * kFragment);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        if (Others::kEndsInHalf && d + 1 == kDepth) {
          const Fragment &a = own[f][d].of[0], &b = factor.of[0];
          for (int w : {0, 2}) mma<PartType<T>>(sums[f][n].values + 2 * w, a[0], a[1], b[w]);
        } else {
          multiply(sums[f][n], own[f][d], factor);
        }
      }
    }
  }
}

// totals[f] += terms[f] * the fragment of others at `row`, from `first_channel` on
template <bool kJoins, typename T, int kFragments, int kResults, typename Others>
__device__ __forceinline__ void weigh(Accumulator (&totals)[kFragments][kResults],
                                      const Parts<T> (&terms)[kFragments], const Others& others,
                                      int row, int first_channel) {
  if constexpr (kJoins) {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      start_product<T, true>(as_floats(totals)[f], terms[f].of[0],
                             others.describe(row, first_channel));
    }
  } else {
#pragma unroll
    for (int d = 0; d < kResults; ++d) {
      const auto factor = others.template factor<true>(row, first_channel + d * kFragment);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) multiply(totals[f][d], terms[f], factor);
    }
  }
}

}  // namespace pointattn::attention::window
