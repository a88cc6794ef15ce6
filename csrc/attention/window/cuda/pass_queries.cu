#include "attention/window/cuda/pass.cuh"

namespace pointattn::attention::window {

POINTATTN_INSTANTIATE(Pass::queries)

}  // namespace pointattn::attention::window
