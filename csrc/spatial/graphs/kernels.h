// Stratified Transformer's graph, and the position bins of edges.
#pragma once

#include "spatial/points.h"

namespace pointattn::spatial::graphs {

// Displacements in [-extent, extent) fall into `rows` bins of width `step`.
struct BinSpec {
  double extent;
  double step;
  int rows;
  bool stratified = false;  // whether they are rounded by Stratified Transformer's rule
};

template <Target>
struct Kernels {
  static Groups stratified_graph(const Points& points, const GridSpec& grid,
                                 const IndexView& samples, const std::optional<BinSpec>& bins);

  static Tensor relative_bins(const Points& queries, const Points& keys, const IndexView& ptr,
                              const IndexView& index, const BinSpec& bins);
};

}  // namespace pointattn::spatial::graphs
