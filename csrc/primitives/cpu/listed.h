#pragma once

#include "primitives/cpu/simd.h"

namespace pointattn {
inline namespace POINTATTN_TARGET {

// The rows of x that an index lists.
template <typename T>
struct Listed {
  Rows<T> x;
  IndexView index;
  int64_t width;

  Listed(const Tensor& x, const IndexView& index)
      : x(rows_of<T>(x)), index(index), width(row_size(x)) {}

  // Null for -1. It also prefetches the row of a later edge.
  POINTATTN_INLINE const T* operator[](int64_t e) const {
    if (const int64_t ahead = e + kPrefetchDistance / 2; ahead < index.size && index[ahead] >= 0) {
      prefetch(x[index[ahead]], width);
    }
    return index[e] < 0 ? nullptr : x[index[e]];
  }
};

}  // namespace POINTATTN_TARGET
}  // namespace pointattn
