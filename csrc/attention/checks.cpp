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

// Copies features or a table into the shape that the kernels take, unless they have it.
Tensor fitted(const Tensor& x, int64_t heads, int64_t channels, int pack) {
  const int64_t pack_bytes = pack * x.element_size();
  const bool aligned =
      x.stride(0) % pack == 0 && reinterpret_cast<uintptr_t>(x.const_data_ptr()) % pack_bytes == 0;
  if (x.size(-2) == heads && x.size(-1) == channels && (aligned || !x.is_cuda())) return x;
  std::vector<int64_t> sizes = x.sizes().vec();
  sizes.end()[-2] = heads, sizes.back() = channels;
  Tensor copy = empty(x, sizes);
  if (copy.numel() == 0) return copy;
  if (x.size(-1) < channels) torch::stable::zero_(copy);
  Tensor groups = torch::stable::view(copy, {-1, x.size(-2), heads / x.size(-2), channels});
  Tensor used = torch::stable::narrow(groups, -1, 0, x.size(-1));
  torch::stable::copy_(used, torch::stable::reshape(x, {used.size(0), x.size(-2), 1, x.size(-1)}));
  return copy;
}

Tensor unpadded(Tensor x, int64_t channels, ScalarType dtype) {
  if (x.size(-1) == channels) return cast(x, dtype);
  const Tensor used = torch::stable::narrow(x, -1, 0, channels);
  Tensor copy = empty(x, used.sizes(), dtype);
  return torch::stable::copy_(copy, used);
}

// The gradient of `given`, from that of its fitted copy.
Tensor unfitted(Tensor grad, const Tensor& given) {
  if (const int64_t heads = given.size(-2); grad.size(-2) != heads) {
    const Tensor groups =
        torch::stable::view(grad, {grad.size(0), heads, grad.size(1) / heads, grad.size(2)});
    grad = torch::stable::sum(groups, Sizes{2});
  }
  return unpadded(grad, given.size(-1), given.scalar_type());
}

void check_keys(const Checks& check, Params& x, bool keys_are_queries) {
  const Tensor& q = *x.queries.q;
  auto& [k, v, dk, dv] = x.keys;
  const int64_t heads = k->dim() == 3 ? k->size(1) : q.size(1);
  if (heads != q.size(1) && (heads == 0 || heads > q.size(1) || q.size(1) % heads)) {
    check.fail(Name("k"), " must have the ", q.size(1), " heads of ", Name("q"),
               " or a divisor of that, got shape ", describe(k->sizes()));
  }
  k = check.features("k", *k, {keys_are_queries ? Dim(q.size(0)) : Dim("M"), heads, q.size(2)},
                     "q");
  v = check.features("v", *v, {k->size(0), heads, "D_v"}, "k");
}

void check_tables(const Checks& check, Params& x) {
  const char* const first = first_table(x);
  Dim axes = "A", rows = "L";
  for (int t = 0; t < kTables; ++t) {
    Optional& table = x.terms.tables[t];
    if (!table) continue;
    Shape shape = {axes, rows, x.queries.q->size(1)};
    if (t != kTableBias) shape.push_back((t == kTableV ? x.keys.v : x.queries.q)->size(2));
    const bool follows_v = t == kTableV && x.keys.v->size(2) != x.queries.q->size(2);
    table = check.table(kNames[kFirstTable + t], *table, shape,
                        {follows_v ? "v" : "q", axes.letter ? nullptr : first});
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
  check_keys(check, x, keys_are_queries);
  check_tables(check, x);
  if (scale && !std::isfinite(*scale)) check.fail("scale must be finite, got ", *scale);
  x.scale = scale.value_or(1 / std::sqrt(std::max<int64_t>(q.size(2), 1)));
  int64_t channels = std::max(q.size(2), x.keys.v->size(2));
  if (q.is_cuda()) channels = ceil_div(std::max<int64_t>(channels, 1), x.pack) * x.pack;
  for (int position = 0; has_channels(position); ++position) {
    Optional& operand = *operands(x)[position];
    if (operand) operand = fitted(*operand, q.size(1), channels, x.pack);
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
  const auto like_out = [&](const Optional& x) {
    return x ? unpadded(*x, given.keys.v->size(2), q.scalar_type())
             : empty(q, {q.size(0), q.size(1), 0});
  };
  return {like_out(params.queries.out), *params.queries.stats, like_out(params.queries.rest)};
}

void take_results(const Checks& check, Params& params, const Params& given, const Tensor& dout,
                  const Tensor& out, const Tensor& stats, const Tensor& rest) {
  const Tensor& q = *given.queries.q;
  const auto like_out = [&](const char* name, const Tensor& x) {
    const Tensor rows = check.features(name, x, {q.size(0), q.size(1), given.keys.v->size(2)}, "q");
    return fitted(rows, params.heads(), params.channels(), params.pack);
  };
  const Tensor parts = check.table("stats", stats, {q.size(0), q.size(1), 2}, "q");
  params.queries.stats = as_contiguous(cast(parts, acc_type(q)));
  params.queries.out = like_out("out", out);
  params.queries.dout = like_out("grad", dout);
  if (has_rest(q)) params.queries.rest = like_out("rest", rest);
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
    results.push_back(unfitted(sums, operand));
  }
  return results;
}

}  // namespace pointattn::attention
