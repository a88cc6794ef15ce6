#include "attention/window/cuda/pass.cuh"

namespace pointattn::attention::window {

POINTATTN_INSTANTIATE(Pass::forward)

}  // namespace pointattn::attention::window
