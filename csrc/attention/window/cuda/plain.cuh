// window_attention without tables. plain_sweep.cuh has its kernel.
#pragma once

#include "attention/window/cuda/sweep.cuh"
#include "core/arena.h"

namespace pointattn::attention::window {

template <typename T>
bool suits_plain(const Launcher& launch, const WindowView<T>& view);

// Forward, or with `dout` all of backward.
template <typename T>
void run_plain(const Launcher& launch, Arena& arena, const WindowView<T>& view);

}  // namespace pointattn::attention::window
