// The inputs of attention on the CPU, and the logits of a segment.
#pragma once

#include <limits>

#include "attention/cpu/softmax.h"
#include "attention/graph/cpu/segments.h"

namespace pointattn::attention::graph {
inline namespace POINTATTN_TARGET {

// The inputs as plain pointers. Channels and Axes are constants for the usual sizes.
template <typename T, typename Channels, typename Axes>
struct Problem {
  using A = Acc<T>;

  Channels channels;
  Axes axes;
  int64_t heads, width;
  A scale;
  Rows<T> q, k, v;
  IndexView index, rel;
  std::array<const A*, kTables> tables;  // or null
  Scalars<T> bias;

  // Numbers the rows across the axes.
  using TableRows = std::array<int64_t, std::is_integral_v<Axes> ? kMaxAttentionAxes : 3>;

  POINTATTN_INLINE TableRows table_rows(int64_t edge) const {
    TableRows rows;
    for (int64_t a = 0; a < axes; ++a) rows[a] = a * rel.limit + rel[edge * axes + a];
    return rows;
  }

  // N columns of x + T(e).
  template <int N>
  POINTATTN_INLINE auto plus(Vector<A, N> x, Table table, const TableRows& rows,
                             int64_t column) const {
    if (!tables[table]) return x;
    for (int64_t a = 0; a < axes; ++a) x += load<N>(tables[table] + rows[a] * width + column);
    return x;
  }

  // Calls f<N>(column) over a head, and with sum() adds up the results.
  template <typename F>
  POINTATTN_INLINE void each(int64_t head, F f) const {
    for_vectors<T>(0, channels, [&]<int N>(int64_t d) POINTATTN_INLINE_LAMBDA {
      f.template operator()<N>(head * channels + d);
    });
  }

  template <typename F>
  POINTATTN_INLINE A sum(int64_t head, F f) const {
    return sum_vectors<T>(0, channels, [&]<int N>(int64_t d) POINTATTN_INLINE_LAMBDA {
      return f.template operator()<N>(head * channels + d);
    });
  }

  POINTATTN_INLINE void scale_query(int64_t row, A* scaled) const {
    for_vectors<T>(0, width, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
      store<N>(scaled + c, load<N>(q[row] + c) * scale);
    });
  }
};

// Calls f(problem).
template <typename F>
void dispatch_problem(const GraphParams& x, F f) {
  dispatch_floating(*x.queries.q, [&]<typename T>() {
    using A = Acc<T>;
    std::array<std::optional<Tensor>, kTables> widened;
    std::array<const A*, kTables> tables = {};
    for (int t = 0; t < kTables; ++t) {
      if (!x.terms.tables[t]) continue;
      widened[t] = cast(*x.terms.tables[t], acc_type(*x.queries.q));
      tables[t] = input_data<A>(*widened[t]);
    }
    const auto run = [&]<typename Channels, typename Axes>(Channels channels, Axes axes) {
      f(Problem<T, Channels, Axes>{
          channels, axes, x.heads(), row_size(*x.queries.q), static_cast<A>(x.scale),
          rows_of<T>(*x.queries.q), rows_of<T>(*x.keys.k), rows_of<T>(*x.keys.v), x.index.view,
          x.rel ? x.rel->view : IndexView{}, tables, Scalars<T>(x.terms.bias)});
    };
    if constexpr (!std::is_same_v<T, double>) {
      if (x.channels() == 16 && x.axes == 3) return run(Constant<16>{}, Constant<3>{});
    }
    run(int64_t{x.channels()}, int64_t{x.axes});
  });
}

// One thread's view of a segment: its edges, and a logit for each of them and each head.
template <typename T, typename Channels, typename Axes>
class Logits {
  using A = Acc<T>;
  using Inputs = Problem<T, Channels, Axes>;
  static constexpr int kKeysAhead = 2 * kPrefetchDistance;
  static constexpr int kStride = kPiece + 16;  // keeps the heads in different sets of the cache

 public:
  static constexpr int N = kLanes<T>;
  static constexpr A kHidden = -std::numeric_limits<A>::infinity();

  explicit Logits(const Inputs& problem)
      : query(problem.width), problem_(problem), values_(problem.heads * kStride) {}

  // Both passes call this one copy, and so find the very same logits.
  POINTATTN_ONE_COPY void compute(const Segment& segment) {
    const Inputs p = problem_;
    A* const scaled = query.data();
    A* const values = values_.data();
    p.scale_query(segment.row, scaled);
    prefetch_next(p.q, segment.row);
    const int count = segment.count;
    int32_t aheads[kPiece];  // the keys of later edges
    p.index.visit([&](auto* index) POINTATTN_INLINE_LAMBDA {
      for (int i = 0; i < count; ++i) {
        keys[i] = index[segment.begin + i];
        aheads[i] = index[std::min(segment.begin + i + kKeysAhead, p.index.size - 1)];
      }
    });
    p.rel.visit([&](auto* rel) POINTATTN_INLINE_LAMBDA {
      for (int i = 0; i < count; ++i) {
        for (int64_t a = 0; a < p.axes; ++a) {
          rows[i][a] = a * p.rel.limit + rel[(segment.begin + i) * p.axes + a];
        }
      }
    });
    for (int64_t h = 0; h < p.heads; ++h) {
      A* const logits = values + h * kStride;
      for (int i = 0; i < count; ++i) {
        if (aheads[i] >= 0) {
          prefetch(p.k[aheads[i]] + h * p.channels, p.channels);
          prefetch(p.v[aheads[i]] + h * p.channels, p.channels);
        }
        if (keys[i] < 0) {
          logits[i] = kHidden;
          continue;
        }
        logits[i] = p.sum(h, [&]<int M>(int64_t c) POINTATTN_INLINE_LAMBDA {
          const auto k = load<M>(p.k[keys[i]] + c);
          const auto product = load<M>(scaled + c) * p.template plus<M>(k, kTableQ, rows[i], c);
          if (!p.tables[kTableK]) return product;
          return product + k * p.template plus<M>(-decltype(k){}, kTableK, rows[i], c);
        });
      }
      std::fill_n(logits + count, N, kHidden);
      if (!p.bias && !p.tables[kTableBias]) continue;
      for (int i = 0; i < count; ++i) {
        if (keys[i] < 0) continue;
        if (const A* const table = p.tables[kTableBias]) {
          for (int64_t a = 0; a < p.axes; ++a) logits[i] += table[rows[i][a] * p.heads + h];
        }
        if (p.bias) logits[i] += p.bias[(segment.begin + i) * p.heads + h];
      }
    }
  }

  // The gathers keep the hardware's prefetcher from following the rows.
  POINTATTN_INLINE void prefetch_next(Rows<T> x, int64_t row) const {
    prefetch(x[row + 1], problem_.width);
  }

  POINTATTN_INLINE A* of(int64_t head) { return values_.data() + head * kStride; }

  POINTATTN_INLINE A highest(int64_t head, int count) { return highest_logit(of(head), count); }

  POINTATTN_INLINE A exponentiate(int64_t head, int count, A shift, A factor) {
    return attention::exponentiate(of(head), count, shift, factor);
  }

  Buffer<A> query;  // with the scale
  int64_t keys[kPiece];
  typename Inputs::TableRows rows[kPiece];

 private:
  const Inputs& problem_;
  Buffer<A> values_;
};

}  // namespace POINTATTN_TARGET
}  // namespace pointattn::attention::graph
