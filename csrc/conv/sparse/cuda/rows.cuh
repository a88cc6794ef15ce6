// Rows of features as the kernels move them: in units of 16 bytes.
#pragma once

#include "conv/sparse/kernels.h"
#include "primitives/cuda/pack.cuh"

namespace pointattn::conv::sparse {

template <typename T>
constexpr int kUnit = kLoadWidth<T>;  // channels

// Rows that begin on a unit, with zeros from their last channel to the end of their units.
struct Units {
  const uint4* data;
  uint32_t stride;  // bytes
  int count;        // of a row
  int rows;

  // One unit of every row, addressed by a single multiply-add.
  struct Column {
    uint64_t first;
    uint32_t stride;

    __device__ __forceinline__ const uint4* operator[](int row) const {
      return reinterpret_cast<const uint4*>(add_product(first, row, stride));
    }
  };

  __device__ __forceinline__ Column column(int unit) const {
    return {add_product(reinterpret_cast<uint64_t>(data), unit, sizeof(uint4)), stride};
  }
};

// Features as Units, and the copy that this took, if any.
struct Aligned {
  Tensor tensor;
  Units units;
};

Aligned aligned(const Launcher& launch, const Tensor& x);

// Adds each leader's copies to it, and keeps its own value x.size(0) rows further on. If there are
// no copies at all, the result stays unwritten.
Aligned with_copies_added(const Launcher& launch, const Tensor& x, const Repeats& repeats);

// out = bias + the sum of `parts` over its first axis, which has the accumulation type.
void add_parts(const Launcher& launch, const Tensor& parts, const std::optional<Tensor>& bias,
               const Tensor& out);

// Rounds and stores V channels from `column` on, or those of them that a row of `width` has.
template <typename T, typename A, int V>
__device__ __forceinline__ void store_channels(T* row, int column, int width,
                                               const Pack<A, V>& values) {
  const auto in_packs = [&]<int N>() {
#pragma unroll
    for (int first = 0; first < V; first += N) {
      Pack<T, N> pack;
#pragma unroll
      for (int i = 0; i < N; ++i) pack[i] = static_cast<T>(values[first + i]);
      if (column + first < width) *reinterpret_cast<Pack<T, N>*>(row + column + first) = pack;
    }
  };
  constexpr int kWidest = std::min(V, kUnit<T>);
  if (width % kWidest == 0) {
    in_packs.template operator()<kWidest>();
  } else if (kWidest > 4 && width % 4 == 0) {
    in_packs.template operator()<std::min(kWidest, 4)>();
  } else if (width % 2 == 0) {
    in_packs.template operator()<2>();
  } else {
    in_packs.template operator()<1>();
  }
}

}  // namespace pointattn::conv::sparse
