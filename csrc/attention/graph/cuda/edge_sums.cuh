// Table gradients whose sums do not fit in the sweep's shared memory. The sweep writes each edge's
// factors. A second sweep multiplies and sums them, in tiles of a wide head's channels. Where even
// a tile's sums do not fit, the edge operators' kernel does.
#pragma once

#include "attention/graph/cuda/segments.cuh"

namespace pointattn::attention::graph {

struct EdgeSums {
  // (E, H) in the accumulation type, or absent: what multiplies q, k, dout or 1 for each table.
  std::array<Optional, kTables> factors;

  // Whether tiles serve this call.
  static bool has_tiles(const Launcher& launch, const GraphParams& params);

  EdgeSums(const Launcher& launch, const GraphParams& params);

  void store(const Launcher& launch, const GraphParams& params, const Segments& segments) const;
};

}  // namespace pointattn::attention::graph
