#include <torch/csrc/stable/ops.h>

#include "attention/vector/kernels.h"
#include "core/checks.h"
#include "core/library.h"
#include "core/text.h"

namespace pointattn::attention::vector {
namespace {

using Optional = std::optional<Tensor>;

constexpr const char* kNames[] = {"edge",   "q",     "k",      "offsets", "mix",
                                  "affine", "drift", "hidden", "encoder"};
constexpr int kMostAxes = 16;

// Operands that are absent or of another rank are refused later, by their shapes.
int64_t size_of(const Optional& tensor, int64_t axis) {
  return tensor && axis < tensor->dim() ? tensor->size(axis) : 0;
}

// Cuts off or appends zeros, along the last two axes.
Tensor resized(const Tensor& x, const std::vector<int64_t>& sizes) {
  const int64_t last = x.dim() - 1, columns = sizes[last] - x.size(last),
                rows = sizes[last - 1] - x.size(last - 1);
  const auto address = reinterpret_cast<uintptr_t>(x.const_data_ptr());
  const bool is_in_packs = address % (4 * x.element_size()) == 0 && x.stride(last - 1) % 4 == 0;
  if (columns == 0 && rows == 0 && is_in_packs) return x;
  return as_contiguous(torch::stable::pad(x, {0, columns, 0, rows}));
}

std::array<std::vector<int64_t>, kOperands> sizes_of(const Params& x, const Tensor& k) {
  std::vector<int64_t> keys = k.sizes().vec();
  keys.back() = x.channels;
  return {{{x.slots, x.points, x.groups},
           {x.points, x.channels},
           keys,
           {x.slots, x.points, x.axes},
           {x.groups, x.channels},
           {2, x.channels},
           {2, x.channels},
           {x.hidden, x.axes},
           {x.channels, x.hidden}}};
}

void check_choices(const Checks& check, const Params& x, const std::vector<int64_t>& wanted) {
  const auto has = [&](Operand operand) { return x.given[operand].has_value(); };
  const auto uses = [&](Operand operand) {
    return has(operand) || std::ranges::count(wanted, operand);
  };
  for (const int64_t i : wanted) {
    const bool may_be_absent = i == kEdge || i == kQuery || i == kDrift;
    if (i < 0 || i >= kOperands || i == kOffsets || !(may_be_absent || has(Operand(i))) ||
        std::ranges::count(wanted, i) > 1) {
      check.fail("wanted must list different operands that have derivatives, got ",
                 describe(wanted));
    }
  }
  if (has(kOffsets) != has(kHidden) || has(kHidden) != has(kEncoder)) {
    check.fail("offsets, hidden and encoder must be given together");
  }
  if (uses(kEdge) && !has(kMix)) check.fail("edge needs mix, got None");
  if (x.form != Form::relation && (uses(kAffine) || uses(kDrift))) {
    check.fail("affine and drift belong to the form 'relation' alone");
  }
  if (x.axes > kMostAxes)
    check.fail("offsets must have at most ", kMostAxes, " axes, got ", x.axes);
}

std::vector<Tensor> relation_partials(const Optional& edge, const Optional& q, const Tensor& k,
                                      const Optional& offsets, const Optional& mix,
                                      const Optional& affine, const Optional& drift,
                                      const Optional& hidden, const Optional& encoder,
                                      const Optional& index, const Optional& valid,
                                      const Text& form, bool skips_missing,
                                      const std::vector<int64_t>& wanted) {
  const Checks check("_relation_partials", "k", k);
  if (form != "relation" && form != "product" && form != "weighted") {
    check.fail("form must be 'relation', 'product' or 'weighted', got '", form, "'");
  }
  check.features("k", k, index ? Shape{"M", "C"} : Shape{"K", "N", "C"});
  const Operands given{edge, q, k, offsets, mix, affine, drift, hidden, encoder};
  Params x{form == "relation"  ? Form::relation
           : form == "product" ? Form::product
                               : Form::weighted,
           given};
  if (index) x.index = check.indices("index", *index, {"K", "N"}, nullptr, -1, k.size(0));
  x.skips_missing = skips_missing;
  x.slots = index.value_or(k).size(0), x.points = index.value_or(k).size(1);
  x.channels = check.positive("the channels of k", k.size(k.dim() - 1));
  x.groups = size_of(mix, 0), x.hidden = size_of(hidden, 0), x.axes = size_of(hidden, 1);
  check.count("the number of edges",
              std::max<int64_t>(x.slots, 1) * (x.points + 16));  // in whole tiles
  check.count("the rows of k", k.size(0));
  check_choices(check, x, wanted);
  if (valid) {
    check.shape("valid", *valid, {x.points}, "index");
    if (valid->scalar_type() != ScalarType::Bool) {
      check.fail("valid must be bool, got ", describe(valid->scalar_type()));
    }
    x.valid = as_contiguous(*valid);
  }

  const auto sizes = sizes_of(x, k);
  for (int* size : {&x.groups, &x.channels, &x.axes, &x.hidden}) *size = ceil_div(*size, 4) * 4;
  const auto padded = sizes_of(x, k);
  const ScalarType wide = acc_type(k), narrow = k.is_cpu() ? wide : k.scalar_type();
  for (int i = 0; i < kOperands; ++i) {
    if (!given[i]) continue;
    const Shape shape(sizes[i].begin(), sizes[i].end());
    const Tensor rows = i < kMix ? check.features(kNames[i], *given[i], shape)
                                 : check.table(kNames[i], *given[i], shape);
    x.given[i] =
        i < kMix ? resized(cast(rows.dim() == 3 ? as_contiguous(rows) : rows, narrow), padded[i])
                 : cast(rows, wide);
  }
  for (const int64_t i : wanted) {
    x.wanted[i] = i < kMix ? empty(k, padded[i], i == kKey && index ? wide : narrow)
                           : empty(k, sizes[i], wide);
  }
  on_target([&](auto target) { Kernels<target>::partials(x); });

  std::vector<Tensor> results;
  for (const int64_t i : wanted) {
    const ScalarType usual = i < kMix ? k.scalar_type() : wide;
    results.push_back(cast(i < kMix ? resized(*x.wanted[i], sizes[i]) : *x.wanted[i],
                           given[i] ? given[i]->scalar_type() : usual));
  }
  return results;
}

// Its rows are padded to a multiple of 4, and it has the accumulation type of `like`.
Tensor group_matrix(const Tensor& like, int64_t groups, int64_t channels, int64_t run) {
  const Checks check("_group_matrix", "like", like);
  check.positive("groups", groups), check.count("channels", channels), check.positive("run", run);
  const Tensor out = empty(like, {ceil_div(groups, 4) * 4, channels}, acc_type(like));
  on_target([&](auto target) { Kernels<target>::group_matrix(groups, run, out); });
  return out;
}

const Operator kOperators[] = {
    {"_relation_partials(Tensor? edge, Tensor? q, Tensor k, Tensor? offsets, Tensor? mix,"
     " Tensor? affine, Tensor? drift, Tensor? hidden, Tensor? encoder, Tensor? index,"
     " Tensor? valid, str form, bool skips_missing, int[] wanted) -> Tensor[]",
     TORCH_BOX(&relation_partials)},
    {"_group_matrix(Tensor like, int groups, int channels, int run) -> Tensor",
     TORCH_BOX(&group_matrix)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::attention::vector
