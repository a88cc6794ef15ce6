// How the plain kernel gathers chunks of rows into shared memory, and multiplies by them.
#pragma once

#include "attention/window/cuda/sweep.cuh"
#include "primitives/cuda/copies.cuh"
#include "primitives/cuda/parts.cuh"

namespace pointattn::attention::window {

// Rows of one head of a tensor. The channels that it lacks must have been cleared.
template <typename T, int kRows, int kChannels>
struct Chunk {
  static constexpr bool kEndsInHalf = kChannels % kFragment > 0;  // of a fragment
  static constexpr bool kIsSwizzled = kChannels >= (kParts<T> == 1 ? 64 : 256);
  using Part = Matrix<PartType<T>, kRows, std::bit_ceil<unsigned>(kChannels), kIsSwizzled>;

  Part parts[kParts<T>];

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

// kThreads threads gather a chunk. A few lanes share a row, and take it in turns with others.
template <typename T, int kRows, int kChannels, int kThreads>
struct Gatherer {
  static constexpr int kLanes = std::min(std::bit_ceil<unsigned>(kChannels) / kLoadWidth<T>, 8u);
  static constexpr int kTeams = std::min(kThreads / kLanes, kRows), kTurns = kRows / kTeams;
  using Others = Chunk<T, kRows, kChannels>;
  using List = Pack<int, kTurns>[kTeams];  // of the rows' points

  static_assert(kRows <= kThreads);

  // The first threads each list a row.
  __device__ __forceinline__ static int& entry(List& list) {
    return list[threadIdx.x % kTeams][threadIdx.x % kThreads / kTeams];
  }

  // Starts to copy a head of two tensors, V channels at a time.
  template <int V>
  __device__ __forceinline__ static void gather(Others (&chunks)[2], const Rows<T> (&rows)[2],
                                                const List& list, int head, int channels) {
    const unsigned team = threadIdx.x % kThreads / kLanes, channel = threadIdx.x % kLanes * V;
    if (team >= kTeams) return;
    const Pack<int, kTurns> points = list[team];
#pragma unroll
    for (int t = 0; t < 2; ++t) {
#pragma unroll
      for (int c = 0; c < kChannels; c += kLanes * V) {
        if (c + channel >= channels) break;
        const int target = Others::Part::place(team, channel + c % 64);
#pragma unroll
        for (int i = 0; i < kTurns; ++i) {
          chunks[t].template copy<V>(target + Others::Part::place(i * kTeams, c - c % 64),
                                     row_at(rows[t], points[i], head * channels + channel) + c);
        }
      }
    }
  }
};

// sums[f][n] += own[f] . the n-th fragment of others from `row` on
template <bool kJoins, typename T, int kFragments, int kCount, int kDepth, typename Others>
__device__ __forceinline__ void dot_others(Accumulator (&sums)[kFragments][kCount],
                                           const Parts<T> (&own)[kFragments][kDepth],
                                           const Others& others, int row) {
  if constexpr (kJoins) {
#pragma unroll
    for (int i = 0; i < kDepth * kFragments; ++i) {
      const int d = i / kFragments, f = i % kFragments;
      start_product<T, false>(as_floats(sums[f])[0], own[f][d].of[0],
                              describe(others.parts[0], row, d * kFragment));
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
      start_product<T, true>(as_floats(totals[f])[0], terms[f].of[0],
                             describe(others.parts[0], row, first_channel));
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
