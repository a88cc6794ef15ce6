#include <torch/csrc/stable/ops.h>

#include <cmath>
#include <tuple>

#include "common/checks.h"
#include "common/library.h"
#include "neighbor_attention/kernels.h"

namespace pointattn {
namespace {

using Optional = std::optional<Tensor>;

// The operands in the order of the schema.
constexpr std::array kNames = {"q",       "k",       "v",          "table_q",
                               "table_k", "table_v", "table_bias", "bias"};
constexpr int kFirstTable = 3;

std::array<Optional*, kNames.size()> in_order(Operands& x) {
  auto& [table_q, table_k, table_v, table_bias] = x.tables;
  return {&x.q, &x.k, &x.v, &table_q, &table_k, &table_v, &table_bias, &x.bias};
}

bool has_channels(int position) {
  return position < kFirstTable + kVectorTables;
}

bool has_rest(const Tensor& q) {
  return q.scalar_type() != acc_type(q);
}

// On CUDA, a copy unless `x` has whole, aligned packs of channels.
Tensor padded(const Tensor& x) {
  const int64_t channels = x.size(-1), pack_bytes = kChannelPack * x.element_size();
  const int64_t wanted = ceil_div(std::max<int64_t>(channels, 1), kChannelPack) * kChannelPack;
  const bool aligned = x.stride(0) % kChannelPack == 0 &&
                       reinterpret_cast<uintptr_t>(x.const_data_ptr()) % pack_bytes == 0;
  if (!x.is_cuda() || (wanted == channels && aligned)) return x;
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.back() = wanted;
  Tensor copy = empty(x, sizes);
  Tensor used = torch::stable::narrow(copy, -1, 0, channels);
  torch::stable::zero_(copy);
  torch::stable::copy_(used, x);
  return copy;
}

Tensor unpadded(Tensor x, int64_t channels, ScalarType dtype) {
  if (x.size(-1) == channels) return cast(x, dtype);
  const Tensor used = torch::stable::narrow(x, -1, 0, channels);
  Tensor copy = empty(x, used.sizes(), dtype);
  return torch::stable::copy_(copy, used);
}

// Checks the tables in place. Returns the position of the first, which sets A and L for all.
std::optional<int> check_tables(const Checks& check, Operands& x) {
  std::optional<int> first;
  for (int t = 0; t < kTables; ++t) {
    if (!x.tables[t]) continue;
    Shape shape = {"A", "L", x.q->size(1), x.q->size(2)};
    std::string source = "q";
    if (t == kTableBias) shape.pop_back();
    if (first) {
      for (int d : {0, 1}) shape[d] = x.tables[*first]->size(d);
      source += std::string(" and ") + kNames[kFirstTable + *first];
    }
    x.tables[t] = check.table(kNames[kFirstTable + t], *x.tables[t], shape, source.c_str());
    first = first.value_or(t);
  }
  return first;
}

std::optional<Index> check_rel(const Checks& check, const Optional& rel, int64_t edges,
                               const std::string& name, const Tensor& table) {
  const int64_t axes = table.size(0), rows = table.size(1);
  if (axes < 1 || axes > kMaxAttentionAxes) {
    check.fail(name, " must have 1 to ", kMaxAttentionAxes, " axes, got ", axes);
  }
  check.count("the number of table rows", axes * rows);
  if (!rel) {
    check.fail(name, " needs a graph with rel of shape (", edges, ", ", axes, "), got None");
  }
  return check.rel(*rel, edges, axes, ("index and " + name).c_str(), rows);
}

Attention check_attention(const Checks& check, Operands x, const Tensor& ptr, const Tensor& index,
                          const Optional& rel, std::optional<double> scale) {
  x.q = check.features("q", *x.q, {"N", "H", "D"});
  const int64_t heads = x.q->size(1), channels = x.q->size(2);
  x.k = check.features("k", *x.k, {"M", heads, channels}, "q");
  x.v = check.features("v", *x.v, {x.k->size(0), heads, channels}, "k");
  const Index keys = check.index("index", index, "E", nullptr, -1, x.k->size(0));
  const int64_t edges = keys.view.size;
  const Index rows = check.ptr("ptr", ptr, edges);
  check.shape("ptr", ptr, {x.q->size(0) + 1}, "q, with a leading zero");
  if (x.bias) x.bias = check.table("bias", *x.bias, {edges, heads}, "index and q");
  std::optional<Index> bins;
  if (const std::optional<int> first = check_tables(check, x)) {
    bins = check_rel(check, rel, edges, kNames[kFirstTable + *first], *x.tables[*first]);
  }
  if (scale && !std::isfinite(*scale)) check.fail("scale must be finite, got ", *scale);
  for (int position = 0; has_channels(position); ++position) {
    if (Optional& operand = *in_order(x)[position]) operand = padded(*operand);
  }
  const int axes = bins ? static_cast<int>(rel->size(1)) : 0;
  return {x, rows, keys, bins, axes, scale.value_or(1 / std::sqrt(std::max<int64_t>(channels, 1)))};
}

std::tuple<Tensor, Tensor, Tensor> neighbor_attention(
    const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& ptr, const Tensor& index,
    const Optional& rel, const Optional& table_q, const Optional& table_k, const Optional& table_v,
    const Optional& table_bias, const Optional& bias, std::optional<double> scale) {
  const Checks check("neighbor_attention", "q", q);
  const Operands given = {q, k, v, {table_q, table_k, table_v, table_bias}, bias};
  const Attention attention = check_attention(check, given, ptr, index, rel, scale);
  const Attended result = {
      empty(q, attention.q->sizes()), empty(q, {q.size(0), q.size(1), 2}, acc_type(q)),
      empty(q, {q.size(0), q.size(1), has_rest(q) ? attention.channels() : 0})};
  if (q.size(1) > 0) {
    on_target([&](auto target) { NeighborKernels<target>::forward(attention, result); });
  }
  return {unpadded(result.out, q.size(2), q.scalar_type()), result.stats,
          has_rest(q) ? unpadded(result.rest, q.size(2), q.scalar_type()) : result.rest};
}

// The gradients of the operands whose positions in kNames are `wanted`.
std::vector<Tensor> neighbor_attention_backward(const Tensor& grad, const Tensor& out,
                                                const Tensor& stats, const Tensor& rest,
                                                const std::vector<int64_t>& wanted, const Tensor& q,
                                                const Tensor& k, const Tensor& v, const Tensor& ptr,
                                                const Tensor& index, const Optional& rel,
                                                const Optional& table_q, const Optional& table_k,
                                                const Optional& table_v, const Optional& table_bias,
                                                const Optional& bias, std::optional<double> scale) {
  const Checks check("_neighbor_attention_backward", "q", q);
  Operands given = {q, k, v, {table_q, table_k, table_v, table_bias}, bias};
  Attention attention = check_attention(check, given, ptr, index, rel, scale);
  const Shape shape(q.sizes().begin(), q.sizes().end());
  const Attended result = {
      padded(check.features("out", out, shape, "q")),
      as_contiguous(cast(check.table("stats", stats, {shape[0], shape[1], 2}, "q"), acc_type(q))),
      has_rest(q) ? padded(check.features("rest", rest, shape, "q")) : rest};
  const Tensor grad_out = padded(check.features("grad", grad, shape, "q"));
  if (q.is_cuda() && deterministic_algorithms()) {
    check.count("the number of edges in deterministic mode", index.numel());
  }

  Operands grads;
  for (const int64_t position : wanted) {
    if (position < 0 || position >= std::ssize(kNames) || !*in_order(given)[position] ||
        *in_order(grads)[position]) {
      check.fail("wanted must hold distinct positions of given operands, got ", describe(wanted));
    }
    const Tensor& operand = **in_order(attention)[position];
    Optional& target = *in_order(grads)[position];
    const bool summed = &target == &grads.k || &target == &grads.v;
    target = empty(q, operand.sizes(), summed ? acc_type(q) : operand.scalar_type());
  }
  if (q.size(1) > 0) {
    on_target([&](auto target) {
      NeighborKernels<target>::backward(attention, result, grad_out, grads);
    });
  }
  std::vector<Tensor> results;
  for (const int64_t position : wanted) {
    const Tensor& operand = **in_order(given)[position];
    const Tensor sums = *std::exchange(*in_order(grads)[position], std::nullopt);
    results.push_back(unpadded(sums, operand.size(-1), operand.scalar_type()));
  }
  return results;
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
