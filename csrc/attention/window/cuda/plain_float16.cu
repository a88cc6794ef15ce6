#include "attention/window/cuda/plain_call.cuh"

namespace pointattn::attention::window {

POINTATTN_INSTANTIATE_PLAIN(Half)

}  // namespace pointattn::attention::window
