// The shapes of the plain kernel's blocks.
#pragma once

#include "attention/window/cuda/sweep.cuh"

namespace pointattn::attention::window {

struct PlainShape {
  int fragments;  // of own positions, for each warp
  int chunk;      // others in one stage of shared memory
  int step;       // fragments of others that a warp takes together
  int blocks;     // that a processor should hold, which limits their registers
  int warps = 4;
  int slices = 1;  // of the result's channels; each has a block, which finds all logits again
};

// Turing GPUs have 64 KB of shared memory, and the others at least 99 KB.
template <typename T>
constexpr PlainShape plain_shape(int channels, Pass pass, bool adds_dq, bool is_turing) {
  const auto by_pass = [&](PlainShape forward, PlainShape queries, PlainShape keys) {
    return pass == Pass::forward ? forward : pass == Pass::queries ? queries : keys;
  };
  if (sizeof(T) > 2) {
    if (channels <= 32) return {2, 32, pass == Pass::forward ? 2 : 1, 2};
    return {1, channels == 64 ? 32 : 16, 1, 2, 4, channels > 128 ? 4 : 1};
  }
  const int chunk = (is_turing ? 4096 : 8192) / std::bit_ceil<unsigned>(channels);
  if (adds_dq && channels == 16) return {4, 64, 2, 2};
  if (adds_dq)
    return channels == 24 ? PlainShape{4, chunk / 4, 1, 2} : PlainShape{2, chunk / 4, 2, 2};
  const int step = std::min(chunk / 16, 4);
  switch (channels) {
    case 16: return by_pass({2, 128, 2, 5}, {2, 128, 1, 5}, {2, 128, 1, 4});
    case 24:
    case 32: return by_pass({2, 128, 2, 4}, {2, 128, 2, 3}, {2, 128, 1, 3});
    case 64: return by_pass({1, chunk, 4, 2, 8}, {1, chunk, 4, 3}, {1, chunk, 4, 2});
    case 128: return by_pass({1, chunk, step, 3}, {1, chunk, step, 2}, {1, chunk, 2, 1, 8});
    default:
      return by_pass({1, chunk, step, 2, 4, 2}, {1, chunk, step, 2, 4, 2},
                     {1, chunk, step, 2, 4, 4});
  }
}

}  // namespace pointattn::attention::window
