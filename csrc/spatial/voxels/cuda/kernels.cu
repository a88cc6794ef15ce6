// A thread per point, between sorts and scans.
#include "primitives/cuda/device.cuh"
#include "spatial/voxels/generic.h"

namespace pointattn::spatial::voxels {

template struct Kernels<Target::cuda>;

}  // namespace pointattn::spatial::voxels
