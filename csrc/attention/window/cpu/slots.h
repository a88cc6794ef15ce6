// Where one query's pairs lie in the vector tables. A slot numbers a table's row across the axes.
#pragma once

#include "attention/params.h"
#include "primitives/cpu/simd.h"

namespace pointattn::attention::window {
inline namespace POINTATTN_TARGET {

// The rows of one pair. Axes is a constant for the usual number.
template <typename Axes>
struct PairRows {
  Axes axes;
  int64_t starts[kMaxAttentionAxes];  // in elements

  // N channels of T(e).
  template <int N, typename A>
  POINTATTN_INLINE Vector<A, N> sum(const A* table, int64_t d) const {
    auto total = load<N>(table + starts[0] + d);
    for (int a = 1; a < axes; ++a) total += load<N>(table + starts[a] + d);
    return total;
  }

  template <int N, typename A>
  POINTATTN_INLINE void add(A* table, int64_t d, Vector<A, N> term) const {
    for (int a = 0; a < axes; ++a) add_to<N>(table + starts[a] + d, term);
  }
};

// Loops take this by value: through a reference, each store would make them load it again.
template <typename Channels, typename Axes>
struct Slots {
  const int* slots;  // by axis and member
  int64_t stride;
  Channels channels;
  Axes axes;

  POINTATTN_INLINE PairRows<Axes> operator[](int64_t member) const {
    PairRows<Axes> rows;
    rows.axes = axes;
    for (int a = 0; a < axes; ++a) rows.starts[a] = int64_t{slots[a * stride + member]} * channels;
    return rows;
  }
};

}  // namespace POINTATTN_TARGET
}  // namespace pointattn::attention::window
