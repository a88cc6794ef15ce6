// A thread per point or edge, between sorts and scans.
#include "primitives/cuda/device.cuh"
#include "spatial/graphs/generic.h"

namespace pointattn::spatial::graphs {

template struct Kernels<Target::cuda>;

}  // namespace pointattn::spatial::graphs
