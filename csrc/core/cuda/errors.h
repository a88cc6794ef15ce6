#pragma once

#include <cuda_runtime.h>

namespace pointattn {

// Throws unless all went well. Where the build does not suit the machine, it says what to do.
void check_cuda(cudaError_t status);

}  // namespace pointattn
