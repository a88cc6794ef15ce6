// neighbor_attention backward. It goes through the segments in slabs that fit the cache, and keeps
// the weights of one slab alone. Threads first share out its segments, for the gradients of q, bias
// and the tables, and then its keys, for those of k and v. Every sum has a fixed order.
#include "attention/graph/cpu/logits.h"
#include "primitives/cpu/scatter.h"

namespace pointattn::attention::graph {
namespace {

constexpr int64_t kSlabWeights = 1 << 18;
constexpr int kKeysPerRun = 16;  // consecutive keys with one owner

// One thread's sums for the gradient of a table, in which a row has `width` elements.
template <typename A>
struct TableCopy {
  Buffer<A> sums;
  LongSums<A> long_sums;

  TableCopy(int64_t rows, int64_t width)
      : sums(rows * width), long_sums(sums.data(), rows, width) {}
};

template <typename T, typename Channels, typename Axes>
class Backward {
  using A = Acc<T>;
  using Inputs = Problem<T, Channels, Axes>;
  using TableCopies = std::array<std::optional<TableCopy<A>>, kTables>;

 public:
  Backward(const Inputs& problem, const Params& params)
      : problem_(problem),
        dterms_(params.dterms),
        dout_(rows_of<T>(*params.queries.dout)),
        out_(rows_of<T>(*params.queries.out)),
        rest_(rows_or_none<T>(params.queries.rest)),
        stats_(input_data<A>(*params.queries.stats)),
        dq_(data_or_null<T>(params.queries.dq)),
        dk_(data_or_null<A>(params.keys.dk)),
        dv_(data_or_null<A>(params.keys.dv)),
        grad_bias_(params.dterms.bias) {}

  void run(const Segments& segments) {
    const int64_t width = problem_.width, num_keys = problem_.index.limit;
    const std::span all(segments.list);
    const int64_t owners = count_parts(work_of(all) * std::max(width, problem_.heads));
    // No more copies of the tables than there are edges to pay for.
    const int64_t rows = dterms_.has_tables() ? problem_.rel.limit : 0;
    const int64_t parts = std::clamp<int64_t>(problem_.index.size / (rows + 1), 1, owners);
    std::vector<TableCopies> copies(parts);
    for (TableCopies& own : copies) {
      for (int t = 0; t < kTables; ++t) {
        if (!dterms_.tables[t]) continue;
        own[t].emplace(problem_.axes * rows, t == kTableBias ? problem_.heads : width);
      }
    }
    std::vector<std::array<std::optional<LongSums<A>>, 2>> key_sums(owners);
    for (int which : {0, 1}) {
      A* const sums = which ? dv_ : dk_;
      if (!sums) continue;
      parallel_for(num_keys, width, [&](int64_t first, int64_t last) {
        std::fill(sums + first * width, sums + last * width, A{0});
      });
      for (auto& own : key_sums) own[which].emplace(sums, num_keys, width);
    }
    piece_sums_.resize(dq_ ? segments.pieces * width : 0);

    const int64_t slab_edges =
        std::min(problem_.index.size, std::max(kSlabWeights / problem_.heads, owners * kPiece));
    weights_.resize(2 * (slab_edges + kPiece) * problem_.heads);
    for (std::span<const Segment> left = all; !left.empty();) {
      const int64_t base = left[0].begin;
      const std::span slab(left.begin(),
                           std::ranges::upper_bound(left, base + slab_edges, {}, &Segment::begin));
      share_out(slab, parts, [&](int64_t part, std::span<const Segment> own) {
        sweep_queries(own, base, copies[part]);
      });
      if (dk_ || dv_) {
        parallel_parts(owners, owners, [&](int64_t owner, int64_t, int64_t) {
          sweep_keys(slab, owner, owners, key_sums[owner]);
        });
      }
      left = left.subspan(slab.size());
    }

    for (auto& own : key_sums) {
      for (auto& sums : own) {
        if (sums) sums->finish();
      }
    }
    add_pieces(segments);
    add_copies(copies);
  }

 private:
  // Per head, the weight and the gradient of the logit. Edges count from the slab's first.
  A* weights_of(int64_t edge) { return weights_.data() + 2 * edge * problem_.heads; }

