#include <torch/csrc/stable/ops.h>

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

// Coordinates may hold any value, so only their type and shape are checked. Kernels read words.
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
  return Index(dtype == Int || dtype == Long ? *coords : cast(*coords, Int), 0, 0);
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

// The (N, H, D) whose rows begin at a column of contiguous rows.
Tensor heads_from(const Tensor& rows, int64_t column, int64_t heads, int64_t channels) {
  return strided_view(rows, {rows.size(0), heads, channels}, {rows.stride(0), channels, 1}, column);
}

// A projection of shape (N, 3 H D), as its q, k and v.
Params unpacked(const Checks& check, const Tensor& qkv, int64_t heads) {
  const Tensor rows = check.features("qkv", qkv, {"N", "3 H D"});
  if (qkv.size(1) % (3 * check.positive("heads", heads))) {
    check.fail("qkv must have a multiple of ", 3 * heads, " channels, got ", qkv.size(1));
  }
  const int64_t width = qkv.size(1) / 3;
  const auto part = [&](int i) { return heads_from(rows, i * width, heads, width / heads); };
  return given_params(part(0), part(1), part(2), {});
}

// Plain attention from one projection to (N, H D). Its gradient needs no joining.
std::tuple<Tensor, Tensor, Tensor> qkv_attention(const Tensor& qkv, int64_t heads,
                                                 const Tensor& ptr, const Tensor& order,
                                                 const Optional& key_start,
                                                 std::optional<double> scale, bool with_rest) {
  const Checks check("_qkv_attention", "qkv", qkv);
  const Params given = unpacked(check, qkv, heads);
  const Optional none;
  WindowParams params =
      checked_windows(check, given, ptr, order, none, {none, none, none, key_start}, scale);
  allocate_results(params, with_rest);
  on_target([&](auto target) { Kernels<target>::forward(params); });
  const auto [out, stats, rest] = results_of(params, given);
  return {torch::stable::flatten(out, 1), stats, rest};
}

Tensor qkv_attention_backward(const Tensor& grad, const Tensor& out, const Tensor& stats,
                              const Tensor& rest, const Tensor& qkv, int64_t heads,
                              const Tensor& ptr, const Tensor& order, const Optional& key_start,
                              std::optional<double> scale) {
  const Checks check("_qkv_attention_backward", "qkv", qkv);
  const Params given = unpacked(check, qkv, heads);
  const Optional none;
  WindowParams params =
      checked_windows(check, given, ptr, order, none, {none, none, none, key_start}, scale);
  const Sizes sizes = given.queries.q->sizes();
  const auto by_heads = [&](Name name, const Tensor& x) {
    return heads_from(check.features(name, x, {sizes[0], heads * sizes[2]}), 0, heads, sizes[2]);
  };
  take_results(check, params, given, by_heads("grad", grad), by_heads("out", out), stats, rest);
  const Tensor packed = empty(qkv, qkv.sizes());
  const Params parts = unpacked(check, packed, heads);
  const bool writes_in_place = params.channels() == sizes[2];
  if (writes_in_place) {
    params.queries.dq = parts.queries.q, params.keys.dk = parts.keys.k,
    params.keys.dv = parts.keys.v;
  } else {
    allocate_gradients(check, params, {0, 1, 2}, /*summed_keys=*/false);
  }
  on_target([&](auto target) { Kernels<target>::backward(params); });
  if (writes_in_place) return packed;
  const std::vector<Tensor> grads = gradients_of(params, given, {0, 1, 2});
  Tensor targets[] = {*parts.queries.q, *parts.keys.k, *parts.keys.v};
  for (int i = 0; i < 3; ++i) torch::stable::copy_(targets[i], grads[i]);
  return packed;
}

const Operator kOperators[] = {
    {"_qkv_attention(Tensor qkv, int heads, Tensor ptr, Tensor order, Tensor? key_start,"
     " float? scale, bool with_rest) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&qkv_attention)},
    {"_qkv_attention_backward(Tensor grad, Tensor out, Tensor stats, Tensor rest, Tensor qkv,"
     " int heads, Tensor ptr, Tensor order, Tensor? key_start, float? scale) -> Tensor",
     TORCH_BOX(&qkv_attention_backward)},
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
