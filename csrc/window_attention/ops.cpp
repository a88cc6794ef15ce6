#include "common/attention_call.h"
#include "common/library.h"
#include "window_attention/kernels.h"

namespace pointattn {
namespace {

// Coordinates may hold any value, so only their type and shape are checked.
std::optional<Index> check_coords(const Checks& check, const Optional& coords, int64_t points,
                                  const std::optional<TableShape>& table) {
  using enum ScalarType;
  if (table && !coords) {
    check.fail(table->name, " needs windows with coords of shape (", points, ", ", table->axes,
               "), got None");
  }
  if (!coords) return std::nullopt;
  const ScalarType dtype = coords->scalar_type();
  if (dtype != Byte && dtype != Char && dtype != Short && dtype != Int && dtype != Long) {
    check.fail("coords must be integers, got ", describe(dtype), "; see voxel_windows' bins");
  }
  if (!table) return std::nullopt;
  check.shape("coords", *coords, {points, table->axes}, ("q and " + table->name).c_str());
  if (table->rows == 0 && points > 0) check.fail(table->name, " must have at least one row, got 0");
  return Index(dtype == Char || dtype == Short ? cast(*coords, Int) : *coords, 0, 0);
}

WindowAttention check_attention(const Checks& check, Operands x, const Tensor& ptr,
                                const Tensor& order, const Optional& coords,
                                std::optional<double> scale) {
  check_features(check, x, /*keys_are_queries=*/true);
  const int64_t points = x.q->size(0);
  check.shape("order", order, {points}, "q");
  const Index members = check.permutation("order", order), bounds = check.ptr("ptr", ptr, points);
  const std::optional<TableShape> table = check_tables(check, x);
  const std::optional<Index> places = check_coords(check, coords, points, table);
  const int axes = table ? table->axes : 0, rows = table ? table->rows : 0;
  return {padded(x), bounds, members, places, axes, rows, checked_scale(check, scale, *x.q)};
}

std::tuple<Tensor, Tensor, Tensor> window_attention(
    const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& ptr, const Tensor& order,
    const Optional& coords, const Optional& table_q, const Optional& table_k,
    const Optional& table_v, const Optional& table_bias, std::optional<double> scale) {
  const Checks check("window_attention", "q", q);
  const Operands given = {q, k, v, {table_q, table_k, table_v, table_bias}};
  const WindowAttention attention = check_attention(check, given, ptr, order, coords, scale);
  const Attended result = empty_result(attention);
  if (q.size(1) > 0) {
    on_target([&](auto target) { WindowKernels<target>::forward(attention, result); });
  }
  return as_outputs(result, q);
}

// The gradients of the operands whose positions in Operands are `wanted`.
std::vector<Tensor> window_attention_backward(const Tensor& grad, const Tensor& out,
                                              const Tensor& stats, const Tensor& rest,
                                              const std::vector<int64_t>& wanted, const Tensor& q,
                                              const Tensor& k, const Tensor& v, const Tensor& ptr,
                                              const Tensor& order, const Optional& coords,
                                              const Optional& table_q, const Optional& table_k,
                                              const Optional& table_v, const Optional& table_bias,
                                              std::optional<double> scale) {
  const Checks check("_window_attention_backward", "q", q);
  const Operands given = {q, k, v, {table_q, table_k, table_v, table_bias}};
  const WindowAttention attention = check_attention(check, given, ptr, order, coords, scale);
  const Attended result = checked_result(check, {out, stats, rest}, q);
  const Tensor grad_out = checked_like(check, "grad", grad, q);
  Operands grads = empty_gradients(check, attention, wanted, /*summed_keys=*/false);
  for (Optional* const target : {&grads.q, &grads.k, &grads.v}) {
    if (!*target) *target = empty(q, attention.q->sizes());
  }
  if (q.size(1) > 0) {
    on_target(
        [&](auto target) { WindowKernels<target>::backward(attention, result, grad_out, grads); });
  }
  return as_outputs(std::move(grads), given, wanted);
}

const Operator kOperators[] = {
    {"window_attention(Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor order, Tensor? coords=None,"
     " Tensor? table_q=None, Tensor? table_k=None, Tensor? table_v=None, Tensor? table_bias=None,"
     " float? scale=None) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&window_attention)},
    {"_window_attention_backward(Tensor grad, Tensor out, Tensor stats, Tensor rest, int[] wanted,"
     " Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor order, Tensor? coords, Tensor? table_q,"
     " Tensor? table_k, Tensor? table_v, Tensor? table_bias, float? scale) -> Tensor[]",
     TORCH_BOX(&window_attention_backward)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn
