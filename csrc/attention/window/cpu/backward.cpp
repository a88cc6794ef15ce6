// window_attention backward. A thread takes whole windows and heads, and so owns their gradients.
// It sums those of the tables and of borrowed keys privately; the threads' sums are added in order.
#include "attention/window/cpu/window.h"

namespace pointattn::attention::window {
namespace {

// Sums whose recent terms are added to `total` now and then, which keeps them accurate.
template <typename A>
struct Sums {
  Buffer<A> recent;
  std::vector<double> total;

  void reset(int64_t size) {
    recent.assign(size, 0);
    total.clear();
  }

  void carry() {
    total.resize(recent.size());
    for (size_t i = 0; i < recent.size(); ++i) total[i] += std::exchange(recent[i], 0);
  }

  // Leaves the whole sums in `recent`.
  void finish() {
    for (size_t i = 0; i < total.size(); ++i) recent[i] = static_cast<A>(total[i] + recent[i]);
  }
};

// For each key j, the sum over the queries of factors[j] * vector. It takes several queries at a
// time, since storing the sums costs more than the products do.
template <typename A, typename Channels>
class KeySums {
 public:
  void reset(int64_t queries, int64_t size, Channels channels) {
    queries_ = queries;
    size_ = size;
    channels_ = channels;
    sums_.reset(size * channels);
    factors_.resize(std::max<size_t>(factors_.size(), kHeld * (size + kLanes<A>)));
    vectors_.resize(kHeld * channels);
  }

  A* operator[](int64_t key) { return sums_.recent.data() + key * channels_; }

  // Queries come in order, and their factors fill whole vectors.
  POINTATTN_INLINE void add(int64_t query, const A* factors, const A* vector) {
    constexpr int N = kLanes<A>;
    if (query >= queries_ - queries_ % kHeld) return add_products<1>(factors, vector);
    const int held = query % kHeld;
    for (int64_t j = 0, end = size_; j < end; j += N) {
      store<N>(&factors_[held * end + j], load<N>(factors + j));
    }
    std::copy_n(vector, int64_t{channels_}, vectors_.data() + held * channels_);
    if (held == kHeld - 1) add_products<kHeld>(factors_.data(), vectors_.data());
    if ((query + 1) % kPiece == 0) sums_.carry();
  }

  void finish() { sums_.finish(); }

 private:
  static constexpr int kHeld = 4;

  template <int kCount>
  POINTATTN_INLINE void add_products(const A* factors, const A* vectors) {
    const Channels channels = channels_;
    const int64_t size = size_;
    A* const sums = sums_.recent.data();
    for_channels<A>(channels, [&]<int N>(int64_t d) POINTATTN_INLINE_LAMBDA {
      Vector<A, N> parts[kCount];
      for (int u = 0; u < kCount; ++u) parts[u] = load<N>(vectors + u * channels + d);
      for (int64_t j = 0; j < size; ++j) {
        auto sum = load<N>(sums + j * channels + d);
        for (int u = 0; u < kCount; ++u) sum += factors[u * size + j] * parts[u];
        store<N>(sums + j * channels + d, sum);
      }
    });
  }

  int64_t queries_, size_;
  Channels channels_;
  Sums<A> sums_;
  Buffer<A> factors_, vectors_;
};

template <typename T, typename Channels>
class Backward {
  using A = Acc<T>;

 public:
  Backward(const WindowProblem<T, Channels>& problem, const Params& params)
      : problem_(problem),
        window_(problem),
        heads_(problem.x.heads()),
        out_(rows_of<T>(*params.queries.out)),
        rest_(rows_or_none<T>(params.queries.rest)),
        dout_(rows_of<T>(*params.queries.dout)),
        stats_(input_data<A>(*params.queries.stats)),
        dq_(output_data<T>(*params.queries.dq)),
        dk_(output_data<T>(*params.keys.dk)),
        dv_(output_data<T>(*params.keys.dv)),
        incoming_(problem.channels),
        bias_grads_(problem.x.axes) {
    for (int t = 0; t < kTables; ++t) {
      if (params.dterms.tables[t]) tables[t].reset(problem.tables[t].size());
      pairs_per_carry_ = std::max<int64_t>(pairs_per_carry_, tables[t].recent.size() / 8);
    }
    tables[kTableBias].carry();  // Its lines go straight to the totals.
  }

