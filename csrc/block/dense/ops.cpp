#include <torch/csrc/stable/ops.h>

#include <cmath>

#include "block/dense/steps.h"
#include "core/checks.h"
#include "core/library.h"
#include "core/text.h"

namespace pointattn::block::dense {
namespace {

// By its name. In PyTorch 2.10 and 2.11, AOTInductor hands an operator the wrong ScalarType.
using Type = std::optional<Text>;

// The checks of a call that computes in one type, and sums in the one that goes with it.
class Operands {
 public:
  const Checks check;
  const ScalarType dtype, sum_type;

  Operands(const char* op, const Tensor& x, const Type& given)
      : check(op, "x", x),
        dtype(given ? named_type(*given) : x.scalar_type()),
        sum_type(dtype == ScalarType::Double ? dtype : ScalarType::Float),
        casts_(given.has_value()) {
    if (x.dim() > 0) check.count("the rows of x", x.size(0));
  }

  // Returns it with contiguous rows, in one of the two types.
  Tensor rows(Name name, const Tensor& tensor, const Shape& shape, Name source = {}) const {
    check.shape(name, tensor, shape, source);
    check.floating(name, tensor);
    if (tensor.dim() > 1 && tensor.size(1) > kMaxRowStride) {
      check.fail(name, " must have at most 2^28 channels, got ", tensor.size(1));
    }
    const ScalarType own = tensor.scalar_type();
    if (own == dtype || own == sum_type) return with_contiguous_rows(tensor);
    if (!casts_ || own == ScalarType::Double) {
      check.fail(name, " must be ", describe(dtype), dtype == sum_type ? "" : " or float32",
                 casts_ ? " like dtype" : " like x", ", got ", describe(own));
    }
    return cast(tensor, sum_type);
  }

  Optional rows(Name name, const Optional& tensor, const Shape& shape, Name source) const {
    return tensor ? Optional(rows(name, *tensor, shape, source)) : std::nullopt;
  }

  Optional vector(Name name, const Optional& tensor, int64_t size, Name source) const {
    return tensor ? Optional(as_contiguous(rows(name, *tensor, {size}, source))) : std::nullopt;
  }

  Norm norm(const Text& name, double eps, bool allows_batch) const {
    if (!(eps >= 0) || std::isinf(eps))
      check.fail("eps must be finite and not negative, got ", eps);
    if (name == "none" || name == "layer") return name == "none" ? Norm::none : Norm::layer;
    if (name == "batch" && allows_batch) return Norm::batch;
    check.fail("norm must be 'none'", allows_batch ? ", 'batch'" : "", " or 'layer', got '", name,
               "'");
  }

  Activation activation(const Text& name) const {
    if (name == "gelu" || name == "relu")
      return name == "gelu" ? Activation::gelu : Activation::relu;
    if (name == "none") return Activation::none;
    check.fail("activation must be 'none', 'relu' or 'gelu', got '", name, "'");
  }

  DropPath drop_path(const Optional& noise, double rate, int64_t count) const {
    if (!(rate >= 0 && rate < 1)) check.fail("drop_rate must be in [0, 1), got ", rate);
    if (!noise && rate > 0) check.fail("drop_rate needs noise, got None");
    if (!noise) return {};
    check.shape("noise", *noise, {count}, "x");
    check.floating("noise", *noise);
    return {as_contiguous(cast(*noise, ScalarType::Float)), rate};
  }

  // The call's own, unless a wider residual or the caller asks for that of the sums.
  ScalarType result_type(const Optional& residual, bool is_widened = false) const {
    return is_widened || (residual && residual->scalar_type() != dtype) ? sum_type : dtype;
  }

 private:
  ScalarType named_type(const Text& name) const {
    using enum ScalarType;
    for (const ScalarType type : {Half, Float, Double, BFloat16}) {
      if (name == describe(type)) return type;
    }
    check.fail("dtype must be 'float16', 'bfloat16', 'float32' or 'float64', got '", name, "'");
  }

  bool casts_;
};

// The gradients that the bits of `wanted` ask for. Those count the forward operator's arguments.
class Gradients {
 public:
  Gradients(const Operands& operands, int64_t wanted) : operands_(operands), wanted_(wanted) {}

