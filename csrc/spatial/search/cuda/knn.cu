// knn: the k nearest points of each query, in passes of 32.
// Warp:   one query; it walks the cloud's tree, nearest child first.
// Thread: one slot of the sorted result, in registers; and one point of the current leaf.
// Writes: each row has one owner. A later pass takes only what lies beyond the last one's result.
#include "spatial/search/cuda/nearest.cuh"

namespace pointattn::spatial::search {
namespace {

// Beyond three axes, a tree pays for clouds of more points than this, and up to so many axes.
constexpr int kMostCompared = 4096, kMostTreeAxes = 16;

// Without their own coordinates the queries are the forest's points, in its order, in which the
// warps of a block read the same leaves.
template <typename T, bool kIsPlain>
__global__ void __launch_bounds__(kThreads, 4)
    knn_kernel(Forest<T> forest, Rest<T> rest, Clouds<T> queries, int64_t k, T limit,
               bool excludes_self, int* index, T* distance) {
  const int64_t i = global_thread() / kWarp;
  if (i >= queries.num_points) return;
  const Point<T> query = queries.xyz ? queries[i] : forest.points[i];
  const Tree tree(forest.levels, queries.cloud_of(i));
  const Candidate<T> none{limit, kNobody};
  Candidate<T> passed{-1, 0};
  const ByWholeDistance<T> ranking{
      {}, rest, queries.rest[query.index], excludes_self ? query.index : -1};
  using Ranking = std::conditional_t<kIsPlain, ByDistance<T>, ByWholeDistance<T>>;
  for (int64_t first = 0; first < k; first += kWarp) {
    const int last_lane = static_cast<int>(lesser<int64_t>(k - first, kWarp)) - 1;
    NearestSearch<T, Ranking> nearest{forest, tree, query, passed, last_lane, none, none, ranking};
    if (passed.index != kNobody) walk(tree, nearest);
    passed = nearest.bound;
    const int64_t slot = query.index * k + first + lane_index();
    if (lane_index() <= last_lane) nearest.own.report(index[slot], distance[slot]);
  }
}

}  // namespace

template <>
void Kernels<Target::cuda>::knn(const Points& points, const std::optional<Points>& queries,
                                double limit, bool excludes_self, const Tensor& index,
                                const Tensor& distance) {
  dispatch_coordinates(points.xyz, [&]<typename T>() {
    CudaDevice device(points.xyz);
    const Clouds<T> sources = checked_clouds<T>(device, points);
    const Clouds<T> asking = query_clouds<T>(device, queries, sources);
    const bool are_small = sources.num_points <= int64_t{kMostCompared} * sources.num_clouds;
    if (sources.rest.axes > (are_small ? 3 : kMostTreeAxes)) {
      return compare_all<T>(device, sources, asking, limit, excludes_self, index, distance);
    }
    const auto kernel = sources.rest || excludes_self ? knn_kernel<T, false> : knn_kernel<T, true>;
    device.launch(kernel, ceil_div(asking.num_points, kThreads / kWarp), kThreads, 0,
                  plant_forest(device, sources), sources.rest, asking, index.size(1),
                  static_cast<T>(limit), excludes_self, output_data<int>(index),
                  output_data<T>(distance));
  });
}

}  // namespace pointattn::spatial::search
