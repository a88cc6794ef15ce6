#include "common/attention_call.h"
#include "common/library.h"
#include "neighbor_attention/kernels.h"

namespace pointattn {
namespace {

Index check_rel(const Checks& check, const Optional& rel, int64_t edges, const TableShape& table) {
  if (!rel) {
    check.fail(table.name, " needs a graph with rel of shape (", edges, ", ", table.axes,
               "), got None");
  }
  return check.rel(*rel, edges, table.axes, ("index and " + table.name).c_str(), table.rows);
}

Attention check_attention(const Checks& check, Operands x, const Tensor& ptr, const Tensor& index,
                          const Optional& rel, std::optional<double> scale) {
  check_features(check, x, /*keys_are_queries=*/false);
  const Index keys = check.index("index", index, "E", nullptr, -1, x.k->size(0));
  const int64_t edges = keys.view.size;
  const Index rows = check.ptr("ptr", ptr, edges);
  check.shape("ptr", ptr, {x.q->size(0) + 1}, "q, with a leading zero");
  if (x.bias) x.bias = check.table("bias", *x.bias, {edges, x.q->size(1)}, "index and q");
  std::optional<Index> bins;
  if (const auto table = check_tables(check, x)) bins = check_rel(check, rel, edges, *table);
  const int axes = bins ? static_cast<int>(rel->size(1)) : 0;
  return {padded(x), rows, keys, bins, axes, checked_scale(check, scale, *x.q)};
}

std::tuple<Tensor, Tensor, Tensor> neighbor_attention(
    const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& ptr, const Tensor& index,
    const Optional& rel, const Optional& table_q, const Optional& table_k, const Optional& table_v,
    const Optional& table_bias, const Optional& bias, std::optional<double> scale) {
  const Checks check("neighbor_attention", "q", q);
  const Operands given = {q, k, v, {table_q, table_k, table_v, table_bias}, bias};
  const Attention attention = check_attention(check, given, ptr, index, rel, scale);
  const Attended result = empty_result(attention);
  if (q.size(1) > 0) {
    on_target([&](auto target) { NeighborKernels<target>::forward(attention, result); });
  }
  return as_outputs(result, q);
}

// The gradients of the operands whose positions in Operands are `wanted`.
std::vector<Tensor> neighbor_attention_backward(const Tensor& grad, const Tensor& out,
                                                const Tensor& stats, const Tensor& rest,
                                                const std::vector<int64_t>& wanted, const Tensor& q,
                                                const Tensor& k, const Tensor& v, const Tensor& ptr,
                                                const Tensor& index, const Optional& rel,
                                                const Optional& table_q, const Optional& table_k,
                                                const Optional& table_v, const Optional& table_bias,
                                                const Optional& bias, std::optional<double> scale) {
  const Checks check("_neighbor_attention_backward", "q", q);
  const Operands given = {q, k, v, {table_q, table_k, table_v, table_bias}, bias};
  const Attention attention = check_attention(check, given, ptr, index, rel, scale);
  const Attended result = checked_result(check, {out, stats, rest}, q);
  const Tensor grad_out = checked_like(check, "grad", grad, q);
  if (q.is_cuda() && deterministic_algorithms()) {
    check.count("the number of edges in deterministic mode", index.numel());
  }
  Operands grads = empty_gradients(check, attention, wanted, /*summed_keys=*/true);
  if (q.size(1) > 0) {
    on_target([&](auto target) {
      NeighborKernels<target>::backward(attention, result, grad_out, grads);
    });
  }
  return as_outputs(std::move(grads), given, wanted);
}

const Operator kOperators[] = {
    {"neighbor_attention(Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor index, Tensor? rel=None,"
     " Tensor? table_q=None, Tensor? table_k=None, Tensor? table_v=None, Tensor? table_bias=None,"
     " Tensor? bias=None, float? scale=None) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&neighbor_attention)},
    {"_neighbor_attention_backward(Tensor grad, Tensor out, Tensor stats, Tensor rest,"
     " int[] wanted, Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor index, Tensor? rel,"
     " Tensor? table_q, Tensor? table_k, Tensor? table_v, Tensor? table_bias, Tensor? bias,"
     " float? scale) -> Tensor[]",
     TORCH_BOX(&neighbor_attention_backward)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn
