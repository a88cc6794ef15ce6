#pragma once

#include <torch/csrc/stable/ops.h>

#include "core/runtime.h"
#include "core/tensor.h"

namespace pointattn::segment::edge {

// Staging a tile's table rows in shared memory sets this limit.
constexpr int64_t kMaxAxes = 64;

// The longest table whose gradient is summed in private copies.
constexpr int64_t kMaxPrivateRows = 255;

// A vector (H, D) per edge: the sum over axes a of source[a * ids.limit + ids[e, a]].
// A table has an axis for each column of `rel`. Keys and values have one, and there -1 is allowed.
struct Lookup {
  Tensor source;  // (rows, H, D) or a contiguous (A, L, H, D), in the features' dtype or float32
  Index ids;
  int axes;

  template <typename S>
  Rows<S> rows() const {
    const int64_t stride = source.dim() == 3 ? source.stride(0) : source.size(2) * source.size(3);
    return {input_data<S>(source), stride};
  }
};

// Calls f<T, S>() with the element types of the features and of the lookup.
template <typename F>
void dispatch_lookup(const Tensor& features, const Lookup& lookup, F f) {
  dispatch_floating(features, [&]<typename T>() {
    if (lookup.source.scalar_type() == features.scalar_type()) {
      f.template operator()<T, T>();
    } else {
      f.template operator()<T, Acc<T>>();
    }
  });
}

// The queries or the keys of edges, with the table that they are scored against.
struct Side {
  Tensor x;
  IndexView index;
  Lookup table;
};

// Each overwrites `out`. An edge with a point index of -1 contributes zero.
template <Target>
struct Kernels {
  // out[e] = dot(x[index[e]], lookup(e))
  static void dot(const Tensor& x, const IndexView& index, const Lookup& lookup, const Tensor& out);

  // The sum of both sides' dot(), and with `content` of the query's dot with the key. The tables
  // have one shape, dtype and `ids`.
  static void position_logits(const Side& q, const Side& k, bool content, const Tensor& out);

  // out[index[e]] += weight[e] * lookup(e), with `out` in the accumulation type.
  // `sort` makes CUDA sort the edges, for a result that repeats bit for bit; the CPU's always does.
  static void aggregate(const Tensor& weight, const IndexView& index, const Lookup& lookup,
                        const Tensor& out, bool sort);

  // out[a, rel[e, a]] += weight[e] * x[index[e]], with `out` in the accumulation type.
  // L is at most kMaxPrivateRows.
  static void table_grad(const Tensor& weight, const Tensor& x, const IndexView& index,
                         const IndexView& rel, const Tensor& out);
};

// table_grad for any L, into a new tensor.
template <Target target>
Tensor sum_by_table_row(const Tensor& weight, const Tensor& x, const Index& points,
                        const Index& rel, int64_t rows) {
  const int64_t axes = rel.tensor.size(1);
  const Tensor out = empty(x, {axes, rows, x.size(1), x.size(2)}, acc_type(x));
  if (rows <= kMaxPrivateRows) {
    Kernels<target>::table_grad(weight, x, points.view, rel.view, out);
    return out;
  }
  // Sorted, because even in a long table most edges fall into few rows.
  for (int64_t axis = 0; axis < axes; ++axis) {
    const Index of_axis(torch::stable::select(rel.tensor, 1, axis), 0, rows);
    Kernels<target>::aggregate(weight, of_axis.view, {x, points, 1},
                               torch::stable::select(out, 0, axis), /*sort=*/true);
  }
  return out;
}

}  // namespace pointattn::segment::edge
