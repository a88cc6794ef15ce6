// knn by all pairs. Squares are summed in the order of the axes, so there is no matrix product.
// Warp:   8 queries. It takes 128 points at a time, and then lets each query choose among them.
// Thread: the distances of 4 points to all 8 queries; then one slot in each 32 of a query's list.
// Shared: those distances, each of which only its own thread reads.
// Writes: the lists are the rows of the result, and each has one owner.
#include "spatial/search/cuda/nearest.cuh"

namespace pointattn::spatial::search {
namespace {

constexpr int kQueries = 8, kPerLane = 4, kWarps = 4;

// Consecutive axes of a point, with zeros beyond its last.
template <typename T>
using Axes = Pack<T, 16 / sizeof(T)>;

// All points' first pack, then their second, and so on. Zeros follow the last point, for a warp
// that reads beyond it.
template <typename T>
struct Packed {
  const Axes<T>* packs;
  int64_t stride, depth;
};

template <typename T>
Packed<T> pack_axes(CudaDevice& device, Rest<T> rest, int64_t size) {
  constexpr int V = 16 / sizeof(T);
  const int64_t stride = (ceil_div(size, kWarp) + kPerLane) * kWarp, depth = ceil_div(rest.axes, V);
  Axes<T>* const packs = device.allocate<Axes<T>>(depth * stride);
  device.for_each(depth * stride, [=] POINTATTN_KERNEL(int64_t i) {
    const int64_t point = i % stride, first = i / stride * V;
    Axes<T> pack;
    for (int a = 0; a < V; ++a)
      pack[a] = point < size && first + a < rest.axes ? rest[point][first + a] : 0;
    packs[i] = pack;
  });
  return {packs, stride, depth};
}

// A query's k nearest so far, with squared distances.
template <typename T>
struct List {
  int* index;
  T* distance;
  int k;

  __device__ __forceinline__ Candidate<T> read(int slot) const {
    return slot < k ? Candidate<T>{distance[slot], index[slot]}
                    : Candidate<T>{kInfinity<T>, kNobody};
  }

