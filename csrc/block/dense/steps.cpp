#include "block/dense/steps.h"

#include <torch/csrc/stable/ops.h>

#include "core/library.h"

namespace pointattn::block::dense {
namespace {

using torch::stable::detail::from;

#ifdef POINTATTN_CUDA
constexpr bool kIsCuda = true;
#else
constexpr bool kIsCuda = false;
#endif

// Elements of hidden features that one CPU thread should keep in its cache, and its least rows.
constexpr int64_t kCachedElements = 1 << 17, kLeastRows = 1024;

using Cuda = Kernels<Target::cuda>;

Tensor multiply(const Tensor& a, const Tensor& b, const Tensor& out) {
  StableIValue stack[] = {from(a), from(b), from(out)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::mm", "out", stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

Tensor transposed(const Tensor& matrix) {
  return torch::stable::transpose(matrix, 0, 1);
}

Tensor narrowed(Tensor x, int axis, int64_t first, int64_t count) {
  return count == x.size(axis) ? x : torch::stable::narrow(x, axis, first, count);
}

Tensor row_of(const Tensor& matrix, int64_t row) {
  return strided_view(matrix, {matrix.size(1)}, {1}, row * matrix.stride(0));
}

bool fits_on_chip(const FeedForward& call, const Optional& grad = {}, const Optional& skip = {}) {
  if constexpr (kIsCuda) return Cuda::fits_on_chip(call, grad, skip);
  return false;
}

// One call's steps. A GPU's half types take our own products, whose left factors are padded with
// zeros to 16 bytes. All else takes PyTorch's, in the type of the sums.
class Steps {
 public:
  Steps(ScalarType dtype, const Tensor& like) : dtype_(dtype), like_(like) {}

  ScalarType sum_type() const { return dtype_ == ScalarType::Double ? dtype_ : ScalarType::Float; }
  ScalarType factor_type() const { return kIsCuda ? dtype_ : sum_type(); }
  bool is_tiled() const { return factor_type() != sum_type(); }

  Tensor new_factor(int64_t rows, int64_t width) const {
    return empty(like_, {rows, is_tiled() ? ceil_div(width, 8) * 8 : width}, factor_type());
  }

  // Whether it can be a left factor as it is.
  bool is_ready(const Tensor& x) const {
    if (x.scalar_type() != factor_type()) return false;
    return !is_tiled() || (x.stride(0) % 8 == 0 && x.size(1) % 8 == 0 &&
                           reinterpret_cast<uintptr_t>(x.const_data_ptr()) % 16 == 0);
  }

  Tensor map(const RowMap& map, const Tensor& out) const {
    on_target([&](auto target) { Kernels<target>::map_rows(dtype_, map, out); });
    return out;
  }

  // The result of a map that has at most a norm or a drop path.
  Tensor factor(const RowMap& rows) const {
    if (rows.norm == Norm::none && !rows.drop_path.noise && is_ready(rows.x)) return rows.x;
    return map(rows, new_factor(rows.x.size(0), rows.width));
  }

  std::vector<Factor> prepare(std::vector<Factor> factors) const {
    if (is_tiled()) return factors;
    for (Factor& factor : factors) factor.weight = cast(factor.weight, sum_type());
    return factors;
  }

  // The map of end.x @ factor, which has no norm.
  Tensor product(RowMap end, const Factor& factor, const Tensor& out) const {
    if constexpr (kIsCuda) {
      if (is_tiled()) return Cuda::multiply(end, factor, out), out;
    }
    const bool is_bare =
        !end.bias && !end.drop_path.noise && !end.residual && end.activation == Activation::none;
    const Tensor sums = is_ready(out) ? out : new_factor(out.size(0), end.width);
    end.x = multiply(end.x, factor.is_backward ? factor.weight : transposed(factor.weight), sums);
    return is_bare && is_ready(out) ? out : map(end, out);
  }

  Tensor product(const Tensor& x, const Factor& factor) const {
    return product({.x = x, .width = factor.width()}, factor,
                   new_factor(x.size(0), factor.width()));
  }

  // Gives the hidden features again, and their gradient before the activation. It may take `dbias`.
  std::pair<Tensor, Tensor> hidden_backward(RowMap hidden, const Factor& first, const Tensor& grad,
                                            const Factor& second, Optional& dbias) {
    if constexpr (kIsCuda) {
      if (is_tiled()) {
        const Tensor out = new_factor(grad.size(0), hidden.width), dx = empty(out, out.sizes());
        return Cuda::hidden_backward(hidden, first, grad, second, out, dx), std::pair{out, dx};
      }
    }
    hidden.x = product(hidden.x, first);
    const Tensor dx = product(grad, second);
    map_backward(hidden, {.grad = dx, .dx = dx, .out = hidden.x},
                 {{{}, {}, std::exchange(dbias, {})}});
    return {hidden.x, dx};
  }

  // Of a linear layer that took x, which only `dweight` needs.
  void parameter_grads(const Tensor& grad, const Optional& x, Optional dweight,
                       const Optional& dbias) {
    if (is_tiled() && dweight) return layers_.push_back({grad, *x, *dweight, dbias});
    if (dbias)
      map_backward({.x = grad, .width = dbias->numel()}, {.grad = grad}, {{{}, {}, dbias}});
    if (!dweight) return;
    const bool is_wide = dweight->scalar_type() == sum_type();
    const Tensor sums =
        multiply(transposed(grad), *x, is_wide ? *dweight : empty(*x, dweight->sizes()));
    if (!is_wide) torch::stable::copy_(*dweight, sums);
  }

  // The sums reach their targets with the next add_up().
  void map_backward(const RowMap& map, const RowGrads& grads,
                    const std::array<Optional, kSums>& targets) {
    const Tensor parts = on_target(
        [&](auto target) { return Kernels<target>::map_rows_backward(dtype_, map, grads); });
    for (int sum = 0; sum < kSums; ++sum) {
      if (targets[sum]) totals_.push_back({parts, sum * map.width, *targets[sum]});
    }
  }

  void add_up() {
    if constexpr (kIsCuda) {
      if (!layers_.empty()) defer(Cuda::weight_grads(std::exchange(layers_, {})));
    }
    if (!totals_.empty()) on_target([&](auto target) { Kernels<target>::add_up(dtype_, totals_); });
    totals_.clear();
  }

  void backward_on_chip(const FeedForward& call, const FeedForwardGrads& grads) {
    if constexpr (kIsCuda) defer(Cuda::backward_on_chip(call, grads));
  }

 private:
  void defer(std::vector<Total> totals) { std::ranges::move(totals, std::back_inserter(totals_)); }

  ScalarType dtype_;
  const Tensor& like_;
  std::vector<WeightGrad> layers_;  // They share one launch.
  std::vector<Total> totals_;
};

RowMap input_of(const FeedForward& call) {
  return {.x = call.x,
          .width = call.x.size(1),
          .norm = call.norm,
          .eps = call.eps,
          .gain = call.gain,
          .shift = call.shift};
}

// Of the product of x with the first weight.
RowMap hidden_of(const FeedForward& call, const Tensor& x) {
  return {.x = x,
          .width = call.hidden->weight.size(0),
          .bias = call.hidden->bias,
          .activation = call.activation};
}

// That of the last layer comes last.
std::vector<Factor> factors_of(const Steps& steps, const FeedForward& call) {
  if (!call.hidden) return steps.prepare({{call.linear.weight}});
  return steps.prepare({{call.hidden->weight}, {call.linear.weight}});
}

void forward_by_products(const Steps& steps, const FeedForward& call,
                         const std::vector<Factor>& factors, const Tensor& out) {
  Tensor x = steps.factor(input_of(call));
  if (call.hidden) {
    x = steps.product(hidden_of(call, x), factors[0],
                      steps.new_factor(x.size(0), factors[0].width()));
  }
  steps.product({.x = x,
                 .width = call.out_channels(),
                 .bias = call.linear.bias,
                 .drop_path = call.drop_path,
                 .residual = call.residual},
                factors.back(), out);
}

void backward_by_products(Steps& steps, const FeedForward& call, const FeedForwardGrads& grads) {
  std::vector<Factor> factors{{call.first().weight, true}};
  if (call.hidden) {
    factors.push_back({call.hidden->weight});
    factors.push_back({call.linear.weight, true});
  }
  factors = steps.prepare(std::move(factors));
  Tensor grad =
      steps.factor({.x = grads.grad, .width = call.out_channels(), .drop_path = call.drop_path});
  const Optional& dweight = call.hidden ? grads.dhidden_weight : grads.dweight;
  Optional x, dbias = call.hidden ? grads.dhidden_bias : grads.dbias;
  if (call.hidden) {
    x = steps.factor(input_of(call));
    const auto [hidden, dhidden] =
        steps.hidden_backward(hidden_of(call, *x), factors[1], grad, factors[2], dbias);
    steps.parameter_grads(std::exchange(grad, dhidden), hidden, grads.dweight, grads.dbias);
  }

  if (call.norm == Norm::none && grads.dx) {
    steps.product({.x = grad, .width = call.x.size(1), .residual = grads.skip}, factors[0],
                  *grads.dx);
  } else if (grads.dx || grads.dgain || grads.dshift) {
    RowGrads pass{.grad = steps.product(grad, factors[0]), .skip = grads.skip, .dx = grads.dx};
    if (!x && dweight) x = pass.out = steps.new_factor(grad.size(0), call.x.size(1));
    steps.map_backward(input_of(call), pass, {{grads.dgain, grads.dshift, {}}});
  }
  if (!x && dweight) x = steps.factor(input_of(call));
  steps.parameter_grads(grad, x, dweight, dbias);
}

void backward(Steps& steps, const FeedForward& call, const FeedForwardGrads& grads) {
  if (!fits_on_chip(call, grads.grad, grads.skip)) return backward_by_products(steps, call, grads);
  steps.backward_on_chip(call, grads);
}

FeedForward linear_of(const LinearNorm& call) {
  return {.dtype = call.dtype, .x = call.map.x, .linear = {*call.weight}};
}

// A narrow Linear and LayerNorm are one kernel each way.
std::optional<FeedForward> whole_on_chip(const LinearNorm& call, const Optional& grad = {}) {
  const RowMap& map = call.map;
  if (!call.weight || map.norm != Norm::layer || map.valid || map.activation != Activation::none) {
    return {};
  }
  FeedForward whole{.dtype = call.dtype,
                    .x = map.x,
                    .norm = map.norm,
                    .eps = map.eps,
                    .gain = map.gain,
                    .shift = map.shift,
                    .linear = {*call.weight, map.bias},
                    .drop_path = map.drop_path,
                    .residual = map.residual,
                    .norm_comes_last = true};
  return fits_on_chip(whole, grad) ? std::optional(std::move(whole)) : std::nullopt;
}

// The map, on the product if there is a weight, and with the batch's statistics if it takes those.
RowMap map_of(const Steps& steps, const LinearNorm& call) {
  RowMap map = call.map;
  if (call.weight) {
    map.x = empty(map.x, {map.x.size(0), map.width}, steps.factor_type());
    forward(linear_of(call), map.x);
  }
  if (call.moments) {
    map.mean = row_of(*call.moments, kMean);
    map.variance = row_of(*call.moments, kVariance);
  }
  return map;
}

}  // namespace

void forward(const FeedForward& call, const Tensor& out) {
  if constexpr (kIsCuda) {
    if (fits_on_chip(call)) return Cuda::forward_on_chip(call, out);
  }
  const Steps steps(call.dtype, out);
  const std::vector<Factor> factors = factors_of(steps, call);
  const int64_t rows = out.size(0), cached = kCachedElements / call.first().weight.size(0);
  const int64_t run = std::max(cached, kLeastRows) * torch::stable::get_num_threads();
  if (kIsCuda || rows <= run) return forward_by_products(steps, call, factors, out);
  for (int64_t first = 0; first < rows; first += run) {
    const auto part = [&](const Tensor& x) {
      return narrowed(x, 0, first, std::min(run, rows - first));
    };
    FeedForward some = call;
    some.x = part(call.x);
    if (call.residual) some.residual = part(*call.residual);
    if (call.drop_path.noise) some.drop_path.noise = part(*call.drop_path.noise);
    forward_by_products(steps, some, factors, part(out));
  }
}

void backward(const FeedForward& call, const FeedForwardGrads& grads) {
  Steps steps(call.dtype, call.x);
  backward(steps, call, grads);
  steps.add_up();
}

void forward(const LinearNorm& call, const Tensor& out) {
  if (const auto whole = whole_on_chip(call)) return forward(*whole, out);
  const Steps steps(call.dtype, out);
  const RowMap map = map_of(steps, call);
  if (call.moments) {
    on_target([&](auto target) { Kernels<target>::measure(call.dtype, map, *call.moments); });
  }
  steps.map(map, out);
}

void backward(const LinearNorm& call, const LinearNormGrads& grads) {
  Steps steps(call.dtype, call.map.x);
  if (const auto whole = whole_on_chip(call, grads.grad)) {
    if (grads.dresidual) steps.map({.x = grads.grad, .width = call.map.width}, *grads.dresidual);
    steps.backward_on_chip(*whole, {.grad = grads.grad,
                                    .dx = grads.dx,
                                    .dweight = grads.dweight,
                                    .dbias = grads.dbias,
                                    .dgain = grads.dgain,
                                    .dshift = grads.dshift});
    return steps.add_up();
  }
  const RowMap map = map_of(steps, call);
  RowGrads pass{.grad = grads.grad, .dx = grads.dx, .dresidual = grads.dresidual};
  if (call.weight) pass.dx = steps.new_factor(map.x.size(0), map.width);
  std::array targets{grads.dgain, grads.dshift, grads.dbias};
  if (call.moments) {  // A first pass finds the sums through which x moves the statistics.
    const auto wide = [&](Optional& target) {
      const bool serves = target && target->scalar_type() == steps.sum_type();
      return serves ? *std::exchange(target, {}) : empty(map.x, {map.width}, steps.sum_type());
    };
    pass.dgain = wide(targets[kOfGain]), pass.dshift = wide(targets[kOfShift]);
    pass.count = row_of(*call.moments, kCount);
    steps.map_backward(map, {.grad = grads.grad}, {{pass.dgain, pass.dshift, {}}});
    steps.add_up();
  }
  steps.map_backward(map, pass, targets);
  if (call.weight && (grads.dx || grads.dweight)) {
    const FeedForward linear = linear_of(call);
    const Tensor grad = fits_on_chip(linear) ? narrowed(*pass.dx, 1, 0, map.width) : *pass.dx;
    backward(steps, linear, {.grad = grad, .dx = grads.dx, .dweight = grads.dweight});
  }
  steps.add_up();
}

void sum_columns(const Tensor& x, const Tensor& out) {
  Steps steps(x.scalar_type(), x);
  steps.map_backward({.x = x, .width = x.size(1)}, {.grad = x}, {{{}, {}, out}});
  steps.add_up();
}

}  // namespace pointattn::block::dense
