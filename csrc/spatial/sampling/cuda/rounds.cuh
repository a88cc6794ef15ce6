// The rounds of farthest_point_sample: many samples each, and still the serial algorithm's result.
//
// A point's distance is the squared one to its nearest sample. The serial algorithm would pick
// point c at its present distance if no point p that ranks above c is nearer to c than p's own
// distance: then neither can change the other's. So each leaf's farthest point that passes this
// test becomes a sample at once, and sorting the samples by their distances then gives the serial
// order. A sample that ranks above every remaining point is settled, and a cloud is done with
// enough of those.
//
// A scan takes some tens of rounds. Points at many scales, or the chains of ties in a lattice that
// is numbered along its rows, take hundreds. Most leaves are idle then, and each costs one thread.
//
// Grid:   all clouds; it synchronises after the updates and after the picks of each round.
// Warp:   the same leaves in every round. Its lanes test one each, and it works on those in need.
// Thread: in that work, one point of the leaf, or one child of a node.
// Writes: a leaf's state has one owner. Maxima and counts are atomic, and independent of order.
#pragma once

#include <cooperative_groups.h>

#include "primitives/cuda/pack.cuh"
#include "spatial/cuda/tree.cuh"
#include "spatial/sampling/plan.h"

namespace pointattn::spatial::sampling {

template <typename T>
struct Sampling {
  Forest<T> forest;
  Rest<T> rest;

  // By position.
  T* distance;
  T* picked_at;  // a sample's distance when it was picked, else 0

  // By leaf.
  int* cloud;
  Point<T>* farthest;  // valid while the leaf's reach is positive
  Point<T>* sample;    // the latest; an update reads these while it rewrites `farthest`
  int* vetoer;         // the position of the point that last kept it from picking, or -1
  int* settled;        // how many of its samples are
  T* unsettled;        // the greatest picked_at of the others, or 0

  // By node. The reach is the greatest distance below it. Atomics rebuild it in each round, in the
  // one of two copies that the round before has cleared.
  T* reaches;
  int* picked_in;   // the last round that picked a sample below it
  int* touched_in;  // the last round that picked one within its reach; not kept below level 1

  int* wanted;      // by cloud: its count less its settled samples
  int* last_round;  // the last one that found work

  __device__ __forceinline__ T* reach(int round) const {
    return reaches + round % 2 * forest.levels.slots_below(forest.levels.num_levels);
  }

  // The squared distance, or `bound` if that is less.
  __device__ __forceinline__ T distance_below(T bound, const Point<T>& a, const Point<T>& b) const {
    T squared = squared_distance(a, b);
    if (rest && squared < bound) squared = rest.complete(squared, a.index, rest[b.index]);
    return lesser(bound, squared);
  }

  __device__ __forceinline__ bool vetoes(int position, const Point<T>& point,
                                         T its_distance) const {
    const Point<T> other = forest.points[position];
    const Candidate<T> rank{distance[position], other.index};
    return rank.farther_than({its_distance, point.index}) &&
           distance_below(rank.distance, other, point) < rank.distance;
  }
};

// Brings the samples of the round before to the points of one leaf.
template <typename T>
struct Update {
  const Sampling<T>& state;
  const Tree& tree;
  int round;
  Box<T> box;
  T reach;
  Point<T> point;
  T distance;

  __device__ __forceinline__ bool rate(int64_t slot, int level) const {
    const bool is_new = state.picked_in[slot] == round - 1;
    const Box<T> samples = level ? state.forest.boxes[slot] : Box<T>::of(state.sample[slot]);
    return is_new & (box.squared_gap(samples) < reach);
  }

  __device__ __forceinline__ int choose(bool& pending, bool near) const {
    return first_lane(pending &= near);
  }

  // Where the curve jumps, a leaf's box is far larger than its points need.
  __device__ __forceinline__ bool enter(int64_t slot) const {
    return __any_sync(kAllLanes,
                      state.forest.boxes[slot].squared_gap(Box<T>::of(point)) < distance);
  }

