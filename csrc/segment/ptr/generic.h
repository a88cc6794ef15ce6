// What is written once, for every Device.
#pragma once

#include "primitives/device.h"
#include "segment/ptr/kernels.h"

namespace pointattn::segment::ptr {

template <Target target>
Tensor Kernels<target>::window_of_points(const Index& boundaries, const IndexView& order) {
  Device<target> device(boundaries.tensor);
  const IndexView ptr = boundaries.view;
  const Tensor out = device.indices({order.size});
  int* const window = output_data<int>(out);
  device.for_each(std::max(ptr.size, order.size), [=] POINTATTN_KERNEL(int64_t i) {
    if (i < ptr.size) Device<target>::expect(is_boundary(ptr, i));
    if (i >= order.size) return;
    Device<target>::expect(order.allows(order[i]));
    window[i] = -1;
  });
  for_each_member(device, ptr, order.size, [=] POINTATTN_KERNEL(int64_t group, int64_t i) {
    window[order[i]] = static_cast<int>(group);
  });
  device.for_each(order.size,
                  [=] POINTATTN_KERNEL(int64_t i) { Device<target>::expect(window[i] >= 0); });
  return out;
}

}  // namespace pointattn::segment::ptr
