#pragma once

#include "common/cuda/launch.cuh"
#include "geometry/device.h"

namespace pointattn {

// Magnitudes compare as their bits do.
__device__ __forceinline__ unsigned magnitude_bits(float value) {
  return __float_as_uint(fabsf(value));
}

__device__ __forceinline__ unsigned long long magnitude_bits(double value) {
  return __double_as_longlong(fabs(value));
}

template <typename F>
__global__ void for_each_kernel(int64_t size, F f) {
  if (const int64_t i = global_thread(); i < size) f(i);
}

template <>
class Device<Target::cuda> : public Arena {
 public:
  static constexpr int64_t kRun = 1;

  const Launcher launch;

  explicit Device(const Tensor& like) : Arena(like), launch(like) {}

  __device__ static void expect(bool valid) { assert_valid_index(valid); }

  int64_t read(const int64_t* value) const;
  void running_sum(int64_t* values, int64_t size) const;

  template <typename F>
  void for_each(int64_t size, const F& f, int64_t /*cost*/ = 0) const {
    launch(for_each_kernel<F>, ceil_div(size, kThreads), kThreads, 0, size, f);
  }

  // With `in_space` the values are coordinates, and each cloud goes along a Z curve instead.
  template <typename T>
  void sort(SortKey<T>* keys, int64_t size, bool in_space = false) const;
};

using CudaDevice = Device<Target::cuda>;

}  // namespace pointattn