  void sweep_queries(std::span<const Segment> segments, int64_t base, TableCopies& copies) {
    const Inputs p = problem_;
    Logits logits(problem_);
    Buffer<A> deltas(p.heads);
    for (const Segment& s : segments) {
      logits.prefetch_next(dout_, s.row);
      logits.prefetch_next(out_, s.row);
      if (kHasRest<T>) logits.prefetch_next(rest_, s.row);
      logits.compute(s);
      const T* const grad = dout_[s.row];
      for (int64_t h = 0; h < p.heads; ++h) {
        const A* const stats = stats_ + (s.row * p.heads + h) * 2;
        logits.exponentiate(h, s.count, stats[0], normaliser(stats[1]));
        deltas[h] = p.sum(h, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
          auto out = load<N>(out_[s.row] + c);
          if constexpr (kHasRest<T>) out += load<N>(rest_[s.row] + c);
          return load<N>(grad + c) * out;
        });
      }
      A* const weights = weights_of(s.begin - base);
      for (int64_t h = 0; h < p.heads; ++h) {
        for (int i = 0; i < s.count; ++i) {
          const int64_t key = logits.keys[i];
          const A weight = logits.of(h)[i];
          A logit_grad = 0;
          if (key >= 0) {
            const A weight_grad = p.sum(h, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
              return load<N>(grad + c) *
                     p.template plus<N>(load<N>(p.v[key] + c), kTableV, logits.rows[i], c);
            });
            logit_grad = softmax_grad(weight, weight_grad, deltas[h]);
          }
          weights[2 * (i * p.heads + h)] = weight;
          weights[2 * (i * p.heads + h) + 1] = logit_grad;
          if (grad_bias_) grad_bias_.set((s.begin + i) * p.heads + h, logit_grad);
        }
      }
      if (dq_ && s.piece < 0) sum_query(p, logits, s.count, weights, dq_ + s.row * p.width);
      if (dq_ && s.piece >= 0) {
        sum_query(p, logits, s.count, weights, piece_sums_.data() + s.piece * p.width);
      }
      for (int i = 0; i < s.count && p.axes > 0; ++i) {
        if (logits.keys[i] < 0) continue;
        const A* const pairs = weights + 2 * i * p.heads;
        const auto rows = logits.rows[i];
        add_to_table(p, copies[kTableQ], rows, pairs + 1, logits.query.data());
        add_to_table(p, copies[kTableK], rows, pairs + 1, p.k[logits.keys[i]]);
        add_to_table(p, copies[kTableV], rows, pairs, grad);
        if (auto& copy = copies[kTableBias]) {
          for (int64_t a = 0; a < p.axes; ++a) {
            for (int64_t h = 0; h < p.heads; ++h) {
              copy->sums[rows[a] * p.heads + h] += pairs[2 * h + 1];
            }
            copy->long_sums.count_term(rows[a]);
          }
        }
      }
    }
  }

