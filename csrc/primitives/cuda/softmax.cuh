// A softmax-weighted mean of vectors, gathered online.
#pragma once

#include <limits>

#include "primitives/cuda/pack.cuh"

namespace pointattn {

// The channels that one thread holds of a vector of T, widened.
template <typename T>
using Channels = Pack<Acc<T>, kSumWidth<T>>;

// One row and head of `stats`.
template <typename A>
using Stats = Pack<A, 2>;

constexpr float kLog2e = 1.4426950408889634f;

__device__ __forceinline__ float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// The fast exponential is good to 1e-6 wherever its result matters beside 1.
__device__ __forceinline__ float exp_nonpositive(float x) {
  return power_of_two(x * kLog2e);
}

__device__ __forceinline__ double exp_nonpositive(double x) {
  return exp(x);
}

// 1 / sum, or 0 for the sum of a row without keys. Both must be normal numbers.
template <typename A>
__device__ __forceinline__ A normaliser(A sum) {
  if constexpr (std::is_same_v<A, float>) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(sum));
    return sum == 0 ? 0 : inverse;
  } else {
    return sum == 0 ? 0 : 1 / sum;
  }
}

template <typename A>
struct Softmax {
  A highest = std::numeric_limits<A>::lowest();  // finite, so that logits of -inf weigh nothing
  A sum = 0;                                     // of exp(logit - highest)
  Channels<A> total = {};                        // of exp(logit - highest) * value

  __device__ __forceinline__ void raise(A logit) {
    const A raised = fmax(highest, logit), factor = exp_nonpositive(highest - raised);
    highest = raised;
    sum *= factor;
    total = total * factor;
  }

  // `count` equal logits whose values have this mean.
  __device__ __forceinline__ void add(A logit, const Channels<A>& value, A count = 1) {
    raise(logit);
    const A weight = exp_nonpositive(logit - highest) * count;
    sum += weight;
    total = total + value * weight;
  }

  // Merges the groups of `lanes` threads in each `team`.
  __device__ __forceinline__ void merge_groups(int lanes, int team) {
    if (team == lanes) return;
    raise(reduce_lanes(highest, lanes, team, Max{}));
    sum = reduce_lanes(sum, lanes, team, Plus{});
    total = add_across_lanes(total, lanes, team);
  }

  __device__ __forceinline__ Channels<A> mean() const { return total * normaliser(sum); }
  __device__ __forceinline__ Stats<A> stats() const { return {highest, sum}; }
};

}  // namespace pointattn
