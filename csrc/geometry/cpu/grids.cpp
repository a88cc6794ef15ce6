#include "geometry/cpu/device.h"
#include "geometry/graphs.h"
#include "geometry/windows.h"

namespace pointattn {

template struct GridKernels<kTarget>;

}  // namespace pointattn
