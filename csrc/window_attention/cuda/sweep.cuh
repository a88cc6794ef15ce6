// What the kernels of window_attention have in common. Points are taken by their position in
// `order`. Each of three passes gives a block a tile of consecutive positions, its own, and sweeps
// over the others of their windows. So every output has one owner, and results repeat bit for bit.
#pragma once

#include "common/cuda/softmax.cuh"
#include "window_attention/kernels.h"

namespace pointattn {

// Forward, and backward into the queries, own queries. Backward into the keys owns keys and values.
enum class Pass { forward, queries, keys };

// What the tensor cores serve: so many axes, and offsets below kFar.
constexpr int kTensorAxes = 3, kFar = 1 << 26;

struct alignas(16) Member {
  int point;
  int begin, end;  // the positions of its window
};

// Coordinates less those of the window's first member, clamped to kFar.
using Offsets = Pack<int, 4>;

// What backward needs of a query and head.
template <typename A>
struct alignas(16) Summary {
  A highest, normaliser;
  A mean_grad;  // grad . out

  __device__ __forceinline__ A weight(A logit) const {
    return exp_nonpositive(logit - highest) * normaliser;
  }
};

template <typename T>
struct Sweep {
  using A = Acc<T>;

  int points, heads, channels, axes, rows;
  A scale;
  Rows<T> q, k, v, grad;
  Scalars<T> tables[kTables];
  IndexView coords;

  // By position.
  const Member* members;
  const Offsets* offsets;
  const Offsets* lowest;  // of a window's offsets, at its first position
  Summary<A>* summaries;  // by head first

  // For the tensor cores, which set `declined` to leave the call to the general kernel. It is null
  // where they do not run.
  const uint4* table_blocks;
  const float* bias_rows;
  int* declined;

  // out and rest; or the gradient of q; or those of k and v.
  T *first, *second;
  Stats<A>* stats;

  // Blocks are numbered by part, then head. Part p takes every parts-th tile, and overwrites its
  // own copy of each table gradient that is not null, at sums[t] + p * sums_per_part.
  int parts;
  A* sums[kTables];
  int64_t sums_per_part;

  __host__ __device__ int slots() const { return axes * rows; }

  __host__ __device__ bool has_vector_tables() const {
    return tables[kTableQ] || tables[kTableK] || tables[kTableV];
  }

  __device__ __forceinline__ int64_t row_of(int64_t point_or_slot, int head) const {
    return point_or_slot * heads + head;
  }
};

// What rounding to T takes from `x`.
template <typename T, int V>
__device__ __forceinline__ Pack<float, V> rest_of(const Pack<float, V>& x) {
  return x + widen(convert<T>(x)) * -1.f;
}

// Adds to sums that only this thread touches, and that its first tile overwrites.
template <typename A, int V>
__device__ __forceinline__ void add_to_own(A* sums, const Pack<A, V>& terms, bool is_first) {
  if (is_first) {
    *reinterpret_cast<Pack<A, V>*>(sums) = terms;
  } else {
    atomic_add(sums, terms);  // which need not be waited for
  }
}

// Runs a pass, and overwrites those of the table gradients in `grads` that belong to it.
template <Pass pass, typename T>
void run_pass(const Launcher& launch, const Tensor& like, Sweep<T> sweep, const Operands& grads);

}  // namespace pointattn
