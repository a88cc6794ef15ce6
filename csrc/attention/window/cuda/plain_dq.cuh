// How a keys' pass of the plain kernel also finds dq. Each warp has a share of the sum over the
// keys. The shares meet in shared memory, and then go to global sums by atomics.
#pragma once

#include "attention/window/cuda/plain_chunks.cuh"

namespace pointattn::attention::window {

// The sums of dq, by head and position. A unit holds a lane's four elements of a fragment's row.
struct DqSums {
  Pack<float, 4>* data = nullptr;
  int units = 0;  // of a row

  static int units_for(int channels) {
    return channels / kFragment * 4 + std::min(channels % kFragment / 2, 4);
  }

  // Of the unit's first two elements. The others are 8 channels further on.
  __device__ static int channel_of(int unit) { return unit / 4 * kFragment + unit % 4 * 2; }
};

// The shares of a block's warps, for a chunk of queries.
template <int kWarps, int kChunk, int kChannels>
struct DqShares {
  static constexpr int kDepth = ceil_div(kChannels, kFragment);

  Pack<float, 4> of[kWarps][kDepth * kChunk * 4];

  // For the fragment of queries at `row`. `keys` are the warp's own, transposed.
  template <typename T, int kFragments>
  __device__ __forceinline__ void find(int row, const Parts<T> (&dlogits)[kFragments],
                                       const FragmentB (&keys)[kFragments][kDepth]) {
    Accumulator dq[kDepth];
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const Fragment& x = dlogits[f].of[0];
      const Fragment by_query{transposed(x[0]), transposed(x[2]), transposed(x[1]),
                              transposed(x[3])};
#pragma unroll
      for (int i = 0; i < kChannels / 8; ++i)
        multiply_half<T>(dq[i / 2], by_query, keys[f][i / 2], i % 2);
    }
#pragma unroll
    for (int d = 0; d < kDepth; ++d) set(row, d, dq[d]);
  }

  __device__ __forceinline__ void set(int row, int d, const Accumulator& dq) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      of[threadIdx.x / kWarp][(d * kChunk + row + 8 * r) * 4 + threadIdx.x % kWarp] = {
          dq[2 * r], dq[2 * r + 1], dq[2 * r + 4], dq[2 * r + 5]};
    }
  }

  // The whole block adds the queries from position `first` to below `end`, of `count` in a head.
  __device__ __forceinline__ void add_to(const DqSums& sums, int head, int count, unsigned first,
                                         unsigned end) const {
    static_assert(kDepth * kChunk * 4 % (kWarps * kWarp) == 0);
#pragma unroll
    for (int turn = 0; turn < kDepth * kChunk * 4; turn += kWarps * kWarp) {
      const unsigned i = turn + threadIdx.x, position = first + i / 4 % kChunk;
      const int unit = i / (4 * kChunk) * 4 + i % 4;
      if (position >= end || unit >= sums.units) continue;
      Pack<float, 4> sum = of[0][i];
#pragma unroll
      for (int w = 1; w < kWarps; ++w) sum = sum + of[w][i];
      atomic_add(sums.data[add_product(position, head, count) * sums.units + unit].values, sum);
    }
  }
};

}  // namespace pointattn::attention::window