  template <typename Out>
  POINTATTN_INLINE static void sum_query(const Inputs& p, const Logits<T, Channels, Axes>& logits,
                                         int count, const A* weights, Out* dq) {
    for (int64_t h = 0; h < p.heads; ++h) {
      p.each(h, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
        Vector<A, N> total = {};
        for (int i = 0; i < count; ++i) {
          if (logits.keys[i] < 0) continue;
          const auto key = load<N>(p.k[logits.keys[i]] + c);
          total += weights[2 * (i * p.heads + h) + 1] *
                   p.template plus<N>(key, kTableQ, logits.rows[i], c);
        }
        store<N>(dq + c, total * p.scale);
      });
    }
  }

  // Adds factors[2 * h] * x[h] to an edge's rows.
  template <typename X>
  POINTATTN_INLINE static void add_to_table(const Inputs& p, std::optional<TableCopy<A>>& copy,
                                            const typename Inputs::TableRows& rows,
                                            const A* factors, const X* x) {
    if (!copy) return;
    A* const sums = copy->sums.data();
    for (int64_t h = 0; h < p.heads; ++h) {
      const A factor = factors[2 * h];
      p.each(h, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
        const auto term = factor * load<N>(x + c);
        for (int64_t a = 0; a < p.axes; ++a) add_to<N>(sums + rows[a] * p.width + c, term);
      });
    }
    for (int64_t a = 0; a < p.axes; ++a) copy->long_sums.count_term(rows[a]);
  }

  // A hash deals out short runs of keys, since those of one slab often lie close together.
  void sweep_keys(std::span<const Segment> slab, uint64_t owner, uint64_t owners,
                  std::array<std::optional<LongSums<A>>, 2>& long_sums) {
    struct Edge {
      int32_t slot, row, key;
    };
    const Inputs p = problem_;
    const int64_t base = slab[0].begin;
    constexpr int kTile = 4096;
    Edge edges[kTile + kPiece];
    for (auto next = slab.begin(); next != slab.end();) {
      int owned = 0;
      for (; next != slab.end() && owned < kTile; ++next) {
        for (int64_t e = next->begin; e < next->begin + next->count; ++e) {
          const int32_t key = static_cast<int32_t>(p.index[e]);
          const uint32_t hash = static_cast<uint32_t>(key) / kKeysPerRun * 0x9e3779b1u;
          edges[owned] = {static_cast<int32_t>(e - base), static_cast<int32_t>(next->row), key};
          owned += (key >= 0) & (hash * owners >> 32 == owner);
        }
      }
      for (int i = 0; i < owned; ++i) {
        if (const int ahead = i + kPrefetchDistance; ahead < owned) {
          if (dk_) prefetch(dk_ + edges[ahead].key * p.width, p.width);
          if (dv_) prefetch(dv_ + edges[ahead].key * p.width, p.width);
        }
        const auto [slot, row, key] = edges[i];
        const A* const pairs = weights_of(slot);
        if (dk_) {
          const auto rows = p.table_rows(base + slot);
          A* const sums = dk_ + key * p.width;
          for (int64_t h = 0; h < p.heads; ++h) {
            p.each(h, [&, row = row]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
              const auto query = load<N>(p.q[row] + c) * p.scale;
              add_to<N>(sums + c, pairs[2 * h + 1] * p.template plus<N>(query, kTableK, rows, c));
            });
          }
          long_sums[0]->count_term(key);
        }
        if (dv_) {
          A* const sums = dv_ + key * p.width;
          const T* const grad = dout_[row];
          for (int64_t h = 0; h < p.heads; ++h) {
            p.each(h, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
              add_to<N>(sums + c, pairs[2 * h] * load<N>(grad + c));
            });
          }
          long_sums[1]->count_term(key);
        }
      }
    }
  }

  void add_pieces(const Segments& segments) const {
    if (!dq_) return;
    const int64_t width = problem_.width;
    segments.for_long_rows(width, [&](int64_t row, int64_t first, int64_t last) {
      std::vector<double> total(width);
      for (int64_t i = first; i < last; ++i) {
        for (int64_t c = 0; c < width; ++c) total[c] += piece_sums_[i * width + c];
      }
      for (int64_t c = 0; c < width; ++c) dq_[row * width + c] = static_cast<A>(total[c]);
    });
  }

  void add_copies(std::vector<TableCopies>& copies) const {
    for (int t = 0; t < kTables; ++t) {
      if (!dterms_.tables[t]) continue;
      for (TableCopies& own : copies) own[t]->long_sums.finish();
      const Scalars<T> grad(dterms_.tables[t]);
      parallel_for(dterms_.tables[t]->numel(), copies.size(), [&](int64_t first, int64_t last) {
        for (int64_t i = first; i < last; ++i) {
          A sum = 0;
          for (const TableCopies& own : copies) sum += own[t]->sums[i];
          grad.set(i, sum);
        }
      });
    }
  }

  const Inputs& problem_;
  const TermTensors& dterms_;
  const Rows<T> dout_, out_, rest_;
  const A* const stats_;
  T* const dq_;
  A *const dk_, *const dv_;
  const Scalars<T> grad_bias_;
  Buffer<A> weights_, piece_sums_;
};

}  // namespace

template <>
void Kernels<kTarget>::backward(const GraphParams& params) {
  const Segments segments(params.ptr.view);
  dispatch_problem(params, [&](const auto& problem) { Backward(problem, params).run(segments); });
}

}  // namespace pointattn::attention::graph
