// Fragments: matrices of 16 x 16 in the registers of a warp, as the tensor cores of sm_80 hold
// them. A lane has the rows `lane_row` and `lane_row` + 8. In each it has the columns 0, 1, 8 and
// 9, counted from `lane_column`.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "primitives/cuda/mma.cuh"

namespace pointattn {

constexpr int kFragment = 16;

// The left factor, A, of a product, in a half type. Word w holds two neighbours in row half w % 2
// and column half w / 2.
using Fragment = Pack<uint32_t, 4>;

// The right factor, B, of a product. Its word w lies in row half w / 2 and column half w % 2.
struct FragmentB : Fragment {};

// The result, in float, with word w as the elements 2 w and 2 w + 1.
struct Accumulator {
  float values[8] = {};

  __device__ __forceinline__ float& operator[](int e) { return values[e]; }
  __device__ __forceinline__ float operator[](int e) const { return values[e]; }

  // Multiplies each of the lane's rows by its own factor.
  __device__ __forceinline__ void scale(float upper, float lower) {
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] *= e / 2 % 2 ? lower : upper;
  }

  // Adds each of the lane's rows of `x`, times its own factor.
  __device__ __forceinline__ void add(const Accumulator& x, float upper, float lower) {
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] += x[e] * (e / 2 % 2 ? lower : upper);
  }
};

__device__ __forceinline__ int lane_row() {
  return threadIdx.x % kWarp / 4;
}

__device__ __forceinline__ int lane_column() {
  return threadIdx.x % 4 * 2;
}

// Of element e of Accumulator: which of the lane's two rows, the row, and the column.
__device__ __forceinline__ constexpr int half_of(int e) {
  return e / 2 % 2;
}

__device__ __forceinline__ int row_of(int e) {
  return lane_row() + 8 * half_of(e);
}

__device__ __forceinline__ int column_of(int e) {
  return lane_column() + e % 2 + e / 4 * 8;
}

template <typename T>
__device__ __forceinline__ uint32_t rounded(float low, float high) {
  if constexpr (std::is_same_v<T, Half>) {
    return same_bits<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return same_bits<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <typename T>
__device__ __forceinline__ Fragment rounded(const Accumulator& x) {
  return {rounded<T>(x[0], x[1]), rounded<T>(x[2], x[3]), rounded<T>(x[4], x[5]),
          rounded<T>(x[6], x[7])};
}

// For float it changes nothing.
template <typename T>
__device__ __forceinline__ Pack<T, 2> rounded_pair(const Pack<float, 2>& x) {
  if constexpr (sizeof(T) == 2) {
    return same_bits<Pack<T, 2>>(rounded<T>(x[0], x[1]));
  } else {
    return x;
  }
}

// The warp stores the first `count` columns, an even number, of rows of a fragment. `own` are the
// lane's elements of its row. If four can be stored at once, neighbouring lanes swap two, so that
// whole sectors reach L2.
template <typename T>
__device__ __forceinline__ void store_row(T* row, const Pack<float, 4>& own, int count,
                                          bool has_fours) {
  using Two = std::conditional_t<sizeof(T) == 2, uint32_t, uint64_t>;
  using Four = Word<4 * sizeof(T)>;
  const Two low = same_bits<Two>(rounded_pair<T>({own[0], own[1]}));
  const Two high = same_bits<Two>(rounded_pair<T>({own[2], own[3]}));
  if (has_fours) {
    const bool is_odd = threadIdx.x % 2;
    const Two got = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
    const Pack<Two, 2> four{is_odd ? got : low, is_odd ? high : got};
    const int column = lane_column() + 6 * is_odd;
    if (column < count) *reinterpret_cast<Four*>(row + column) = same_bits<Four>(four);
  } else {
    if (lane_column() < count) *reinterpret_cast<Two*>(row + lane_column()) = low;
    if (lane_column() + 8 < count) *reinterpret_cast<Two*>(row + lane_column() + 8) = high;
  }
}

// Transposes the 8 x 8 quarter of which each lane holds one word.
__device__ __forceinline__ uint32_t transposed(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

template <typename T>
__device__ __forceinline__ FragmentB ones() {
  const uint32_t word = std::is_same_v<T, Half> ? 0x3c003c00 : 0x3f803f80;
  return {{word, word, word, word}};
}

// The first 8 columns of c += a b^T, or with `half` = 1 the last 8.
template <typename T>
__device__ __forceinline__ void multiply_half(Accumulator& c, const Fragment& a, const FragmentB& b,
                                              int half) {
  mma<T>(c.values + 4 * half, a, b[2 * half], b[2 * half + 1]);
}

// c += a b^T
template <typename T>
__device__ __forceinline__ void multiply(Accumulator& c, const Fragment& a, const FragmentB& b) {
  multiply_half<T>(c, a, b, 0);
  multiply_half<T>(c, a, b, 1);
}

// Reads four 8 x 8 quarters from shared memory. Lane 8 w + r gives the address of row r of word w.
template <bool kTransposes>
__device__ __forceinline__ Fragment read_quarters(uint32_t address) {
  Fragment x;
#define POINTATTN_READ(option)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                             \
               : "r"(address)                                                               \
               : "memory")
  if constexpr (kTransposes) {
    POINTATTN_READ(".trans");
  } else {
    POINTATTN_READ("");
  }
#undef POINTATTN_READ
  return x;
}

// Rows in shared memory. Their padding keeps those of a fragment in different banks. With
// kIsSwizzled, each 64 columns instead form a band in the layout Swizzled<8> of warpgroup.cuh.
template <typename T, int kRows, int kColumns, bool kIsSwizzled = false>
struct alignas(kIsSwizzled ? 1024 : 16) Matrix {
  static constexpr int kBand = 64, kPitch = kIsSwizzled ? kBand : kColumns + 8;

  T elements[kRows * (kIsSwizzled ? kColumns : kPitch)];

  __device__ __forceinline__ static unsigned place(unsigned row, unsigned column) {
    if (!kIsSwizzled) return row * kPitch + column;
    return (column / kBand * kRows + row) * kBand + (column % kBand ^ row % 8 * 8);
  }

  __device__ __forceinline__ T* operator[](int row)
    requires(!kIsSwizzled)
  {
    return elements + row * kPitch;
  }

  __device__ __forceinline__ Fragment fragment(int row, int column) const {
    return read<false, false>(row, column);
  }

  __device__ __forceinline__ Fragment transposed_fragment(int row, int column) const {
    return read<true, true>(row, column);
  }

  __device__ __forceinline__ FragmentB fragment_b(int row, int column) const {
    return {read<false, true>(row, column)};
  }

  __device__ __forceinline__ FragmentB transposed_fragment_b(int row, int column) const {
    return {read<true, false>(row, column)};
  }

 private:
  // Reads four quarters, down and then across or the other way round, and perhaps transposes each.
  // If it is swizzled, `row` is a multiple of 8.
  template <bool kTransposes, bool kGoesAcross>
  __device__ __forceinline__ Fragment read(int row, int column) const {
    const int lane = threadIdx.x % kWarp;
    const int down = kGoesAcross ? lane / 16 * 8 + lane % 8 : lane % 16;
    column += kGoesAcross ? lane & 8 : lane / 16 * 8;
    const uint32_t address = static_cast<uint32_t>(__cvta_generic_to_shared(elements)) +
                             (row * kPitch + place(down, column)) * sizeof(T);
    return read_quarters<kTransposes>(address);
  }
};

}  // namespace pointattn
