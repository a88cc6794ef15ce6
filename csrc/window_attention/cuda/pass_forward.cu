#include "window_attention/cuda/pass.cuh"

namespace pointattn {

POINTATTN_INSTANTIATE(Pass::forward)

}  // namespace pointattn
