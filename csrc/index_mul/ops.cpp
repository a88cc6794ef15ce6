#include <torch/csrc/stable/ops.h>

#include "core/checks.h"
#include "core/library.h"
#include "index_mul/kernels.h"

namespace pointattn::index_mul {
namespace {

Shape shape_of(const Tensor& tensor) {
  const Sizes sizes = tensor.sizes();
  return Shape(sizes.begin(), sizes.end());
}

IndexMulInputs check_index_mul(const Checks& check, const Tensor& x, const Tensor& y,
                               const Tensor& index) {
  if (x.dim() == 0) check.fail(Name("x"), " must have shape (N, ...), got ()");
  return {check.features("x", x, shape_of(x)), check.features("y", y, rows_like("E", x), "x"),
          check.index("index", index, y.size(0), "y", 0, x.size(0))};
}

Tensor index_mul(const Tensor& x, const Tensor& y, const Tensor& index) {
  const IndexMulInputs in = check_index_mul(Checks("index_mul", "x", x), x, y, index);
  const Tensor out = empty(y, y.sizes());
  on_target([&](auto target) { Kernels<target>::forward(in, out); });
  return out;
}

// For apex's raw entry point, whose caller brings the output.
void index_mul_into(Tensor out, const Tensor& x, const Tensor& y, const Tensor& index) {
  const Checks check("_index_mul_into", "x", x);
  const IndexMulInputs in = check_index_mul(check, x, y, index);
  check.features("out", out, shape_of(y), "y");
  const bool suits = out.is_contiguous() && reinterpret_cast<uintptr_t>(out.data_ptr()) % 16 == 0;
  const Tensor result = suits ? out : empty(y, y.sizes());
  on_target([&](auto target) { Kernels<target>::forward(in, result); });
  if (!suits) torch::stable::copy_(out, result);
}

std::tuple<Tensor, Tensor> index_mul_backward(Tensor grad, const Tensor& x, const Tensor& y,
                                              const Tensor& index) {
  const Checks check("_index_mul_backward", "x", x);
  const IndexMulInputs in = check_index_mul(check, x, y, index);
  grad = check.features("grad", grad, shape_of(y), "y");
  const Tensor grad_x = empty(x, x.sizes(), acc_type(x)), grad_y = empty(y, y.sizes());
  on_target([&](auto target) { Kernels<target>::backward(in, grad, grad_x, grad_y); });
  return {cast(grad_x, x.scalar_type()), grad_y};
}

std::tuple<Tensor, Tensor, Tensor> index_mul_double_backward(Tensor grad_grad_x, Tensor grad_grad_y,
                                                             Tensor grad, const Tensor& x,
                                                             const Tensor& y, const Tensor& index) {
  const Checks check("_index_mul_double_backward", "x", x);
  const IndexMulInputs in = check_index_mul(check, x, y, index);
  grad_grad_x = check.features("grad_grad_x", grad_grad_x, shape_of(x), "x");
  grad_grad_y = check.features("grad_grad_y", grad_grad_y, shape_of(y), "y");
  grad = check.features("grad", grad, shape_of(y), "y");
  const Tensor grad_grad = empty(y, y.sizes()), grad_y = empty(y, y.sizes());
  const Tensor grad_x = empty(x, x.sizes(), acc_type(x));
  on_target([&](auto target) {
    Kernels<target>::double_backward(in, grad, grad_grad_x, grad_grad_y, grad_grad, grad_x, grad_y);
  });
  return {grad_grad, cast(grad_x, x.scalar_type()), grad_y};
}

const Operator kOperators[] = {
    {"index_mul(Tensor x, Tensor y, Tensor index) -> Tensor", TORCH_BOX(&index_mul)},
    {"_index_mul_into(Tensor(a!) out, Tensor x, Tensor y, Tensor index) -> ()",
     TORCH_BOX(&index_mul_into)},
    {"_index_mul_backward(Tensor grad, Tensor x, Tensor y, Tensor index) -> (Tensor, Tensor)",
     TORCH_BOX(&index_mul_backward)},
    {"_index_mul_double_backward(Tensor grad_grad_x, Tensor grad_grad_y, Tensor grad, Tensor x,"
     " Tensor y, Tensor index) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&index_mul_double_backward)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::index_mul
