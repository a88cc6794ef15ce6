#include "attention/checks.h"

#include <torch/csrc/stable/ops.h>

#include <bit>
#include <cmath>
#include <utility>

namespace pointattn::attention {
namespace {

// The operands in the order of the schemas.
constexpr std::array kNames = {"q",       "k",       "v",          "table_q",
                               "table_k", "table_v", "table_bias", "bias"};
constexpr int kFirstTable = 3;

using Operands = std::array<Optional*, kNames.size()>;

Operands operands(Params& x) {
  auto& [table_q, table_k, table_v, table_bias] = x.terms.tables;
  return {&x.queries.q, &x.keys.k, &x.keys.v,   &table_q,
          &table_k,     &table_v,  &table_bias, &x.terms.bias};
}

Operands gradients(Params& x) {
  auto& [table_q, table_k, table_v, table_bias] = x.dterms.tables;
  return {&x.queries.dq, &x.keys.dk, &x.keys.dv,  &table_q,
          &table_k,      &table_v,   &table_bias, &x.dterms.bias};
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

void check_tables(const Checks& check, Params& x) {
  const char* const first = first_table(x);
  Dim axes = "A", rows = "L";
  for (int t = 0; t < kTables; ++t) {
    Optional& table = x.terms.tables[t];
    if (!table) continue;
    Shape shape = {axes, rows, x.queries.q->size(1)};
    if (t != kTableBias) shape.push_back(x.queries.q->size(2));
    table =
        check.table(kNames[kFirstTable + t], *table, shape, {"q", axes.letter ? nullptr : first});
    axes = table->size(0), rows = table->size(1);
  }
  if (!first) return;
  if (axes.size < 1 || axes.size > kMaxAttentionAxes) {
    check.fail(Name(first), " must have 1 to ", kMaxAttentionAxes, " axes, got ", axes.size);
  }
  check.count("the number of table rows", axes.size * rows.size);
  x.axes = static_cast<int>(axes.size), x.rows = static_cast<int>(rows.size);
}

}  // namespace

Params given_params(const Tensor& q, const Tensor& k, const Tensor& v, const TermTensors& terms) {
  return {.queries = {.q = q}, .keys = {.k = k, .v = v}, .terms = terms};
}

Params checked_params(const Checks& check, Params x, std::optional<double> scale,
                      bool keys_are_queries) {
  const Tensor q = *(x.queries.q = check.features("q", *x.queries.q, {"N", "H", "D"}));
  const Dim keys = keys_are_queries ? Dim(q.size(0)) : Dim("M");
  x.keys.k = check.features("k", *x.keys.k, {keys, q.size(1), q.size(2)}, "q");
  x.keys.v = check.features("v", *x.keys.v, {x.keys.k->size(0), q.size(1), q.size(2)}, "k");
  check_tables(check, x);
  if (scale && !std::isfinite(*scale)) check.fail("scale must be finite, got ", *scale);
  x.scale = scale.value_or(1 / std::sqrt(std::max<int64_t>(q.size(2), 1)));
  for (int position = 0; has_channels(position); ++position) {
    if (Optional& operand = *operands(x)[position]) operand = padded(*operand);
  }
  return x;
}

const char* first_table(const Params& params) {
  const unsigned given = params.terms.given_tables();
  return given ? kNames[kFirstTable + std::countr_zero(given)] : nullptr;
}

void allocate_results(Params& params, bool with_rest) {
  const Tensor& q = *params.queries.q;
  params.queries.out = empty(q, q.sizes());
  params.queries.stats = empty(q, {q.size(0), q.size(1), 2}, acc_type(q));
  if (with_rest && has_rest(q)) params.queries.rest = empty(q, q.sizes());
}

std::tuple<Tensor, Tensor, Tensor> results_of(const Params& params, const Params& given) {
  const Tensor& q = *given.queries.q;
  const auto like_q = [&](const Optional& x) {
    return x ? unpadded(*x, q.size(2), q.scalar_type()) : empty(q, {q.size(0), q.size(1), 0});
  };
  return {like_q(params.queries.out), *params.queries.stats, like_q(params.queries.rest)};
}

void take_results(const Checks& check, Params& params, const Params& given, const Tensor& dout,
                  const Tensor& out, const Tensor& stats, const Tensor& rest) {
  const Tensor& q = *given.queries.q;
  const auto like_q = [&](const char* name, const Tensor& x) {
    return padded(check.features(name, x, {q.size(0), q.size(1), q.size(2)}, "q"));
  };
  const Tensor parts = check.table("stats", stats, {q.size(0), q.size(1), 2}, "q");
  params.queries.stats = as_contiguous(cast(parts, acc_type(q)));
  params.queries.out = like_q("out", out);
  params.queries.dout = like_q("grad", dout);
  if (has_rest(q)) params.queries.rest = like_q("rest", rest);
}

void allocate_gradients(const Checks& check, Params& params, const std::vector<int64_t>& wanted,
                        bool summed_keys) {
  for (const int64_t position : wanted) {
    if (position < 0 || position >= std::ssize(kNames) || !*operands(params)[position] ||
        *gradients(params)[position]) {
      check.fail("wanted must hold distinct positions of given operands, got ", describe(wanted));
    }
    const Tensor& operand = **operands(params)[position];
    Optional& target = *gradients(params)[position];
    const bool summed = summed_keys && (&target == &params.keys.dk || &target == &params.keys.dv);
    target = empty(operand, operand.sizes(), summed ? acc_type(operand) : operand.scalar_type());
  }
}

std::vector<Tensor> gradients_of(Params& params, Params given, const std::vector<int64_t>& wanted) {
  std::vector<Tensor> results;
  for (const int64_t position : wanted) {
    const Tensor& operand = **operands(given)[position];
    const Tensor sums = *std::exchange(*gradients(params)[position], std::nullopt);
    results.push_back(unpadded(sums, operand.size(-1), operand.scalar_type()));
  }
  return results;
}

}  // namespace pointattn::attention
