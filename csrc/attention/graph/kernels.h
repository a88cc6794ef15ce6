#pragma once

#include "attention/params.h"

namespace pointattn::attention::graph {

struct GraphParams : Params {
  Index ptr, index;
  std::optional<Index> rel;  // present with the tables
};

template <Target>
struct Kernels {
  static void forward(const GraphParams& params);

  // dk and dv are in the accumulation type.
  static void backward(const GraphParams& params);
};

}  // namespace pointattn::attention::graph
