#pragma once

#include "core/runtime.h"
#include "core/tensor.h"

namespace pointattn::segment::pool {

enum class Reduction { sum, mean, max, min };

POINTATTN_HOST_DEVICE bool is_extreme(Reduction reduction) {
  return reduction == Reduction::max || reduction == Reduction::min;
}

struct IntegerRange {
  int64_t lowest, highest;
};

// A long row is reduced this many edges at a time, which keeps its sum accurate.
constexpr int kPoolPiece = 256;

// The inverse-distance weight of a neighbour, before it is divided by the sum over its row.
template <typename A>
POINTATTN_HOST_DEVICE A closeness(int64_t key, A distance) {
  return key < 0 ? 0 : 1 / (distance + A(1e-8));
}

// `x` has contiguous rows, and each kernel overwrites its outputs. Index -1 contributes nothing.
template <Target>
struct Kernels {
  // out[e] = x[index[e]]
  static void group(const Tensor& x, const IndexView& index, const Tensor& out);

  // out[index[e]] += grad[e], in the accumulation type
  static void group_backward(const Tensor& grad, const IndexView& index, const Tensor& out);

  // Reduces x[index[ptr[i]:ptr[i + 1]]] into out[i]. For an extreme, `trace` gets the row of x that
  // each element came from, or the number of those rows; else it gets each row's count of terms.
  static void pool(const Tensor& x, const IndexView& ptr, const IndexView& index,
                   Reduction reduction, const Tensor& out, const Tensor& trace);

  // group and pool for a contiguous x of int32 or int64. Every pooled result must lie in `range`:
  // CUDA asserts that, and the CPU returns whether it holds.
  static void group_integers(const Tensor& x, const IndexView& index, const Tensor& out);
  static bool pool_integers(const Tensor& x, const IndexView& ptr, const IndexView& index,
                            Reduction reduction, IntegerRange range, const Tensor& out);

  // out[i] = sum over s of weight[i, s] * x[index[i, s]], where `weight` gets the normalised
  // closeness. It and `distance` are in the accumulation type.
  static void interpolate(const Tensor& x, const IndexView& index, const Tensor& distance,
                          const Tensor& out, const Tensor& weight);
};

}  // namespace pointattn::segment::pool
