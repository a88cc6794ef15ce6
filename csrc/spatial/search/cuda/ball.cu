// _ball_query: k of the points in each query's ball.
// Warp:   one query. It counts the points, then ranks as many as it needs, in passes of 32.
// Thread: one rank of a pass; afterwards one slot of the result, if its rank was in that pass.
// Writes: each row has one owner.
#include "spatial/search/cuda/nearest.cuh"

namespace pointattn::spatial::search {
namespace {

template <typename T>
struct InBall {
  Ball<T> ball;

  __device__ __forceinline__ bool operator()(Candidate<T> point) const {
    return ball.holds(point.distance);
  }
};

template <typename T>
struct BallRanking {
  ByIndex<T, InBall<T>> by_index;

  __device__ __forceinline__ Rating<T> rate(const Box<T>& box, const Point<T>& query) const {
    return by_index.holds.ball.by_index ? by_index.rate(box, query)
                                        : ByDistance<T>{}.rate(box, query);
  }

  __device__ __forceinline__ Candidate<T> rank(Candidate<T> point, T bound) const {
    return by_index.holds.ball.by_index || !by_index.holds(point) ? by_index.rank(point, bound)
                                                                  : point;
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    ball_kernel(Forest<T> forest, Clouds<T> sources, Clouds<T> queries, int64_t k, Ball<T> ball,
                int* index, T* distance) {
  const int64_t i = global_thread() / kWarp;
  if (i >= queries.num_points) return;
  const Point<T> query = queries.xyz ? queries[i] : forest.points[i];
  const Tree tree(forest.levels, queries.cloud_of(i));
  Census<T, InBall<T>> census{forest, tree, query, ball.limit(), {ball}};
  if (!ball.by_index) walk(tree, census);

  const Candidate<T> none{ball.limit(), kNobody};
  const int64_t last_rank = ball.rank_at(k - 1, k, census.hits);
  Candidate<T> passed{-1, 0};
  for (int64_t first = 0, filled = 0; filled < k; first += kWarp) {
    const int last_lane = static_cast<int>(lesser<int64_t>(last_rank - first, kWarp - 1));
    NearestSearch<T, BallRanking<T>> nearest{forest,    tree, query, passed,
                                             last_lane, none, none,  {{ball.limit(), {ball}}}};
    if (passed.index != kNobody) walk(tree, nearest);
    passed = nearest.bound;
    for (int taken = kWarp; taken == kWarp; filled += taken) {
      const int64_t slot = filled + lane_index();
      const int64_t lane = slot < k ? ball.rank_at(slot, k, census.hits) - first : kWarp;
      Candidate<T> found = from_lane(nearest.own, lane % kWarp);
      if (lane < kWarp) {
        if (found.index != kNobody) found.distance = squared_distance(sources[found.index], query);
        found.report(index[query.index * k + slot], distance[query.index * k + slot]);
      }
      taken = __popc(__ballot_sync(kAllLanes, lane < kWarp));
    }
  }
}

}  // namespace

template <>
void Kernels<Target::cuda>::ball_query(const Points& points, const std::optional<Points>& queries,
                                       const BallSpec& ball, const Tensor& index,
                                       const Tensor& distance) {
  dispatch_coordinates(points.xyz, [&]<typename T>() {
    CudaDevice device(points.xyz);
    const Clouds<T> sources = checked_clouds<T>(device, points);
    const Clouds<T> asking = query_clouds<T>(device, queries, sources);
    device.launch(ball_kernel<T>, ceil_div(asking.num_points, kThreads / kWarp), kThreads, 0,
                  plant_forest(device, sources), sources, asking, index.size(1), ball.in<T>(),
                  output_data<int>(index), output_data<T>(distance));
  });
}

}  // namespace pointattn::spatial::search
