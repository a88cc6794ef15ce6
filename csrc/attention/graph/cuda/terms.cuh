// The formula of attention, for one edge.
#pragma once

#include "attention/graph/cuda/tables.cuh"

namespace pointattn::attention::graph {

// One thread's channels of an edge's two ends. q includes the scale; the forward pass has no dout.
template <typename T>
struct Ends {
  Channels<T> q, dout, k, v;
};

template <typename T>
struct EdgeTerms {
  Channels<T> key, query, value;  // k + Tq, q + Tk and v + Tv
  Acc<T> logit = 0;               // this thread's share of q . key + k . Tk
  Acc<T> weight_grad = 0;         // this thread's share of dout . value

  __device__ __forceinline__ explicit EdgeTerms(const Ends<T>& ends)
      : key(ends.k), query(ends.q), value(ends.v) {}

  // Every kernel adds in this order, so that the backward pass finds the forward's very logits.
  template <typename Tables>
  __device__ __forceinline__ void add(const Ends<T>& ends, const Tables& tables,
                                      typename Tables::Rows rows, int column) {
    tables.look_up(rows, column, [&](int table, const Channels<T>& sum) {
      if (table == kTableQ) key = key + sum;
      if (table == kTableV) value = value + sum;
      if (table == kTableK) {
        query = query + sum;
        logit = add_dot(logit, ends.k, sum);
      }
    });
    logit = add_dot(logit, ends.q, key);
    weight_grad = add_dot(weight_grad, ends.dout, value);
  }
};

// The terms of the edge from query i to key j, for a thread's own channels. Where a head has
// several tiles, its shares of the two products cover them all.
template <bool kWithGrad, typename T, typename Tables>
__device__ __forceinline__ EdgeTerms<T> edge_terms(const GraphView<T>& view, const Place& place,
                                                   const Tables& tables, typename Tables::Rows rows,
                                                   int i, int j, const Ends<T>& ends) {
  constexpr int V = kSumWidth<T>;
  EdgeTerms<T> terms(ends);
  terms.add(ends, tables, rows, place.column);
  if (!place.active) terms.logit = terms.weight_grad = 0;
  if (Tables::kAnyWidth && view.tiles > 1) {
    i = max(i, 0), j = max(j, 0);
    terms.logit = terms.weight_grad = 0;
#pragma unroll 1
    for (int column = place.member * V; column < view.channels; column += kWarp * V) {
      const auto read = [&](const T* row) {
        return widen(load<V>(row + place.offset - place.column + column));
      };
      const Ends<T> far = {read(view.queries.q[i]) * view.scale,
                           kWithGrad ? read(view.queries.dout[i]) : Channels<T>{},
                           read(view.keys.k[j]), read(view.keys.v[j])};
      EdgeTerms<T> tile(far);
      tile.add(far, tables, rows, column);
      terms.logit += tile.logit;
      terms.weight_grad += tile.weight_grad;
    }
  }
  return terms;
}

}  // namespace pointattn::attention::graph
