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

// Each lane has its `own` slot of a sorted list. A candidate enters it, and pushes the last out.
template <typename T>
__device__ __forceinline__ void insert(Candidate<T>& own, Candidate<T> candidate) {
  const Candidate<T> before = from_lane(own, max(lane_index() - 1, 0));
  if (candidate.nearer_than(own)) {
    own = lane_index() > 0 && candidate.nearer_than(before) ? before : candidate;
  }
}

// One candidate from each lane enters it, and `found` becomes what is pushed out. Beside a
// descending list, the nearer of each pair are the 32 nearest, in bitonic order.
template <typename T>
__device__ __forceinline__ void merge(Candidate<T>& own, Candidate<T>& found) {
  const int lane = lane_index();
#pragma unroll
  for (int run = 2; run <= kWarp; run *= 2) {
#pragma unroll
    for (int bit = run / 2; bit > 0; bit /= 2) {
      found = exchange(found, bit, ((lane & bit) != 0) == ((lane & run) == 0));
    }
  }
  if (const Candidate<T> old = own; found.nearer_than(old)) own = found, found = old;
#pragma unroll
  for (int bit = kWarp / 2; bit > 0; bit /= 2) own = exchange(own, bit, (lane & bit) == 0);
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

  __device__ __forceinline__ Candidate<T> rank(Candidate<T> point, T /*bound*/) const {
    return point;
  }
};

// The same in any number of axes, and without one point.
template <typename T>
struct ByWholeDistance : ByDistance<T> {
  Rest<T> rest;
  const T* row;  // of the query
  int excluded;

  __device__ __forceinline__ Candidate<T> rank(Candidate<T> point, T bound) const {
    if (point.index == excluded || point.distance > bound) return {kInfinity<T>, kNobody};
    return {rest.complete(point.distance, point.index, row), point.index};
  }
};

// The points that `holds` takes, which lie within `limit`, by their indices.
template <typename T, typename Holds>
struct ByIndex {
  T limit;
  Holds holds;

  __device__ __forceinline__ Rating<T> rate(const Box<T>& box, const Point<T>& query) const {
    if (box.squared_gap(Box<T>::of(query)) > limit) return {{kInfinity<T>, kNobody}};
    return {{0, box.lowest}, static_cast<unsigned>(box.lowest)};
  }

  __device__ __forceinline__ Candidate<T> rank(Candidate<T> point, T) const {
    return holds(point) ? Candidate<T>{0, point.index} : Candidate<T>{kInfinity<T>, kNobody};
  }
};

// Counts those points, at least up to `most`, and may list them in the order of finding.
template <typename T, typename Holds>
struct Census {
  const Forest<T>& forest;
  const Tree& tree;
  Point<T> query;
  T limit;
  Holds holds;
  int most = kNobody;
  int* list = nullptr;
  int hits = 0;

  __device__ __forceinline__ bool rate(int64_t slot, int) const {
    return forest.boxes[slot].squared_gap(Box<T>::of(query)) <= limit;
  }

  __device__ __forceinline__ int choose(bool& pending, bool is_near) const {
    return first_lane(pending &= is_near && hits < most);
  }

  __device__ __forceinline__ bool enter(int64_t) const { return true; }

  __device__ __forceinline__ void visit(int leaf) {
    const int position = tree.position(leaf);
    const Point<T> point = forest.points[position < 0 ? tree.begin : position];
    const bool hit =
        position >= 0 && holds(Candidate<T>{squared_distance(point, query), point.index});
    const unsigned lanes = __ballot_sync(kAllLanes, hit);
    if (list && hit) list[hits + __popc(lanes & ((1u << lane_index()) - 1))] = point.index;
    hits += __popc(lanes);
  }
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
      const Candidate<T> candidate =
          ranking.rank({squared_distance(point, query), point.index}, bound.distance);
      if (passed.nearer_than(candidate) && candidate.nearer_than(bound)) found = candidate;
    }
    unsigned lanes = __ballot_sync(kAllLanes, found.index != kNobody);
    if (lanes == 0) return;
    if (__popc(lanes) >= kWorthSorting) {
      merge(own, found);
    } else {
      for (; lanes; lanes &= lanes - 1) insert(own, from_lane(found, __ffs(lanes) - 1));
    }
    bound = from_lane(own, last_lane);
  }
};

// knn by all pairs, for points whose first three axes say little of their distances.
template <typename T>
void compare_all(CudaDevice& device, Clouds<T> sources, Clouds<T> queries, T limit,
                 bool excludes_self, const Tensor& index, const Tensor& distance);

}  // namespace pointattn::spatial::search
