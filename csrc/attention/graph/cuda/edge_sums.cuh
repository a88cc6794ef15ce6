// Table gradients whose sums do not fit in shared memory. The sweep writes each edge's factor, and
// the edge operators' kernel multiplies and sums.
#pragma once

#include "attention/graph/kernels.h"

namespace pointattn::attention::graph {

struct EdgeSums {
  // (E, H) in the accumulation type for each wanted table: what multiplies q, k, dout or 1.
  std::array<Optional, kTables> factors;

  explicit EdgeSums(const GraphParams& params);

  void store(const GraphParams& params) const;
};

}  // namespace pointattn::attention::graph
