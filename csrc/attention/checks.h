// The way from an attention operator's arguments to its kernels' Params, and back.
#pragma once

#include <tuple>

#include "attention/params.h"
#include "core/checks.h"

namespace pointattn::attention {

// The floating arguments, as they come.
Params given_params(const Tensor& q, const Tensor& k, const Tensor& v, const TermTensors& terms);

// Checks all but `bias`. On CUDA it copies what lacks whole, aligned packs of channels.
Params checked_params(const Checks& check, Params given, std::optional<double> scale,
                      bool keys_are_queries);

// The name of the first table, which sets A and L for all, or null.
const char* first_table(const Params& params);

void allocate_results(Params& params, bool with_rest);

// `out`, `stats` and `rest`, without the padding.
std::tuple<Tensor, Tensor, Tensor> results_of(const Params& params, const Params& given);

// Checks and takes what backward needs of the forward pass.
void take_results(const Checks& check, Params& params, const Params& given, const Tensor& dout,
                  const Tensor& out, const Tensor& stats, const Tensor& rest);

// `wanted` lists positions among q, k, v, the four tables and bias. With `summed_keys`, dk and dv
// are in the accumulation type.
void allocate_gradients(const Checks& check, Params& params, const std::vector<int64_t>& wanted,
                        bool summed_keys);

// Moves them out of `params`, in the shapes and types of the arguments.
std::vector<Tensor> gradients_of(Params& params, Params given, const std::vector<int64_t>& wanted);

}  // namespace pointattn::attention
