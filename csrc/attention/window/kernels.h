#pragma once

#include "attention/params.h"

namespace pointattn::attention::window {

// There is no `bias`.
struct WindowParams : Params {
  Index ptr, order;
  std::optional<Index> coords;  // present with the tables

  int points() const { return static_cast<int>(queries.q->size(0)); }

  // Elements of a table for each row and head.
  int width(int table) const { return table == kTableBias ? 1 : channels(); }
};

// clamp(query - key + (rows - 1) / 2, 0, rows - 1), for coordinates of any size.
POINTATTN_HOST_DEVICE int row_of_pair(int64_t query, int64_t key, int rows) {
  const int middle = (rows - 1) / 2;
  const uint64_t apart = static_cast<uint64_t>(query) - static_cast<uint64_t>(key);
  if (query >= key) return middle + static_cast<int>(std::min<uint64_t>(apart, rows - 1 - middle));
  return middle - static_cast<int>(std::min<uint64_t>(-apart, middle));
}

template <Target>
struct Kernels {
  static void forward(const WindowParams& params);

  // dq, dk and dv are always present.
  static void backward(const WindowParams& params);
};

}  // namespace pointattn::attention::window
