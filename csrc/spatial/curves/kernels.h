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

  // Row c of `out` lists the points by cloud, then along curve c, ties by index. Two bits of
  // `curves` stand for each: the lower swaps x and y, and the upper chooses Hilbert's. The depth is
  // on the device, so that nothing waits.
  static void curve_orders(const IndexView& voxels, const IndexView& ptr, const IndexView& depth,
                           uint32_t curves, const Tensor& out);
};

}  // namespace pointattn::spatial::curves
