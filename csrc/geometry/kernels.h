#pragma once

#include <array>
#include <optional>
#include <tuple>

#include "common/checks.h"
#include "common/runtime.h"
#include "geometry/point.h"

namespace pointattn {

struct Points {
  Tensor xyz;                // (N, 3), contiguous, float32 or float64
  std::optional<Index> ptr;  // absent for one cloud

  int64_t num_clouds() const { return ptr ? ptr->view.size - 1 : 1; }
};

// How many samples each cloud gives, before the cap at its size.
struct Quota {
  double ratio;      // used unless negative; else
  int64_t count;     // used unless negative; else
  IndexView counts;  // one per cloud
};

// Cells of `size`, from `origin` less shift * size.
struct GridSpec {
  std::array<double, 3> size;
  double shift;
  std::optional<Tensor> origin;  // (3,) or (B, 3) like the points; else each cloud's minimum
};

struct CurveSpec {
  std::optional<double> voxel;  // absent if the coordinates are the voxels
  bool hilbert;
  bool swap_xy;
  int depth;  // or 0 for what each cloud needs
};

constexpr int kMaxDepth = 21;

// Displacements in [-extent, extent) fall into `rows` bins of width `step`.
struct BinSpec {
  double extent;
  double step;
  int rows;
  bool stratified = false;  // whether they are rounded by Stratified Transformer's rule
};

struct BallSpec {
  double min_radius, max_radius;
  bool by_index;

  template <typename T>
  Ball<T> in() const {
    return {T(min_radius) * T(min_radius), T(max_radius) * T(max_radius), by_index};
  }
};

// The boundaries (int64), the indices (int32), and an int32 matrix that has no columns unless it
// was asked for: Windows or a Graph.
using Groups = std::tuple<Tensor, Tensor, Tensor>;

// These search a tree, in a way of each device's own.
template <Target>
struct SearchKernels {
  // Overwrites `index` and `distance`. Without `queries` the points query themselves. A neighbour's
  // squared distance is at most `limit`.
  static void knn(const Points& points, const std::optional<Points>& queries, double limit,
                  const Tensor& index, const Tensor& distance);

  // The same for the points in a Ball.
  static void ball_query(const Points& points, const std::optional<Points>& queries,
                         const BallSpec& ball, const Tensor& index, const Tensor& distance);

  // Returns the samples and their boundaries.
  static std::tuple<Tensor, Tensor> farthest_point_sample(const Points& points, const Quota& quota);
};

// These sort and scan, and are written once for every Device.
template <Target>
struct GridKernels {
  static Groups voxel_windows(const Points& points, const GridSpec& grid,
                              const std::optional<std::array<int, 3>>& bins);

  static Groups curve_windows(const Checks& check, const Points& points, const CurveSpec& curve,
                              int64_t size);

  // sptr's bins of the points in `order`: ((xyz - their minimum + shift) % size) // step.
  static Tensor bins_in_window(const Points& points, const IndexView& order, const GridSpec& grid,
                               const std::array<double, 3>& step);

  // Each point's window.
  static Tensor window_of_points(const Index& ptr, const IndexView& order);

  static Groups stratified_graph(const Points& points, const GridSpec& grid,
                                 const IndexView& samples, const std::optional<BinSpec>& bins);

  static Tensor relative_bins(const Points& queries, const Points& keys, const IndexView& ptr,
                              const IndexView& index, const BinSpec& bins);
};

}  // namespace pointattn
