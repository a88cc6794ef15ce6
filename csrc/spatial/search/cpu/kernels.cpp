// Each query walks its cloud's tree, nearest child first.
#include "spatial/cpu/tree.h"
#include "spatial/search/cpu/nearest.h"

namespace pointattn::spatial::search {
namespace {

template <typename T, typename Nearest>
POINTATTN_INLINE void search_leaf(const Leaf<T>& leaf, const Point<T>& query, Nearest& nearest) {
  const Row<T> distances = leaf.squared_distances(query);
  for (uint32_t lanes = distances.at_most(Row<T>::all(nearest.bound().distance)); lanes;) {
    const int lane = pop_lane(lanes);
    nearest.offer({distances[lane], leaf.index[lane]});
  }
}

template <typename T, typename Nearest>
void search(const Tree<T>& tree, int level, int64_t number, const Point<T>& query,
            Nearest& nearest) {
  const Node<T>& node = tree.nodes[tree.first_node[level] + number];
  const Row<T> gaps = node.squared_gaps(query);
  for (uint32_t lanes = ~0u; lanes &= gaps.at_most(Row<T>::all(nearest.bound().distance));) {
    int lane = std::countr_zero(lanes);
    for (uint32_t others = lanes & (lanes - 1); others;) {
      const int other = pop_lane(others);
      lane = gaps[other] < gaps[lane] ? other : lane;
    }
    lanes ^= 1u << lane;
    if (!Candidate<T>{gaps[lane], node.lowest[lane]}.nearer_than(nearest.bound())) continue;
    if (level == 1) {
      search_leaf(tree.leaves[number * kRow + lane], query, nearest);
    } else {
      search(tree, level - 1, number * kRow + lane, query, nearest);
    }
  }
}

// Without their own coordinates the queries are the forest's points, in its order, in which one
// query after another reads the same leaves.
template <typename Nearest, typename T, typename Limit>
void search_all(const Points& points, const std::optional<Points>& others, Limit limit,
                const Tensor& index, const Tensor& distance) {
  Device<kTarget> device(points.xyz);
  const Clouds<T> sources = checked_clouds<T>(device, points);
  const Clouds<T> queries = query_clouds<T>(device, others, sources);
  const Forest<T> forest(device, sources);
  constexpr int64_t kRun = 256;
  const int64_t k = index.size(1), size = queries.num_points;
  int* const indices = output_data<int>(index);
  T* const distances = output_data<T>(distance);
  for_uneven(ceil_div(size, kRun), size * (256 + k), [&](int64_t run) {
    Nearest nearest(k, limit);
    for (int64_t i = run * kRun, end = std::min(i + kRun, size); i < end;) {
      const int cloud = queries.cloud_of(i);
      const Tree<T> tree = forest[cloud];
      for (; i < std::min<int64_t>(end, queries.ptr[cloud + 1]); ++i) {
        const Point<T> query = queries.xyz ? queries[i] : forest.points()[i];
        __builtin_prefetch(indices + query.index * k, /*for writing*/ 1);
        __builtin_prefetch(distances + query.index * k, 1);
        search(tree, tree.top, 0, query, nearest);
        nearest.report(indices + query.index * k, distances + query.index * k);
      }
    }
  });
}

}  // namespace

template <>
void Kernels<kTarget>::knn(const Points& points, const std::optional<Points>& queries, double limit,
                           const Tensor& index, const Tensor& distance) {
  dispatch_coordinates(points.xyz, [&]<typename T>() {
    const bool is_short = index.size(1) <= NearestList<T>::kMostSlots;
    const auto run = is_short ? search_all<NearestList<T>, T, T> : search_all<NearestHeap<T>, T, T>;
    run(points, queries, static_cast<T>(limit), index, distance);
  });
}

template <>
void Kernels<kTarget>::ball_query(const Points& points, const std::optional<Points>& queries,
                                  const BallSpec& ball, const Tensor& index,
                                  const Tensor& distance) {
  dispatch_coordinates(points.xyz, [&]<typename T>() {
    search_all<BallHits<T>, T>(points, queries, ball.in<T>(), index, distance);
  });
}

}  // namespace pointattn::spatial::search
