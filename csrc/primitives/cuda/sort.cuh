// Sorts and scans of int32, by CUB.
#pragma once

#include "primitives/cuda/launch.cuh"

namespace pointattn {

struct SortedIndex {
  Tensor values;  // int32; -1 comes last
  Tensor order;   // int32: where each value stood, counted from `base`
};

// Checks index[base : base + count] and sorts it stably. `like` gives the device.
SortedIndex sort_index(const Launcher& launch, const Tensor& like, const IndexView& index,
                       int64_t base, int count);

// Replaces each of the int32 `values` by the sum of those before it.
void exclusive_sum(const Launcher& launch, const Tensor& values);

}  // namespace pointattn