  void take_window(const Extent& extent, int64_t head) {
    const Channels channels = window_.channels;
    const int64_t size = extent.keys;
    window_.enter(extent, head, /*with_value_columns=*/true);
    logit_grads_.resize(std::max<size_t>(logit_grads_.size(), window_.stride));
    for (auto* const sums : {&keys_, &values_}) sums->reset(extent.queries, size, channels);
    for (int64_t i = 0; i < extent.queries; ++i) {
      find_logit_grads(i);
      pull_back(window_.member_of_query(i));
      keys_.add(i, logit_grads_.data(), window_.query.data());
      values_.add(i, window_.logits.data(), incoming_.data());
      if ((i + 1) % kPiece == 0) bias_grads_.clear(to_bias_sums());
      if ((pairs_ += size) >= pairs_per_carry_) {
        for (Sums<A>& sums : tables) sums.carry();
        pairs_ = 0;
      }
    }
    bias_grads_.clear(to_bias_sums());
    for (auto* const sums : {&keys_, &values_}) sums->finish();
    for (int64_t j = 0; j < size; ++j) {
      const int64_t first = (window_.points[j] * heads_ + head) * channels;
      if (j < extent.borrowed) {
        borrowed_.push_back(first);
        for (auto* const sums : {&keys_, &values_}) {
          borrowed_sums_.insert(borrowed_sums_.end(), (*sums)[j], (*sums)[j + 1]);
        }
        continue;
      }
      window_.each([&]<int N>(int64_t d) POINTATTN_INLINE_LAMBDA {
        store<N>(dk_ + first + d, load<N>(keys_[j] + d));
        store<N>(dv_ + first + d, load<N>(values_[j] + d));
      });
    }
  }

  // Once all threads have written the gradients of their own keys.
  void add_borrowed() const {
    const A* terms = borrowed_sums_.data();
    for (const int64_t first : borrowed_) {
      for (T* const grad : {dk_ + first, dv_ + first}) {
        for (int64_t d = 0; d < window_.channels; ++d) grad[d] = T(A(grad[d]) + *terms++);
      }
    }
  }

  std::array<Sums<A>, kTables> tables;  // laid out as the problem's; empty if not wanted

 private:
  // Also leaves the weights in the window's logits.
  POINTATTN_INLINE void find_logit_grads(int64_t i) {
    const Window<T, Channels>& w = window_;
    const int64_t member = w.member_of_query(i), point = w.points[member],
                  first = w.head * w.channels;
    const A* const stats = stats_ + 2 * (point * heads_ + w.head);
    A *const weights = window_.logits.data(), *const g = incoming_.data();
    A* const grads = logit_grads_.data();
    const int64_t ahead = w.look_ahead(i, dout_, out_, kHasRest<T> ? rest_ : out_);
    prefetch(stats_ + 2 * (ahead * heads_ + w.head), 2);
    window_.find_logits(member);
    exponentiate(weights, w.size, stats[0], normaliser(stats[1]));
    const A delta = sum_vectors<T>(0, w.channels, [&]<int N>(int64_t d) POINTATTN_INLINE_LAMBDA {
      auto out = load<N>(out_[point] + first + d);
      if constexpr (kHasRest<T>) out += load<N>(rest_[point] + first + d);
      store<N>(g + d, load<N>(dout_[point] + first + d));
      return load<N>(g + d) * out;
    });
    w.multiply(g, w.values, grads);
    if (const A* const table = w.tables[kTableV]) {
      w.add_dots(grads, [=]<int N>(const auto& rows, int64_t, int64_t d) POINTATTN_INLINE_LAMBDA {
        return load<N>(g + d) * rows.template sum<N>(table, d);
      });
    }
    for (int64_t j = 0; j < w.size; j += kLanes<T>) {
      constexpr int N = kLanes<T>;
      store<N>(grads + j, softmax_grad(load<N>(weights + j), load<N>(grads + j), delta));
    }
  }

  POINTATTN_INLINE A* sums_of(Table table) {
    Buffer<A>& sums = tables[table].recent;
    return sums.empty() ? nullptr : sums.data() + problem_.first_of(table, window_.head);
  }

  auto to_bias_sums() {
    return [this](int axis, int64_t member, const A* line) {
      double* const sums = &tables[kTableBias].total[problem_.first_of(kTableBias, window_.head)];
      const int* const slots = window_.find_slots(axis, member);
      for (int64_t j = 0; j < window_.size; ++j) sums[slots[j]] += line[j];
    };
  }

