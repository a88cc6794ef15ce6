// farthest_point_sample: many samples a round, and still the serial algorithm's very result.
//
// A point's distance is the squared one to its nearest sample. The serial algorithm would pick
// point c at its present distance if no point p that ranks above c is nearer to c than p's own
// distance: then neither can change the other's. So each leaf's farthest point that passes this
// test becomes a sample at once, and sorting the samples by their distances then gives the serial
// order. A sample that ranks above every remaining point is settled, and a cloud is done with
// enough of those.
//
// Grid:   all clouds; it synchronises after the update and after the picks of each round.
// Warp:   one leaf at a time, the same leaves in every round.
// Thread: one point of the leaf, or one child of a node.
// Writes: a leaf's state has one owner. Maxima and counts are atomic, and do not depend on the
// order.
#include <cooperative_groups.h>

#include "common/cuda/pack.cuh"
#include "geometry/cuda/tree.cuh"

namespace pointattn {
namespace {

template <typename T>
using Bits = decltype(magnitude_bits(T{}));

template <typename T>
struct Sampling {
  Forest<T> forest;

  // By position.
  T* distance;
  T* picked_at;  // a sample's distance when it was picked, else 0

  // By leaf.
  int* cloud;
  Point<T>* farthest;  // valid while the leaf's reach is positive
  Point<T>* sample;    // the latest; an update reads these while it rewrites `farthest`
  int* settled;

  // By node. The reach is the greatest distance below it. Atomics rebuild it in each round, in the
  // one of two copies that the round before has cleared.
  T* reaches;
  int* picked_in;  // the last round that picked a sample below it

  int* wanted;      // by cloud: its count less its settled samples
  int* last_round;  // the last one that found work

  __device__ __forceinline__ T* reach(int round) const {
    return reaches + round % 2 * forest.levels.slots_below(forest.levels.num_levels);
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
    if (state.picked_in[slot] != round - 1) return false;
    return box.squared_gap(level ? state.forest.boxes[slot] : Box<T>::of(state.sample[slot])) <
           reach;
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
    distance = lesser(distance, squared_distance(point, state.sample[tree.slot(0, leaf)]));
  }
};

// Looks for a point that has to be picked before the candidate.
template <typename T>
struct Veto {
  const Sampling<T>& state;
  const Tree& tree;
  const T* reach;
  Point<T> point;
  Candidate<T> candidate;
  bool found = false;

  __device__ __forceinline__ bool rate(int64_t slot, int) const {
    const Box<T> box = state.forest.boxes[slot];
    const Candidate<T> best{reach[slot], box.lowest};
    return best.farther_than(candidate) && box.squared_gap(Box<T>::of(point)) < best.distance;
  }

  __device__ __forceinline__ int choose(bool& pending, bool near) const {
    return first_lane(pending &= near && !found);
  }

  __device__ __forceinline__ bool enter(int64_t) const { return true; }

