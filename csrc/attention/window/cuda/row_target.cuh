// How the kernels on the tensor cores write their results.
#pragma once

#include "attention/window/cuda/softmax.cuh"

namespace pointattn::attention::window {

// Where a row goes: one head of a point, from `first_channel` to below `channels`.
template <typename T, Pass pass>
struct RowTarget {
  const WindowView<T>& view;
  int point, head, first_channel, channels;

  // Writes the lane's r-th row. Returns whether it is finite and exact enough.
  template <int kChannels>
  __device__ __forceinline__ bool write(int r, const Accumulator* result, const Accumulator* dv,
                                        const FragmentSoftmax<T>& softmax) const {
    const int64_t start = view.result_at(point, head) + first_channel + lane_column();
    float probe = 0;
    if (pass == Pass::forward) {
      if (!softmax.is_exact(r)) probe = NAN;
      if (lane_column() == 0) view.queries.stats[view.row_of(point, head)] = softmax.stats(r);
    }
#pragma unroll
    for (int c = 0; c < kChannels; c += 8) {
      const auto pair_of = [&](const Accumulator* row) {
        const float* const values = row[c / kFragment].values + c % kFragment / 2 + 2 * r;
        probe += values[0] + values[1];
        return Pack<float, 2>{values[0], values[1]};
      };
      const auto write = [&](T* rows, const Pack<float, 2>& pair) {
        using Bits = Word<2 * sizeof(T)>;
        const Pack<T, 2> narrow = rounded_pair<T>(pair);
        if (first_channel + c + lane_column() < channels)
          *reinterpret_cast<Bits*>(rows + start + c) = same_bits<Bits>(narrow);
        return pair + widen(narrow) * -1.f;
      };
      const Pack<float, 2> rest = write(view.result(pass), pair_of(result));
      if (pass == Pass::forward && kHasRest<T> && view.rest) write(view.rest, rest);
      if (pass == Pass::keys) write(view.dv, pair_of(dv));
    }
    return isfinite(probe);
  }
};

}  // namespace pointattn::attention::window
