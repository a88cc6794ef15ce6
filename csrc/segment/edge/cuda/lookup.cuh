// Reads a Lookup inside a tile kernel. Tables are read through L1, which holds the block's columns
// of any usual table and sets no limit on the others.
#pragma once

#include "primitives/cuda/tile.cuh"
#include "segment/edge/kernels.h"

namespace pointattn::segment::edge {

template <typename S, int V>
struct TileLookup {
  Rows<S> source;
  IndexView ids;
  int axes;
  int first_array;  // of the `axes` arrays that it stages

  TileLookup(const Lookup& lookup, int first_array)
      : source(lookup.rows<S>()),
        ids(lookup.ids.view),
        axes(lookup.axes),
        first_array(first_array) {}

  // edge(slot) counts from tile.base. Only the first axis marks absent edges; for those the other
  // axes read row 0, which every table has.
  template <typename Edge>
  __device__ __forceinline__ void stage(const Tile& tile, Edge edge) const {
#pragma unroll 1
    for (int axis = 0; axis < axes; ++axis) {
      const auto position = [&](int slot) { return static_cast<uint32_t>(edge(slot)) * axes; };
      tile.stage(first_array + axis, ids, tile.base * axes + axis, position,
                 axis * static_cast<int>(ids.limit), axis == 0 ? -1 : 0);
    }
  }

  // Negative for the edges of a batch that have no vector.
  __device__ __forceinline__ Batch first_rows(const Tile& tile, int slot) const {
    return tile.batch(first_array, slot);
  }

  // `column` is a Column of `source`.
  __device__ __forceinline__ void load(const Tile& tile, int slot, const Column<S, V>& column,
                                       Pack<Acc<S>, V>* vectors) const {
    const Batch first = first_rows(tile, slot);
#pragma unroll
    for (int u = 0; u < kBatch; ++u) vectors[u] = widen(column.or_zeros(first[u]));
#pragma unroll 1
    for (int axis = 1; axis < axes; ++axis) {
      const Batch rows = tile.batch(first_array + axis, slot);
#pragma unroll
      for (int u = 0; u < kBatch; ++u) vectors[u] = vectors[u] + widen(column[rows[u]]);
    }
  }
};

}  // namespace pointattn::segment::edge
