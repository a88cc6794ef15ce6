// The way from an attention operator's arguments to its kernels' operands, and back.
#pragma once

#include <tuple>

#include "common/attention.h"
#include "common/checks.h"

namespace pointattn {

using Optional = std::optional<Tensor>;

// A and L, and the first table, which sets them for all.
struct TableShape {
  std::string name;
  int64_t axes, rows;
};

// These two replace tensors by their checked forms.
void check_features(const Checks& check, Operands& x, bool keys_are_queries);
std::optional<TableShape> check_tables(const Checks& check, Operands& x);

double checked_scale(const Checks& check, std::optional<double> scale, const Tensor& q);

// On CUDA, a copy unless `x` has whole, aligned packs of channels.
Tensor padded(const Tensor& x);
Operands padded(Operands x);

// In these, `q` is the caller's, and `x` holds the padded operands.
Attended empty_result(const Operands& x);
std::tuple<Tensor, Tensor, Tensor> as_outputs(const Attended& result, const Tensor& q);
Attended checked_result(const Checks& check, const Attended& result, const Tensor& q);
Tensor checked_like(const Checks& check, const char* name, const Tensor& tensor, const Tensor& q);

// `wanted` lists positions in Operands, where the tables count one each. With `summed_keys` the
// gradients of k and v are in the accumulation type.
Operands empty_gradients(const Checks& check, Operands x, const std::vector<int64_t>& wanted,
                         bool summed_keys);
std::vector<Tensor> as_outputs(Operands grads, Operands given, const std::vector<int64_t>& wanted);

}  // namespace pointattn
