// What the two halves of TableTerms share: the tile, the tables, and the words for them.
//
// value  A point's coordinate on an axis, counted from its window's lowest. It is below kValues.
// line   The table's row for one difference of values; table_fragments.cuh numbers them. A point
//        sees the other side's value u at the line first_line + u.
#pragma once

#include "attention/window/cuda/one_hot.cuh"
#include "attention/window/cuda/table_fragments.cuh"
#include "attention/window/cuda/tile.cuh"

namespace pointattn::attention::window {

template <typename T, typename Traits>
struct TableContext {
  using Own = Side<T, Traits::kTile, Traits, uint16_t>;
  using Others = Side<T, Traits::kMostOthers, Traits, uint16_t>;

  const WindowView<T>& view;
  const Own& own;
  const Others& others;
  const int head = blockIdx.x % view.heads;
  const TableFragments<Traits> tables{view, head};

  __device__ __forceinline__ int axes() const { return Traits::axes(view); }
  __device__ __forceinline__ bool has(Table table) const { return Traits::has(view, table); }

  template <typename F>
  __device__ __forceinline__ void for_axes(F f) const {
#pragma unroll
    for (int a = 0; a < Traits::kAxes; ++a) {
      if (a == 0 || a < axes()) f(a);
    }
  }

  // Calls f with each fragment of OneHot's columns. An axis that is absent matches no value, which
  // mostly costs less than a branch.
  template <typename F>
  __device__ __forceinline__ void for_value_fragments(F f) const {
    constexpr int kOfTwoAxes = Traits::kRows / kFragment;
#pragma unroll
    for (int b = 0; b < kOfTwoAxes; ++b) f(b);
    if (axes() <= 2) return;
#pragma unroll
    for (int b = kOfTwoAxes; b < OneHot<Traits>::kFragments; ++b) f(b);
  }

  // The line at which a row of either side sees the value 0.
  template <typename AnySide>
  __device__ __forceinline__ int first_line(const AnySide& side, int axis, int row) const {
    return Traits::kValues - 1 + OneHot<Traits>::kZero - side.coords[axis][row];
  }
};

}  // namespace pointattn::attention::window
