// Orders each cloud as a k-d tree: every aligned run of 2^bits points is cut across its widest
// axis, after the first 2^(bits - 1). Only comparisons decide, so outliers and dense spots cost
// nothing.
//
// Three lists of the points are first sorted, one along each axis, by merging ever longer runs.
// Then ever shorter runs are split. The ends of its lists give a run's extents, the widest list
// gives the pivot, and a stable partition keeps all three sorted for the halves.
//
// Grid:   all clouds; it synchronises between the steps on runs that are longer than a tile.
// Block:  the same tiles, which are the nodes of level 1, in every step.
// Thread: one position in each of the lists.
// Writes: a step moves each point to a place of its own in the other of two copies of the lists.
#include <cooperative_groups.h>

#include "spatial/cuda/tree.cuh"

namespace pointattn::spatial {
namespace {

constexpr int kTileBits = 2 * kFanBits, kTile = 1 << kTileBits;

template <typename T>
struct Planting {
  Clouds<T> clouds;
  Levels levels;
  Point<T>* lists;  // by copy, axis and position
  int* lower;       // by tile and axis: how many of its points come before the pivot

  // The copy in which runs of 2^bits are sorted.
  __host__ __device__ Point<T>* list(int bits, int axis) const {
    return lists + int64_t{bits % 2 * 3 + axis} * levels.num_points;
  }
};

// A thread's position within its cloud.
struct Place {
  int begin;
  unsigned size, rank;
  int64_t tile;

  __device__ __forceinline__ bool holds_point() const { return rank < size; }
};

// Calls f(place) for the block's tiles. A cloud that fits half a run of 2^bits has nothing to do;
// it skips as many merges as splits, and so ends in the same copy as the others.
template <typename F>
__device__ __forceinline__ void for_own_tiles(const Levels& levels, int bits, F f) {
  for (int64_t tile = blockIdx.x; tile < levels.slots(1); tile += gridDim.x) {
    const int cloud = levels.cloud_at(1, tile);
    const unsigned size = levels.size_of(cloud);
    const unsigned first = (tile - levels.first_slot(1, cloud)) * kTile;
    if (first < size && size > 1u << bits >> 1) {
      f(Place{levels.ptr[cloud], size, first + threadIdx.x, tile});
    }
  }
}

// A position bisects for how many points of the lower half come before it, and fetches the next of
// either half. Ties keep the order of indices.
template <typename T>
__device__ __forceinline__ void merge(const Planting<T>& state, const Place& place, int bits) {
  if (!place.holds_point()) return;
  const unsigned half = 1u << (bits - 1), first = place.rank >> bits << bits;
  const unsigned middle = min(first + half, place.size), end = min(middle + half, place.size);
  const unsigned both = place.rank + middle;  // the sum of the two halves' next ranks
  const unsigned least = both > first + end ? both - end : first;
  const auto value = [&](int a, unsigned rank) {
    return (state.list(bits - 1, a) + place.begin)[rank].xyz[a];
  };
  unsigned next[3] = {least, least, least};
  for (unsigned left = min(place.rank, middle) - least; left > 0; left /= 2) {
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      const unsigned probe = next[a] + left / 2;
      if (value(a, probe) <= value(a, both - probe - 1)) next[a] += left - left / 2;
    }
  }
  Point<T> points[3];
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    const unsigned lower = next[a], upper = both - lower;
    const bool is_lower = lower < middle && (upper == end || value(a, lower) <= value(a, upper));
    points[a] = (state.list(bits - 1, a) + place.begin)[is_lower ? lower : upper];
  }
#pragma unroll
  for (int a = 0; a < 3; ++a) state.list(bits, a)[place.begin + place.rank] = points[a];
}

// Bit a tells whether this thread's point of list a belongs in the lower half of its run.
template <typename T>
__device__ __forceinline__ unsigned sides(const Planting<T>& state, const Place& place, int bits) {
  if (!place.holds_point()) return 0;
  const unsigned half = 1u << (bits - 1), first = place.rank >> bits << bits;
  if (place.size - first <= half) return 0b111;
  const unsigned last = min(first + 2 * half, place.size) - 1;
  int axis = 0;
  T widest = -1;
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    const Point<T>* const list = state.list(bits, a) + place.begin;
    if (const T extent = list[last].xyz[a] - list[first].xyz[a]; extent > widest) {
      widest = extent;
      axis = a;
    }
  }
  const auto along = [&](int a, unsigned rank) {
    const Point<T>* const point = state.list(bits, a) + place.begin + rank;
    return Candidate<T>{point->xyz[axis], point->index};
  };
  const Candidate<T> pivot = along(axis, first + half);
  unsigned lower = 0;
