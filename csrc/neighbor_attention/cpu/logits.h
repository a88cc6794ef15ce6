// The inputs of attention on the CPU, and the logits of a segment.
#pragma once

#include <limits>

#include "common/cpu/simd.h"
#include "neighbor_attention/cpu/segments.h"

namespace pointattn {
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
void dispatch_problem(const Attention& x, F f) {
  dispatch_floating(*x.q, [&]<typename T>() {
    using A = Acc<T>;
    std::array<std::optional<Tensor>, kTables> widened;
    std::array<const A*, kTables> tables = {};
    for (int t = 0; t < kTables; ++t) {
      if (!x.tables[t]) continue;
      widened[t] = cast(*x.tables[t], acc_type(*x.q));
      tables[t] = input_data<A>(*widened[t]);
    }
    const auto run = [&]<typename Channels, typename Axes>(Channels channels, Axes axes) {
      f(Problem<T, Channels, Axes>{channels, axes, x.heads(), row_size(*x.q),
                                   static_cast<A>(x.scale), rows_of<T>(*x.q), rows_of<T>(*x.k),
                                   rows_of<T>(*x.v), x.index.view,
                                   x.rel ? x.rel->view : IndexView{}, tables, Scalars<T>(x.bias)});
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
  static constexpr int kStride = kPiece + 16;  // keeps the heads in different sets of the cache

 public:
  static constexpr int N = kLanes<T>;
  static constexpr A kHidden = -std::numeric_limits<A>::infinity();

  explicit Logits(const Inputs& problem)
      : query(problem.width), problem_(problem), values_(problem.heads * kStride) {}

  // Both passes call this one copy, and so find the very same logits.
  __attribute__((noinline, noclone)) void compute(const Segment& segment) {
    const Inputs p = problem_;
    A* const scaled = query.data();
    A* const values = values_.data();
    p.scale_query(segment.row, scaled);
    for (int i = 0; i < segment.count; ++i) {
      const int64_t edge = segment.begin + i, key = keys[i] = p.index[edge];
      if (const int64_t ahead = edge + kPrefetchDistance; ahead < p.index.size) {
        if (const int64_t next = p.index[ahead]; next >= 0) {
          prefetch(p.k[next], p.width);
          prefetch(p.v[next], p.width);
        }
      }
      const typename Inputs::TableRows bins = rows[i] = p.table_rows(edge);
      for (int64_t h = 0; h < p.heads; ++h) {
        A logit = kHidden;
        if (key >= 0) {
          logit = p.sum(h, [&]<int M>(int64_t c) POINTATTN_INLINE_LAMBDA {
            const auto k = load<M>(p.k[key] + c);
            auto product = load<M>(scaled + c) * p.template plus<M>(k, kTableQ, bins, c);
            if (p.tables[kTableK])
              product += k * p.template plus<M>(-decltype(k){}, kTableK, bins, c);
            return product;
          });
          if (const A* const table = p.tables[kTableBias]) {
            for (int64_t a = 0; a < p.axes; ++a) logit += table[bins[a] * p.heads + h];
          }
          if (p.bias) logit += p.bias[edge * p.heads + h];
        }
        values[h * kStride + i] = logit;
      }
    }
    for (int64_t h = 0; h < p.heads; ++h) std::fill_n(of(h) + segment.count, N, kHidden);
  }

  POINTATTN_INLINE A* of(int64_t head) { return values_.data() + head * kStride; }

  // The largest of a head's logits, and finite, so that logits of -inf weigh nothing.
  POINTATTN_INLINE A highest(int64_t head, int count) {
    auto lanes = Vector<A, N>{} + std::numeric_limits<A>::lowest();
    for (int i = 0; i < count; i += N) {
      const auto logits = load<N>(of(head) + i);
      lanes = logits > lanes ? logits : lanes;
    }
    A result = lanes[0];
    for (int i = 1; i < N; ++i) result = std::max(result, lanes[i]);
    return result;
  }

  // Replaces a head's logits by factor * exp(logit - shift), and returns their sum.
  POINTATTN_INLINE A exponentiate(int64_t head, int count, A shift, A factor) {
    Vector<A, N> sum = {};
    for (int i = 0; i < count; i += N) {
      const auto powers = exp_nonpositive<A, N>(load<N>(of(head) + i) - shift) * factor;
      store<N>(of(head) + i, powers);
      sum += powers;
    }
    return sum_lanes<A, N>(sum);
  }

  std::vector<A> query;  // with the scale
  int64_t keys[kPiece];
  typename Inputs::TableRows rows[kPiece];

 private:
  const Inputs& problem_;
  std::vector<A> values_;
};

template <typename A>
A normaliser(A sum) {
  return sum == 0 ? 0 : 1 / sum;
}

}  // namespace POINTATTN_TARGET
}  // namespace pointattn