  __device__ __forceinline__ void visit(int leaf) {
    distance = state.distance_below(distance, point, state.sample[tree.slot(0, leaf)]);
  }
};

// Looks for a point that has to be picked before the candidate. One long search would hold up the
// whole round, so it gives up instead, and the leaf tries again with more patience in the next.
template <typename T>
struct Veto {
  const Sampling<T>& state;
  const Tree& tree;
  const T* reach;
  Point<T> point;
  T distance;
  int patience;  // how many more leaves it may visit
  int vetoer = -1;

  __device__ __forceinline__ bool forbids() const { return vetoer >= 0 || patience < 0; }

  __device__ __forceinline__ bool rate(int64_t slot, int) const {
    const Box<T> box = state.forest.boxes[slot];
    const Candidate<T> best{reach[slot], box.lowest};
    return best.farther_than({distance, point.index}) &
           (box.squared_gap(Box<T>::of(point)) < best.distance);
  }

  __device__ __forceinline__ int choose(bool& pending, bool near) const {
    return first_lane(pending &= near && !forbids());
  }

  __device__ __forceinline__ bool enter(int64_t) const { return true; }

  __device__ __forceinline__ void visit(int leaf) {
    const int position = tree.position(leaf);
    const int lane = first_lane(position >= 0 && state.vetoes(position, point, distance));
    --patience;
    if (lane >= 0) vetoer = tree.begin + leaf * kWarp + lane;
  }
};

// Marks the nodes that a new sample may change. It stops above the leaves, of which one of the
// first samples reaches too many for a single warp.
template <typename T>
struct Touch {
  const Sampling<T>& state;
  int round;
  Point<T> sample;

  __device__ __forceinline__ bool rate(int64_t slot, int level) const {
    if (state.forest.boxes[slot].squared_gap(Box<T>::of(sample)) >= state.reach(round)[slot]) {
      return false;
    }
    state.touched_in[slot] = round;
    return level > 1;
  }

  __device__ __forceinline__ int choose(bool& pending, bool near) const {
    return first_lane(pending &= near);
  }

