// edge_dot and edge_table_dot: out[e, h] = dot(x[index[e], h], lookup(e)[h]). Layout: tile.cuh.
// Team:   every teams-th batch of the tile, so that a warp's scores are close together.
// Group:  the lanes of one head, a power of two. Each has one pack of its channels, or in the
//         general kernel any number of single ones, and they add up by shuffles.
// Writes: each score has one owner, so there are no atomics and results repeat bit for bit.
#include "edge/lookup.cuh"

namespace pointattn {
namespace {

constexpr int kDotRun = 8 * kBatch;

// Four lanes hold four values each. Lane u of them gets the sum of their u-th, in three shuffles.
template <typename A>
__device__ __forceinline__ A transpose_sums(const Pack<A, 4>& values) {
  const auto exchange = [](A low, A high, int bit) {
    const bool upper = threadIdx.x & bit;
    return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
  };
  return exchange(exchange(values[0], values[1], 1), exchange(values[2], values[3], 1), 2);
}

template <typename T, typename S, int V>
__global__ void __launch_bounds__(kTileThreads)
    dot_kernel(Tiling tiling, Rows<T> x, IndexView index, TileLookup<S, V> lookup, T* out,
               int heads, int channels, int group) {
  using A = Acc<T>;
  const Tile tile(tiling);
  tile.stage(0, index, tile.base);
  lookup.stage(tile, [&](int slot) { return tile.first + slot; });
  __syncthreads();

  const int head = tile.pack / group, lane = tile.pack % group;
  const bool active = head < heads && lane * V < channels;
  const int column = active ? head * channels + lane * V : 0;
  const Column<T, V> own_points(x, column);
  const Column<S, V> own_source(lookup.source, column);
  T* const scores = out + (tile.base + tile.first) * heads + head;
  for (int slot = threadIdx.y * kBatch; slot < tile.size; slot += blockDim.y * kBatch) {
    const Batch rows = tile.batch(0, slot), others = lookup.first_rows(tile, slot);
    Pack<A, kBatch> sums = {};
    const auto add = [&](const Column<T, V>& features, const Column<S, V>& source) {
      Pack<T, V> points[kBatch];
      Pack<A, V> vectors[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) points[u] = features.or_zeros(rows[u]);
      lookup.load(tile, slot, source, vectors);
#pragma unroll
      for (int u = 0; u < kBatch; ++u) sums[u] += sum_lanes(widen(points[u]) * vectors[u]);
    };
    if (active) add(own_points, own_source);
    if constexpr (V == 1) {
      for (int d = group; active && lane + d < channels; d += group) {
        add({x, column + d}, {lookup.source, column + d});
      }
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) sums[u] = (rows[u] | others[u]) < 0 ? A{0} : sums[u];
    const auto write = [&](int u, A sum) {
      if (head < heads && slot + u < tile.used) {
        store(scores + int64_t{slot + u} * heads, Pack<A, 1>{sum});
      }
    };
    if (group >= kBatch) {
      const A sum = reduce_lanes(transpose_sums(sums), kBatch, group, Plus{});
      if (lane < kBatch) write(lane, sum);
    } else {
      sums = add_across_lanes(sums, 1, group);
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (u % 2 == lane || group == 1) write(u, sums[u]);
      }
    }
  }
}

}  // namespace

template <>
void EdgeKernels<Target::cuda>::dot(const Tensor& x, const IndexView& index, const Lookup& lookup,
                                    const Tensor& out) {
  const Launcher launch(x);
  const int heads = static_cast<int>(x.size(1)), channels = static_cast<int>(x.size(2));
  if (heads == 0) return;
  dispatch_lookup(x, lookup, [&]<typename T, typename S>() {
    const auto run = [&]<int V>() {
      const int group = lanes_for(channels / V);
      for_slabs(index.size, [&](int64_t base, int count) {
        Tiling(base, count, int64_t{heads} * group, group, kTileThreads, kDotRun, 1 + lookup.axes)
            .launch(launch, dot_kernel<T, S, V>, rows_of<T>(x), index, TileLookup<S, V>(lookup, 1),
                    output_data<T>(out), heads, channels, group);
      });
    };
    if (channels > kWarp * kLoadWidth<S>) return run.template operator()<1>();
    dispatch_width<kLoadWidth<S>>(run, channels, rows_of<T>(x), lookup.rows<S>());
  });
}

}  // namespace pointattn
