// neighbor_attention forward. Threads take equal shares of the edges, a segment at a time, and the
// pieces of long rows are merged afterwards. Results do not depend on the number of threads.
#include "attention/graph/cpu/logits.h"

namespace pointattn::attention::graph {
namespace {

// Writes a segment's weighted mean of values, and its two statistics per head, to a row.
template <typename T, typename Channels, typename Axes, typename Out>
POINTATTN_INLINE void attend(const Problem<T, Channels, Axes>& p, Logits<T, Channels, Axes>& logits,
                             const Segment& segment, int64_t row, Out* out, Out* rest,
                             Acc<T>* stats) {
  using A = Acc<T>;
  logits.compute(segment);
  stats += row * p.heads * 2;
  for (int64_t h = 0; h < p.heads; ++h) {
    const A highest = stats[2 * h] = logits.highest(h, segment.count);
    const A sum = stats[2 * h + 1] = logits.exponentiate(h, segment.count, highest, 1);
    const A* const weights = logits.of(h);
    p.each(h, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
      Vector<A, N> total = {};
      for (int i = 0; i < segment.count; ++i) {
        if (logits.keys[i] < 0) continue;
        const auto value = load<N>(p.v[logits.keys[i]] + c);
        total += weights[i] * p.template plus<N>(value, kTableV, logits.rows[i], c);
      }
      store_out<N>(out, rest, row * p.width + c, total * normaliser(sum));
    });
  }
}

template <typename T, typename Channels, typename Axes>
void attend_all(const Problem<T, Channels, Axes>& problem, const Segments& segments,
                const Params& params) {
  using A = Acc<T>;
  const int64_t heads = problem.heads, width = problem.width;
  T *const out = output_data<T>(*params.queries.out), *const rest =
                                                          data_or_null<T>(params.queries.rest);
  A* const stats = output_data<A>(*params.queries.stats);
  Buffer<A> means(segments.pieces * width), piece_stats(segments.pieces * heads * 2);
  const std::span all(segments.list);
  share_out(all, count_parts(work_of(all) * width), [&](int64_t, std::span<const Segment> own) {
    const auto p = problem;
    Logits logits(problem);
    for (const Segment& s : own) {
      if (s.piece < 0) {
        attend(p, logits, s, s.row, out, rest, stats);
      } else {
        attend(p, logits, s, s.piece, means.data(), static_cast<A*>(nullptr), piece_stats.data());
      }
    }
  });

  segments.for_long_rows(width, [&](int64_t row, int64_t first, int64_t last) {
    std::vector<double> total(problem.channels);
    for (int64_t h = 0; h < heads; ++h) {
      const auto stats_of = [&](int64_t piece) { return &piece_stats[(piece * heads + h) * 2]; };
      double highest = stats_of(first)[0], sum = 0;
      for (int64_t i = first; i < last; ++i) highest = std::max<double>(highest, stats_of(i)[0]);
      std::ranges::fill(total, 0);
      for (int64_t i = first; i < last; ++i) {
        const double weight = std::exp(stats_of(i)[0] - highest) * stats_of(i)[1];
        const A* const mean = means.data() + i * width + h * problem.channels;
        for (int64_t d = 0; d < problem.channels; ++d) total[d] += weight * mean[d];
        sum += weight;
      }
      for (int64_t d = 0; d < problem.channels; ++d) {
        store_out<1>(out, rest, row * width + h * problem.channels + d, total[d] * normaliser(sum));
      }
      stats[(row * heads + h) * 2] = static_cast<A>(highest);
      stats[(row * heads + h) * 2 + 1] = static_cast<A>(sum);
    }
  });
}

}  // namespace

template <>
void Kernels<kTarget>::forward(const GraphParams& params) {
  const Segments segments(params.ptr.view);
  dispatch_problem(params, [&](const auto& problem) { attend_all(problem, segments, params); });
}

}  // namespace pointattn::attention::graph
