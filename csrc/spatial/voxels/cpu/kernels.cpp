#include "primitives/cpu/device.h"
#include "spatial/voxels/generic.h"

namespace pointattn::spatial::voxels {

template struct Kernels<kTarget>;

}  // namespace pointattn::spatial::voxels
