// Points in their order along a space-filling curve.
#pragma once

#include "spatial/points.h"

namespace pointattn::spatial::curves {

struct CurveSpec {
  std::optional<double> voxel;  // absent if the coordinates are the voxels
  bool hilbert;
  bool swap_xy;
  int depth;  // or 0 for what each cloud needs
};

constexpr int kMaxDepth = 21;

template <Target>
struct Kernels {
  static Groups curve_windows(const Checks& check, const Points& points, const CurveSpec& curve,
                              int64_t size);
};

}  // namespace pointattn::spatial::curves