  // The target for the next argument.
  Optional next(const Optional& given) {
    const bool is_wanted = wanted_ & 1;
    wanted_ >>= 1;
    if (!is_wanted) return std::nullopt;
    if (!given) operands_.check.fail("wanted must name given arguments alone");
    types_.push_back(given->scalar_type());
    const ScalarType type = types_.back() == operands_.dtype ? operands_.dtype : operands_.sum_type;
    return targets_.emplace_back(empty(*given, given->sizes(), type));
  }

  void zero() {
    for (Tensor& target : targets_) torch::stable::zero_(target);
  }

  std::vector<Tensor> results() {
    for (size_t i = 0; i < targets_.size(); ++i) targets_[i] = cast(targets_[i], types_[i]);
    return targets_;
  }

 private:
  const Operands& operands_;
  int64_t wanted_;
  std::vector<Tensor> targets_;
  std::vector<ScalarType> types_;
};

FeedForward::Linear checked_linear(const Operands& operands, Name name, const Tensor& weight,
                                   Name bias_name, const Optional& bias, int64_t in, Name source) {
  const Tensor checked = as_contiguous(operands.rows(name, weight, {"C_out", in}, source));
  if (in == 0 && weight.size(0) > 0)
    operands.check.fail(name, " must have an input channel, got 0");
  return {checked, operands.vector(bias_name, bias, weight.size(0), name)};
}

FeedForward checked_feed_forward(const Operands& operands, const Tensor& x, const Tensor& weight,
                                 const Optional& bias, const Optional& hidden_weight,
                                 const Optional& hidden_bias, const Optional& norm_weight,
                                 const Optional& norm_bias, const Optional& residual,
                                 const Optional& noise, double drop_rate, const Text& norm,
                                 double eps, const Text& activation) {
  const Checks& check = operands.check;
  FeedForward call{.dtype = operands.dtype,
                   .x = operands.rows("x", x, {"N", "C"}),
                   .norm = operands.norm(norm, eps, false),
                   .eps = eps,
                   .activation = operands.activation(activation)};
  if (call.norm == Norm::none && (norm_weight || norm_bias)) {
    check.fail("norm_weight and norm_bias need norm='layer', got 'none'");
  }
  if (!hidden_weight && (hidden_bias || call.activation != Activation::none)) {
    check.fail("hidden_bias and activation need a hidden_weight, got None");
  }
  call.gain = operands.vector("norm_weight", norm_weight, x.size(1), "x");
  call.shift = operands.vector("norm_bias", norm_bias, x.size(1), "x");
  if (hidden_weight) {
    call.hidden = checked_linear(operands, "hidden_weight", *hidden_weight, "hidden_bias",
                                 hidden_bias, x.size(1), "x");
  }
  call.linear = checked_linear(operands, "weight", weight, "bias", bias,
                               hidden_weight ? hidden_weight->size(0) : x.size(1),
                               hidden_weight ? "hidden_weight" : "x");
  call.drop_path = operands.drop_path(noise, drop_rate, x.size(0));
  call.residual = operands.rows("residual", residual, {x.size(0), weight.size(0)}, {"x", "weight"});
  return call;
}

Tensor feed_forward(const Tensor& x, const Tensor& weight, const Optional& bias,
                    const Optional& hidden_weight, const Optional& hidden_bias,
                    const Optional& norm_weight, const Optional& norm_bias,
                    const Optional& residual, const Optional& noise, double drop_rate,
                    const Text& norm, double eps, const Text& activation, const Type& dtype) {
  const Operands operands("feed_forward", x, dtype);
  const FeedForward call =
      checked_feed_forward(operands, x, weight, bias, hidden_weight, hidden_bias, norm_weight,
                           norm_bias, residual, noise, drop_rate, norm, eps, activation);
  const Tensor out = empty(x, {x.size(0), weight.size(0)}, operands.result_type(residual));
  if (out.numel() > 0) forward(call, out);
  return out;
}

// The residual's gradient is `grad` itself, so `skip` stands in its place: it is added to that of
// x.
std::vector<Tensor> feed_forward_backward(const Tensor& grad, int64_t wanted, const Tensor& x,
                                          const Tensor& weight, const Optional& bias,
                                          const Optional& hidden_weight,
                                          const Optional& hidden_bias, const Optional& norm_weight,
                                          const Optional& norm_bias, const Optional& skip,
                                          const Optional& noise, double drop_rate, const Text& norm,
                                          double eps, const Text& activation, const Type& dtype) {
  const Operands operands("_feed_forward_backward", x, dtype);
  const FeedForward call =
      checked_feed_forward(operands, x, weight, bias, hidden_weight, hidden_bias, norm_weight,
                           norm_bias, std::nullopt, noise, drop_rate, norm, eps, activation);
  Gradients targets(operands, wanted);
  const FeedForwardGrads grads{operands.rows("grad", grad, {x.size(0), weight.size(0)}, "x"),
                               operands.rows("skip", skip, {x.size(0), x.size(1)}, "x"),
                               targets.next(x),
                               targets.next(weight),
                               targets.next(bias),
                               targets.next(hidden_weight),
                               targets.next(hidden_bias),
                               targets.next(norm_weight),
                               targets.next(norm_bias)};
  grad.numel() > 0 ? backward(call, grads) : targets.zero();
  return targets.results();
}

LinearNorm checked_linear_norm(const Operands& operands, const Tensor& x, const Optional& weight,
                               const Optional& bias, const Optional& norm_weight,
                               const Optional& norm_bias, const Optional& residual,
                               const Optional& mean, const Optional& variance,
                               const Optional& noise, const Optional& valid, double drop_rate,
                               const Text& norm, double eps, const Text& activation) {
  const Checks& check = operands.check;
  LinearNorm call{operands.dtype, std::nullopt, {operands.rows("x", x, {"N", "C"}), x.size(1)}};
  RowMap& map = call.map;
  const char* const source = weight ? "weight" : "x";
  if (weight) {
    call.weight = checked_linear(operands, "weight", *weight, {}, {}, x.size(1), "x").weight;
    map.width = weight->size(0);
  }
  map.bias = operands.vector("bias", bias, map.width, source);
  map.norm = operands.norm(norm, eps, true), map.eps = eps;
  if (mean.has_value() != variance.has_value() || (mean && map.norm != Norm::batch)) {
    check.fail("mean and variance go together, and with norm='batch'");
  }
  if (mean) {
    map.mean = cast(*operands.vector("mean", mean, map.width, source), operands.sum_type);
    map.variance =
        cast(*operands.vector("variance", variance, map.width, source), operands.sum_type);
  }
  map.gain = operands.vector("norm_weight", norm_weight, map.width, source);
  map.shift = operands.vector("norm_bias", norm_bias, map.width, source);
  map.drop_path = operands.drop_path(noise, drop_rate, x.size(0));
  if (valid) {
    check.shape("valid", *valid, {x.size(0)}, "x");
    if (valid->scalar_type() != ScalarType::Bool) {
      check.fail("valid must be bool, got ", describe(valid->scalar_type()));
    }
    map.valid = as_contiguous(*valid);
  }
  map.residual = operands.rows("residual", residual, {x.size(0), map.width}, source);
  map.activation = operands.activation(activation);
  return call;
}

// The second result holds the batch's moments, or nothing where they are not measured.
std::tuple<Tensor, Tensor> linear_norm(const Tensor& x, const Optional& weight,
                                       const Optional& bias, const Optional& norm_weight,
                                       const Optional& norm_bias, const Optional& residual,
                                       const Optional& mean, const Optional& variance,
                                       const Optional& noise, const Optional& valid,
                                       double drop_rate, const Text& norm, double eps,
                                       const Text& activation, bool widened, const Type& dtype) {
  const Operands operands("linear_norm", x, dtype);
  LinearNorm call =
      checked_linear_norm(operands, x, weight, bias, norm_weight, norm_bias, residual, mean,
                          variance, noise, valid, drop_rate, norm, eps, activation);
  const bool measures = call.map.norm == Norm::batch && !mean;
  const int64_t width = call.map.width;
  const Tensor out = empty(x, {x.size(0), width}, operands.result_type(residual, widened));
  Tensor moments = empty(x, {measures ? kMoments : 0, width}, operands.sum_type);
  if (measures) call.moments = moments;
  if (out.numel() == 0) return {out, torch::stable::zero_(moments)};
  forward(call, out);
  return {out, moments};
}

std::vector<Tensor> linear_norm_backward(const Tensor& grad, const Tensor& moments, int64_t wanted,
                                         const Tensor& x, const Optional& weight,
                                         const Optional& bias, const Optional& norm_weight,
                                         const Optional& norm_bias, const Optional& residual,
                                         const Optional& mean, const Optional& variance,
                                         const Optional& noise, const Optional& valid,
                                         double drop_rate, const Text& norm, double eps,
                                         const Text& activation, bool, const Type& dtype) {
  const Operands operands("_linear_norm_backward", x, dtype);
  LinearNorm call =
      checked_linear_norm(operands, x, weight, bias, norm_weight, norm_bias, residual, mean,
                          variance, noise, valid, drop_rate, norm, eps, activation);
  const int64_t width = call.map.width;
  if (call.map.norm == Norm::batch && !mean) {
    const Tensor checked = operands.rows("moments", moments, {kMoments, width});
    call.moments = cast(checked, operands.sum_type);
  }
  Gradients targets(operands, wanted);
  const LinearNormGrads grads{operands.rows("grad", grad, {x.size(0), width}, "x"),
                              targets.next(x),
                              targets.next(weight),
                              targets.next(bias),
                              targets.next(norm_weight),
                              targets.next(norm_bias),
                              targets.next(residual)};
  grad.numel() > 0 ? backward(call, grads) : targets.zero();
  return targets.results();
}

// x.sum(0), which PyTorch finds slowly for narrow rows.
Tensor column_sums(const Tensor& x, bool widened) {
  const Operands operands("_column_sums", x, std::nullopt);
  const Tensor rows = operands.rows("x", x, {"N", "C"});
  Tensor out = empty(x, {x.size(1)}, operands.result_type(std::nullopt, widened));
  if (x.numel() == 0) return torch::stable::zero_(out);
  sum_columns(rows, out);
  return out;
}

void track_moments(const Tensor& moments, const Tensor& mean, const Tensor& variance,
                   const Optional& batches, std::optional<double> momentum) {
  const Checks check("_track_moments", "running_mean", mean);
  check.features("running_mean", mean, {"C"});
  check.features("running_var", variance, {mean.size(0)}, "running_mean");
  check.shape("moments", moments, {kMoments, mean.size(0)}, "running_mean");
  if (batches) check.indices("num_batches_tracked", *batches, {}, nullptr, 0, kMaxCount);
  if (!mean.is_contiguous() || !variance.is_contiguous() ||
      (batches && batches->scalar_type() != ScalarType::Long)) {
    check.fail("the running statistics must be contiguous, and their counter int64");
  }
  const Tensor wide = as_contiguous(cast(moments, acc_type(mean)));
  if (mean.numel() == 0) return;
  on_target([&](auto target) { Kernels<target>::track(wide, mean, variance, batches, momentum); });
}

const Operator kOperators[] = {
    {"feed_forward(Tensor x, Tensor weight, Tensor? bias=None, Tensor? hidden_weight=None,"
     " Tensor? hidden_bias=None, Tensor? norm_weight=None, Tensor? norm_bias=None,"
     " Tensor? residual=None, Tensor? noise=None, float drop_rate=0., str norm='none',"
     " float eps=1e-5, str activation='none', str? dtype=None) -> Tensor",
     TORCH_BOX(&feed_forward)},
    {"_feed_forward_backward(Tensor grad, int wanted, Tensor x, Tensor weight, Tensor? bias,"
     " Tensor? hidden_weight, Tensor? hidden_bias, Tensor? norm_weight, Tensor? norm_bias,"
     " Tensor? skip, Tensor? noise, float drop_rate, str norm, float eps, str activation,"
     " str? dtype) -> Tensor[]",
     TORCH_BOX(&feed_forward_backward)},
    {"linear_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, Tensor? norm_weight=None,"
     " Tensor? norm_bias=None, Tensor? residual=None, Tensor? mean=None, Tensor? variance=None,"
     " Tensor? noise=None, Tensor? valid=None, float drop_rate=0., str norm='layer',"
     " float eps=1e-5, str activation='none', bool widened=False, str? dtype=None)"
     " -> (Tensor, Tensor)",
     TORCH_BOX(&linear_norm)},
    {"_linear_norm_backward(Tensor grad, Tensor moments, int wanted, Tensor x, Tensor? weight,"
     " Tensor? bias, Tensor? norm_weight, Tensor? norm_bias, Tensor? residual, Tensor? mean,"
     " Tensor? variance, Tensor? noise, Tensor? valid, float drop_rate, str norm, float eps,"
     " str activation, bool widened, str? dtype) -> Tensor[]",
     TORCH_BOX(&linear_norm_backward)},
    {"_column_sums(Tensor x, bool widened) -> Tensor", TORCH_BOX(&column_sums)},
    {"_track_moments(Tensor moments, Tensor(a!) running_mean, Tensor(b!) running_var,"
     " Tensor(c!)? num_batches_tracked, float? momentum) -> ()",
     TORCH_BOX(&track_moments)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::block::dense
