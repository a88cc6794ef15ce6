// Nearest neighbours, radius graphs and ball queries. Each device searches a tree in its own way.
#pragma once

#include "spatial/points.h"

namespace pointattn::spatial::search {

// What a ball query finds: the points of a shell, and those that all but coincide with the query.
template <typename T>
struct Ball {
  T inner, outer;  // squared radii
  bool by_index;   // whether the lowest indices are taken, or a spread over the distances

  static constexpr T kCoincident = T(1e-5);

  // No squared distance inside exceeds this.
  POINTATTN_HOST_DEVICE T limit() const { return outer > kCoincident ? outer : T{kCoincident}; }

  POINTATTN_HOST_DEVICE bool holds(T squared) const {
    return squared <= kCoincident || (squared >= inner && squared < outer);
  }

  // Which of `hits` ranked points goes into one of k slots.
  POINTATTN_HOST_DEVICE int64_t rank_at(int64_t slot, int64_t k, int64_t hits) const {
    if (by_index || hits <= k) return slot;
    return lesser(static_cast<int64_t>(static_cast<float>(hits) / k * slot), hits - 1);
  }
};

struct BallSpec {
  double min_radius, max_radius;
  bool by_index;

  template <typename T>
  Ball<T> in() const {
    return {T(min_radius) * T(min_radius), T(max_radius) * T(max_radius), by_index};
  }
};

template <Target>
struct Kernels {
  // Overwrites `index` and `distance`. Without `queries` the points query themselves. A neighbour's
  // squared distance is at most `limit`.
  static void knn(const Points& points, const std::optional<Points>& queries, double limit,
                  bool excludes_self, const Tensor& index, const Tensor& distance);

  // Returns the boundaries and the keys of rows that hold the `most` lowest indices within `limit`.
  static std::tuple<Tensor, Tensor> radius_graph(const Points& points,
                                                 const std::optional<Points>& queries, double limit,
                                                 int most);

  // As knn, for the points in a Ball.
  static void ball_query(const Points& points, const std::optional<Points>& queries,
                         const BallSpec& ball, const Tensor& index, const Tensor& distance);
};

}  // namespace pointattn::spatial::search
