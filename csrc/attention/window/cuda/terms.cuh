// How the formula's terms join the tensor-core kernel. That kernel computes plain attention, and
// calls a Terms class at each stage. A new kind of term is a new such class, derived from NoTerms.
#pragma once

#include <concepts>

#include "attention/window/cuda/tile.cuh"

namespace pointattn::attention::window {

// A warp takes this many fragments of others in a step.
constexpr int kStep = 2;

// A number for each pair of a step: the warp's 16 rows, by kStep * 16 others.
using StepValues = Accumulator[kStep];

// `row` counts in the others that are in shared memory. `upper` and `lower` go with a lane's two
// rows, and `result` is the warp's out, dq or dk.
template <typename T>
concept Terms = requires(T terms, StepValues& logits, StepValues& dweights, Fragment weights,
                         Fragment dlogits, Accumulator exact_dlogits, typename T::Result& result,
                         int row, float upper, float lower) {
  // Loading: what to keep of a point's offset on an axis; then any work for each point.
  terms.coordinate(/*axis=*/0, Site{}, /*is_query=*/true);
  terms.begin_tile();
  terms.begin_others(/*count=*/0);

  // Pairs: add the terms that `scale` applies to, and those of dout . value; then the others.
  terms.add_before_scale(logits, dweights, row);
  { terms.has_after_scale() } -> std::same_as<bool>;
  terms.add_after_scale(logits, row);

  // Sums: take a fragment of pairs, follow the online softmax, and add what is owed to the result.
  terms.accumulate(weights, dlogits, exact_dlogits, row);
  terms.rescale(upper, lower);
  terms.end_tile(result);
  terms.finish();

  // A row whose result is not finite is left to the general kernel, along with its table gradients
  // if the terms have dropped those.
  { terms.has_dropped(/*which of the lane's rows=*/0) } -> std::same_as<bool>;

  // Terms that round dweights otherwise than delta leave a row's dlogits with a sum other than 0.
  // The kernel then measures it, and has them take so many times each weight from its dlogit.
  { terms.needs_recentring() } -> std::same_as<bool>;
  terms.recentre(upper, lower);
};

// The stages at which there is nothing to do.
template <typename Traits>
struct NoTerms {
  using Result = Accumulator[Traits::kChannels / kFragment];

  __device__ void begin_others(int) const {}
  __device__ void add_before_scale(StepValues&, StepValues&, int) const {}
  __device__ void rescale(float, float) const {}
  __device__ void end_tile(Result&) const {}
  __device__ bool has_dropped(int) const { return false; }
  __device__ void finish() const {}
  __device__ bool needs_recentring() const { return false; }
  __device__ void recentre(float, float) const {}
};

}  // namespace pointattn::attention::window
