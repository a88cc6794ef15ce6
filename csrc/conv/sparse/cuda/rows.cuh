// The passes over rows before and after the products.
#pragma once

#include "conv/sparse/kernels.h"
#include "primitives/cuda/units.cuh"

namespace pointattn::conv::sparse {

// Features as Units, and the copy that this took, if any.
struct Aligned {
  Tensor tensor;
  Units units;
};

Aligned aligned(const Launcher& launch, const Tensor& x);

// Adds each leader's copies to it, and keeps its own value x.size(0) rows further on. If there are
// no copies at all, the result stays unwritten.
Aligned with_copies_added(const Launcher& launch, const Tensor& x, const Repeats& repeats);

// out = bias + the sum of `parts` over its first axis, which has the accumulation type. `rest`
// gets the sums that follow those in a part.
void add_parts(const Launcher& launch, const Tensor& parts, const std::optional<Tensor>& bias,
               const Tensor& out, const std::optional<Tensor>& rest = std::nullopt);

}  // namespace pointattn::conv::sparse
