#include "attention/checks.h"
#include "attention/graph/kernels.h"
#include "core/library.h"

namespace pointattn::attention::graph {
namespace {

GraphParams checked_graph(const Checks& check, const Params& given, const Tensor& ptr,
                          const Tensor& index, const Optional& rel, std::optional<double> scale) {
  Params x = checked_params(check, given, scale, /*keys_are_queries=*/false);
  const Index keys = check.index("index", index, "E", nullptr, -1, x.keys.k->size(0));
  const int64_t edges = keys.view.size;
  const Index rows = check.ptr("ptr", ptr, edges);
  check.shape("ptr", ptr, {x.queries.q->size(0) + 1}, {"q", "a leading zero"});
  if (Optional& bias = x.terms.bias)
    bias = check.table("bias", *bias, {edges, x.heads()}, {"index", "q"});
  const char* const table = first_table(x);
  if (!table) return {x, rows, keys};
  if (!rel) {
    check.fail(Name(table), " needs a graph with rel of shape (", edges, ", ", x.axes,
               "), got None");
  }
  return {x, rows, keys, check.rel(*rel, edges, x.axes, {"index", table}, x.rows)};
}

std::tuple<Tensor, Tensor, Tensor> neighbor_attention(
    const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& ptr, const Tensor& index,
    const Optional& rel, const Optional& table_q, const Optional& table_k, const Optional& table_v,
    const Optional& table_bias, const Optional& bias, std::optional<double> scale, bool with_rest) {
  const Checks check("neighbor_attention", "q", q);
  const Params given = given_params(q, k, v, {{table_q, table_k, table_v, table_bias}, bias});
  GraphParams params = checked_graph(check, given, ptr, index, rel, scale);
  allocate_results(params, with_rest);
  if (q.size(1) > 0) on_target([&](auto target) { Kernels<target>::forward(params); });
  return results_of(params, given);
}

std::vector<Tensor> neighbor_attention_backward(const Tensor& grad, const Tensor& out,
                                                const Tensor& stats, const Tensor& rest,
                                                const std::vector<int64_t>& wanted, const Tensor& q,
                                                const Tensor& k, const Tensor& v, const Tensor& ptr,
                                                const Tensor& index, const Optional& rel,
                                                const Optional& table_q, const Optional& table_k,
                                                const Optional& table_v, const Optional& table_bias,
                                                const Optional& bias, std::optional<double> scale) {
  const Checks check("_neighbor_attention_backward", "q", q);
  const Params given = given_params(q, k, v, {{table_q, table_k, table_v, table_bias}, bias});
  GraphParams params = checked_graph(check, given, ptr, index, rel, scale);
  take_results(check, params, given, grad, out, stats, rest);
  if (q.is_cuda() && deterministic_algorithms()) {
    check.count("the number of edges in deterministic mode", index.numel());
  }
  allocate_gradients(check, params, wanted, /*summed_keys=*/true);
  if (q.size(1) > 0) on_target([&](auto target) { Kernels<target>::backward(params); });
  return gradients_of(params, given, wanted);
}

const Operator kOperators[] = {
    {"neighbor_attention(Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor index, Tensor? rel=None,"
     " Tensor? table_q=None, Tensor? table_k=None, Tensor? table_v=None, Tensor? table_bias=None,"
     " Tensor? bias=None, float? scale=None, bool with_rest=True) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&neighbor_attention)},
    {"_neighbor_attention_backward(Tensor grad, Tensor out, Tensor stats, Tensor rest,"
     " int[] wanted, Tensor q, Tensor k, Tensor v, Tensor ptr, Tensor index, Tensor? rel,"
     " Tensor? table_q, Tensor? table_k, Tensor? table_v, Tensor? table_bias, Tensor? bias,"
     " float? scale) -> Tensor[]",
     TORCH_BOX(&neighbor_attention_backward)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::attention::graph
