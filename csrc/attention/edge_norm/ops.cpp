#include "attention/edge_norm/kernels.h"
#include "core/checks.h"
#include "core/library.h"

namespace pointattn::attention::edge_norm {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

// Brings every argument into the wide type of `gain`, which also gives the number of channels.
class Arguments {
 public:
  Arguments(const char* op, const Tensor& gain) : check_(op, "gain", gain), gain_(gain) {
    check_.shape("gain", gain, {"C"});
  }

  int64_t width() const { return gain_.size(0); }
  int64_t in_packs() const { return ceil_div(width(), 4) * 4; }
  Tensor result(Sizes sizes) const { return empty(gain_, sizes, acc_type(gain_)); }

  Tensor take(Name name, const Tensor& tensor, const Shape& shape) const {
    check_.shape(name, tensor, shape);
    check_.floating(name, tensor);
    return as_contiguous(cast(tensor, acc_type(gain_)));
  }

  Optional take(Name name, const Optional& tensor, const Shape& shape) const {
    return tensor ? Optional(take(name, *tensor, shape)) : std::nullopt;
  }

  Norm norm(const Tensor& shift, const Optional& mean, const Optional& variance,
            const Tensor& count, double eps) const {
    if (mean.has_value() != variance.has_value()) check_.fail("mean and variance go together");
    return {take("gain", gain_, {width()}),     take("shift", shift, {width()}),
            take("mean", mean, {width()}),      take("variance", variance, {width()}),
            take("count", count, Shape(0, "")), eps};
  }

  Fold fold(const Norm& norm, const Tensor& weight, const Tensor& bias, const Tensor& centre,
            const Tensor& squares) const {
    return {norm, take("weight", weight, {width(), 3}), take("bias", bias, {width()}),
            take("centre", centre, {3}), take("squares", squares, {3, 3})};
  }

  Line line(const Norm& norm, const Tensor& bias, const Optional& sums) const {
    return {norm, take("bias", bias, {width()}), take("sums", sums, {2, in_packs()})};
  }

 private:
  const Checks check_;
  const Tensor& gain_;
};

Pair fold_norm(const Tensor& weight, const Tensor& bias, const Tensor& gain, const Tensor& shift,
               const Optional& mean, const Optional& variance, const Tensor& count,
               const Tensor& centre, const Tensor& squares, double eps) {
  const Arguments x("_fold_norm", gain);
  const Fold fold =
      x.fold(x.norm(shift, mean, variance, count, eps), weight, bias, centre, squares);
  const Tensor matrix = x.result({x.width(), 4}), moments = x.result({3, x.width()});
  on_target([&](auto target) { Kernels<target>::fold(fold, matrix, moments); });
  return {matrix, moments};
}

Pair fold_norm_backward(const Tensor& grad, const Tensor& weight, const Tensor& bias,
                        const Tensor& gain, const Tensor& shift, const Optional& mean,
                        const Optional& variance, const Tensor& count, const Tensor& centre,
                        const Tensor& squares, double eps) {
  const Arguments x("_fold_norm_backward", gain);
  const Fold fold =
      x.fold(x.norm(shift, mean, variance, count, eps), weight, bias, centre, squares);
  const Tensor given = x.take("grad", grad, {x.width(), 4});
  const Tensor dweight = x.result({x.width(), 3}), vectors = x.result({3, x.width()});
  on_target([&](auto target) { Kernels<target>::fold_backward(fold, given, dweight, vectors); });
  return {dweight, vectors};
}

Pair norm_line(const Tensor& bias, const Tensor& gain, const Tensor& shift, const Optional& mean,
               const Optional& variance, const Tensor& count, double eps, const Optional& sums) {
  const Arguments x("_norm_line", gain);
  const Line line = x.line(x.norm(shift, mean, variance, count, eps), bias, sums);
  const Tensor out = x.result({2, x.in_packs()}), moments = x.result({3, x.width()});
  on_target([&](auto target) { Kernels<target>::line(line, out, moments); });
  return {out, moments};
}

Pair norm_line_backward(const Tensor& grad, bool was_measured, const Optional& total,
                        const Tensor& bias, const Tensor& gain, const Tensor& shift,
                        const Tensor& moments, double eps) {
  const Arguments x("_norm_line_backward", gain);
  const Tensor rows = x.take("moments", moments, {3, x.width()});
  const auto row = [&](int i) { return strided_view(rows, {x.width()}, {1}, i * x.width()); };
  const Norm norm = x.norm(shift, row(0), row(1), strided_view(rows, {}, {}, 2 * x.width()), eps);
  const Line line = x.line(norm, bias, std::nullopt);
  const Tensor given = x.take("grad", grad, {2, x.in_packs()});
  const Optional summed = x.take("total", total, {3, x.width()});
  const Tensor vectors = x.result({3, x.width()}), drift = x.result({2, x.in_packs()});
  on_target([&](auto target) {
    Kernels<target>::line_backward(line, given, was_measured, summed, vectors, drift);
  });
  return {vectors, drift};
}

const Operator kOperators[] = {
    {"_fold_norm(Tensor weight, Tensor bias, Tensor gain, Tensor shift, Tensor? mean,"
     " Tensor? variance, Tensor count, Tensor centre, Tensor squares, float eps)"
     " -> (Tensor, Tensor)",
     TORCH_BOX(&fold_norm)},
    {"_fold_norm_backward(Tensor grad, Tensor weight, Tensor bias, Tensor gain, Tensor shift,"
     " Tensor? mean, Tensor? variance, Tensor count, Tensor centre, Tensor squares, float eps)"
     " -> (Tensor, Tensor)",
     TORCH_BOX(&fold_norm_backward)},
    {"_norm_line(Tensor bias, Tensor gain, Tensor shift, Tensor? mean, Tensor? variance,"
     " Tensor count, float eps, Tensor? sums) -> (Tensor, Tensor)",
     TORCH_BOX(&norm_line)},
    {"_norm_line_backward(Tensor grad, bool was_measured, Tensor? total,"
     " Tensor bias, Tensor gain, Tensor shift, Tensor moments, float eps) -> (Tensor, Tensor)",
     TORCH_BOX(&norm_line_backward)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::attention::edge_norm
