// farthest_point_sample: builds the trees, runs the rounds, and sorts the samples into their order.
#include "spatial/sampling/cuda/rounds.cuh"

namespace pointattn::spatial::sampling {
namespace {

template <typename T>
Sampling<T> start_sampling(CudaDevice& device, Clouds<T> clouds, const int64_t* sample_ptr) {
  const Forest<T> forest = plant_forest(device, clouds);
  const Levels levels = forest.levels;
  const int64_t points = levels.num_points, leaves = levels.slots(0);
  const int64_t nodes = levels.slots_below(levels.num_levels);
  const Sampling<T> state{
      .forest = forest,
      .rest = clouds.rest,
      .distance = device.allocate<T>(points),
      .picked_at = device.allocate<T>(points),
      .cloud = device.allocate<int>(leaves),
      .farthest = device.allocate<Point<T>>(leaves),
      .sample = device.allocate<Point<T>>(leaves),
      .vetoer = device.allocate<int>(leaves),
      .settled = device.allocate<int>(leaves),
      .unsettled = device.allocate<T>(leaves),
      .reaches = device.allocate<T>(2 * nodes),
      .picked_in = device.allocate<int>(nodes),
      .touched_in = device.allocate<int>(nodes),
      .wanted = device.allocate<int>(levels.num_clouds),
      .last_round = device.allocate<int>(1),
  };
  device.for_each(std::max(points, nodes), [=] POINTATTN_KERNEL(int64_t i) {
    if (i < points) {
      state.distance[i] = kInfinity<T>;
      state.picked_at[i] = 0;
    }
    if (i < leaves) {
      state.cloud[i] = levels.cloud_at(0, i);
      state.sample[i] = {};  // Update::rate loads it before it knows whether there is one.
      state.vetoer[i] = -1;
      state.settled[i] = 0;
      state.unsettled[i] = 0;
    }
    if (i < nodes) {
      state.reaches[i] = state.reaches[nodes + i] = 0;
      state.picked_in[i] = state.touched_in[i] = -1;
    }
    if (i < levels.num_clouds) {
      state.wanted[i] = static_cast<int>(sample_ptr[i + 1] - sample_ptr[i]);
    }
    if (i == 0) *state.last_round = -1;
  });
  return state;
}

// Makes each cloud's chosen point a sample, before the rounds.
template <typename T>
void pick_starts(CudaDevice& device, Sampling<T> state, Clouds<T> clouds, IndexView start) {
  device.for_each(clouds.num_points, [=] POINTATTN_KERNEL(int64_t i) {
    const int cloud = clouds.cloud_of(i);
    const bool is_member =
        start[cloud] >= clouds.ptr[cloud] && start[cloud] < clouds.ptr[cloud + 1];
    CudaDevice::expect(is_member);
    if (!is_member) return;
    const Point<T> point = state.forest.points[i];
    state.distance[i] = state.distance_below(kInfinity<T>, point, clouds[start[cloud]]);
    if (point.index == start[cloud]) state.picked_at[i] = kInfinity<T>;
  });
}

template <typename T>
std::tuple<Tensor, Tensor> sample_clouds(const Points& points, const Quota& quota,
                                         IndexView start) {
  CudaDevice device(points.xyz);
  const Clouds<T> clouds = checked_clouds<T>(device, points);
  const std::tuple<Tensor, Tensor> result = plan_samples(device, clouds, quota);
  if (std::get<0>(result).numel() == 0) return result;
  int* const index = output_data<int>(std::get<0>(result));
  const int64_t* const ptr = input_data<int64_t>(std::get<1>(result));

  const Sampling<T> state = start_sampling(device, clouds, ptr);
  if (start.data) pick_starts(device, state, clouds, start);
  const auto kernel = farthest_point_sample_kernel<T>;
  const int64_t useful = ceil_div(state.forest.levels.slots(0), kThreads / kWarp);
  const int64_t resident = device.launch.resident_blocks(kernel, kThreads, 0);
  device.launch.cooperative(kernel, std::min(useful, resident), kThreads, state);

  // The points that were never picked come last, by index. They are taken only if all of them
  // repeat samples, and then that is their order.
  const int64_t size = clouds.num_points;
  SortKey<T>* const keys = device.allocate<SortKey<T>>(size);
  device.for_each(size, [=] POINTATTN_KERNEL(int64_t i) {
    const int cloud = clouds.cloud_of(i), point = state.forest.points[i].index;
    const T follows =
        start.data && start[cloud] != point;  // Distances may overflow, and tie with it.
    keys[i] = {{0, follows, -state.picked_at[i]}, cloud, point};
  });
  device.sort(keys, size);
  device.for_each(size, [=] POINTATTN_KERNEL(int64_t i) {
    const int cloud = keys[i].cloud;
    const int64_t slot = ptr[cloud] + i - clouds.ptr[cloud];
    if (slot < ptr[cloud + 1]) index[slot] = keys[i].index;
  });
  return result;
}

}  // namespace

template <>
std::tuple<Tensor, Tensor> Kernels<Target::cuda>::farthest_point_sample(const Points& points,
                                                                        const Quota& quota,
                                                                        const IndexView& start) {
  return dispatch_coordinates(points.xyz,
                              [&]<typename T>() { return sample_clouds<T>(points, quota, start); });
}

}  // namespace pointattn::spatial::sampling
