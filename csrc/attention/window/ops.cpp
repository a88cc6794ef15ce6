#include "attention/checks.h"
#include "attention/window/kernels.h"
#include "core/library.h"

namespace pointattn::attention::window {
namespace {

// Coordinates may hold any value, so only their type and shape are checked.
std::optional<Index> checked_coords(const Checks& check, const Optional& coords, const Params& x) {
  using enum ScalarType;
  const char* const table = first_table(x);
  const int64_t points = x.queries.q->size(0);
  if (table && !coords) {
    check.fail(table, " needs windows with coords of shape (", points, ", ", x.axes, "), got None");
  }
  if (!coords) return std::nullopt;
  const ScalarType dtype = coords->scalar_type();
  if (dtype != Byte && dtype != Char && dtype != Short && dtype != Int && dtype != Long) {
    check.fail("coords must be integers, got ", describe(dtype), "; see voxel_windows' bins");
  }
  if (!table) return std::nullopt;
  check.shape("coords", *coords, {points, x.axes}, {"q", table});
  if (x.rows == 0 && points > 0) check.fail(table, " must have at least one row, got 0");
  return Index(dtype == Char || dtype == Short ? cast(*coords, Int) : *coords, 0, 0);
}

WindowParams checked_windows(const Checks& check, const Params& given, const Tensor& ptr,
                             const Tensor& order, const Optional& coords,
                             std::optional<double> scale) {
  const Params x = checked_params(check, given, scale, /*keys_are_queries=*/true);
  const int64_t points = x.queries.q->size(0);
  check.shape("order", order, {points}, "q");
  const Index members = check.permutation("order", order), bounds = check.ptr("ptr", ptr, points);
  return {x, bounds, members, checked_coords(check, coords, x)};
}

std::tuple<Tensor, Tensor, Tensor> window_attention(
    const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& ptr, const Tensor& order,
    const Optional& coords, const Optional& table_q, const Optional& table_k,
    const Optional& table_v, const Optional& table_bias, std::optional<double> scale,
    bool with_rest) {
  const Checks check("window_attention", "q", q);
  const Params given = given_params(q, k, v, {{table_q, table_k, table_v, table_bias}});
  WindowParams params = checked_windows(check, given, ptr, order, coords, scale);
  allocate_results(params, with_rest);
  if (q.size(1) > 0) on_target([&](auto target) { Kernels<target>::forward(params); });
  return results_of(params, given);
}

std::vector<Tensor> window_attention_backward(const Tensor& grad, const Tensor& out,
                                              const Tensor& stats, const Tensor& rest,
                                              const std::vector<int64_t>& wanted, const Tensor& q,
                                              const Tensor& k, const Tensor& v, const Tensor& ptr,
                                              const Tensor& order, const Optional& coords,
                                              const Optional& table_q, const Optional& table_k,
                                              const Optional& table_v, const Optional& table_bias,
                                              std::optional<double> scale) {
  const Checks check("_window_attention_backward", "q", q);
  const Params given = given_params(q, k, v, {{table_q, table_k, table_v, table_bias}});
  WindowParams params = checked_windows(check, given, ptr, order, coords, scale);
  take_results(check, params, given, grad, out, stats, rest);
  allocate_gradients(check, params, wanted, /*summed_keys=*/false);
  for (Optional* const target : {&params.queries.dq, &params.keys.dk, &params.keys.dv}) {
    if (!*target) *target = empty(q, params.queries.q->sizes());
  }
  if (q.size(1) > 0) on_target([&](auto target) { Kernels<target>::backward(params); });
  return gradients_of(params, given, wanted);
}

const Operator kOperators[] = {
    {"window_attention(Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor order, Tensor? coords=None,"
     " Tensor? table_q=None, Tensor? table_k=None, Tensor? table_v=None, Tensor? table_bias=None,"
     " float? scale=None, bool with_rest=True) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&window_attention)},
    {"_window_attention_backward(Tensor grad, Tensor out, Tensor stats, Tensor rest, int[] wanted,"
     " Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor order, Tensor? coords, Tensor? table_q,"
     " Tensor? table_k, Tensor? table_v, Tensor? table_bias, float? scale) -> Tensor[]",
     TORCH_BOX(&window_attention_backward)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::attention::window
