// A thread per element of the output.
#include "primitives/cuda/device.cuh"
#include "segment/pool/generic.h"

namespace pointattn::segment::pool {

template void Kernels<Target::cuda>::group_integers(const Tensor&, const IndexView&, const Tensor&);
template bool Kernels<Target::cuda>::pool_integers(const Tensor&, const IndexView&,
                                                   const IndexView&, Reduction, IntegerRange,
                                                   const Tensor&);

}  // namespace pointattn::segment::pool
