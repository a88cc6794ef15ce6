#pragma once

#include "common/cuda/launch.cuh"

namespace pointattn {

struct SortedIndex {
  Tensor values;  // int32; -1 comes last
  Tensor order;   // int32: where each value stood, counted from `base`
};

// Checks index[base : base + count] and sorts it stably. `like` gives the device.
SortedIndex sort_index(const Launcher& launch, const Tensor& like, const IndexView& index,
                       int64_t base, int count);

}  // namespace pointattn
