// Columns that stand for the values of a point's coordinates. Each axis has kValues of them, and
// the axes lie side by side. A point's one-hot form has a 1 in the column of its value on each
// axis. It is never stored: one comparison writes two of its elements straight into a fragment.
//
// A table is ordered by line instead, and the line of a value depends on the point that looks. So
// going from one order to the other shifts each row by its own amount.
#pragma once

#include "primitives/cuda/fragments.cuh"

namespace pointattn::attention::window {

// Takes `words` as 2 N elements of two bytes, and moves the N from the `shift`-th on to the front.
// The shift, of N at most, differs by lane, so it is made of selects, and last of one by up to 2.
template <int N>
__device__ __forceinline__ void shift_down(uint32_t (&words)[N], int shift) {
  const int even = min(shift, N - 1) & (N > 8 ? 14 : 6);
#pragma unroll
  for (int i = N > 8 ? 0 : N; i < 3 * N; ++i) {
    const int by = 4 >> i / N, w = i % N;
    if (w + by < N) words[w] = even & 2 * by ? words[w + by] : words[w];
  }
#pragma unroll
  for (int w = 0; w < N / 2; ++w)
    words[w] = __funnelshift_rc(words[w], words[w + 1], 16 * (shift - even));
}

template <typename Traits>
class OneHot {
  static constexpr int kOfAxis = Traits::kValues;  // columns
  static constexpr uint32_t kBoth = 0x10001;       // puts a number into both halves of a word

 public:
  // The columns in eights, which is what one tensor-core instruction takes, and in sixteens.
  static constexpr int kHalfFragments = Traits::kAxes * kOfAxis / 8,
                       kFragments = (kHalfFragments + 1) / 2;

  // A coordinate is kept as the float16 with the bits kZero + value, and as 0 on an absent axis.
  static constexpr uint32_t kZero = 0x4000;

  // Stores a row's products by value. Four lanes hold the row, each
  // with every fourth line, and the value 0 lies at `first_line`. A shift by a multiple of four
  // lines stays within a lane; the remainder only changes which lane's place it stores to. So eight
  // columns hold their values in the order 0 4 1 5 2 6 3 7. Infinite terms of logits become NaN,
  // since an overflow to -inf would pass for a mask.
  template <bool kAreOfLogits>
  __device__ __forceinline__ static void store_by_value(uint32_t (&lines)[kOfAxis / 4], int axis,
                                                        int first_line, void* row) {
    const int apart = first_line - threadIdx.x % 4;
    shift_down(lines, (apart + 3) >> 2);
    uint32_t* const target = static_cast<uint32_t*>(row) + axis * kOfAxis / 2 + (-apart & 3);
#pragma unroll
    for (int w = 0; w < kOfAxis / 8; ++w) {
      const __half2 two = same_bits<__half2>(lines[w]);
      target[4 * w] = kAreOfLogits ? same_bits<uint32_t>(__hfma2(two, __half2{}, two)) : lines[w];
    }
  }

  // Fragment b of the one-hot coordinates of the rows from `first` on, in the order of the
  // products.
  template <typename Side>
  __device__ __forceinline__ static Fragment hot_fragment(const Side& side, int first, int b) {
    Fragment hot = {};
#pragma unroll
    for (int w = 0; w < 4 && 2 * b + w / 2 < kHalfFragments; ++w) {
      const int column = b * kFragment + w / 2 * 8;
      const __half own =
          __ushort_as_half(side.coords[column / kOfAxis][first + w % 2 * 8 + lane_row()]);
      hot[w] = equal(same_bits<uint32_t>(__half2half2(own)),
                     (kZero + column % kOfAxis + threadIdx.x % 4) * kBoth + (4 << 16));
    }
    return hot;
  }

  template <typename Side>
  __device__ __forceinline__ static FragmentB hot_fragment_b(const Side& side, int first, int b) {
    const Fragment hot = hot_fragment(side, first, b);
    return {{hot[0], hot[2], hot[1], hot[3]}};
  }

  // Its transpose, with the values in ascending order: a product with it is a histogram.
  template <typename Side>
  __device__ __forceinline__ static FragmentB hot_columns(const Side& side, int first, int b) {
    FragmentB hot = {};
#pragma unroll
    for (int w = 0; w < 4 && 2 * b + w / 2 < kHalfFragments; ++w) {
      const int column = b * kFragment + w / 2 * 8;
      const uint16_t* const two = side.coords[column / kOfAxis] + first + w % 2 * 8 + lane_column();
      hot[w] = equal(*reinterpret_cast<const uint32_t*>(two),
                     (kZero + column % kOfAxis + lane_row()) * kBoth);
    }
    return hot;
  }

  // Writes an axis of the lane's r-th histogram, with the value 0 at `line`.
  template <typename T>
  __device__ __forceinline__ static void store_by_line(const Accumulator (&histogram)[kFragments],
                                                       int r, int axis, T* line) {
    uint16_t* const target = reinterpret_cast<uint16_t*>(line) + lane_column();
#pragma unroll
    for (int value = 0; value < kOfAxis; value += 8) {
      const int half = (axis * kOfAxis + value) / 8;
      const float* const bins = histogram[half / 2].values + half % 2 * 4 + 2 * r;
      const uint32_t word = rounded<T>(bins[0], bins[1]);
      target[value] = word;
      target[value + 1] = word >> 16;
    }
  }

 private:
  // Each half becomes float16's 1 where the two are equal, and else 0.
  __device__ __forceinline__ static uint32_t equal(uint32_t a, uint32_t b) {
    return same_bits<uint32_t>(__heq2(same_bits<__half2>(a), same_bits<__half2>(b)));
  }
};

}  // namespace pointattn::attention::window
