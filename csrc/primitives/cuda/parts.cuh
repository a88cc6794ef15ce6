// Fragments of any type up to float32. That is split into three parts of bfloat16, whose six
// largest products are as exact.
#pragma once

#include "primitives/cuda/fragments.cuh"

namespace pointattn {

template <typename T>
using PartType = std::conditional_t<sizeof(T) == 2, T, BFloat16>;

template <typename T>
constexpr int kParts = sizeof(T) == 2 ? 1 : 3;

// A fragment of T, the largest part first.
template <typename T, typename F = Fragment>
struct Parts {
  F of[kParts<T>];

  __device__ __forceinline__ void set(int word, float low, float high) {
#pragma unroll
    for (F& part : of) {
      part[word] = rounded<PartType<T>>(low, high);
      const Pack<float, 2> taken = widen(same_bits<Pack<PartType<T>, 2>>(part[word]));
      low -= taken[0], high -= taken[1];
    }
  }

  __device__ __forceinline__ void set(int word, const Pack<T, 2>& pair) {
    if constexpr (kParts<T> == 1) {
      of[0][word] = same_bits<uint32_t>(pair);
    } else {
      set(word, pair[0], pair[1]);
    }
  }

  __device__ __forceinline__ void set(const Accumulator& x) {
#pragma unroll
    for (int w = 0; w < 4; ++w) set(w, x[2 * w], x[2 * w + 1]);
  }
};

// c += a b^T. The tensor cores round towards zero, so float32's long sums are taken outside them.
template <typename T>
__device__ __forceinline__ void multiply(Accumulator& c, const Parts<T>& a,
                                         const Parts<T, FragmentB>& b) {
  if constexpr (kParts<T> == 1) {
    multiply<T>(c, a.of[0], b.of[0]);
  } else {
    Accumulator product;
#pragma unroll
    for (int order = kParts<T> - 1; order >= 0; --order) {
#pragma unroll
      for (int i = 0; i <= order; ++i) multiply<PartType<T>>(product, a.of[i], b.of[order - i]);
    }
    c.add(product, 1, 1);
  }
}

// Adds the sum of each row to both of its first two elements.
template <typename T>
__device__ __forceinline__ void add_row_sums(Accumulator& c, const Parts<T>& a) {
  Accumulator sums;
#pragma unroll
  for (int i = kParts<T> - 1; i >= 0; --i) {
    multiply_half<PartType<T>>(kParts<T> == 1 ? c : sums, a.of[i], ones<PartType<T>>(), 0);
  }
  if (kParts<T> > 1) c.add(sums, 1, 1);
}

}  // namespace pointattn
