// Consecutive positions of one head in shared memory, as queries or as keys. A warp loads 16.
#pragma once

#include "attention/window/cuda/sweep.cuh"
#include "primitives/cuda/fragments.cuh"

namespace pointattn::attention::window {

// A number for each pair of a step: the warp's 16 rows, by kStep fragments of others.
constexpr int kStep = 2;
using StepValues = Accumulator[kStep];

// The first of this warp's rows in a tile.
__device__ __forceinline__ int warp_row() {
  return threadIdx.x / kWarp * kFragment;
}

// A Summary in the form that costs a pair least.
struct alignas(16) RowStats {
  float lse;     // in powers of two
  float varies;  // 0 if one key has all the weight, as in softmax_grad; else 1
  float minus_delta;
};

template <typename T>
__device__ __forceinline__ RowStats row_stats(const Summary<float>& query) {
  const float varies = query.normaliser != 1;
  return {lse_of<T>(query), varies, query.minus_delta * varies};
}

// Coordinate is what a way of reading the tables keeps of an offset.
template <typename T, int kRows, typename Traits, typename Coordinate>
struct Side {
  Matrix<T, kRows, Traits::kChannels> x, y;                 // q and dout, or k and v
  alignas(16) Coordinate coords[Traits::kAxes][kRows + 8];  // Each axis begins in other banks.
};

// Half a row on its way from global memory. One that is absent comes as zeros.
template <typename T, typename Traits, Pass pass, bool kIsOwn>
struct Fetch {
  static constexpr bool kIsQuery = (pass == Pass::keys) != kIsOwn;
  static constexpr bool kHasY = !kIsQuery || pass != Pass::forward;
  static constexpr int V = Traits::kIsFixed ? kLoadWidth<T> : kChannelPack;
  static constexpr int kPacks = Traits::kChannels / V / 2;
  using Bits = Word<V * sizeof(T)>;

  Site site;
  Summary<float> summary;
  Bits x[kPacks], y[kPacks];

  __device__ __forceinline__ static int row() { return threadIdx.x / 2; }
  __device__ __forceinline__ static int column(int p) { return (2 * p + threadIdx.x % 2) * V; }

  // The first of two dependent loads, which a caller starts early. From `end` on, rows are absent.
  __device__ __forceinline__ static Site locate(const WindowView<T>& view, unsigned first,
                                                unsigned end) {
    const Positions& side = kIsOwn ? view.own(pass) : view.others(pass);
    return first + row() < end ? side.sites[first + row()] : Site{{}, -1};
  }

  __device__ __forceinline__ Fetch(const WindowView<T>& view, int head, unsigned first,
                                   Site located)
      : site(located), summary{0, 1, 0}, x{}, y{} {
    if (site.point < 0) return;
    const int channels = Traits::channels(view);
    const auto read = [&](Bits(&packs)[kPacks], Rows<T> rows) {
      const auto* const source = reinterpret_cast<const Bits*>(
          rows.data + add_product(uint32_t(head * channels + column(0)), site.point, rows.stride));
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        if (Traits::kIsFixed || column(p) < channels) packs[p] = __ldg(source + 2 * p);
      }
    };
    read(x, kIsQuery ? view.queries.q : view.keys.k);
    if (kHasY) read(y, kIsQuery ? view.queries.dout : view.keys.v);
    if (kIsQuery && pass == Pass::keys) {
      summary = view.summaries[add_product(first + row(), head, view.of_queries.count)];
    } else if (kIsQuery && pass == Pass::queries) {
      Bits out[kPacks] = {}, rest[kPacks] = {};
      read(out, view.queries.out);
      read(rest, view.queries.rest);
      const Stats<float> stats =
          view.queries.stats[add_product(uint32_t(head), site.point, view.heads)];
      summary = {stats[0], normaliser(stats[1]), 0};  // with this thread's half of delta
      const auto wide = [](Bits pack) { return widen(same_bits<Pack<T, V>>(pack)); };
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        summary.minus_delta =
            -add_dot(-summary.minus_delta, wide(y[p]), wide(out[p]) + wide(rest[p]));
      }
    }
  }

  // Writes the rows from `first` on. The warp may read its own after a __syncwarp().
  template <typename Terms, typename AnySide>
  __device__ __forceinline__ void deliver(const Terms& terms, AnySide& side, int first = 0) const {
    const int target = first + row();
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      *reinterpret_cast<Bits*>(side.x[target] + column(p)) = x[p];
      if (kHasY) *reinterpret_cast<Bits*>(side.y[target] + column(p)) = y[p];
    }
#pragma unroll
    for (int a = 0; a < Traits::kAxes && threadIdx.x % 2 == 0; ++a) {
      side.coords[a][target] = terms.coordinate(a, site, kIsQuery);
    }
  }
};

}  // namespace pointattn::attention::window
