#pragma once

#include "common/attention.h"

namespace pointattn {

// One checked call; q, k and v are present.
struct Attention : Operands {
  Index ptr, index;
  std::optional<Index> rel;  // present with the tables
  int axes;                  // 0 without tables
  double scale;

  int heads() const { return static_cast<int>(q->size(1)); }
  int channels() const { return static_cast<int>(q->size(2)); }

  // Kernels number the rows of a table across its axes: a * L + rel[e, a].
  int table_rows() const { return rel ? axes * static_cast<int>(rel->view.limit) : 0; }
};

template <Target>
struct NeighborKernels {
  // Overwrites `result`.
  static void forward(const Attention& attention, const Attended& result);

  // Overwrites the gradients that are present. Those of k and v are in the accumulation type.
  static void backward(const Attention& attention, const Attended& result, const Tensor& grad,
                       const Operands& grads);
};

}  // namespace pointattn