  __device__ __forceinline__ void write(int slot, Candidate<T> entry) const {
    if (slot < k) distance[slot] = entry.distance, index[slot] = entry.index;
  }
};

// Each lane's `found` enters 32 slots. With `carries`, it becomes what is left for the next 32.
template <typename T>
__device__ __forceinline__ void offer(Candidate<T>& own, Candidate<T>& found, bool carries) {
  unsigned lanes = __ballot_sync(kAllLanes, found.index != kNobody);
  if (__popc(lanes) >= kWorthSorting) return merge(own, found);
  for (; lanes; lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1;
    const Candidate<T> candidate = from_lane(found, lane);
    if (carries) {
      const Candidate<T> last = from_lane(own, kWarp - 1);
      if (lane == lane_index() && candidate.nearer_than(last)) found = last;
    }
    insert(own, candidate);
  }
}

template <typename T>
__device__ __forceinline__ void measure(Packed<T> queries, int64_t query, Packed<T> points,
                                        int64_t point, T (&out)[kQueries][kPerLane][kWarp]) {
  constexpr int V = 16 / sizeof(T);
  T sums[kQueries][kPerLane] = {};
  const Axes<T>*theirs = points.packs + point + lane_index(), *own = queries.packs + query;
  for (int d = points.depth; d > 0; --d, theirs += points.stride, own += queries.stride) {
    Axes<T> others[kPerLane];
#pragma unroll
    for (int p = 0; p < kPerLane; ++p) others[p] = load<V>(theirs[p * kWarp].values);
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const Axes<T> axes = load<V>(own[q].values);
#pragma unroll
      for (int e = 0; e < V * kPerLane; ++e) {
        const T apart = others[e % kPerLane][e / kPerLane] - axes[e / kPerLane];
        sums[q][e % kPerLane] += apart * apart;
      }
    }
  }
#pragma unroll
  for (int e = 0; e < kQueries * kPerLane; ++e) {
    out[e / kPerLane][e % kPerLane][lane_index()] = sums[e / kPerLane][e % kPerLane];
  }
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarp, sizeof(T) == 4 ? 4 : 2)
    all_pairs_kernel(Boundaries sources, Packed<T> points, Boundaries asking, Packed<T> queries,
                     int k, T limit, bool excludes_self, int* index, T* distance) {
  __shared__ T distances[kWarps][kQueries][kPerLane][kWarp];
  const int64_t first = global_thread() / kWarp * kQueries;
  if (first >= asking.num_points) return;
  const int lane = lane_index(),
            count = static_cast<int>(lesser<int64_t>(asking.num_points - first, kQueries));
  const auto list_of = [&](int q) {
    return List<T>{index + (first + q) * k, distance + (first + q) * k, k};
  };
  const Candidate<T> none{limit, kNobody};
  for (int q = 0; q < count; ++q) {
    for (int slot = lane; slot < k; slot += kWarp) list_of(q).write(slot, none);
  }

  // Lane q keeps what belongs to query q.
  const int cloud = asking.cloud_of(first + min(lane, count - 1));
  const int own_begin = sources.ptr[cloud], own_end = sources.ptr[cloud + 1];
  Candidate<T> own_bound = none;
  const int64_t all_end = __shfl_sync(kAllLanes, own_end, count - 1);
  for (int64_t point = __shfl_sync(kAllLanes, own_begin, 0); point < all_end;
       point += kPerLane * kWarp) {
    auto& measured = distances[threadIdx.x / kWarp];
    measure(queries, first, points, point, measured);
#pragma unroll 1
    for (int q = 0; q < count; ++q) {
      const unsigned begin = __shfl_sync(kAllLanes, own_begin, q),
                     end = __shfl_sync(kAllLanes, own_end, q);
      const unsigned excluded = excludes_self ? first + q : -1;
      const List<T> list = list_of(q);
      Candidate<T> bound = from_lane(own_bound, q), nearest = list.read(lane);
      unsigned left = 0;  // which of this lane's points are still to be offered
      T apart[kPerLane];
#pragma unroll
      for (int p = 0; p < kPerLane; ++p) {
        const unsigned other = point + p * kWarp + lane;
        apart[p] = measured[q][p][lane];
        left |= (other - begin < end - begin && other != excluded) << p;
      }
      while (true) {  // Each lane's nearest comes first, which soon tightens the bound.
        Candidate<T> found{kInfinity<T>, kNobody};
        unsigned taken = 0;
#pragma unroll
        for (int p = kPerLane - 1; p >= 0; --p) {
          if (left >> p & 1 && apart[p] <= found.distance)
            found = {apart[p], static_cast<int>(point + p * kWarp + lane)}, taken = 1 << p;
        }
        left ^= taken;
        const bool enters = found.nearer_than(bound);
        if (!__any_sync(kAllLanes, enters)) break;
        if (!enters) found = {kInfinity<T>, kNobody};
        Candidate<T> own = nearest;
        for (int slot = 0;; own = list.read((slot += kWarp) + lane)) {
          const bool carries = k - slot > kWarp;
          offer(own, found, carries);
          if (slot == 0) nearest = own;
          if (slot > 0) list.write(slot + lane, own);
          if (!carries) break;
        }
        bound = from_lane(own, (k - 1) % kWarp);
      }
      list.write(lane, nearest);
      if (lane == q) own_bound = bound;
    }
  }
  for (int q = 0; q < count; ++q) {
    const List<T> list = list_of(q);
    for (int slot = lane; slot < k; slot += kWarp)
      list.read(slot).report(list.index[slot], list.distance[slot]);
  }
}

}  // namespace

template <typename T>
void compare_all(CudaDevice& device, Clouds<T> sources, Clouds<T> queries, T limit,
                 bool excludes_self, const Tensor& index, const Tensor& distance) {
  const Packed<T> points = pack_axes(device, sources.rest, sources.num_points);
  const Packed<T> asking =
      queries.xyz ? pack_axes(device, queries.rest, queries.num_points) : points;
  device.launch(all_pairs_kernel<T>, ceil_div(queries.num_points, kWarps * kQueries),
                kWarps * kWarp, 0, Boundaries(sources), points, Boundaries(queries), asking,
                static_cast<int>(index.size(1)), limit, excludes_self, output_data<int>(index),
                output_data<T>(distance));
}

template void compare_all(CudaDevice&, Clouds<float>, Clouds<float>, float, bool, const Tensor&,
                          const Tensor&);
template void compare_all(CudaDevice&, Clouds<double>, Clouds<double>, double, bool, const Tensor&,
                          const Tensor&);

}  // namespace pointattn::spatial::search
