// Columns that stand for the values of a point's coordinates, all axes side by side: their one-hot
// operands, and the ways from a table's lines to them and back.
#pragma once

#include "window_attention/cuda/blocks.cuh"

namespace pointattn {

// Half of `words`, from their `shift`-th element of two bytes on. The shift is N at most.
template <int N>
__device__ __forceinline__ Pack<uint32_t, 4> shifted(const uint32_t (&words)[N], int shift) {
  const int even = min(shift, N - 1) & 6;
  uint32_t coarse[N / 2 + 2], fine[N / 2 + 1];
  Pack<uint32_t, 4> result = {};
#pragma unroll
  for (int w = 0; w < N / 2 + 2; ++w) {
    coarse[w] = even & 4 && w + 2 < N ? words[(w + 2) % N] : words[w];
  }
#pragma unroll
  for (int w = 0; w < N / 2 + 1; ++w) fine[w] = even & 2 ? coarse[w + 1] : coarse[w];
#pragma unroll
  for (int w = 0; w < N / 2; ++w) {
    result[w] = __funnelshift_rc(fine[w], fine[w + 1], 16 * (shift - even));
  }
  return result;
}

template <typename Shape>
class Values {
  static constexpr int kOfAxis = Shape::kRows / 2;
  static constexpr uint32_t kBoth = 0x10001;

 public:
  static constexpr int kOctets = Shape::kAxes * kOfAxis / 8, kBlocks = (kOctets + 1) / 2;

  // A coordinate is kept as the float16 with the bits kZero + value, and as 0 on an absent axis.
  static constexpr uint32_t kZero = 0x4000;

  // Files a row's products, of which `lines` has every fourth, and returns the lane's share. The
  // value 0 lies at `first_line`. An octet of products has the order 0 4 1 5 2 6 3 7.
  __device__ __forceinline__ static Pack<uint32_t, 4> file(const uint32_t (&lines)[kOfAxis / 4],
                                                           int axis, int first_line, void* row) {
    const int apart = first_line - threadIdx.x % 4;
    const Pack<uint32_t, 4> values = shifted(lines, (apart + 3) >> 2);
    uint32_t* const target = static_cast<uint32_t*>(row) + axis * kOfAxis / 2 + (-apart & 3);
#pragma unroll
    for (int w = 0; w < kOfAxis / 8; ++w) target[4 * w] = values[w];
    return values;
  }

  // Block b of the one-hot coordinates of the rows from `first` on, in the order of the products.
  template <typename Side>
  __device__ __forceinline__ static Block hot_block(const Side& side, int first, int b) {
    Block hot = {};
#pragma unroll
    for (int w = 0; w < 4 && 2 * b + w / 2 < kOctets; ++w) {
      const int column = b * kBlock + w / 2 * 8;
      const __half own =
          __ushort_as_half(side.coords[column / kOfAxis][first + w % 2 * 8 + quad()]);
      hot[w] = equal(same_bits<uint32_t>(__half2half2(own)),
                     (kZero + column % kOfAxis + threadIdx.x % 4) * kBoth + (4 << 16));
    }
    return hot;
  }

  template <typename Side>
  __device__ __forceinline__ static Factor hot_factor(const Side& side, int first, int b) {
    const Block hot = hot_block(side, first, b);
    return {{hot[0], hot[2], hot[1], hot[3]}};
  }

  // Its transpose, with the values in ascending order: a product with it is a histogram.
  template <typename Side>
  __device__ __forceinline__ static Factor hot_columns(const Side& side, int first, int b) {
    Factor hot = {};
#pragma unroll
    for (int w = 0; w < 4 && 2 * b + w / 2 < kOctets; ++w) {
      const int column = b * kBlock + w / 2 * 8;
      const uint16_t* const two = side.coords[column / kOfAxis] + first + w % 2 * 8 + pair();
      hot[w] = equal(*reinterpret_cast<const uint32_t*>(two),
                     (kZero + column % kOfAxis + quad()) * kBoth);
    }
    return hot;
  }

  // Writes an axis of the lane's r-th histogram, with the value 0 at `line`.
  template <typename T>
  __device__ __forceinline__ static void lay_out(const Sums (&histogram)[kBlocks], int r, int axis,
                                                 T* line) {
    uint16_t* const target = reinterpret_cast<uint16_t*>(line) + pair();
#pragma unroll
    for (int value = 0; value < kOfAxis; value += 8) {
      const int octet = (axis * kOfAxis + value) / 8;
      const float* const bins = histogram[octet / 2].values + octet % 2 * 4 + 2 * r;
      const uint32_t word = rounded<T>(bins[0], bins[1]);
      target[value] = word;
      target[value + 1] = word >> 16;
    }
  }

 private:
  __device__ __forceinline__ static uint32_t equal(uint32_t a, uint32_t b) {
    return same_bits<uint32_t>(__heq2(same_bits<__half2>(a), same_bits<__half2>(b)));
  }
};

}  // namespace pointattn
