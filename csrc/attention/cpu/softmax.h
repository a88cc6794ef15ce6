// The softmax of a row of logits, which is padded with -inf to whole vectors.
#pragma once

#include <limits>

#include "attention/params.h"
#include "primitives/cpu/simd.h"

namespace pointattn::attention {
inline namespace POINTATTN_TARGET {

// Finite, so that logits of -inf weigh nothing.
template <typename A>
POINTATTN_INLINE A highest_logit(const A* logits, int64_t count) {
  constexpr int N = kLanes<A>;
  const auto higher = [](auto a, auto b) POINTATTN_INLINE_LAMBDA { return a > b ? a : b; };
  auto lanes = Vector<A, N>{} + std::numeric_limits<A>::lowest();
  for (int64_t i = 0; i < count; i += N) lanes = higher(load<N>(logits + i), lanes);
  return fold_lanes<A, N>(lanes, higher);
}

// Replaces the logits by factor * exp(logit - shift), and returns their sum.
template <typename A>
POINTATTN_INLINE A exponentiate(A* logits, int64_t count, A shift, A factor) {
  constexpr int N = kLanes<A>;
  Vector<A, N> sum = {};
  for (int64_t i = 0; i < count; i += N) {
    const auto powers = exp_nonpositive<A, N>(load<N>(logits + i) - shift) * factor;
    store<N>(logits + i, powers);
    sum += powers;
  }
  return sum_lanes<A, N>(sum);
}

template <typename A>
A normaliser(A sum) {
  return sum == 0 ? 0 : 1 / sum;
}

// Stores N elements of `out`, and of `rest` unless that is null.
template <int N, typename Out>
POINTATTN_INLINE void store_out(Out* out, Out* rest, int64_t i, Vector<Acc<Out>, N> value) {
  store<N>(out + i, value);
  if (kHasRest<Out> && rest) store<N>(rest + i, value - load<N>(out + i));
}

}  // namespace POINTATTN_TARGET
}  // namespace pointattn::attention
