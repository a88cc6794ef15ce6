// What the two backward sweeps share.
#pragma once

#include "attention/graph/cuda/terms.cuh"

namespace pointattn::attention::graph {

// What an edge needs to know of its query's row.
template <typename A>
struct alignas(16) RowState {
  A highest, normaliser;
  A delta;  // dout . out: the weighted mean of the gradients of the row's weights
};

template <typename A>
struct EdgeGrad {
  A weight, logit_grad;

  // `weight_grad` is the whole of dout . value.
  __device__ __forceinline__ EdgeGrad(const RowState<A>& row, A logit, A weight_grad)
      : weight(exp_nonpositive(logit - row.highest) * row.normaliser),
        logit_grad(softmax_grad(weight, weight_grad, row.delta)) {}
};

// The gradients of k and v without atomics, for deterministic mode. `states` is (N, H) RowState.
void key_backward(const Launcher& launch, const GraphParams& params, const Tensor& states);

}  // namespace pointattn::attention::graph
