#include "segment/edge/kernels.h"

#include "primitives/cpu/scatter.h"

namespace pointattn::segment::edge {
namespace {

// Calls f(D, A), with constants for the usual sizes, whose inner loops then disappear.
template <typename F>
void dispatch_sizes(int64_t channels, int64_t axes, F f) {
  if (channels == 16 && axes == 1) return f(Constant<16>{}, Constant<1>{});
  if (channels == 16 && axes == 3) return f(Constant<16>{}, Constant<3>{});
  f(channels, axes);
}

// The rows whose sum is the vector of an edge that has one.
template <typename S, typename Axes>
class EdgeVector {
 public:
  POINTATTN_INLINE EdgeVector(Rows<S> source, const IndexView& ids, Axes axes, int64_t edge)
      : axes_(axes) {
    rows_[0] = source[ids[edge * axes]];
    for (int64_t a = 1; a < axes; ++a) rows_[a] = source[a * ids.limit + ids[edge * axes + a]];
  }

  template <int N>
  POINTATTN_INLINE auto at(int64_t column) const {
    auto sum = load<N>(rows_[0] + column);
    for (int64_t a = 1; a < axes_; ++a) sum += load<N>(rows_[a] + column);
    return sum;
  }

 private:
  Axes axes_;
  const S* rows_[std::is_integral_v<Axes> ? kMaxAxes : 3];
};

template <typename T>
POINTATTN_INLINE void prefetch_row(Rows<T> rows, int64_t row, int64_t width) {
  if (row >= 0) prefetch(rows[row], width);
}

}  // namespace

template <Target target>
void Kernels<target>::dot(const Tensor& x, const IndexView& index, const Lookup& lookup,
                          const Tensor& out) {
  dispatch_lookup(x, lookup, [&]<typename T, typename S>() {
    dispatch_sizes(x.size(2), lookup.axes, [&](auto channels, auto axes) {
      const int64_t heads = x.size(1), width = heads * channels;
      const Rows<T> points = rows_of<T>(x);
      const Rows<S> source = lookup.rows<S>();
      const IndexView ids = lookup.ids.view;
      T* const scores = output_data<T>(out);
      parallel_for(index.size, width, [=](int64_t begin, int64_t end) {
        for (int64_t e = begin; e < end; ++e) {
          if (const int64_t ahead = e + kPrefetchDistance; ahead < end) {
            prefetch_row(points, index[ahead], width);
            if (axes == 1) prefetch_row(source, ids[ahead], width);
          }
          if (index[e] < 0 || ids[e * axes] < 0) {
            std::fill_n(scores + e * heads, heads, T(0));
            continue;
          }
          const T* point = points[index[e]];
          const EdgeVector vector(source, ids, axes, e);
          for (int64_t h = 0; h < heads; ++h) {
            scores[e * heads + h] =
                sum_vectors<T>(0, channels, [&]<int N>(int64_t d) POINTATTN_INLINE_LAMBDA {
                  const int64_t c = h * channels + d;
                  return load<N>(point + c) * vector.template at<N>(c);
                });
          }
        }
      });
    });
  });
}

template <Target target>
void Kernels<target>::position_logits(const Side& q, const Side& k, bool content,
                                      const Tensor& out) {
  dispatch_lookup(q.x, q.table, [&]<typename T, typename S>() {
    dispatch_sizes(q.x.size(2), q.table.axes, [&](auto channels, auto axes) {
      const int64_t heads = q.x.size(1), width = heads * channels;
      const Rows<T> queries = rows_of<T>(q.x), keys = rows_of<T>(k.x);
      const Rows<S> table_q = q.table.rows<S>(), table_k = k.table.rows<S>();
      const IndexView row = q.index, col = k.index, ids = q.table.ids.view;
      const std::vector<T> zeros(width, T(0));
      const T* const absent = zeros.data();
      T* const scores = output_data<T>(out);
      parallel_for(row.size, 2 * width, [=](int64_t begin, int64_t end) {
        for (int64_t e = begin; e < end; ++e) {
          if (const int64_t ahead = e + kPrefetchDistance; ahead < end) {
            prefetch_row(queries, row[ahead], width);
            prefetch_row(keys, col[ahead], width);
          }
          const T* const query = row[e] < 0 ? absent : queries[row[e]];
          const T* const key = col[e] < 0 ? absent : keys[col[e]];
          const EdgeVector of_q(table_q, ids, axes, e), of_k(table_k, ids, axes, e);
          for (int64_t h = 0; h < heads; ++h) {
            scores[e * heads + h] =
                sum_vectors<T>(0, channels, [&]<int N>(int64_t d) POINTATTN_INLINE_LAMBDA {
                  const int64_t c = h * channels + d;
                  const auto theirs = load<N>(key + c), bias = of_q.template at<N>(c);
                  return load<N>(query + c) * (content ? bias + theirs : bias) +
                         theirs * of_k.template at<N>(c);
                });
          }
        }
      });
    });
  });
}

template <Target target>
void Kernels<target>::aggregate(const Tensor& weight, const IndexView& index, const Lookup& lookup,
                                const Tensor& out, bool) {
  dispatch_lookup(weight, lookup, [&]<typename T, typename S>() {
    dispatch_sizes(out.size(2), lookup.axes, [&](auto channels, auto axes) {
      const int64_t heads = out.size(1);
      const Rows<T> weights = rows_of<T>(weight);
      const Rows<S> source = lookup.rows<S>();
      const IndexView ids = lookup.ids.view;
      const auto look_ahead = [=](int64_t e, int64_t) POINTATTN_INLINE_LAMBDA {
        if (axes == 1) prefetch_row(source, ids[e], heads * channels);
      };
      const auto add = [=](int64_t e, int64_t, Acc<T>* sum) POINTATTN_INLINE_LAMBDA {
        if (ids[e * axes] < 0) return;
        const EdgeVector vector(source, ids, axes, e);
        for (int64_t h = 0; h < heads; ++h) {
          const Acc<T> factor = weights[e][h];
          for_vectors<T>(0, channels, [&]<int N>(int64_t d) POINTATTN_INLINE_LAMBDA {
            const int64_t c = h * channels + d;
            add_to<N>(sum + c, factor * vector.template at<N>(c));
          });
        }
      };
      scatter_sum<Acc<T>>(index, out, look_ahead, add);
    });
  });
}

// Each thread sums its share of the edges into a copy of the table that stays in its cache.
template <Target target>
void Kernels<target>::table_grad(const Tensor& weight, const Tensor& x, const IndexView& index,
                                 const IndexView& rel, const Tensor& out) {
  dispatch_floating(x, [&]<typename T>() {
    using A = Acc<T>;
    const int64_t heads = x.size(1), width = row_size(x), size = out.numel();
    const int64_t parts = count_parts(index.size * width * out.size(0));
    const Tensor partials = empty(out, {parts, size});
    A* const copies = output_data<A>(partials);
    const Rows<T> weights = rows_of<T>(weight), points = rows_of<T>(x);
    dispatch_sizes(x.size(2), out.size(0), [&](auto channels, auto axes) {
      parallel_parts(parts, index.size, [=](int64_t part, int64_t begin, int64_t end) {
        A* const table = copies + part * size;
        std::fill_n(table, size, A{0});
        LongSums<A> long_sums(table, axes * rel.limit, width);
        for (int64_t e = begin; e < end; ++e) {
          if (const int64_t ahead = e + kPrefetchDistance; ahead < end) {
            prefetch_row(points, index[ahead], width);
          }
          if (index[e] < 0) continue;
          const T* point = points[index[e]];
          int64_t bins[std::is_integral_v<decltype(axes)> ? kMaxAxes : 3];
          for (int64_t a = 0; a < axes; ++a) bins[a] = a * rel.limit + rel[e * axes + a];
          for (int64_t h = 0; h < heads; ++h) {
            const A factor = weights[e][h];
            for_vectors<T>(0, channels, [&]<int N>(int64_t d) POINTATTN_INLINE_LAMBDA {
              const int64_t c = h * channels + d;
              const auto term = factor * load<N>(point + c);
              for (int64_t a = 0; a < axes; ++a) add_to<N>(table + bins[a] * width + c, term);
            });
          }
          for (int64_t a = 0; a < axes; ++a) long_sums.count_term(bins[a]);
        }
        long_sums.finish();
      });
    });
    A* const total = output_data<A>(out);
    std::copy_n(copies, size, total);
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t i = 0; i < size; ++i) total[i] += copies[part * size + i];
    }
  });
}

template struct Kernels<kTarget>;

}  // namespace pointattn::segment::edge
