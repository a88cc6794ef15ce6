#include "attention/window/cuda/pass.cuh"

namespace pointattn::attention::window {

POINTATTN_INSTANTIATE(Pass::keys)

}  // namespace pointattn::attention::window
