// Many temporary arrays from one allocation, of which the first are zeros from one memset.
#pragma once

#include <utility>

#include "core/arena.h"
#include "primitives/cuda/launch.cuh"

namespace pointattn {

class Scratch {
 public:
  // Calls lay_out(scratch) twice: to add up the sizes, and then to hand out the memory.
  template <typename F>
  Scratch(const Launcher& launch, Arena& arena, F lay_out) {
    lay_out(*this);
    memory_ = arena.allocate<char>(std::exchange(bytes_, 0));
    launch.zero(memory_, zeros_);
    lay_out(*this);
  }

  template <typename V>
  V* take(int64_t count) {
    const int64_t offset = std::exchange(bytes_, bytes_ + ceil_div(count * sizeof(V), 16) * 16);
    return memory_ ? reinterpret_cast<V*>(memory_ + offset) : nullptr;
  }

  // What has been taken so far holds zeros.
  void end_zeros() { zeros_ = bytes_; }

 private:
  char* memory_ = nullptr;
  int64_t bytes_ = 0, zeros_ = 0;
};

}  // namespace pointattn
