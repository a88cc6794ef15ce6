#include "attention/checks.h"
#include "attention/window/kernels.h"
#include "core/library.h"

namespace pointattn::attention::window {
namespace {

// One side's arguments, with their names.
struct GivenPartition {
  const char *features_name, *ptr_name, *order_name, *coords_name;
  const Tensor &features, &ptr, &order;
  const Optional& coords;
};

struct GivenKeys {
  const Optional &ptr, &order, &coords, &start;
};

// Coordinates may hold any value, so only their type and shape are checked.
std::optional<Index> checked_coords(const Checks& check, const GivenPartition& given,
                                    const Params& x) {
  using enum ScalarType;
  const char *const table = first_table(x), *const name = given.coords_name;
  const Optional& coords = given.coords;
  const int64_t points = given.features.size(0);
  if (table && !coords) {
    check.fail(table, " needs windows with ", name, " of shape (", points, ", ", x.axes,
               "), got None");
  }
  if (!coords) return std::nullopt;
  const ScalarType dtype = coords->scalar_type();
  if (dtype != Byte && dtype != Char && dtype != Short && dtype != Int && dtype != Long) {
    check.fail(name, " must be integers, got ", describe(dtype), "; see voxel_windows' bins");
  }
  if (!table) return std::nullopt;
  check.shape(name, *coords, {points, x.axes}, {given.features_name, table});
  if (x.rows == 0 && points > 0) check.fail(table, " must have at least one row, got 0");
  return Index(dtype == Char || dtype == Short ? cast(*coords, Int) : *coords, 0, 0);
}

Partition checked_partition(const Checks& check, const GivenPartition& given, const Params& x) {
  const int64_t points = given.features.size(0);
  check.shape(given.order_name, given.order, {points}, given.features_name);
  const Index order = check.permutation(given.order_name, given.order);
  return {check.ptr(given.ptr_name, given.ptr, points), order, checked_coords(check, given, x)};
}

WindowParams checked_windows(const Checks& check, Params given, const Tensor& ptr,
                             const Tensor& order, const Optional& coords, const GivenKeys& keys,
                             std::optional<double> scale) {
  const bool is_cross = keys.ptr || keys.order || keys.coords;
  if (is_cross && !(keys.ptr && keys.order)) {
    check.fail("the keys' own windows need both key_ptr and key_order, got None for ",
               keys.ptr ? "key_order" : "key_ptr");
  }
  if (!first_table(given)) given.pack = kPlainPack;
  const Params x = checked_params(check, given, scale, /*keys_are_queries=*/!is_cross);
  const Partition of_queries = checked_partition(
      check, {"q", "ptr", "order", "coords", *x.queries.q, ptr, order, coords}, x);
  Partition of_keys = of_queries;
  if (is_cross) {
    check.shape("key_ptr", *keys.ptr, {ptr.size(0)}, "ptr");
    of_keys = checked_partition(
        check,
        {"k", "key_ptr", "key_order", "key_coords", *x.keys.k, *keys.ptr, *keys.order, keys.coords},
        x);
  }
  Index start = of_keys.ptr;
  if (keys.start) {
    check.shape("key_start", *keys.start, {ptr.size(0) - 1}, "ptr");
    start = check.ascending("key_start", *keys.start, x.keys.k->size(0) + 1, "positions of keys");
    check.at_most("key_start", start, is_cross ? "key_ptr" : "ptr", of_keys.ptr);
  }
  return {x, of_queries, of_keys, start, is_cross, keys.start.has_value()};
}

std::tuple<Tensor, Tensor, Tensor> window_attention(
    const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& ptr, const Tensor& order,
    const Optional& coords, const Optional& table_q, const Optional& table_k,
    const Optional& table_v, const Optional& table_bias, std::optional<double> scale,
    bool with_rest, const Optional& key_ptr, const Optional& key_order, const Optional& key_coords,
    const Optional& key_start) {
  const Checks check("window_attention", "q", q);
  const Params given = given_params(q, k, v, {{table_q, table_k, table_v, table_bias}});
  WindowParams params = checked_windows(check, given, ptr, order, coords,
                                        {key_ptr, key_order, key_coords, key_start}, scale);
  allocate_results(params, with_rest);
  if (q.size(1) > 0) on_target([&](auto target) { Kernels<target>::forward(params); });
  return results_of(params, given);
}

std::vector<Tensor> window_attention_backward(
    const Tensor& grad, const Tensor& out, const Tensor& stats, const Tensor& rest,
    const std::vector<int64_t>& wanted, const Tensor& q, const Tensor& k, const Tensor& v,
    const Tensor& ptr, const Tensor& order, const Optional& coords, const Optional& table_q,
    const Optional& table_k, const Optional& table_v, const Optional& table_bias,
    std::optional<double> scale, const Optional& key_ptr, const Optional& key_order,
    const Optional& key_coords, const Optional& key_start) {
  const Checks check("_window_attention_backward", "q", q);
  const Params given = given_params(q, k, v, {{table_q, table_k, table_v, table_bias}});
  WindowParams params = checked_windows(check, given, ptr, order, coords,
                                        {key_ptr, key_order, key_coords, key_start}, scale);
  take_results(check, params, given, grad, out, stats, rest);
  allocate_gradients(check, params, wanted, /*summed_keys=*/false);
  if (!params.queries.dq) params.queries.dq = empty(q, params.queries.q->sizes());
  for (Optional* const target : {&params.keys.dk, &params.keys.dv}) {
    if (!*target) *target = empty(q, params.keys.k->sizes());
  }
  if (q.size(1) > 0) on_target([&](auto target) { Kernels<target>::backward(params); });
  return gradients_of(params, given, wanted);
}

const Operator kOperators[] = {
    {"window_attention(Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor order, Tensor? coords=None,"
     " Tensor? table_q=None, Tensor? table_k=None, Tensor? table_v=None, Tensor? table_bias=None,"
     " float? scale=None, bool with_rest=True, Tensor? key_ptr=None, Tensor? key_order=None,"
     " Tensor? key_coords=None, Tensor? key_start=None) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&window_attention)},
    {"_window_attention_backward(Tensor grad, Tensor out, Tensor stats, Tensor rest, int[] wanted,"
     " Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor order, Tensor? coords, Tensor? table_q,"
     " Tensor? table_k, Tensor? table_v, Tensor? table_bias, float? scale,"
     " Tensor? key_ptr=None, Tensor? key_order=None, Tensor? key_coords=None,"
     " Tensor? key_start=None) -> Tensor[]",
     TORCH_BOX(&window_attention_backward)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::attention::window
