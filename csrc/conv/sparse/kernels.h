// Sparse convolution. Its three operators are the partial derivatives of one trilinear form, and
// two kernels serve them all.
#pragma once

#include <optional>

#include "core/runtime.h"
#include "core/scalars.h"

namespace pointattn::conv::sparse {

// The rows that are written, and what they read: tap t of the row order[p] reads the row
// neighbors[t * size + p], or nothing if that is -1.
struct Table {
  const int *order, *neighbors;
  int size, taps;
};

// The repeated voxels of a map's input. The copies of row i are order[begin:end], where begin and
// end are spans[2 i] and spans[2 i + 1]. For a row that is itself a copy, both are -1.
struct Repeats {
  const int *order = nullptr, *spans = nullptr;
  int size = 0;

  POINTATTN_HOST_DEVICE bool is_copy(int64_t row) const { return spans[2 * row] < 0; }

  POINTATTN_HOST_DEVICE bool has_copies(int64_t row) const {
    return spans[2 * row] < spans[2 * row + 1];
  }

  // Copies come first in the order.
  POINTATTN_HOST_DEVICE bool any() const {
    return size > 0 && static_cast<unsigned>(order[0]) < static_cast<unsigned>(size) &&
           is_copy(order[0]);
  }
};

// out[order[p]] = bias + the sum over t of weight[:, t] x[neighbors[t, p]].
//
// The gradient of x is such a sum too, over the table that leads the other way. Only leaders were
// read, so a copy gets nothing. And a leader's copies read what it read, so it stands for their
// sum. The centre tap of a submanifold is exempt from both.
struct Gather {
  Table table;
  Tensor x, weight, out;  // The weight is contiguous, in the type of x or in float32.
  std::optional<Tensor> bias;
  bool swaps_channels = false;  // whether the weight's first axis goes with x
  bool mirrors_taps = false;
  Repeats of_out, of_x;  // empty unless they matter, as above
  int centre = -1;

  int in_channels() const { return static_cast<int>(x.size(1)); }
  int out_channels() const { return static_cast<int>(out.size(1)); }
};

// Where a Gather finds an element of its weight.
struct WeightLayout {
  int64_t first, tap_stride, out_stride, in_stride;

  explicit WeightLayout(const Gather& gather) {
    const int64_t last = gather.weight.size(4), row = gather.table.taps * last;
    first = gather.mirrors_taps ? row - last : 0;
    tap_stride = gather.mirrors_taps ? -last : last;
    out_stride = gather.swaps_channels ? 1 : row;
    in_stride = gather.swaps_channels ? row : 1;
  }

  POINTATTN_HOST_DEVICE int64_t at(int tap, int out, int in) const {
    return first + tap * tap_stride + out * out_stride + in * in_stride;
  }
};

// The features have contiguous rows, and no output is empty. Each kernel overwrites its output.
template <Target>
struct Kernels {
  static void gather(const Gather& gather);

  // out[:, t] = the sum over p of the outer product of grad[order[p]] and x[neighbors[t, p]].
  // `dbias` has the type of `out`, and gets the sum of the rows of grad, which is not empty then.
  static void weight_grad(const Table& table, const Tensor& grad, const Tensor& x,
                          const Tensor& out, const std::optional<Tensor>& dbias);
};

}  // namespace pointattn::conv::sparse
