#pragma once

#include "attention/graph/kernels.h"
#include "primitives/cuda/launch.cuh"

namespace pointattn::attention::graph {

// An int32 order of a graph's rows in which those with the same lowest key stand together. In a
// point cloud they lie close by and share most of their keys, however the cloud is stored, so a
// block finds them in L1. The order within such a cluster may change from run to run.
Tensor cluster_rows(const Launcher& launch, const GraphParams& params);

// Whether a sweep is long enough to pay for cluster_rows, which takes about 20 microseconds.
inline bool is_worth_clustering(const GraphParams& params) {
  return params.index.view.size * params.heads() >= (1 << 26) / std::max(params.channels(), 16);
}

}  // namespace pointattn::attention::graph
