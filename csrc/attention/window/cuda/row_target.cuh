// How the kernels on the tensor cores write their results.
#pragma once

#include "attention/window/cuda/softmax.cuh"

namespace pointattn::attention::window {

// Where a row goes: a head of a point, from `first_channel` to below `channels`. -1 is nowhere.
template <typename T, Pass pass>
struct RowTarget {
  const WindowView<T>& view;
  int point, head, first_channel, channels;

  // The whole warp writes its lanes' r-th rows. Returns whether that is finite and exact enough.
  template <int kChannels>
  __device__ __forceinline__ bool write(int r, const Accumulator* result, const Accumulator* dv,
                                        const FragmentSoftmax<T>& softmax) const {
    const int64_t start = view.result_at(point, head) + first_channel;
    float probe = pass == Pass::forward && !softmax.is_exact(r) ? NAN : 0;
    if (pass == Pass::forward && lane_column() == 0 && channels >= 0)
      view.queries.stats[view.row_of(point, head)] = softmax.stats(r);
#pragma unroll
    for (int c = 0; c < kChannels; c += kFragment) {
      const auto write = [&](T* rows, const Accumulator* row, bool is_rest) {
        const float* const x = row[c / kFragment].values + 2 * r;
        const Pack<float, 4> four{x[0], x[1], c + 8 < kChannels ? x[4] : 0,
                                  c + 8 < kChannels ? x[5] : 0};
        if (!is_rest) probe += sum_lanes(four);
        store_row(rows + start + c, is_rest ? rest_of<T>(four) : four,
                  min(channels - first_channel, kChannels) - c, view.channels % 4 == 0);
      };
      write(view.result(pass), result, false);
      if (pass == Pass::forward && kHasRest<T> && view.rest) write(view.rest, result, true);
      if (pass == Pass::keys) write(view.dv, dv, false);
    }
    return isfinite(probe);
  }
};

}  // namespace pointattn::attention::window
