// A warp's search for the first 32 points of a ranking, beyond those of the search before.
#pragma once

#include "spatial/cuda/tree.cuh"
#include "spatial/search/kernels.h"

namespace pointattn::spatial::search {

// From this many candidates in a leaf, sorting them is cheaper than inserting them one by one.
constexpr int kWorthSorting = 12;

// Grows with the distance from a point to the middle of a box. Opening boxes in this order, rather
// than by their gaps, puts off the huge ones that span a jump of the curve.
template <typename T>
__device__ __forceinline__ unsigned remoteness(const Box<T>& box, const Point<T>& point) {
  const auto along = [&](int a) {
    return (box.low[a] - point.xyz[a]) + (box.high[a] - point.xyz[a]);
  };
  return magnitude_bits(squared_norm(along(0), along(1), along(2))) >> (8 * sizeof(T) - 32);
}

// One stage of a bitonic network: of two lanes, the one that is `low` keeps the nearer.
template <typename T>
__device__ __forceinline__ Candidate<T> exchange(Candidate<T> own, int bit, bool low) {
  const Candidate<T> other = from_lane(own, lane_index() ^ bit);
  return other.nearer_than(own) == low ? other : own;
}

template <typename T>
struct Rating {
  Candidate<T> best;  // that a box might hold
  unsigned remoteness;
};

// A ranking rates boxes, and turns a point with its squared distance into what is compared.
template <typename T>
struct ByDistance {
  __device__ __forceinline__ Rating<T> rate(const Box<T>& box, const Point<T>& query) const {
    return {{box.squared_gap(Box<T>::of(query)), box.lowest}, remoteness(box, query)};
  }

  __device__ __forceinline__ Candidate<T> rank(Candidate<T> point) const { return point; }
};

template <typename T, typename Ranking>
struct NearestSearch {
  const Forest<T>& forest;
  const Tree& tree;
  Point<T> query;
  Candidate<T> passed;  // the last result of the pass before
  int last_lane;        // the last slot of this pass
  Candidate<T> own;     // this lane's slot
  Candidate<T> bound;   // what a candidate has to beat
  Ranking ranking = {};

  __device__ __forceinline__ Rating<T> rate(int64_t slot, int) const {
    const Box<T> box = forest.boxes[slot];
    return ranking.rate(box, query);
  }

  __device__ __forceinline__ int choose(bool& pending, Rating<T> box) const {
    pending &= box.best.nearer_than(bound);
    const unsigned least = least_of_warp(pending ? box.remoteness : UINT32_MAX);
    return first_lane(pending && box.remoteness == least);
  }

  __device__ __forceinline__ bool enter(int64_t) const { return true; }

  __device__ __forceinline__ void visit(int leaf) {
    Candidate<T> found{kInfinity<T>, kNobody};
    if (const int position = tree.position(leaf); position >= 0) {
      const Point<T> point = forest.points[position];
      const Candidate<T> candidate = ranking.rank({squared_distance(point, query), point.index});
      if (passed.nearer_than(candidate) && candidate.nearer_than(bound)) found = candidate;
    }
    unsigned lanes = __ballot_sync(kAllLanes, found.index != kNobody);
    if (lanes == 0) return;
    if (__popc(lanes) >= kWorthSorting) {
      merge(found);
    } else {
      for (; lanes; lanes &= lanes - 1) insert(from_lane(found, __ffs(lanes) - 1));
    }
    bound = from_lane(own, last_lane);
  }

  __device__ __forceinline__ void insert(Candidate<T> candidate) {
    const Candidate<T> before = from_lane(own, max(lane_index() - 1, 0));
    if (candidate.nearer_than(own)) {
      own = lane_index() > 0 && candidate.nearer_than(before) ? before : candidate;
    }
  }

  // Beside a descending list, the nearer of each pair are the 32 nearest, in bitonic order.
  __device__ __forceinline__ void merge(Candidate<T> found) {
    const int lane = lane_index();
#pragma unroll
    for (int run = 2; run <= kWarp; run *= 2) {
#pragma unroll
      for (int bit = run / 2; bit > 0; bit /= 2) {
        found = exchange(found, bit, ((lane & bit) != 0) == ((lane & run) == 0));
      }
    }
    if (found.nearer_than(own)) own = found;
#pragma unroll
    for (int bit = kWarp / 2; bit > 0; bit /= 2) own = exchange(own, bit, (lane & bit) == 0);
  }
};

}  // namespace pointattn::spatial::search
