// Checks the windows, and lists what the passes read of each position.
#pragma once

#include "attention/window/cuda/sweep.cuh"
#include "core/arena.h"

namespace pointattn::attention::window {

// Fills both sides of a view, given its kind.
template <typename T>
void list_members(const Launcher& launch, Arena& arena, const WindowParams& params,
                  WindowView<T>& view);

}  // namespace pointattn::attention::window