#pragma unroll
  for (int a = 0; a < 3; ++a) lower |= along(a, place.rank).nearer_than(pivot) << a;
  return lower;
}

template <typename T>
__device__ __forceinline__ void count_lower(const Planting<T>& state, const Place& place,
                                            int bits) {
  const unsigned lower = sides(state, place, bits);
  for (int a = 0; a < 3; ++a) {
    const int count = __syncthreads_count(lower >> a & 1);
    if (threadIdx.x == 0) state.lower[3 * place.tile + a] = count;
  }
}

// A run of several tiles needs count_lower() first.
template <typename T>
__device__ __forceinline__ void split(const Planting<T>& state, const Place& place, int bits) {
  __shared__ unsigned of_warp[3][kWarp], of_tiles[3][kWarp];
  const unsigned lower = sides(state, place, bits), first = place.rank >> bits << bits;
  const int lane = lane_index(), warp = threadIdx.x / kWarp;
  const int tiles_before = (place.rank - first) / kTile,
            warps_before = (place.rank - first) / kWarp;
  unsigned before[3];
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    const unsigned lanes = __ballot_sync(kAllLanes, lower >> a & 1);
    before[a] = __popc(lanes & ((1u << lane) - 1));
    unsigned earlier = 0;
    for (int t = threadIdx.x; t < tiles_before; t += kTile) {
      earlier += state.lower[3 * (place.tile - 1 - t) + a];
    }
    of_warp[a][warp] = __popc(lanes);
    of_tiles[a][warp] = sum_of_warp(earlier);
  }
  __syncthreads();
  const bool is_before = lane < warp && lane >= warp - warps_before;
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    before[a] += sum_of_warp(of_tiles[a][lane] + (is_before ? of_warp[a][lane] : 0));
    const unsigned rank =
        lower >> a & 1 ? first + before[a] : place.rank + (1u << (bits - 1)) - before[a];
    if (place.holds_point()) {
      state.list(bits - 1, a)[place.begin + rank] = state.list(bits, a)[place.begin + place.rank];
    }
  }
  __syncthreads();
}

template <typename T>
__global__ void __launch_bounds__(kTile) plant_forest_kernel(Planting<T> state) {
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  const Levels& levels = state.levels;
  const int depth = 32 - __clz(levels.num_points - 1);

  for_own_tiles(levels, 0, [&](const Place& place) {
    const int position = place.begin + place.rank;
    for (int a = 0; a < 3 && place.holds_point(); ++a) {
      state.list(0, a)[position] = state.clouds[position];
    }
    for (int bits = 1; bits <= kTileBits; ++bits) {
      __syncthreads();
      merge(state, place, bits);
    }
  });
  for (int bits = kTileBits + 1; bits <= depth; ++bits) {
    grid.sync();
    for_own_tiles(levels, bits, [&](const Place& place) { merge(state, place, bits); });
  }
  for (int bits = depth; bits > kTileBits; --bits) {
    grid.sync();
    for_own_tiles(levels, bits, [&](const Place& place) { count_lower(state, place, bits); });
    grid.sync();
    for_own_tiles(levels, bits, [&](const Place& place) { split(state, place, bits); });
  }
  grid.sync();

  for_own_tiles(levels, 0, [&](const Place& place) {
    for (int bits = kTileBits; bits > kFanBits; --bits) split(state, place, bits);
  });
}

}  // namespace

template <typename T>
Forest<T> plant_forest(CudaDevice& device, Clouds<T> clouds) {
  const Levels levels = levels_of(clouds);
  const Planting<T> state{clouds, levels, device.allocate<Point<T>>(int64_t{6} * clouds.num_points),
                          device.allocate<int>(3 * levels.slots(1))};
  const auto kernel = plant_forest_kernel<T>;
  const int64_t resident = device.launch.resident_blocks(kernel, kTile, 0);
  const int64_t useful = clouds.num_points > 0 ? levels.slots(1) : 0;
  device.launch.cooperative(kernel, std::min(useful, resident), kTile, state);
  const Point<T>* const points = state.list(kFanBits, 0);
  return {levels, points, boxes_around<T>(device, levels, points)};
}

template Forest<float> plant_forest(CudaDevice&, Clouds<float>);
template Forest<double> plant_forest(CudaDevice&, Clouds<double>);

}  // namespace pointattn::spatial
