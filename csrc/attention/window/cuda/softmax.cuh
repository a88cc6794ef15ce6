// The online softmax on fragments, for the kernels on the tensor cores. Its exponents count in
// powers of two: a logit times `to_exponent`, less the reference of its row.
#pragma once

#include "attention/window/cuda/sweep.cuh"
#include "primitives/cuda/fragments.cuh"

namespace pointattn::attention::window {

// References are raised only when an exponent passes its own by this much.
constexpr float kHeadroom = 4;

// More than a lane's rows add up to in a step within that headroom, and less than float16 can hold.
constexpr float kLargestSum = 4096;

// Leaves the logits with the others of the lane's two rows. Their columns count from `first`.
template <int kCount>
__device__ __forceinline__ void mask(Accumulator (&logits)[kCount], Span upper, Span lower,
                                     unsigned first) {
  const auto from = [&](unsigned bound) {
    return __funnelshift_lc(0, ~0u, max(bound, first) - first);
  };
  const auto bits = [&](Span x) { return (from(x.begin) & ~from(x.end)) >> lane_column(); };
  const unsigned columns[] = {bits(upper), bits(lower)};
#pragma unroll
  for (int e = 0; e < 8 * kCount; ++e) {
    if (!(columns[half_of(e)] >> (e / 4 * 8 + e % 2) & 1)) logits[e / 8][e % 8] = -INFINITY;
  }
}

// In float32 the product is rounded first, so that the weight of a lone key is exactly 1.
template <typename T>
__device__ __forceinline__ float weight_of(float logit, float to_exponent, float reference) {
  return power_of_two(sizeof(T) > 2 ? __fmul_rn(logit, to_exponent) - reference
                                    : fma(logit, to_exponent, -reference));
}

// Of a lane's two rows in one fragment.
template <typename T>
struct FragmentSoftmax {
  Accumulator sum;  // of the rounded weights, so that what the values have in common is kept
  float reference[2];

  __device__ __forceinline__ void begin(int r) { reference[r] = -2 * kLargestLogit<T> * kLog2e; }

  // Where these logits need higher references, calls rescale(upper, lower) for the earlier sums.
  template <int kCount, typename F>
  __device__ __forceinline__ void raise(const Accumulator (&logits)[kCount], float to_exponent,
                                        F rescale) {
    float highest[] = {logits[0][0], logits[0][2]}, factors[2];
#pragma unroll
    for (int e = 1; e < 8 * kCount; ++e) {
      if (e != 2) highest[half_of(e)] = fmax(highest[half_of(e)], logits[e / 8][e % 8]);
    }
    for (float& exponent : highest) exponent = __fmul_rn(exponent, to_exponent);
    const float excess = fmax(highest[0] - reference[0], highest[1] - reference[1]);
    if (!__any_sync(kAllLanes, excess > kHeadroom)) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float raised = fmax(reference[r], reduce_lanes(highest[r], 1, 4, Max{}));
      factors[r] = power_of_two(std::exchange(reference[r], raised) - raised);
    }
    const auto changes = [&](int r) { return (sum[2 * r] > 0) & (factors[r] < 1); };
    if (!__any_sync(kAllLanes, changes(0) | changes(1))) return;
    sum.scale(factors[0], factors[1]), rescale(factors[0], factors[1]);
  }

  __device__ __forceinline__ Accumulator weights(Accumulator logits, float to_exponent) const {
#pragma unroll
    for (int e = 0; e < 8; ++e)
      logits[e] = weight_of<T>(logits[e], to_exponent, reference[half_of(e)]);
    return logits;
  }

  __device__ __forceinline__ Stats<float> stats(int r) const {
    return {reference[r] * (1 / kLog2e), sum[2 * r]};
  }

  __device__ __forceinline__ bool is_exact(int r) const {
    return fabs(stats(r)[0]) <= kLargestLogit<T>;
  }
};

}  // namespace pointattn::attention::window
