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

// `adds_dq` is for a keys' pass that also does the work of the queries' pass.
template <typename T>
constexpr PlainShape plain_shape(int channels, Pass pass, bool adds_dq) {
  const auto by_pass = [&](PlainShape forward, PlainShape queries, PlainShape keys) {
    return pass == Pass::forward ? forward : pass == Pass::queries ? queries : keys;
  };
  if (sizeof(T) > 2) {
    if (channels <= 32) return {2, 32, pass == Pass::forward ? 2 : 1, 2};
    return {1, 2048 / channels, 1, 2};
  }
#if TUNE == 1
  if (adds_dq) return channels == 16 ? PlainShape{4, 128, 1, 2} : PlainShape{3, 64, 1, 2};
  switch (channels) {
    case 16: return by_pass({2, 128, 2, 5}, {2, 128, 1, 5}, {2, 128, 1, 4});
    case 32: return by_pass({4, 128, 2, 2}, {4, 128, 1, 2}, {2, 128, 1, 3});
    case 64: return by_pass({2, 64, 2, 3}, {2, 64, 1, 3}, {1, 64, 2, 3});
    case 128: return by_pass({1, 32, 2, 3}, {1, 32, 1, 3}, {1, 32, 1, 2});
  }
#elif TUNE == 2
  if (adds_dq) return channels == 16 ? PlainShape{4, 64, 2, 2} : PlainShape{2, 64, 1, 1, 8};
  switch (channels) {
    case 16: return by_pass({4, 128, 2, 3}, {4, 128, 1, 3}, {4, 128, 1, 3});
    case 32: return by_pass({2, 128, 2, 4}, {2, 128, 1, 4}, {3, 128, 1, 2});
    case 64: return by_pass({3, 64, 2, 2}, {2, 64, 1, 2}, {1, 64, 4, 2});
    case 128: return by_pass({2, 48, 1, 2}, {1, 48, 3, 2}, {1, 48, 1, 2});
  }
#endif
  if (adds_dq) return channels == 16 ? PlainShape{4, 64, 1, 3} : PlainShape{3, 32, 1, 2};
  switch (channels) {
    case 16: return by_pass({2, 128, 4, 4}, {2, 128, 2, 4}, {2, 128, 2, 3});
    case 32: return by_pass({2, 128, 4, 3}, {2, 128, 2, 3}, {2, 64, 1, 3});
    case 64: return by_pass({2, 64, 4, 2}, {2, 64, 2, 2}, {2, 64, 1, 2});
    case 128: return by_pass({2, 32, 2, 2}, {1, 32, 2, 2}, {1, 32, 2, 2});
    default: return by_pass({1, 16, 1, 2}, {1, 16, 1, 2, 4, 2}, {1, 16, 1, 2, 4, 4});
  }
}

}  // namespace pointattn::attention::window
