// The shapes of the plain kernel's blocks.
#pragma once

#include "attention/window/cuda/sweep.cuh"
#include "primitives/cuda/relay.cuh"

namespace pointattn::attention::window {

struct PlainShape {
  int fragments;  // of own positions, for each warp
  int chunk;      // others in one stage of shared memory
  int step;       // fragments of others that a warp takes together
  int blocks;     // that a processor should hold, which limits their registers
  int warps = 4;
  int slices = 1;  // of the result's channels; each is an item, which finds all logits again
  int stages = 0;  // of the relay, if the block has feeders

  constexpr int tile() const { return warps * fragments * kFragment; }
  constexpr int threads() const { return warps * kWarp + (stages ? kFeeders : 0); }
};

constexpr PlainShape fed(int fragments, int chunk, int step, int warps, int stages,
                         int slices = 1) {
  return {fragments, chunk, step, 1, warps, slices, stages};
}

// Turing GPUs have 64 KB of shared memory, and the others at least 99 KB. Only Hopper has feeders.
enum class Form { turing, usual, fed };

template <typename T>
constexpr PlainShape plain_shape(int channels, Pass pass, bool adds_dq, Form form) {
  const auto by_pass = [&](PlainShape forward, PlainShape queries, PlainShape keys) {
    return pass == Pass::forward ? forward : pass == Pass::queries ? queries : keys;
  };
  if (sizeof(T) > 2) {
    if (channels <= 32) return {2, 32, pass == Pass::forward ? 2 : 1, 2};
    return {1, channels == 64 ? 32 : 16, 1, 2, 4, channels > 128 ? 4 : 1};
  }
  const int chunk = (form == Form::turing ? 4096 : 8192) / std::bit_ceil<unsigned>(channels);
  const int step = std::min(chunk / 16, 4);
  if (form == Form::fed) {
    if (adds_dq && channels == 16) return fed(4, 64, 2, 8, 4);
    if (adds_dq) return channels == 24 ? fed(4, 64, 1, 8, 2) : fed(2, 64, 2, 8, 2);
    if (channels <= 32 && pass == Pass::forward) return fed(2, 128, channels == 16 ? 4 : 2, 16, 6);
    if (channels == 64)
      return by_pass(fed(1, 128, 4, 16, 5), fed(1, 128, 4, 12, 5), fed(1, 128, 4, 8, 5));
    if (channels == 128 && pass == Pass::queries) return fed(1, 64, 4, 8, 6);
    if (pass == Pass::forward)
      return channels == 128 ? fed(1, 128, 8, 8, 3) : fed(1, 64, 4, 8, 3, 2);
  }
  if (adds_dq && channels == 16) return {4, 64, 2, 2};
  if (adds_dq) return {channels == 24 ? 4 : 2, chunk / 4, channels == 24 ? 1 : 2, 2};
  if (channels == 16) return by_pass({2, 128, 2, 5}, {2, 128, 1, 5}, {2, 128, 1, 4});
  if (channels <= 32) return by_pass({2, 128, 2, 4}, {2, 128, 2, 3}, {2, 128, 1, 3});
  if (channels == 64) return by_pass({1, chunk, 4, 2, 8}, {1, chunk, 4, 3}, {1, chunk, 4, 2});
  if (channels > 128) return {1, chunk, step, 2, 4, pass == Pass::keys ? 4 : 2};
  return by_pass({1, chunk, step, 3}, {1, chunk, step, 2}, {1, chunk, 2, 2});
}

}  // namespace pointattn::attention::window
