#pragma once

#include "common/cuda/launch.cuh"
#include "neighbor_attention/kernels.h"

namespace pointattn {

// An int32 order of a graph's rows in which those with the same lowest key stand together. In a
// point cloud they lie close by and share most of their keys, however the cloud is stored, so a
// block finds them in L1. The order within such a cluster may change from run to run.
Tensor cluster_rows(const Launcher& launch, const Attention& attention);

// Whether a sweep is long enough to pay for cluster_rows, which takes about 20 microseconds.
inline bool is_worth_clustering(const Attention& attention) {
  return attention.index.view.size * attention.heads() >=
         (1 << 26) / std::max(attention.channels(), 16);
}

}  // namespace pointattn
