// The scores of edges: out[e, h] sums products over the channels of head h. Layout: tile.cuh.
// Team:   every teams-th batch of the tile, so that a warp's scores are close together.
// Group:  the lanes of one head, a power of two. Each has one pack of its channels, or in the
//         general kernel any number of single ones, and they add up by shuffles.
// Writes: each score has one owner, so there are no atomics and results repeat bit for bit.
#include "segment/edge/cuda/lookup.cuh"

namespace pointattn::segment::edge {
namespace {

constexpr int kDotRun = 8 * kBatch;

// dot(x[index[e]], lookup(e)). at(column) gives a function that adds a batch's products.
template <typename T, typename S, int V>
struct DotTerms {
  Rows<T> x;
  IndexView index;
  TileLookup<S, V> lookup;

  __device__ __forceinline__ void stage(const Tile& tile) const {
    tile.stage(0, index, tile.base);
    lookup.stage(tile, [&](int slot) { return tile.first + slot; });
  }

  __device__ __forceinline__ auto at(int column) const {
    return [this, features = Column<T, V>(x, column), source = Column<S, V>(lookup.source, column)](
               const Tile& tile, int slot, Pack<Acc<T>, kBatch>& sums) {
      const Batch rows = tile.batch(0, slot), others = lookup.first_rows(tile, slot);
      Pack<T, V> points[kBatch];
      Pack<Acc<T>, V> vectors[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) points[u] = features.or_zeros(rows[u]);
      lookup.load(tile, slot, source, vectors);
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        sums[u] += (rows[u] | others[u]) < 0 ? 0 : sum_lanes(widen(points[u]) * vectors[u]);
      }
    };
  }
};

// dot(q[i], Tq(e)) + dot(k[j], Tk(e)), and with `content` also dot(q[i], k[j]).
template <typename T, typename S, int V>
struct PositionTerms {
  Rows<T> q, k;
  IndexView row, col;
  TileLookup<S, V> table_q;
  Rows<S> table_k;
  bool content;

  __device__ __forceinline__ void stage(const Tile& tile) const {
    tile.stage(0, row, tile.base);
    tile.stage(1, col, tile.base);
    table_q.stage(tile, [&](int slot) { return tile.first + slot; });
  }

  __device__ __forceinline__ auto at(int column) const {
    const Column<T, V> queries(q, column), keys(k, column);
    const Column<S, V> of_q(table_q.source, column), of_k(table_k, column);
    return [=, this](const Tile& tile, int slot, Pack<Acc<T>, kBatch>& sums) {
      const Batch rows = tile.batch(0, slot), cols = tile.batch(1, slot);
      Pack<T, V> query[kBatch], key[kBatch];
      Pack<Acc<T>, V> vectors[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        key[u] = keys.or_zeros(cols[u]);
        query[u] = queries.or_zeros(rows[u]);
      }
      table_q.load(tile, slot, of_q, vectors);
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (content) vectors[u] = vectors[u] + widen(key[u]);
        sums[u] = add_dot(sums[u], widen(query[u]), vectors[u]);
      }
      table_q.load(tile, slot, of_k, vectors);
#pragma unroll
      for (int u = 0; u < kBatch; ++u) sums[u] = add_dot(sums[u], widen(key[u]), vectors[u]);
    };
  }
};

// Four lanes hold four values each. Lane u of them gets the sum of their u-th, in three shuffles.
template <typename A>
__device__ __forceinline__ A transpose_sums(const Pack<A, 4>& values) {
  const auto exchange = [](A low, A high, int bit) {
    const bool upper = threadIdx.x & bit;
    return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
  };
  return exchange(exchange(values[0], values[1], 1), exchange(values[2], values[3], 1), 2);
}

template <typename T, int V, typename Terms>
__global__ void __launch_bounds__(kTileThreads)
    score_kernel(Tiling tiling, Terms terms, T* out, int heads, int channels, int group) {
  using A = Acc<T>;
  const Tile tile(tiling);
  terms.stage(tile);
  __syncthreads();

  const int head = tile.pack / group, lane = tile.pack % group;
  const bool active = head < heads && lane * V < channels;
  const int column = active ? head * channels + lane * V : 0;
  const auto add_own = terms.at(column);
  T* const scores = out + (tile.base + tile.first) * heads + head;
  for (int slot = threadIdx.y * kBatch; slot < tile.size; slot += blockDim.y * kBatch) {
    Pack<A, kBatch> sums = {};
    if (active) add_own(tile, slot, sums);
    if constexpr (V == 1) {
      for (int d = group; active && lane + d < channels; d += group) {
        terms.at(column + d)(tile, slot, sums);
      }
    }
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

// terms<V>() gives the Terms, which stage `arrays` values per edge and read the rows of `inputs`.
template <typename T, typename S, typename F, typename... Inputs>
void score(const Tensor& out, int channels, int arrays, F terms, Rows<Inputs>... inputs) {
  const Launcher launch(out);
  const int heads = static_cast<int>(out.size(1));
  if (heads == 0) return;
  const auto run = [&]<int V>() {
    const auto own = terms.template operator()<V>();
    const int group = lanes_for(channels / V);
    for_slabs(out.size(0), [&](int64_t base, int count) {
      Tiling(base, count, int64_t{heads} * group, group, kTileThreads, kDotRun, arrays)
          .launch(launch, score_kernel<T, V, std::remove_const_t<decltype(own)>>, own,
                  output_data<T>(out), heads, channels, group);
    });
  };
  if (channels > kWarp * kLoadWidth<S>) return run.template operator()<1>();
  dispatch_width<kLoadWidth<S>>(run, channels, inputs...);
}

}  // namespace

template <>
void Kernels<Target::cuda>::dot(const Tensor& x, const IndexView& index, const Lookup& lookup,
                                const Tensor& out) {
  dispatch_lookup(x, lookup, [&]<typename T, typename S>() {
    const Rows<T> points = rows_of<T>(x);
    const auto terms = [&]<int V>() { return DotTerms<T, S, V>{points, index, {lookup, 1}}; };
    score<T, S>(out, x.size(2), 1 + lookup.axes, terms, points, lookup.rows<S>());
  });
}

template <>
void Kernels<Target::cuda>::position_logits(const Side& q, const Side& k, bool content,
                                            const Tensor& out) {
  dispatch_lookup(q.x, q.table, [&]<typename T, typename S>() {
    const Rows<T> queries = rows_of<T>(q.x), keys = rows_of<T>(k.x);
    const Rows<S> of_q = q.table.rows<S>(), of_k = k.table.rows<S>();
    const auto terms = [&]<int V>() {
      return PositionTerms<T, S, V>{queries, keys, q.index, k.index, {q.table, 2}, of_k, content};
    };
    score<T, S>(out, q.x.size(2), 2 + q.table.axes, terms, queries, keys, of_q, of_k);
  });
}

}  // namespace pointattn::segment::edge
