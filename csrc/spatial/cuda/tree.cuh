// A tree of boxes for each cloud, over its points in the order of a k-d tree. A warp searches it
// together: its lanes take the 32 children of a node, or the 32 points of a leaf.
#pragma once

#include "primitives/cuda/device.cuh"
#include "primitives/cuda/pack.cuh"
#include "spatial/clouds.h"

namespace pointattn::spatial {

static_assert(kFan == kWarp);

// Magnitudes compare as their bits do.
__device__ __forceinline__ unsigned magnitude_bits(float value) {
  return __float_as_uint(fabsf(value));
}

__device__ __forceinline__ unsigned long long magnitude_bits(double value) {
  return __double_as_longlong(fabs(value));
}

__device__ __forceinline__ int lane_index() {
  return threadIdx.x % kWarp;
}

// The first lane for which `condition` holds, or -1.
__device__ __forceinline__ int first_lane(bool condition) {
  return __ffs(__ballot_sync(kAllLanes, condition)) - 1;
}

__device__ __forceinline__ unsigned least_of_warp(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, value);
#else
  return reduce_lanes(value, 1, kWarp, [](unsigned a, unsigned b) { return min(a, b); });
#endif
}

__device__ __forceinline__ unsigned sum_of_warp(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
  return reduce_lanes(value, 1, kWarp, Plus{});
#endif
}

template <typename T>
__device__ __forceinline__ Candidate<T> from_lane(const Candidate<T>& own, int lane) {
  return {__shfl_sync(kAllLanes, own.distance, lane), __shfl_sync(kAllLanes, own.index, lane)};
}

template <typename T>
struct Forest {
  Levels levels;
  const Point<T>* points;  // Each cloud keeps its range of positions.
  const Box<T>* boxes;
};

template <typename T>
Forest<T> plant_forest(CudaDevice& device, Clouds<T> clouds);

// One cloud's part of the levels.
struct Tree {
  const Levels& levels;
  int cloud;
  int begin;
  int size;

  __device__ Tree(const Levels& levels, int cloud)
      : levels(levels), cloud(cloud), begin(levels.ptr[cloud]), size(levels.size_of(cloud)) {}

  __device__ __forceinline__ int64_t slot(int level, int node) const {
    return levels.slots_below(level) + (int64_t{begin} >> Levels::bits(level)) + cloud + node;
  }

  __device__ __forceinline__ int64_t ancestor(int level, int leaf) const {
    return slot(level, leaf >> kFanBits * level);
  }

  // The lowest level that a warp covers at once, where a search begins.
  __device__ __forceinline__ int top() const {
    int level = 0;
    while (Levels::count(level, size) > kWarp) ++level;
    return level;
  }

  // The position of this lane's point in a leaf, or -1.
  __device__ __forceinline__ int position(int leaf) const {
    const int rank = leaf * kWarp + lane_index();
    return rank < size ? begin + rank : -1;
  }
};

// Walks a tree depth first, as a visitor directs, with the whole warp:
//   rate(slot, level)        what a lane needs to know of its child
//   choose(pending, rating)  the lane whose child comes next, or -1 to go back up; it clears
//                            `pending` for a child that can no longer matter
//   enter(slot)              whether to open that child after all
//   visit(leaf)
// A lane's whole stack is a bit per level. Rating a node's children again after each descent costs
// less than the registers that would hold the ratings of every level.
template <typename Visitor>
__device__ __forceinline__ void walk(const Tree& tree, Visitor& visitor) {
  const int top = tree.top();
  int level = top, first = 0;
  unsigned done = 0;  // the levels on which this lane's child has been dealt with
  while (level <= top) {
    const int64_t first_slot = tree.slot(level, first);
    bool pending = !(done >> level & 1) && first + lane_index() < Levels::count(level, tree.size);
    decltype(visitor.rate(0, 0)) rating{};
    if (pending) rating = visitor.rate(first_slot + lane_index(), level);
    int lane;
    while ((lane = visitor.choose(pending, rating)) >= 0) {
      pending &= lane != lane_index();
      if (level == 0) {
        visitor.visit(first + lane);
      } else if (visitor.enter(first_slot + lane)) {
        break;
      }
    }
    if (lane >= 0) {
      done = (done | unsigned{!pending} << level) >> level << level;
      first = (first + lane) * kWarp;
      --level;
    } else {
      first = first / kWarp / kWarp * kWarp;
      ++level;
    }
  }
}

}  // namespace pointattn::spatial
