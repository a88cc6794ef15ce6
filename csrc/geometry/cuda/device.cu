// Scans and sorts, by CUB. The sort compares, because no key of fixed width resolves both a dense
// spot and a far outlier.
#include <cub/device/device_merge_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "geometry/cuda/device.cuh"

namespace pointattn {
namespace {

// Orders pairs of numbers by the weight of the highest bit in which they differ, as if they were
// written with a sign and in fixed point.
template <typename T>
__device__ __forceinline__ int differing_bit(T a, T b) {
  constexpr int kFraction = std::numeric_limits<T>::digits - 1;
  if (a == b) return -1;
  if ((a < 0) != (b < 0)) return INT32_MAX;
  const auto first = magnitude_bits(a), second = magnitude_bits(b);
  const int exponent = static_cast<int>(max(first, second) >> kFraction);
  const int position = 63 - __clzll(static_cast<long long>(first ^ second));
  return max(exponent, 1) + min(position, kFraction);
}

// One type for both orders, so that the sort is compiled once.
struct KeyOrder {
  bool in_space;

  template <typename T>
  __device__ bool operator()(const SortKey<T>& a, const SortKey<T>& b) const {
    if (!in_space || a.cloud != b.cloud) return a < b;
    int highest = -1;
    bool before = a.index < b.index;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (const int bit = differing_bit(a.values[axis], b.values[axis]); bit > highest) {
        highest = bit;
        before = a.values[axis] < b.values[axis];
      }
    }
    return before;
  }
};

}  // namespace

int64_t CudaDevice::read(const int64_t* value) const {
  int64_t result = 0;
  check_cuda(
      cudaMemcpyAsync(&result, value, sizeof(result), cudaMemcpyDeviceToHost, launch.stream()));
  check_cuda(cudaStreamSynchronize(launch.stream()));
  return result;
}

void CudaDevice::running_sum(int64_t* values, int64_t size) const {
  with_scratch(like_, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, values, values, size, launch.stream());
  });
}

template <typename T>
void CudaDevice::sort(SortKey<T>* keys, int64_t size, bool in_space) const {
  if (size == 0) return;
  with_scratch(like_, [&](void* scratch, size_t& bytes) {
    return cub::DeviceMergeSort::SortKeys(scratch, bytes, keys, size, KeyOrder{in_space},
                                          launch.stream());
  });
}

template void CudaDevice::sort(SortKey<float>*, int64_t, bool) const;
template void CudaDevice::sort(SortKey<double>*, int64_t, bool) const;

}  // namespace pointattn
