// The dense layers of a network: Linear, LayerNorm or BatchNorm, activation, drop path and
// residual.
//
// steps.cpp composes them from PyTorch's matrix products and the passes over rows that are declared
// here. On a GPU, half types have products of their own, and narrow layers stay on the chip.
#pragma once

#include <optional>
#include <vector>

#include "core/runtime.h"
#include "core/tensor.h"

namespace pointattn::block::dense {

using Optional = std::optional<Tensor>;

enum class Norm { none, layer, batch };
enum class Activation { none, relu, gelu };

// Every floating tensor below has contiguous rows, and the type of the call or that of its sums.

// A row is dropped if its `noise` is below `rate`, and the others are scaled by 1 / (1 - rate).
struct DropPath {
  Optional noise;  // (N,) in float32
  double rate = 0;
};

// activation(residual + drop_path(normalised(x + bias) * gain + shift)), for `width` channels. An
// absent part is left out. A row that is not `valid` has only its residual.
struct RowMap {
  Tensor x;
  int64_t width;
  Optional bias;
  Norm norm = Norm::none;
  double eps = 0;
  Optional mean, variance;  // for Norm::batch, in the type of the sums
  Optional gain, shift;
  DropPath drop_path;
  Optional valid, residual;
  Activation activation = Activation::none;
};

// The sums over all rows that a RowMap's backward pass finds.
enum Sum { kOfGain, kOfShift, kOfBias, kSums };

// That pass, for the gradient `grad` of the result. A target that is wider than the map gets zeros
// in its further channels. It may be the memory of `grad` or x, unless there is a LayerNorm.
struct RowGrads {
  Tensor grad;
  Optional skip;  // is added to dx

  // If mean and variance are those of x: the gradients of gain and shift, and the valid rows'
  // count.
  Optional dgain, dshift, count;

  Optional dx, dresidual, out;  // targets; the last gets the map's result again
};

// target[i] = the sum over p of parts[p, first + i]
struct Total {
  Tensor parts;
  int64_t first;
  Tensor target;  // contiguous
};

// residual + drop_path(linear(activation(hidden(layer_norm(x))))). Only `linear` must be there.
struct FeedForward {
  struct Linear {
    Tensor weight;
    Optional bias;
  };

  ScalarType dtype;  // of the call, in which products take their factors
  Tensor x;
  Norm norm = Norm::none;
  double eps = 0;
  Optional gain, shift;
  std::optional<Linear> hidden;
  Activation activation = Activation::none;
  Linear linear;
  DropPath drop_path;
  Optional residual;
  bool norm_comes_last = false;  // after `linear`; only on the chip, and without a hidden layer

  int64_t out_channels() const { return linear.weight.size(0); }
  const Linear& first() const { return hidden ? *hidden : linear; }
};

// Its backward pass overwrites the contiguous targets that are there.
struct FeedForwardGrads {
  Tensor grad;
  Optional skip;  // is added to dx
  Optional dx, dweight, dbias, dhidden_weight, dhidden_bias, dgain, dshift;
};

// A weight as the right factor of a product: x @ weight.T, or if it `is_backward`, grad @ weight.
struct Factor {
  Tensor weight;
  bool is_backward = false;

  int64_t width() const { return weight.size(is_backward); }
  int64_t depth() const { return weight.size(!is_backward); }
};

// grad.T @ x for `dweight`, and the column sums of `grad` for `dbias`.
struct WeightGrad {
  Tensor grad, x, dweight;
  Optional dbias;
};

// The rows of `moments`.
enum Moment { kMean, kVariance, kCount, kMoments };

// There is at least one row and one channel.
template <Target>
struct Kernels {
  static void map_rows(ScalarType dtype, const RowMap& map, const Tensor& out);

  // Returns parts of the sums, as (parts, kSums * width).
  static Tensor map_rows_backward(ScalarType dtype, const RowMap& map, const RowGrads& grads);

  // Of the valid rows of x + bias. The variance divides by their count.
  static void measure(ScalarType dtype, const RowMap& map, const Tensor& moments);

  // Moves running statistics towards the moments, if those are of two rows or more.
  static void track(const Tensor& moments, const Tensor& mean, const Tensor& variance,
                    const Optional& batches, std::optional<double> momentum);

  static void add_up(ScalarType dtype, const std::vector<Total>& totals);

  // Only for CUDA's half types from here on. A left factor has rows of whole, aligned units of 16
  // bytes, with zeros past its width. A result is contiguous, and may be such a factor.

  // The map of map.x @ factor. It has no norm, gain, shift or `valid`.
  static void multiply(const RowMap& map, const Factor& factor, const Tensor& out);

  // That map's result again, and the gradient before its activation if that after is grad @ second.
  static void hidden_backward(const RowMap& map, const Factor& first, const Tensor& grad,
                              const Factor& second, const Tensor& out, const Tensor& dx);

  // Parts of the gradients of one or two layers over the same rows.
  static std::vector<Total> weight_grads(const std::vector<WeightGrad>& layers);

  // The backward pass also gives its `grad` and `skip`.
  static bool fits_on_chip(const FeedForward& call, const Optional& grad, const Optional& skip);
  static void forward_on_chip(const FeedForward& call, const Tensor& out);
  static std::vector<Total> backward_on_chip(const FeedForward& call,
                                             const FeedForwardGrads& grads);
};

}  // namespace pointattn::block::dense
