#include "primitives/cpu/device.h"
#include "spatial/curves/generic.h"

namespace pointattn::spatial::curves {

template struct Kernels<kTarget>;

}  // namespace pointattn::spatial::curves
