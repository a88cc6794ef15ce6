#include "primitives/cpu/device.h"
#include "spatial/graphs/generic.h"

namespace pointattn::spatial::graphs {

template struct Kernels<kTarget>;

}  // namespace pointattn::spatial::graphs
