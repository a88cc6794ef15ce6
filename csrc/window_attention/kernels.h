#pragma once

#include "common/attention.h"

namespace pointattn {

// One checked call; q, k and v are present, and bias is not.
struct WindowAttention : Operands {
  Index ptr, order;
  std::optional<Index> coords;  // present with the tables
  int axes, rows;               // A and L; 0 without tables
  double scale;

  int points() const { return static_cast<int>(q->size(0)); }
  int heads() const { return static_cast<int>(q->size(1)); }
  int channels() const { return static_cast<int>(q->size(2)); }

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
struct WindowKernels {
  // Overwrites `result`.
  static void forward(const WindowAttention& attention, const Attended& result);

  // Overwrites the gradients that are present, which those of q, k and v always are.
  static void backward(const WindowAttention& attention, const Attended& result, const Tensor& grad,
                       const Operands& grads);
};

}  // namespace pointattn
