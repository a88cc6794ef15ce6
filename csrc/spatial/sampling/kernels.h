// Farthest point sampling. Each device searches a tree in its own way.
#pragma once

#include "spatial/points.h"

namespace pointattn::spatial::sampling {

// How many samples each cloud gives, before the cap at its size.
struct Quota {
  double ratio;      // used unless negative; else
  int64_t count;     // used unless negative; else
  IndexView counts;  // one per cloud
};

template <Target>
struct Kernels {
  // Returns the samples and their boundaries. Without a `start`, each cloud begins with its first.
  static std::tuple<Tensor, Tensor> farthest_point_sample(const Points& points, const Quota& quota,
                                                          const IndexView& start);
};

}  // namespace pointattn::spatial::sampling