  // One loop serves all tables: consecutive pairs often add to the same row, and each such sum
  // waits for the last.
  POINTATTN_INLINE void pull_back_vector_tables() {
    const Window<T, Channels>& w = window_;
    const A *const weights = w.logits.data(), *const grads = logit_grads_.data();
    const A *const q = w.query.data(), *const g = incoming_.data(), *const k = w.keys.rows.data();
    const A* const table_k = w.tables[kTableK];
    A *const to_q = sums_of(kTableQ), *const to_k = sums_of(kTableK),
             *const to_v = sums_of(kTableV);
    A* const grad_keys = keys_[0];
    if (!table_k && !to_q && !to_v) return;
    w.with_slots([=, size = w.size](auto slots) POINTATTN_INLINE_LAMBDA {
      for (int64_t j = 0; j < size; ++j) {
        const auto rows = slots[j];
        const A grad = grads[j], weight = weights[j];
        for_channels<A>(slots.channels, [&]<int N>(int64_t d) POINTATTN_INLINE_LAMBDA {
          const int64_t own = j * slots.channels + d;
          if (table_k) add_to<N>(grad_keys + own, grad * rows.template sum<N>(table_k, d));
          if (to_q) rows.template add<N>(to_q, d, grad * load<N>(q + d));
          if (to_k) rows.template add<N>(to_k, d, grad * load<N>(k + own));
          if (to_v) rows.template add<N>(to_v, d, weight * load<N>(g + d));
        });
      }
    });
  }

  POINTATTN_INLINE void pull_back(int64_t i) {
    const Window<T, Channels>& w = window_;
    const int64_t stride = w.stride, axes = w.axes;
    const A* const grads = logit_grads_.data();
    T* const dq = dq_ + (w.points[i] * heads_ + w.head) * w.channels;
    const A scale = static_cast<A>(problem_.x.scale);
    w.each([&]<int N>(int64_t d) POINTATTN_INLINE_LAMBDA {
      store<N>(dq + d, w.template weigh<N>(grads, w.keys, kTableQ, d) * scale);
    });
    pull_back_vector_tables();
    const auto zero = [&](int, int64_t, A* line) { std::fill_n(line, stride, A{0}); };
    for (int a = 0; a < axes && sums_of(kTableBias); ++a) {
      w.add_line(bias_grads_.find(a, i, w.coordinate(a, i), stride, zero, to_bias_sums()), grads);
    }
  }

  const WindowProblem<T, Channels>& problem_;
  Window<T, Channels> window_;
  int64_t heads_;
  Rows<T> out_, rest_, dout_;
  const A* stats_;
  T *dq_, *dk_, *dv_;
  Buffer<A> incoming_, logit_grads_;
  KeySums<A, Channels> keys_, values_;
  Lines<A> bias_grads_;
  std::vector<int64_t> borrowed_;  // where each one's gradients begin
  std::vector<A> borrowed_sums_;
  int64_t pairs_ = 0, pairs_per_carry_ = 2048;
};

template <typename T, typename Channels>
void pull_back_all(const WindowProblem<T, Channels>& problem, const Params& params) {
  if (problem.x.is_cross) {  // Some keys may have no queries.
    for (const Tensor& grad : {*params.keys.dk, *params.keys.dv}) {
      std::fill_n(output_data<T>(grad), grad.numel(), T(0));
    }
  }
  const Shares shares(problem.x);
  std::vector<Backward<T, Channels>> parts(shares.parts, {problem, params});
  parallel_parts(shares.parts, shares.parts, [&](int64_t part, int64_t, int64_t) {
    shares.for_each(part, /*whole=*/true, [&](const Extent& extent, int64_t head, auto...) {
      parts[part].take_window(extent, head);
    });
    for (auto& sums : parts[part].tables) sums.carry();
  });
  for (const auto& part : parts) part.add_borrowed();
  for (int t = 0; t < kTables; ++t) {
    if (!params.dterms.tables[t]) continue;
    const Scalars<T> out(params.dterms.tables[t]);
    problem.for_elements(t, [&](int64_t theirs, int64_t ours) {
      double sum = 0;
      for (const auto& part : parts) sum += part.tables[t].total[ours];
      out.set(theirs, static_cast<Acc<T>>(sum));
    });
  }
}

}  // namespace

template <>
void Kernels<kTarget>::backward(const WindowParams& params) {
  dispatch_windows(params, [&](const auto& problem) { pull_back_all(problem, params); });
}

}  // namespace pointattn::attention::window
