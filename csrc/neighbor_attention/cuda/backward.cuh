// What the two backward sweeps share.
#pragma once

#include "neighbor_attention/cuda/terms.cuh"

namespace pointattn {

// What an edge needs to know of its query's row.
template <typename A>
struct alignas(16) RowState {
  A highest, normaliser;
  A mean_grad;  // grad . out: the weighted mean of the gradients of the row's weights
};

template <typename A>
struct EdgeGrad {
  A weight, logit_grad;

  // `weight_grad` is the whole of grad . value.
  __device__ __forceinline__ EdgeGrad(const RowState<A>& row, A logit, A weight_grad)
      : weight(exp_nonpositive(logit - row.highest) * row.normaliser),
        logit_grad(softmax_grad(weight, weight_grad, row.mean_grad)) {}
};

// The gradients of k and v without atomics, for deterministic mode. `states` is (N, H) RowState.
void key_backward(const Launcher& launch, const Attention& attention, const Tensor& grad,
                  const Tensor& states, const Operands& grads);

}  // namespace pointattn
