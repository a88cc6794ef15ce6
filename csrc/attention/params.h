// The parameters of attention, over a graph or within windows. For a query i and its key j:
//
//   logit  = scale * q[i] . (k[j] + Tq) + k[j] . Tk + Tb + bias
//   out[i] = the sum over j of softmax(logit)[j] * (v[j] + Tv)
//
// Each T is the sum of one table row per axis. Those four and `bias` are the formula's terms, and
// any of them may be absent. As in FlashAttention, dx is the gradient of x, and delta is the dot
// product of dout and out.
#pragma once

#include <array>
#include <optional>

#include "core/runtime.h"
#include "core/scalars.h"

namespace pointattn::attention {

constexpr int kMaxAttentionAxes = 9;

// Longer rows are cut into pieces of about this many keys, which keeps their sums accurate and lets
// threads share them.
constexpr int kPiece = 256;

// CUDA kernels get features whose channels are padded and aligned to a multiple of this. Plain
// attention in windows needs only pairs, so that it reads heads of 18 channels in place.
constexpr int kChannelPack = 4, kPlainPack = 2;

// The tables that hold a vector per row and head come first.
enum Table { kTableQ, kTableK, kTableV, kTableBias };
constexpr int kVectorTables = 3, kTables = 4;
constexpr unsigned kAllVectorTables = (1 << kVectorTables) - 1;  // as bits

using Optional = std::optional<Tensor>;

// The terms, or their gradients. They are contiguous, and each has the dtype of the features or the
// accumulation type.
struct TermTensors {
  std::array<Optional, kTables> tables;
  Optional bias;

  // A bit per table that is there.
  unsigned given_tables() const {
    unsigned bits = 0;
    for (int t = 0; t < kTables; ++t) bits |= tables[t].has_value() << t;
    return bits;
  }

  bool has_tables(int count = kTables) const { return given_tables() % (1 << count); }
};

// What has a row for each query. Forward writes `out`, `stats` and `rest`, and backward reads them.
struct QuerySide {
  Optional q, out;

  // (N, H, 2) in the accumulation type: the largest logit, and the sum of exp(logit - largest).
  // This is the log-sum-exp in two parts, which lose no precision however large the logits are.
  Optional stats;

  // What rounding `out` to a half type took from it; absent for the other types, and in inference.
  // The gradient of a logit is a difference from delta, in which that error would stand out.
  Optional rest;

  Optional dout, dq;
};

// What has a row for each key.
struct KeySide {
  Optional k, v, dk, dv;
};

// One checked call. A gradient is present if it is wanted, and the kernels overwrite it. They see
// one H and one D: shared key heads have been repeated, and the narrower vectors padded.
struct Params {
  QuerySide queries;
  KeySide keys;
  TermTensors terms, dterms;
  int axes = 0, rows = 0;  // A and L of the tables; 0 without any
  double scale = 1;
  int pack = kChannelPack;

  int heads() const { return static_cast<int>(queries.q->size(1)); }
  int channels() const { return static_cast<int>(queries.q->size(2)); }

  // Kernels number the rows of a table across its axes: a * L + the row on axis a.
  int table_rows() const { return axes * rows; }
};

// Null for an absent tensor.
template <typename T>
T* data_or_null(const Optional& tensor) {
  return tensor ? const_cast<T*>(input_data<T>(*tensor)) : nullptr;
}

template <typename T>
Rows<T> rows_or_none(const Optional& tensor) {
  return tensor ? rows_of<T>(*tensor) : Rows<T>{};
}

template <typename T>
constexpr bool kHasRest = sizeof(T) == 2;

// The gradient of a logit. `delta` is the weighted mean of the row's `weight_grad`.
template <typename V, typename A>
POINTATTN_HOST_DEVICE V softmax_grad(V weight, V weight_grad, A delta) {
  // With all the weight on one edge, the difference is only the rounding of `out`.
  return (weight == 1 ? 0 : weight) * (weight_grad - delta);
}

}  // namespace pointattn::attention
