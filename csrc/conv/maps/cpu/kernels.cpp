#include "conv/maps/generic.h"
#include "primitives/cpu/device.h"

namespace pointattn::conv::maps {

template struct Kernels<kTarget>;

}  // namespace pointattn::conv::maps