  __device__ __forceinline__ void visit(int leaf) {
    bool vetoes = false;
    if (const int position = tree.position(leaf); position >= 0) {
      const Point<T> other = state.forest.points[position];
      const Candidate<T> rank{state.distance[position], other.index};
      vetoes = rank.farther_than(candidate) && squared_distance(other, point) < rank.distance;
    }
    found = __any_sync(kAllLanes, vetoes);
  }
};

// The slot of a leaf's ancestor on the level that is this lane's number, or -1.
__device__ __forceinline__ int64_t ancestor(const Tree& tree, int leaf) {
  const int level = lane_index();
  return level < tree.levels.num_levels ? tree.slot(level, leaf >> kFanBits * level) : -1;
}

template <typename T>
__device__ __forceinline__ void update_leaf(const Sampling<T>& state, const Tree& tree, int leaf,
                                            int round) {
  const int64_t slot = tree.slot(0, leaf);
  const int position = tree.position(leaf);
  const Point<T> point = state.forest.points[position < 0 ? tree.begin : position];
  const T distance = position < 0 ? 0 : state.distance[position];
  Candidate<T> best{distance, point.index};
  if (round > 0) {
    const T reach = state.reach(round - 1)[slot];
    Update<T> update{state, tree, round, state.forest.boxes[slot], reach, point, distance};
    if (reach > 0) search(tree, update);
    best.distance = update.distance;
    if (best.distance < distance) state.distance[position] = best.distance;
  }

  const T reach = reduce_lanes(best.distance, 1, kWarp, Max{});
  if (reach == 0) return;
  const unsigned index = best.distance == reach ? best.index : kNobody;
  if (index == least_of_warp(index)) {
    state.farthest[slot] = point;
    *state.last_round = round;
  }
  if (const int64_t node = ancestor(tree, leaf); node >= 0) {
    atomicMax(reinterpret_cast<Bits<T>*>(state.reach(round) + node), magnitude_bits(reach));
  }
}

template <typename T>
__device__ __forceinline__ void pick_in_leaf(const Sampling<T>& state, const Tree& tree, int leaf,
                                             int round) {
  const int64_t slot = tree.slot(0, leaf), node = ancestor(tree, leaf);
  if (node >= 0 && leaf % (int64_t{1} << kFanBits * lane_index()) == 0) {
    state.reach(round + 1)[node] = 0;
  }
  const T* const reach = state.reach(round);
  const T top = reach[tree.slot(tree.levels.num_levels - 1, 0)];
  if (top == 0) return;  // The cloud is done.

  const int position = tree.position(leaf);
  const int settled =
      __popc(__ballot_sync(kAllLanes, position >= 0 && state.picked_at[position] > top));
  if (lane_index() == 0 && settled > state.settled[slot]) {
    atomicSub(state.wanted + tree.cloud, settled - state.settled[slot]);
    state.settled[slot] = settled;
  }

  if (reach[slot] == 0) return;
  const Point<T> point = state.farthest[slot];
  Veto<T> veto{state, tree, reach, point, {reach[slot], point.index}};
  search(tree, veto);
  if (veto.found) return;
  if (node >= 0) state.picked_in[node] = round;
  if (position >= 0 && state.forest.points[position].index == point.index) {
    state.picked_at[position] = reach[slot];
    state.sample[slot] = point;
  }
}

template <typename T, typename F>
__device__ __forceinline__ void for_own_leaves(const Sampling<T>& state, F f) {
  const Levels& levels = state.forest.levels;
  const int64_t warps = int64_t{gridDim.x} * (kThreads / kWarp);
  for (int64_t slot = global_thread() / kWarp; slot < levels.slots(0); slot += warps) {
    const Tree tree(levels, state.cloud[slot]);
    const int leaf = static_cast<int>(slot - tree.slot(0, 0));
    if (leaf < Levels::count(0, tree.size)) f(tree, leaf);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) farthest_point_sample_kernel(Sampling<T> state) {
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  for (int round = 0;; ++round) {
    for_own_leaves(state, [&](const Tree& tree, int leaf) {
      if (state.wanted[tree.cloud] > 0) update_leaf(state, tree, leaf, round);
    });
    grid.sync();
    if (*state.last_round != round) return;
    for_own_leaves(state,
                   [&](const Tree& tree, int leaf) { pick_in_leaf(state, tree, leaf, round); });
    grid.sync();
  }
}

template <typename T>
Sampling<T> start_sampling(CudaDevice& device, Forest<T> forest, const int64_t* sample_ptr) {
  const Levels levels = forest.levels;
  const int64_t points = levels.num_points, leaves = levels.slots(0);
  const int64_t nodes = levels.slots_below(levels.num_levels);
  const Sampling<T> state{
      .forest = forest,
      .distance = device.allocate<T>(points),
      .picked_at = device.allocate<T>(points),
      .cloud = device.allocate<int>(leaves),
      .farthest = device.allocate<Point<T>>(leaves),
      .sample = device.allocate<Point<T>>(leaves),
      .settled = device.allocate<int>(leaves),
      .reaches = device.allocate<T>(2 * nodes),
      .picked_in = device.allocate<int>(nodes),
      .wanted = device.allocate<int>(levels.num_clouds),
      .last_round = device.allocate<int>(1),
  };
  device.for_each(
      std::max(points, nodes), POINTATTN_LAMBDA(int64_t i) {
        if (i < points) {
          state.distance[i] = kInfinity<T>;
          state.picked_at[i] = 0;
        }
        if (i < leaves) {
          state.cloud[i] = levels.cloud_at(0, i);
          state.settled[i] = 0;
        }
        if (i < nodes) {
          state.reaches[i] = state.reaches[nodes + i] = 0;
          state.picked_in[i] = -1;
        }
        if (i < levels.num_clouds)
          state.wanted[i] = static_cast<int>(sample_ptr[i + 1] - sample_ptr[i]);
        if (i == 0) *state.last_round = -1;
      });
  return state;
}

template <typename T>
std::tuple<Tensor, Tensor> sample_clouds(const Points& points, const Quota& quota) {
  CudaDevice device(points.xyz);
  const Clouds<T> clouds = checked_clouds<T>(device, points);
  const std::tuple<Tensor, Tensor> result = plan_samples(device, clouds, quota);
  if (std::get<0>(result).numel() == 0) return result;
  int* const index = output_data<int>(std::get<0>(result));
  const int64_t* const ptr = input_data<int64_t>(std::get<1>(result));

  const Sampling<T> state = start_sampling(device, plant_forest(device, clouds), ptr);
  const auto kernel = farthest_point_sample_kernel<T>;
  const int64_t useful = ceil_div(state.forest.levels.slots(0), kThreads / kWarp);
  const int64_t resident = device.launch.resident_blocks(kernel, kThreads, 0);
  device.launch.cooperative(kernel, std::min(useful, resident), kThreads, state);

  // The points that were never picked come last, by index. They are taken only if all of them
  // repeat samples, and then that is their order.
  const int64_t size = clouds.num_points;
  SortKey<T>* const keys = device.allocate<SortKey<T>>(size);
  device.for_each(
      size, POINTATTN_LAMBDA(int64_t i) {
        keys[i] = {clouds.cloud_of(i), {0, 0, -state.picked_at[i]}, state.forest.points[i].index};
      });
  device.sort(keys, size);
  device.for_each(
      size, POINTATTN_LAMBDA(int64_t i) {
        const int cloud = keys[i].cloud;
        const int64_t slot = ptr[cloud] + i - clouds.ptr[cloud];
        if (slot < ptr[cloud + 1]) index[slot] = keys[i].index;
      });
  return result;
}

}  // namespace

template <>
std::tuple<Tensor, Tensor> SearchKernels<Target::cuda>::farthest_point_sample(const Points& points,
                                                                              const Quota& quota) {
  return dispatch_coordinates(points.xyz,
                              [&]<typename T>() { return sample_clouds<T>(points, quota); });
}

}  // namespace pointattn
