// Windows and graphs: a thread per point or edge, between sorts and scans.
#include "geometry/cuda/device.cuh"
#include "geometry/graphs.h"
#include "geometry/windows.h"

namespace pointattn {

template struct GridKernels<Target::cuda>;

}  // namespace pointattn
