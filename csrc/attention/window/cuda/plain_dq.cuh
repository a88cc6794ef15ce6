// How a keys' pass of the plain kernel also finds dq. Each warp has a share of the sum over the
// keys. The shares meet in shared memory, and then go to global sums by atomics.
#pragma once

#include "attention/window/cuda/plain_chunks.cuh"

namespace pointattn::attention::window {

// The sums of dq, by head and position. A unit holds a lane's four elements of a fragment's row.
struct DqSums {
  Pack<float, 4>* data = nullptr;
  int units = 0, count = 0;  // of a row, and rows of a head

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

  Pack<float, 4> of[kWarps][2][kDepth * kChunk * 2];  // each lane's halves of each fragment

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
    for (int h = 0; h < 2; ++h) {
      of[threadIdx.x / kWarp][h][(d * kChunk + row) * 2 + threadIdx.x % kWarp] = {
          dq[4 * h], dq[4 * h + 1], dq[4 * h + 2], dq[4 * h + 3]};
    }
  }

  // kThreads threads add the first chunk of these queries.
  template <int kThreads>
  __device__ __forceinline__ void add_to(const DqSums& sums, int head, Span queries) const {
    static_assert(kDepth * kChunk * 2 % kThreads == 0);
#pragma unroll
    for (int turn = 0; turn < kDepth * kChunk * 2; turn += kThreads) {
      const unsigned i = turn + threadIdx.x % kThreads, unit = i / (2 * kChunk) * 4 + i % 4;
      const unsigned first = queries.begin + i / kWarp * kFragment % kChunk + lane_row();
      if (first >= queries.end || unit >= sums.units) continue;
      Pack<float, 4> low = of[0][0][i], high = of[0][1][i];
#pragma unroll
      for (int w = 1; w < kWarps; ++w) low = low + of[w][0][i], high = high + of[w][1][i];
      Pack<float, 4>* const row = sums.data + add_product(first, head, sums.count) * sums.units;
      atomic_add(row[unit].values, Pack<float, 4>{low[0], low[1], high[0], high[1]});
      if (first + 8 >= queries.end) continue;
      atomic_add(row[8 * sums.units + unit].values,
                 Pack<float, 4>{low[2], low[3], high[2], high[3]});
    }
  }
};

}  // namespace pointattn::attention::window
