#pragma once

#include "core/runtime.h"
#include "core/tensor.h"

namespace pointattn::segment::softmax {

// All tensors are contiguous (E, H), and the last one is overwritten.
template <Target>
struct Kernels {
  static void forward(const Tensor& logits, const IndexView& ptr, const Tensor& out);

  // grad_logits = out * (grad - the row's sum of out * grad)
  static void backward(const Tensor& grad, const Tensor& out, const IndexView& ptr,
                       const Tensor& grad_logits);
};

}  // namespace pointattn::segment::softmax
