// Scans and sorts, by CUB. The sort compares, because its keys are too wide for a radix sort.
#include <cub/device/device_merge_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "primitives/cuda/device.cuh"

namespace pointattn {

void CudaDevice::running_sum(int64_t* values, int64_t size) const {
  with_scratch(like_, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, values, values, size, launch.stream());
  });
}

template <typename T>
void CudaDevice::sort(SortKey<T>* keys, int64_t size) const {
  if (size == 0) return;
  with_scratch(like_, [&](void* scratch, size_t& bytes) {
    return cub::DeviceMergeSort::SortKeys(scratch, bytes, keys, size, std::less<SortKey<T>>{},
                                          launch.stream());
  });
}

template void CudaDevice::sort(SortKey<float>*, int64_t) const;
template void CudaDevice::sort(SortKey<double>*, int64_t) const;

}  // namespace pointattn
