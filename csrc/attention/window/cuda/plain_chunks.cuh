// How the plain kernel holds its operands: as fragments, and as chunks of rows in shared memory.
//
// float32 is split into three parts of bfloat16, whose six largest products are as exact.
#pragma once

#include "attention/window/cuda/sweep.cuh"
#include "primitives/cuda/copies.cuh"
#include "primitives/cuda/fragments.cuh"
#include "primitives/cuda/warpgroup.cuh"

namespace pointattn::attention::window {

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

// Rows of one head of a tensor. The channels that it lacks must have been cleared.
template <typename T, int kRows, int kChannels>
struct Chunk {
  static constexpr bool kEndsInHalf = kChannels % kFragment > 0;  // of a fragment
  static constexpr bool kIsSwizzled = kChannels >= (kParts<T> == 1 ? 64 : 256);
  using Part = Matrix<PartType<T>, kRows, std::bit_ceil<unsigned>(kChannels), kIsSwizzled>;

  Part parts[kParts<T>];

  // The factor that begins here, for Hopper's products.
  __device__ __forceinline__ uint64_t describe(int row, int channel) const {
    const uint64_t start = Swizzled<8>::describe(reinterpret_cast<const uint4*>(parts), kRows * 8);
    return start >> 32 << 32 | uint32_t(start) + row * 8 + Part::place(0, channel) / 8;
  }

  // Its rows are the columns of the product, or with kSumsOverRows its channels are.
  template <bool kSumsOverRows>
  __device__ __forceinline__ Parts<T, FragmentB> factor(int row, int channel) const {
    Parts<T, FragmentB> b;
#pragma unroll
    for (int i = 0; i < kParts<T>; ++i) {
      b.of[i] = kSumsOverRows ? parts[i].transposed_fragment_b(row, channel)
                              : parts[i].fragment_b(row, channel);
    }
    return b;
  }

  // Starts to copy V channels, `offset` elements into the chunk.
  template <int V>
  __device__ __forceinline__ void copy(int offset, const T* source) {
    if constexpr (kParts<T> == 1) {
      start_copy<V * sizeof(T)>(parts[0].elements + offset, source);
    } else {
      const auto pairs = same_bits<Pack<Pack<T, 2>, V / 2>>(load<V>(source));
      Parts<T, Pack<uint32_t, V / 2>> split;
#pragma unroll
      for (int w = 0; w < V / 2; ++w) split.set(w, pairs[w]);
#pragma unroll
      for (int i = 0; i < kParts<T>; ++i) {
        *reinterpret_cast<Pack<uint32_t, V / 2>*>(parts[i].elements + offset) = split.of[i];
      }
    }
  }
};

// The block starts to gather a head of these points. A few lanes share a row, V channels at a time.
template <int V, int kThreads, typename T, int kRows, int kChannels>
__device__ __forceinline__ void gather_chunk(Chunk<T, kRows, kChannels>& chunk, Rows<T> rows,
                                             const int (&points)[kRows], int head, int channels) {
  constexpr int kLanes = std::min(std::bit_ceil<unsigned>(kChannels) / kLoadWidth<T>, 8u),
                kRowsAtOnce = kThreads / kLanes;
  using Part = typename Chunk<T, kRows, kChannels>::Part;
  const int row = threadIdx.x / kLanes, channel = threadIdx.x % kLanes * V;
  const auto start = reinterpret_cast<uint64_t>(rows.data + uint32_t(head * channels + channel));
  int own[ceil_div(kRows, kRowsAtOnce)];
#pragma unroll
  for (int r = 0; r < kRows; r += kRowsAtOnce) own[r / kRowsAtOnce] = points[(r + row) % kRows];
#pragma unroll
  for (int r = 0; r < kRows; r += kRowsAtOnce) {
    if (kRows % kRowsAtOnce && r + row >= kRows) continue;
    const uint64_t source = add_product(start, own[r / kRowsAtOnce], rows.stride * sizeof(T));
#pragma unroll
    for (int c = 0; c < kChannels; c += kLanes * V) {
      const int target = Part::place(row, channel + c % 64) + Part::place(r, c - c % 64);
      if (c < channels - channel)
        chunk.template copy<V>(target, reinterpret_cast<const T*>(source) + c);
    }
  }
}

}  // namespace pointattn::attention::window
