#include "attention/window/cuda/plain_call.cuh"

namespace pointattn::attention::window {

POINTATTN_INSTANTIATE_PLAIN(float)

}  // namespace pointattn::attention::window
