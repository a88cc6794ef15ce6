// curve_windows, for every Device.
#pragma once

#include "spatial/clouds.h"
#include "spatial/curves/codes.h"

namespace pointattn::spatial::curves {

// Voxels counted from each cloud's minimum, or the coordinates themselves.
template <typename T>
struct Voxels {
  const Box<T>* boxes;
  T size;  // 0 for the coordinates themselves

  POINTATTN_HOST_DEVICE T of(T coordinate, int64_t cloud, int axis) const {
    return size == 0 ? coordinate : std::floor((coordinate - boxes[cloud].low[axis]) / size);
  }

  // The lowest voxel of a cloud that is not empty if that is negative, else the highest.
  POINTATTN_HOST_DEVICE int64_t extreme(int64_t cloud) const {
    constexpr T kHuge = 0x1p62;
    T low = 0, high = 0;
    for (int a = 0; a < 3; ++a) {
      low = lesser(low, of(boxes[cloud].low[a], cloud, a));
      high = greater(high, of(boxes[cloud].high[a], cloud, a));
    }
    return static_cast<int64_t>(low < 0 ? greater(low, -kHuge) : lesser(high, kHuge));
  }
};

// Three parts of kMaxDepth bits, each exact in float32.
template <typename T>
POINTATTN_HOST_DEVICE SortKey<T> key_of_code(int cloud, uint64_t code, int index) {
  const auto part = [&](int i) {
    return static_cast<T>((code >> i * kMaxDepth) % (1 << kMaxDepth));
  };
  return {{part(0), part(1), part(2)}, cloud, index};
}

template <typename T, Target target>
Groups windows_along_curve(const Checks& check, const Points& points, const CurveSpec& curve,
                           int64_t window) {
  Device<target> device(points.xyz);
  const Clouds<T> clouds = checked_clouds<T>(device, points);
  const int64_t size = clouds.num_points, num_clouds = clouds.num_clouds;
  const Voxels<T> voxels{cloud_boxes(device, clouds), static_cast<T>(curve.voxel.value_or(0))};
  const int given_depth = curve.depth, most_depth = given_depth ? given_depth : kMaxDepth;

  // A cloud that leaves the curve counts kStray windows, so that one read tells of both.
  constexpr int64_t kStray = int64_t{1} << 31;
  int64_t* const extremes = device.template allocate<int64_t>(num_clouds);
  int64_t* const before = device.template allocate<int64_t>(num_clouds + 1);
  device.for_each(num_clouds + 1, [=] POINTATTN_KERNEL(int64_t i) {
    before[i] = 0;
    if (i == 0) return;
    const int64_t members = clouds.size_of(i - 1);
    extremes[i - 1] = members ? voxels.extreme(i - 1) : 0;
    before[i] = extremes[i - 1] >> most_depth ? kStray : ceil_div(members, window);
  });
  device.running_sum(before, num_clouds + 1);
  const int64_t num_windows = device.read(before + num_clouds);
  if (num_windows >= kStray) {
    const int64_t cloud = first_where(
        0, num_clouds, [&](int64_t c) { return device.read(before + c + 1) >= kStray; });
    check.fail("voxels must be in [0, 2^", most_depth, ")", given_depth ? " to match depth" : "",
               ", got ", device.read(extremes + cloud), " in cloud ", cloud);
  }

  const Groups windows{device.boundaries(num_windows), device.indices({size}),
                       device.indices({size, 3})};
  int64_t* const ptr = output_data<int64_t>(std::get<0>(windows));
  int* const order = output_data<int>(std::get<1>(windows));
  int* const coords = output_data<int>(std::get<2>(windows));
  SortKey<T>* const keys = device.template allocate<SortKey<T>>(size);
  const bool hilbert = curve.hilbert, swap_xy = curve.swap_xy;
  device.for_each(size, [=] POINTATTN_KERNEL(int64_t i) {
    const int cloud = clouds.cloud_of(i);
    int* const voxel = coords + 3 * i;
    for (int a = 0; a < 3; ++a) voxel[a] = static_cast<int>(voxels.of(clouds[i].xyz[a], cloud, a));
    int depth = given_depth;
    while (!given_depth && depth < most_depth && (extremes[cloud] + 1) >> depth) ++depth;
    const uint32_t x = voxel[swap_xy], y = voxel[!swap_xy], z = voxel[2];
    const uint64_t code = hilbert ? hilbert_code(x, y, z, depth) : z_code(x, y, z);
    keys[i] = key_of_code<T>(cloud, code, static_cast<int>(i));
  });
  device.sort(keys, size);
  device.for_each(size + 1, [=] POINTATTN_KERNEL(int64_t i) {
    if (i == size) {
      ptr[num_windows] = size;
      return;
    }
    order[i] = keys[i].index;
    const int64_t rank = i - clouds.ptr[keys[i].cloud];
    if (rank % window == 0) ptr[before[keys[i].cloud] + rank / window] = i;
  });
  return windows;
}

template <Target target>
Groups Kernels<target>::curve_windows(const Checks& check, const Points& points,
                                      const CurveSpec& curve, int64_t size) {
  return dispatch_coordinates(points.xyz, [&]<typename T>() {
    return windows_along_curve<T, target>(check, points, curve, size);
  });
}

template <Target target>
void sort_along_curves(IndexView voxels, IndexView ptr, IndexView depth, uint32_t curves,
                       const Tensor& out) {
  Device<target> device(out);
  const int64_t count = out.size(0), size = out.size(1);
  SortKey<float>* const keys = device.template allocate<SortKey<float>>(count * size);
  device.for_each(
      std::max(size, ptr.size),
      [=] POINTATTN_KERNEL(int64_t i) {
        Device<target>::expect(depth.allows(depth[0]) && (i >= ptr.size || is_boundary(ptr, i)));
        if (i >= size) return;
        const int64_t cloud = first_at_least(ptr, 1, ptr.size, i + 1) - 1;
        const int64_t voxel[] = {voxels[3 * i], voxels[3 * i + 1], voxels[3 * i + 2]};
        Device<target>::expect(voxels.allows(voxel[0] | voxel[1] | voxel[2]));
        for (int c = 0; c < count; ++c) {
          const bool swaps = curves >> 2 * c & 1, is_hilbert = curves >> 2 * c & 2;
          const uint32_t x = swaps ? voxel[1] : voxel[0], y = swaps ? voxel[0] : voxel[1];
          const uint64_t code =
              is_hilbert ? hilbert_code(x, y, voxel[2], depth[0]) : z_code(x, y, voxel[2]);
          keys[c * size + i] = key_of_code<float>(c * ptr.size + cloud, code, static_cast<int>(i));
        }
      },
      64 * count);
  device.sort(keys, count * size);
  int* const order = output_data<int>(out);
  device.for_each(count * size, [=] POINTATTN_KERNEL(int64_t i) { order[i] = keys[i].index; });
}

template <Target target>
void Kernels<target>::curve_orders(const IndexView& voxels, const IndexView& ptr,
                                   const IndexView& depth, uint32_t curves, const Tensor& out) {
  sort_along_curves<target>(voxels, ptr, depth, curves, out);
}

}  // namespace pointattn::spatial::curves
