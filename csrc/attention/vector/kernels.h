// The vector attention of Point Transformer v1 and v2, as the partial derivatives of one form.
//
// Slot s of point i is an edge to the key j = index[s, i], whose row is zeros for -1. With
//   d = encoder relu(hidden offsets[s, i])        the encoded position, and
//   w = mix^T edge[s, i]                          a weight for each of the C channels,
// the form is the sum over all edges and channels of one of these:
//
//   relation:  w * relu(affine[0] x + affine[1]) + drift[0] x^2 / 2 + drift[1] x,
//              where x = k[j] - q[i] + d
//   product:   w * (k[j] - q[i]) * d
//   weighted:  w * q[i] * (k[j] + d)
//
// An absent operand is zero, but without `affine` the first term is w * x. The terms of `drift`
// count the `valid` points alone, so that their derivatives are the moments for a BatchNorm.
#pragma once

#include <array>
#include <optional>

#include "core/runtime.h"
#include "core/tensor.h"

namespace pointattn::attention::vector {

enum class Form { relation, product, weighted };

// The operands before kMix have the features' type, and G, C and A padded to multiples of 4. The
// others are contiguous, in its accumulation type, and are padded as they are packed.
enum Operand {
  kEdge,     // (K, N, G)
  kQuery,    // (N, C)
  kKey,      // (M, C); without an index each edge has a row of its own, (K, N, C)
  kOffsets,  // (K, N, A), with A <= 16; it has no derivative here
  kMix,      // (G, C)
  kAffine,   // (2, C)
  kDrift,    // (2, C)
  kHidden,   // (H, A)
  kEncoder,  // (C, H)
  kOperands
};

using Operands = std::array<std::optional<Tensor>, kOperands>;

struct Params {
  Form form;
  Operands given;
  Operands wanted;  // to be overwritten; with an index, that of kKey has the accumulation type
  std::optional<Index> index;   // (K, N)
  std::optional<Tensor> valid;  // (N,) bool
  bool skips_missing;           // whether w is zero at the index -1
  int64_t slots, points;
  int channels, groups, hidden, axes;  // padded
};

template <Target>
struct Kernels {
  static void partials(const Params& params);

  // A `mix` of zeros and ones that gives runs of channels to the groups in turn.
  static void group_matrix(int64_t groups, int64_t run, const Tensor& out);
};

}  // namespace pointattn::attention::vector
