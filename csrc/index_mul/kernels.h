#pragma once

#include "core/runtime.h"
#include "core/tensor.h"

namespace pointattn::index_mul {

struct IndexMulInputs {
  Tensor x, y;
  Index index;
};

// The outputs come last and are overwritten; grad_x is in the accumulation type.
// Below, i is index[e], and a tensor named for x has a row per i while the others have one per e.
template <Target>
struct Kernels {
  // out = x * y
  static void forward(const IndexMulInputs& in, const Tensor& out);

  // grad_x += grad * y;  grad_y = x * grad
  static void backward(const IndexMulInputs& in, const Tensor& grad, const Tensor& grad_x,
                       const Tensor& grad_y);

  // grad_grad = grad_grad_x * y + x * grad_grad_y
  // grad_x += grad * grad_grad_y;  grad_y = grad_grad_x * grad
  static void double_backward(const IndexMulInputs& in, const Tensor& grad,
                              const Tensor& grad_grad_x, const Tensor& grad_grad_y,
                              const Tensor& grad_grad, const Tensor& grad_x, const Tensor& grad_y);
};

}  // namespace pointattn::index_mul
