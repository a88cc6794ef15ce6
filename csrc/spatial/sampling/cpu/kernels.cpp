// The serial algorithm, a thread per cloud. Each node knows the farthest point below each child, so
// a new sample updates only the leaves that it can bring nearer.
#include "spatial/cpu/tree.h"
#include "spatial/sampling/plan.h"

namespace pointattn::spatial::sampling {
namespace {

template <typename T>
class Sampler {
 public:
  explicit Sampler(const Tree<T>& tree)
      : tree_(tree), distances_(tree.num_leaves), children_(tree.num_nodes) {
    const auto unreached = [](int index) { return index == kNobody ? 0 : kInfinity<T>; };
    for (int lane = 0; lane < kRow; ++lane) {
      for (int64_t i = 0; i < tree.num_leaves; ++i) {
        distances_[i][lane] = unreached(tree.leaves[i].index[lane]);
      }
      for (int64_t i = 0; i < tree.num_nodes; ++i) {
        children_[i].index[lane] = tree.nodes[i].lowest[lane];
        children_[i].distance[lane] = unreached(tree.nodes[i].lowest[lane]);
      }
    }
  }

  // Returns the point that is now farthest from all samples.
  Candidate<T> add(const Point<T>& sample, const T* row) {
    row_ = row;
    return update(tree_.top, 0, sample);
  }

 private:
  struct Farthest {
    Row<T> distance;
    int index[kRow];
  };

  POINTATTN_INLINE static Candidate<T> farthest(const Row<T>& distances, const int* index) {
    Candidate<T> best{distances.greatest(), kNobody};
    for (uint32_t lanes = Row<T>::all(best.distance).at_most(distances); lanes;) {
      best.index = std::min(best.index, index[pop_lane(lanes)]);
    }
    return best;
  }

  POINTATTN_INLINE Candidate<T> update_leaf(int64_t number, const Point<T>& sample) {
    Row<T>& row = distances_[number];
    const Row<T> to_sample = tree_.squared_distances(number, sample, row_, row);
    row = Row<T>::of([&](int p) { return lesser(row.part(p), to_sample.part(p)); });
    return farthest(row, tree_.leaves[number].index);
  }

  Candidate<T> update(int level, int64_t number, const Point<T>& sample) {
    const int64_t slot = tree_.first_node[level] + number;
    Farthest& children = children_[slot];
    const uint32_t beyond = children.distance.at_most(tree_.nodes[slot].squared_gaps(sample));
    for (uint32_t lanes = beyond ^ ((1 << kRow) - 1); lanes;) {
      const int lane = pop_lane(lanes);
      const int64_t child = number * kRow + lane;
      const Candidate<T> best =
          level == 1 ? update_leaf(child, sample) : update(level - 1, child, sample);
      children.distance[lane] = best.distance;
      children.index[lane] = best.index;
    }
    return farthest(children.distance, children.index);
  }

  const Tree<T>& tree_;
  const T* row_;                   // all axes of the latest sample
  std::vector<Row<T>> distances_;  // squared, from each point to its nearest sample
  std::vector<Farthest> children_;
};

template <typename T>
void sample_cloud(const Clouds<T>& clouds, int64_t cloud, const Tree<T>& tree, int start, int* out,
                  int64_t count) {
  const int first = clouds.ptr[cloud];
  Sampler<T> sampler(tree);
  int64_t taken = 0;
  for (Candidate<T> next{kInfinity<T>, start}; taken < count && next.distance > 0;) {
    out[taken++] = next.index;
    next = sampler.add(clouds[next.index], clouds.rest[next.index]);
  }
  if (taken == count) return;

  // Every other point repeats a sample, so they all tie.
  std::vector<bool> is_taken(clouds.size_of(cloud));
  for (int64_t i = 0; i < taken; ++i) is_taken[out[i] - first] = true;
  for (int i = 0; taken < count; ++i) {
    if (!is_taken[i]) out[taken++] = first + i;
  }
}

}  // namespace

template <>
std::tuple<Tensor, Tensor> Kernels<kTarget>::farthest_point_sample(const Points& points,
                                                                   const Quota& quota,
                                                                   const IndexView& start) {
  return dispatch_coordinates(points.xyz, [&]<typename T>() {
    Device<kTarget> device(points.xyz);
    const Clouds<T> clouds = checked_clouds<T>(device, points);
    const std::tuple<Tensor, Tensor> result = plan_samples(device, clouds, quota);
    int* const index = output_data<int>(std::get<0>(result));
    const int64_t* const ptr = input_data<int64_t>(std::get<1>(result));
    const Forest<T> forest(device, clouds);
    for_uneven(clouds.num_clouds, 64 * int64_t{clouds.num_points}, [&](int64_t cloud) {
      const int first = start.data ? start[cloud] : clouds.ptr[cloud];
      sample_cloud(clouds, cloud, forest[cloud], first, index + ptr[cloud],
                   ptr[cloud + 1] - ptr[cloud]);
    });
    return result;
  });
}

}  // namespace pointattn::spatial::sampling
