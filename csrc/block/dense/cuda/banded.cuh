// Products whose right factor lies in shared memory. A group of four warps multiplies 64 rows, and
// each warp holds 16 rows of the result as fragments. On Hopper the group takes them together and
// in the background. Elsewhere each warp takes its own at once.
#pragma once

#include "block/dense/cuda/operand.cuh"
#include "primitives/cuda/joined.cuh"
#include "primitives/cuda/ring.cuh"

namespace pointattn::block::dense {

constexpr int kGroupWarps = 4, kGroupRows = kGroupWarps * kFragment, kBand = 64;

template <typename T, int kRows, int kColumns = kBand>
using Banded = Matrix<T, kRows, kColumns, true>;

// What multiply() does, for a type that this GPU's tensor cores lack.
template <typename T>
__device__ __forceinline__ void multiply_by_lanes(Accumulator& c, const Fragment& a,
                                                  const FragmentB& b) {
  const auto pair = [](uint32_t word, int lane) {
    return widen(same_bits<Pack<T, 2>>(__shfl_sync(kAllLanes, word, lane)));
  };
#pragma unroll 1
  for (int q = 0; q < 4; ++q) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int e = i / 2, half = i % 2;
      c[e] = add_dot(c[e], pair(a[2 * half + half_of(e)], 4 * lane_row() + q),
                     pair(b[e / 4 * 2 + half], 4 * (lane_column() + e % 2) + q));
    }
  }
}

// sums += a b^T for the part of b from (row, column) on, or with kSumsOverRows sums += a b.
template <bool kSumsOverRows, typename T, int kCount, int kRows, int kColumns>
__device__ __forceinline__ void add_product(Accumulator (&sums)[kCount], const Fragment& a,
                                            const Banded<T, kRows, kColumns>& b, int row,
                                            int column) {
  if constexpr (kHasWarpgroups<T>) {
    start_product<T, kSumsOverRows>(as_floats(sums)[0], a, describe(b, row, column));
  } else {
#pragma unroll
    for (int f = 0; f < kCount; ++f) {
      const FragmentB part = kSumsOverRows ? b.transposed_fragment_b(row, column + f * kFragment)
                                           : b.fragment_b(row + f * kFragment, column);
      if constexpr (kHasTensorCores<T>) {
        multiply<T>(sums[f], a, part);
      } else {
        multiply_by_lanes<T>(sums[f], a, part);
      }
    }
  }
}

// The same with the group's part of `a` in shared memory too. With kSumsOverRows it is a^T b.
template <bool kSumsOverRows, typename T, int kCount, typename Left, int kRows, int kColumns>
__device__ __forceinline__ void add_product(Accumulator (&sums)[kCount], const Left& a, int a_row,
                                            int a_column, const Banded<T, kRows, kColumns>& b,
                                            int row, int column) {
  if constexpr (kHasWarpgroups<T>) {
    start_product<T, kSumsOverRows>(as_floats(sums)[0], describe(a, a_row, a_column),
                                    describe(b, row, column));
  } else {
    const int own = threadIdx.x / kWarp % kGroupWarps * kFragment;
    const Fragment left = kSumsOverRows ? a.transposed_fragment(a_row, a_column + own)
                                        : a.fragment(a_row + own, a_column);
    add_product<kSumsOverRows>(sums, left, b, row, column);
  }
}

// Comes between writing a factor and the barrier before its product. It waits for the thread's
// loads, so those for later should start after it.
template <typename T>
__device__ __forceinline__ void show_factors() {
  if constexpr (kHasWarpgroups<T>) show_to_warpgroup();
}

// A fragment gives a lane the columns 0, 1, 8 and 9 from its own on. Any order of the channels
// serves a product, so those stand for four consecutive channels, which one instruction moves.
__device__ __forceinline__ int place_of(int channel) {
  return (channel & ~15) + channel % 16 / 4 * 2 + channel % 2 + channel / 2 % 2 * 8;
}

__device__ __forceinline__ int channel_at(int place) {
  return (place & ~15) + place % 8 / 2 * 4 + place % 2 + place / 8 % 2 * 2;
}

__device__ __forceinline__ int lane_channel() {
  return threadIdx.x % 4 * 4;
}

// The element of an Accumulator that holds channel i of the lane's four, in its row r.
__device__ __forceinline__ constexpr int element_of(int r, int i) {
  return 2 * r + i % 2 + i / 2 * 4;
}

__device__ __forceinline__ Pack<float, 4> four_of(const Accumulator& x, int r) {
  return {x[element_of(r, 0)], x[element_of(r, 1)], x[element_of(r, 2)], x[element_of(r, 3)]};
}

// A vector in shared memory, with its channels at their places.
template <int kSize>
struct alignas(16) Line {
  float values[kSize];

  // As both of the lane's rows, in fragment f.
  __device__ __forceinline__ Accumulator rows(int f) const {
    const auto pairs =
        reinterpret_cast<const Pack<float, 2>*>(values + f * kFragment + lane_column());
    const Pack<float, 2> low = pairs[0], high = pairs[4];
    return {{low[0], low[1], low[0], low[1], high[0], high[1], high[0], high[1]}};
  }
};

// A contiguous weight or its transpose, which a thread reads in squares of 4 x 4.
template <typename T, int kLeastUnit>
class Weight {
 public:
  using Square = Pack<float, 4>[4];
  using Fetched = typename Operand<T, kLeastUnit>::template Fetched<4>;

  Operand<T, kLeastUnit> stored;
  uint32_t stored_rows;
  bool is_transposed;

  Weight(const Optional& weight, bool is_transposed)
      : stored(weight), stored_rows(weight ? weight->size(0) : 0), is_transposed(is_transposed) {}

  // What lies outside the weight reads as zeros.
  __device__ __forceinline__ Fetched fetch(int row, int column, bool exists = true) const {
    const uint32_t first = is_transposed ? column : row;
    return stored.template fetch<4>([&](int i) {
      return Place{first + i, is_transposed ? row : column, exists && first + i < stored_rows};
    });
  }

  __device__ __forceinline__ void unpack(const Fetched& fetched, Square& square) const {
    fetched.unpack(square);
    if (!is_transposed) return;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i / 4 < i % 4) std::swap(square[i / 4][i % 4], square[i % 4][i / 4]);
    }
  }

  // The grid asks L2 for all of it, since a block would wait for memory at each of its steps.
  __device__ __forceinline__ void prefetch() const { stored.prefetch_all(stored_rows); }
};

}  // namespace pointattn::block::dense
