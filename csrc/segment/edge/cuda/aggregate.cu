// edge_aggregate and edge_table_aggregate: the terms weight[e, h] * lookup(e)[h] of a scatter_sum.
#include "primitives/cuda/scatter.cuh"
#include "segment/edge/cuda/lookup.cuh"

namespace pointattn::segment::edge {
namespace {

template <typename T, typename S, int V>
struct WeightedLookup {
  static constexpr int kRun = kGatherRun;

  Rows<T> weight;
  TileLookup<S, V> lookup;
  int channels;

  int arrays() const { return lookup.axes; }

  template <typename Edge>
  __device__ __forceinline__ void stage(const Tile& tile, Edge edge) const {
    lookup.stage(tile, edge);
  }

  __device__ __forceinline__ auto at(const Tile& tile, int column) const {
    const Column<T, 1> weights(weight, column / channels, tile.base);
    const Column<S, V> source(lookup.source, column);
    return [=, this, &tile](int slot, Batch, Batch edges, Pack<Acc<T>, V>* terms) {
      const Batch others = lookup.first_rows(tile, slot);
      Pack<T, 1> factors[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) factors[u] = weights.or_zeros(others[u] < 0 ? -1 : edges[u]);
      lookup.load(tile, slot, source, terms);
#pragma unroll
      for (int u = 0; u < kBatch; ++u) terms[u] = terms[u] * widen(factors[u])[0];
    };
  }
};

}  // namespace

template <>
void Kernels<Target::cuda>::aggregate(const Tensor& weight, const IndexView& index,
                                      const Lookup& lookup, const Tensor& out, bool sort) {
  const int channels = static_cast<int>(out.size(2));
  dispatch_lookup(weight, lookup, [&]<typename T, typename S>() {
    const auto run = [&]<int V>() {
      const WeightedLookup<T, S, V> term{rows_of<T>(weight), {lookup, kTermArrays}, channels};
      scatter_sum<Acc<T>, V>(index, term, out, sort);
    };
    dispatch_width<kSumWidth<T>>(run, channels, lookup.rows<S>());
  });
}

}  // namespace pointattn::segment::edge
