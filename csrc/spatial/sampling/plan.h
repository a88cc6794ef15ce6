// How many samples each cloud gives, for every Device.
#pragma once

#include "spatial/clouds.h"
#include "spatial/sampling/kernels.h"

namespace pointattn::spatial::sampling {

POINTATTN_HOST_DEVICE int64_t samples_of(const Quota& quota, int64_t cloud, int64_t size) {
  if (quota.ratio >= 0) return static_cast<int64_t>(std::ceil(size * quota.ratio - 1e-9));
  return lesser(size, quota.count >= 0 ? quota.count : quota.counts[cloud]);
}

// Allocates farthest_point_sample's samples, and fills their boundaries.
template <Target target>
std::tuple<Tensor, Tensor> plan_samples(Device<target>& device, Boundaries clouds, Quota quota) {
  const Tensor boundaries = device.boundaries(clouds.num_clouds);
  int64_t* const ptr = output_data<int64_t>(boundaries);
  device.for_each(boundaries.numel(), [=] POINTATTN_KERNEL(int64_t i) {
    ptr[i] = i == 0 ? 0 : samples_of(quota, i - 1, clouds.size_of(i - 1));
    if (i > 0 && quota.counts.data) {
      Device<target>::expect(quota.counts.allows(quota.counts[i - 1]));
    }
  });
  device.running_sum(ptr, boundaries.numel());
  const bool is_known = clouds.num_clouds == 1 && !quota.counts.data;
  const int64_t total =
      is_known ? samples_of(quota, 0, clouds.num_points) : device.read(ptr + clouds.num_clouds);
  return {device.indices({total}), boundaries};
}

}  // namespace pointattn::spatial::sampling
