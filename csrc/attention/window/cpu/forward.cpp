// window_attention forward. Threads take equal shares of the pairs, a query at a time.
#include "attention/window/cpu/window.h"

namespace pointattn::attention::window {
namespace {

template <typename T, typename Channels>
void attend_all(const WindowProblem<T, Channels>& problem, const Params& params) {
  using A = Acc<T>;
  const int64_t heads = problem.x.heads();
  T *const out = output_data<T>(*params.queries.out), *const rest =
                                                          data_or_null<T>(params.queries.rest);
  A* const stats = output_data<A>(*params.queries.stats);
  const Shares shares(problem.x);
  parallel_parts(shares.parts, shares.parts, [&](int64_t part, int64_t, int64_t) {
    Window window(problem);
    const auto attend = [&](const Extent& extent, int64_t h, int64_t first, int64_t last) {
      const int64_t size = extent.keys;
      window.enter(extent, h, /*with_value_columns=*/false);
      A* const weights = window.logits.data();
      for (int64_t i = first; i < last; ++i) {
        window.look_ahead(i);
        window.find_logits(window.member_of_query(i));
        const int64_t row = window.points[window.member_of_query(i)] * heads + h;
        const A highest = stats[2 * row] = highest_logit(weights, size);
        const A sum = stats[2 * row + 1] = exponentiate(weights, size, highest, A{1});
        window.each([&]<int N>(int64_t d) POINTATTN_INLINE_LAMBDA {
          const auto total = window.template weigh<N>(weights, window.values, kTableV, d);
          store_out<N>(out, rest, row * window.channels + d, total * normaliser(sum));
        });
      }
    };
    shares.for_each(part, /*whole=*/false, attend);
  });
}

}  // namespace

template <>
void Kernels<kTarget>::forward(const WindowParams& params) {
  dispatch_windows(params, [&](const auto& problem) { attend_all(problem, params); });
}

}  // namespace pointattn::attention::window