  __device__ __forceinline__ bool enter(int64_t) const { return true; }
  __device__ __forceinline__ void visit(int) const {}
};

// One thread passes a leaf's positive reach upwards, until it meets one as great.
template <typename T>
__device__ __forceinline__ void raise_reach(const Sampling<T>& state, const Tree& tree, int leaf,
                                            int round, T reach) {
  const auto bits = magnitude_bits(reach);
  auto* const maxima = reinterpret_cast<decltype(magnitude_bits(reach))*>(state.reach(round));
  maxima[tree.slot(0, leaf)] = bits;
  for (int level = 1; level < tree.levels.num_levels; ++level) {
    if (atomicMax(maxima + tree.ancestor(level, leaf), bits) >= bits) return;
  }
  *state.last_round = round;
}

// One thread. A leaf that no sample has touched keeps its reach.
template <typename T>
__device__ __forceinline__ bool needs_update(const Sampling<T>& state, const Tree& tree, int leaf,
                                             int round) {
  if (state.wanted[tree.cloud] <= 0) return false;
  if (round == 0) return true;
  const T reach = state.reach(round - 1)[tree.slot(0, leaf)];
  if (reach == 0) return false;
  if (state.touched_in[tree.ancestor(min(tree.top(), 1), leaf)] == round - 1) return true;
  raise_reach(state, tree, leaf, round, reach);
  return false;
}

template <typename T>
__device__ __forceinline__ void update_leaf(const Sampling<T>& state, const Tree& tree, int leaf,
                                            int round) {
  const int64_t slot = tree.slot(0, leaf);
  const int position = tree.position(leaf);
  const Point<T> point = state.forest.points[position < 0 ? tree.begin : position];
  T distance = position < 0 ? 0 : state.distance[position];
  if (round > 0) {
    const T reach = state.reach(round - 1)[slot];
    Update<T> update{state, tree, round, state.forest.boxes[slot], reach, point, distance};
    walk(tree, update);
    if (update.distance < distance) state.distance[position] = distance = update.distance;
  }

  const T reach = reduce_lanes(distance, 1, kWarp, Max{});
  if (reach == 0) return;
  const unsigned index = distance == reach ? point.index : kNobody;
  if (index == least_of_warp(index)) {
    state.farthest[slot] = point;
    raise_reach(state, tree, leaf, round, reach);
  }
}

// One thread counts the samples of a leaf that lie beyond `top`, the cloud's reach.
template <typename T>
__device__ __forceinline__ void settle(const Sampling<T>& state, const Tree& tree, int leaf,
                                       T top) {
  const int64_t slot = tree.slot(0, leaf);
  if (state.unsettled[slot] <= top) return;
  const T* const picked_at = state.picked_at + tree.begin + leaf * kWarp;
  int settled = 0;
  T unsettled = 0;
  for (int i = 0; i < min(kWarp, tree.size - leaf * kWarp); ++i) {
    settled += picked_at[i] > top;
    if (picked_at[i] <= top) unsettled = greater(unsettled, picked_at[i]);
  }
  atomicSub(state.wanted + tree.cloud, settled - state.settled[slot]);
  state.settled[slot] = settled;
  state.unsettled[slot] = unsettled;
}

// One thread, which also does the leaf's bookkeeping for the round.
template <typename T>
__device__ __forceinline__ bool may_pick(const Sampling<T>& state, const Tree& tree, int leaf,
                                         int round) {
  const int num_levels = tree.levels.num_levels;
  for (int level = 0; level < num_levels && leaf % (1 << kFanBits * level) == 0; ++level) {
    state.reach(round + 1)[tree.ancestor(level, leaf)] = 0;
  }
  const T top = state.reach(round)[tree.slot(num_levels - 1, 0)];
  if (top == 0) return false;  // The cloud is done.
  settle(state, tree, leaf, top);
  const int64_t slot = tree.slot(0, leaf);
  const T reach = state.reach(round)[slot];
  const int vetoer = state.vetoer[slot];
  return reach > 0 && !(vetoer >= 0 && state.vetoes(vetoer, state.farthest[slot], reach));
}

template <typename T>
__device__ __forceinline__ void pick_in_leaf(const Sampling<T>& state, const Tree& tree, int leaf,
                                             int round) {
  const int64_t slot = tree.slot(0, leaf);
  const Point<T> point = state.farthest[slot];
  const T distance = state.reach(round)[slot];
  Veto<T> veto{state, tree, state.reach(round), point, distance, 4 + round};
  walk(tree, veto);
  if (lane_index() == 0) state.vetoer[slot] = veto.vetoer;
  if (veto.forbids()) return;

  const int position = tree.position(leaf);
  if (position >= 0 && state.forest.points[position].index == point.index) {
    state.picked_at[position] = distance;
    state.unsettled[slot] = greater(state.unsettled[slot], distance);
    state.sample[slot] = point;
  }
  if (lane_index() < tree.levels.num_levels) {
    state.picked_in[tree.ancestor(lane_index(), leaf)] = round;
  }
  Touch<T> touch{state, round, point};
  walk(tree, touch);
}

// Each lane calls test() for a leaf, and the warp then calls work() for those that passed.
template <auto test, auto work, typename T>
__device__ __forceinline__ void for_own_leaves(const Sampling<T>& state, int round) {
  const Levels& levels = state.forest.levels;
  const int64_t warps = int64_t{gridDim.x} * (kThreads / kWarp);
  for (int64_t first = global_thread() / kWarp; first < levels.slots(0); first += warps * kWarp) {
    int cloud = 0, leaf = 0;
    bool passed = false;
    if (const int64_t slot = first + lane_index() * warps; slot < levels.slots(0)) {
      cloud = state.cloud[slot];
      const Tree tree(levels, cloud);
      leaf = static_cast<int>(slot - tree.slot(0, 0));
      passed = leaf < Levels::count(0, tree.size) && test(state, tree, leaf, round);
    }
    __syncwarp();  // The warp reads and writes what a lane's test has.
    for (unsigned lanes = __ballot_sync(kAllLanes, passed); lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const Tree tree(levels, __shfl_sync(kAllLanes, cloud, lane));
      work(state, tree, __shfl_sync(kAllLanes, leaf, lane), round);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 4) farthest_point_sample_kernel(Sampling<T> state) {
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  for (int round = 0;; ++round) {
    for_own_leaves<needs_update<T>, update_leaf<T>>(state, round);
    grid.sync();
    if (*state.last_round != round) return;
    for_own_leaves<may_pick<T>, pick_in_leaf<T>>(state, round);
    grid.sync();
  }
}

}  // namespace pointattn::spatial::sampling
