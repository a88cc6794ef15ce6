// 64 consecutive positions of one head in shared memory, as queries or as keys. A warp loads 16.
#pragma once

#include "window_attention/cuda/blocks.cuh"
#include "window_attention/cuda/sweep.cuh"

namespace pointattn {

constexpr int kSweepThreads = 128, kTile = kSweepThreads / kWarp * kBlock;

// The first of this warp's rows in a tile.
__device__ __forceinline__ int warp_row() {
  return threadIdx.x / kWarp * kBlock;
}

// Coordinate is what a way of reading the tables keeps of an offset.
template <typename T, int kChannels, typename Coordinate>
struct Side {
  Matrix<T, kTile, kChannels> x, y;  // q and grad, or k and v
  alignas(16) Coordinate coords[kTensorAxes][kTile];
  Summary<float> summaries[kTile];
  Member members[kTile];
};

// Half a row on its way from global memory. A position from `end` on comes as zeros.
template <typename T, int kChannels, Pass pass, bool kIsOwn>
struct Fetch {
  static constexpr bool kIsQuery = (pass == Pass::keys) != kIsOwn;
  static constexpr bool kHasY = !kIsQuery || pass != Pass::forward;
  static constexpr int kPacks = kChannels / kChannelPack / 2;

  Member member;
  Offsets offsets, lowest;
  Summary<float> summary;
  uint2 x[kPacks], y[kPacks];

  __device__ __forceinline__ static int row() { return threadIdx.x / 2; }
  __device__ __forceinline__ static int column(int p) {
    return (2 * p + threadIdx.x % 2) * kChannelPack;
  }

  // The first of two dependent loads, which a caller starts early.
  __device__ __forceinline__ static Member locate(const Sweep<T>& s, unsigned first, unsigned end) {
    return first + row() < end ? s.members[first + row()] : Member{0, 0, 0};
  }

  __device__ __forceinline__ Fetch(const Sweep<T>& s, int head, unsigned first, Member located)
      : member(located), offsets{}, lowest{}, summary{} {
    const bool is_present = member.end > 0;
    const Rows<T> xs = kIsQuery ? s.q : s.k, ys = kIsQuery ? s.grad : s.v;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const auto read = [&](Rows<T> rows) {
        const T* const source = rows[member.point] + head * s.channels + column(p);
        return is_present && column(p) < s.channels ? __ldg(reinterpret_cast<const uint2*>(source))
                                                    : uint2{};
      };
      x[p] = read(xs);
      if (kHasY) y[p] = read(ys);
    }
    if (!is_present) return;
    if (s.axes > 0) offsets = s.offsets[first + row()];
    if (s.has_vector_tables()) lowest = s.lowest[member.begin];
    if (kIsQuery && kHasY) summary = s.summaries[int64_t{head} * s.points + first + row()];
  }

  // The warp may read its rows afterwards.
  template <typename Terms, typename Coordinate>
  __device__ __forceinline__ void deliver(const Terms& terms,
                                          Side<T, kChannels, Coordinate>& side) const {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      *reinterpret_cast<uint2*>(side.x[row()] + column(p)) = x[p];
      if (kHasY) *reinterpret_cast<uint2*>(side.y[row()] + column(p)) = y[p];
    }
    if (threadIdx.x % 2 == 0) {
#pragma unroll
      for (int a = 0; a < kTensorAxes; ++a) {
        side.coords[a][row()] = terms.coordinate(a, offsets[a] - lowest[a], kIsQuery);
      }
      if (kIsOwn) side.members[row()] = member;
      if (kIsQuery && kHasY) side.summaries[row()] = summary;
    }
    __syncwarp();
  }
};

}  // namespace pointattn
