#include "common/attention_call.h"

#include <torch/csrc/stable/ops.h>

#include <cmath>
#include <utility>

namespace pointattn {
namespace {

// The operands in the order of the schemas.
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

Tensor unpadded(Tensor x, int64_t channels, ScalarType dtype) {
  if (x.size(-1) == channels) return cast(x, dtype);
  const Tensor used = torch::stable::narrow(x, -1, 0, channels);
  Tensor copy = empty(x, used.sizes(), dtype);
  return torch::stable::copy_(copy, used);
}

}  // namespace

void check_features(const Checks& check, Operands& x, bool keys_are_queries) {
  x.q = check.features("q", *x.q, {"N", "H", "D"});
  const int64_t heads = x.q->size(1), channels = x.q->size(2);
  const Dim keys = keys_are_queries ? Dim(x.q->size(0)) : Dim("M");
  x.k = check.features("k", *x.k, {keys, heads, channels}, "q");
  x.v = check.features("v", *x.v, {x.k->size(0), heads, channels}, "k");
}

std::optional<TableShape> check_tables(const Checks& check, Operands& x) {
  std::optional<TableShape> first;
  for (int t = 0; t < kTables; ++t) {
    if (!x.tables[t]) continue;
    const char* const name = kNames[kFirstTable + t];
    Shape shape = {first ? Dim(first->axes) : "A", first ? Dim(first->rows) : "L", x.q->size(1)};
    if (t != kTableBias) shape.push_back(x.q->size(2));
    const std::string source = first ? "q and " + first->name : "q";
    x.tables[t] = check.table(name, *x.tables[t], shape, source.c_str());
    if (!first) first = {name, x.tables[t]->size(0), x.tables[t]->size(1)};
  }
  if (!first) return first;
  if (first->axes < 1 || first->axes > kMaxAttentionAxes) {
    check.fail(first->name, " must have 1 to ", kMaxAttentionAxes, " axes, got ", first->axes);
  }
  check.count("the number of table rows", first->axes * first->rows);
  return first;
}

double checked_scale(const Checks& check, std::optional<double> scale, const Tensor& q) {
  if (scale && !std::isfinite(*scale)) check.fail("scale must be finite, got ", *scale);
  return scale.value_or(1 / std::sqrt(std::max<int64_t>(q.size(2), 1)));
}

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

Operands padded(Operands x) {
  for (int position = 0; has_channels(position); ++position) {
    if (Optional& operand = *in_order(x)[position]) operand = padded(*operand);
  }
  return x;
}

Attended empty_result(const Operands& x) {
  const Tensor& q = *x.q;
  return {empty(q, q.sizes()), empty(q, {q.size(0), q.size(1), 2}, acc_type(q)),
          empty(q, {q.size(0), q.size(1), has_rest(q) ? q.size(2) : 0})};
}

std::tuple<Tensor, Tensor, Tensor> as_outputs(const Attended& result, const Tensor& q) {
  return {unpadded(result.out, q.size(2), q.scalar_type()), result.stats,
          has_rest(q) ? unpadded(result.rest, q.size(2), q.scalar_type()) : result.rest};
}

Tensor checked_like(const Checks& check, const char* name, const Tensor& tensor, const Tensor& q) {
  return padded(check.features(name, tensor, {q.size(0), q.size(1), q.size(2)}, "q"));
}

Attended checked_result(const Checks& check, const Attended& result, const Tensor& q) {
  const Tensor out = checked_like(check, "out", result.out, q);
  const Tensor stats = check.table("stats", result.stats, {q.size(0), q.size(1), 2}, "q");
  return {out, as_contiguous(cast(stats, acc_type(q))),
          has_rest(q) ? checked_like(check, "rest", result.rest, q) : result.rest};
}

Operands empty_gradients(const Checks& check, Operands x, const std::vector<int64_t>& wanted,
                         bool summed_keys) {
  Operands grads;
  for (const int64_t position : wanted) {
    if (position < 0 || position >= std::ssize(kNames) || !*in_order(x)[position] ||
        *in_order(grads)[position]) {
      check.fail("wanted must hold distinct positions of given operands, got ", describe(wanted));
    }
    const Tensor& operand = **in_order(x)[position];
    Optional& target = *in_order(grads)[position];
    const bool summed = summed_keys && (&target == &grads.k || &target == &grads.v);
    target = empty(operand, operand.sizes(), summed ? acc_type(operand) : operand.scalar_type());
  }
  return grads;
}

std::vector<Tensor> as_outputs(Operands grads, Operands given, const std::vector<int64_t>& wanted) {
  std::vector<Tensor> results;
  for (const int64_t position : wanted) {
    const Tensor& operand = **in_order(given)[position];
    const Tensor sums = *std::exchange(*in_order(grads)[position], std::nullopt);
    results.push_back(unpadded(sums, operand.size(-1), operand.scalar_type()));
  }
  return results;
}

}  // namespace pointattn
