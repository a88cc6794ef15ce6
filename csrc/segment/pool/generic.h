// group and pool for int32 and int64 features, for every Device. A call takes one element of the
// output. A first pass reduces each aligned piece of edges, so that many threads share a long row.
#pragma once

#include "primitives/device.h"
#include "segment/pool/kernels.h"

namespace pointattn::segment::pool {

// The rows of a contiguous matrix that an index lists.
struct ListedIntegers {
  IndexView x, index;
  int64_t width;

  ListedIntegers(const Tensor& values, const IndexView& listed)
      : x(Index(values, 0, 0).view), index(listed), width(row_size(values)) {}

  POINTATTN_HOST_DEVICE bool has(int64_t e) const {
    return index[e] >= 0 && index.allows(index[e]);
  }

  POINTATTN_HOST_DEVICE void write(void* out, int64_t i, int64_t value) const {
    if (x.width == 4) static_cast<int32_t*>(out)[i] = static_cast<int32_t>(value);
    if (x.width == 8) static_cast<int64_t*>(out)[i] = value;
  }
};

// The sum has room for any number of terms.
struct IntegerTotal {
  __int128 value = 0;
  int64_t count = 0;

  POINTATTN_HOST_DEVICE void merge(const IntegerTotal& other, Reduction reduction) {
    if (other.count == 0) return;
    if (!is_extreme(reduction)) {
      value += other.value;
    } else if (count == 0 || (other.value < value) == (reduction == Reduction::min)) {
      value = other.value;
    }
    count += other.count;
  }

  // A mean rounds down.
  POINTATTN_HOST_DEVICE __int128 result(Reduction reduction) const {
    if (reduction != Reduction::mean || count == 0) return value;
    return (value < 0 ? value - (count - 1) : value) / count;
  }
};

template <Target target>
void Kernels<target>::group_integers(const Tensor& x, const IndexView& index, const Tensor& out) {
  const ListedIntegers rows(x, index);
  void* const copies = out.mutable_data_ptr();
  Device<target>(x).for_each(out.numel(), [=] POINTATTN_KERNEL(int64_t i) {
    const int64_t e = i / rows.width;
    Device<target>::expect(index.allows(index[e]));
    rows.write(copies, i, rows.has(e) ? rows.x[index[e] * rows.width + i % rows.width] : 0);
  });
}

template <Target target>
bool Kernels<target>::pool_integers(const Tensor& x, const IndexView& ptr, const IndexView& index,
                                    Reduction reduction, IntegerRange range, const Tensor& out) {
  Device<target> device(x);
  const ListedIntegers rows(x, index);
  const auto add_edge = [=] POINTATTN_KERNEL(IntegerTotal& total, int64_t e, int64_t column) {
    Device<target>::expect(index.allows(index[e]));
    if (rows.has(e)) total.merge({rows.x[index[e] * rows.width + column], 1}, reduction);
  };
  const int64_t size = index.size / kPoolPiece * rows.width;
  IntegerTotal* const pieces = device.template allocate<IntegerTotal>(size);
  const auto reduce_piece = [=] POINTATTN_KERNEL(int64_t i) {
    IntegerTotal total;
    const int64_t first = i / rows.width * kPoolPiece;
    for (int64_t e = first; e < first + kPoolPiece; ++e) add_edge(total, e, i % rows.width);
    pieces[i] = total;
  };
  device.for_each(size, reduce_piece, kPoolPiece);

  void* const pooled = out.mutable_data_ptr();
  bool all_fit = true;
  bool* const verdict = target == Target::cuda ? nullptr : &all_fit;
  device.for_each(out.numel(), [=] POINTATTN_KERNEL(int64_t i) {
    const int64_t row = i / rows.width, column = i % rows.width;
    const bool is_valid = is_boundary(ptr, row) && is_boundary(ptr, row + 1);
    IntegerTotal total;
    for (int64_t e = ptr[row], end = ptr[row + 1]; is_valid && e < end;) {
      if (e % kPoolPiece == 0 && e + kPoolPiece <= end) {
        total.merge(pieces[e / kPoolPiece * rows.width + column], reduction);
        e += kPoolPiece;
      } else {
        add_edge(total, e++, column);
      }
    }
    const __int128 result = total.result(reduction);
    const bool fits = range.lowest <= result && result <= range.highest;
    Device<target>::expect(is_valid && fits);
    if (!fits && verdict) *verdict = false;
    rows.write(pooled, i, static_cast<int64_t>(result));
  });
  return all_fit;
}

}  // namespace pointattn::segment::pool
