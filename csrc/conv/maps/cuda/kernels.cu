// A thread per voxel or tap, between sorts and scans.
#include "conv/maps/generic.h"
#include "primitives/cuda/device.cuh"

namespace pointattn::conv::maps {

template struct Kernels<Target::cuda>;

}  // namespace pointattn::conv::maps
