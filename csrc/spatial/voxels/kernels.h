// Points grouped by their cell of a regular grid.
#pragma once

#include "spatial/points.h"

namespace pointattn::spatial::voxels {

template <Target>
struct Kernels {
  static Groups voxel_windows(const Points& points, const GridSpec& grid,
                              const std::optional<std::array<int, 3>>& bins);

  // sptr's bins of the points in `order`: ((xyz - their minimum + shift) % size) // step.
  static Tensor bins_in_window(const Points& points, const IndexView& order, const GridSpec& grid,
                               const std::array<double, 3>& step);
};

}  // namespace pointattn::spatial::voxels
