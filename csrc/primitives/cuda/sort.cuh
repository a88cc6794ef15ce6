// Sorts and scans of int32, by CUB.
#pragma once

#include "primitives/cuda/launch.cuh"

namespace pointattn {

// Sorts `count` values stably by their keys' bits in [low_bit, high_bit). Both arrays are twice as
// long, and it returns where the result begins in them. `like` gives the device.
int radix_sort(const Launcher& launch, const Tensor& like, uint32_t* keys, int* values, int count,
               int low_bit, int high_bit);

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
