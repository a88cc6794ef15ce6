// A k-d tree for each cloud, split at medians, so that its depth does not depend on the density.
// Four splits make one node of sixteen children, which a search tests with one row of boxes.
#pragma once

#include <atomic>

#include "primitives/cpu/device.h"
#include "spatial/clouds.h"
#include "spatial/cpu/row.h"

namespace pointattn::spatial {
inline namespace POINTATTN_TARGET {

// Unused lanes are infinitely far away, with the index kNobody.
template <typename T>
struct Leaf {
  Row<T> xyz[3];
  int index[kRow];

  POINTATTN_INLINE Row<T> squared_distances(const Point<T>& point) const {
    return Row<T>::of([&](int p) POINTATTN_INLINE_LAMBDA {
      return squared_norm(xyz[0].part(p) - point.xyz[0], xyz[1].part(p) - point.xyz[1],
                          xyz[2].part(p) - point.xyz[2]);
    });
  }
};

template <typename T>
struct Node {
  Row<T> low[3], high[3];
  int lowest[kRow];

  POINTATTN_INLINE Row<T> squared_gaps(const Point<T>& point) const {
    return Row<T>::of([&](int p) POINTATTN_INLINE_LAMBDA {
      const auto along = [&](int a) POINTATTN_INLINE_LAMBDA {
        const auto at = Row<T>::splat(point.xyz[a]);
        return gap(low[a].part(p), high[a].part(p), at, at);
      };
      return squared_norm(along(0), along(1), along(2));
    });
  }
};

// Level 0 holds the leaves. Child c of node i is number 16 i + c of the level below.
struct TreeShape {
  int top = 0;
  int64_t num_leaves;
  int64_t num_nodes = 0;
  int64_t first_node[8];  // by level, from 1

  explicit TreeShape(int64_t size) : num_leaves(ceil_div(size, kRow)) {
    for (int64_t count = num_leaves; count > 1 || top == 0;) {
      count = std::max<int64_t>(ceil_div(count, kRow), 1);
      first_node[++top] = num_nodes;
      num_nodes += count;
    }
  }
};

template <typename T>
struct Tree : TreeShape {
  Leaf<T>* leaves;
  Node<T>* nodes;
  Row<T>* rest;  // for each leaf, its points' axes beyond the third
  int64_t further_axes;

  // From the points of a leaf to `point`, which has all its axes in `row`. Those beyond `bound` in
  // three axes may be left at that.
  POINTATTN_INLINE Row<T> squared_distances(int64_t leaf, const Point<T>& point, const T* row,
                                            const Row<T>& bound) const {
    Row<T> sums = leaves[leaf].squared_distances(point);
    if (further_axes == 0 || !sums.at_most(bound)) [[likely]]
      return sums;
    for (int64_t a = 0; a < further_axes; ++a) {
      sums = Row<T>::of([&](int p) POINTATTN_INLINE_LAMBDA {
        const auto apart = rest[leaf * further_axes + a].part(p) - row[3 + a];
        return sums.part(p) + apart * apart;
      });
    }
    return sums;
  }
};

// Calls f(i) for each i in [0, size). The items are uneven, so threads take them as they get free.
template <typename F>
void for_uneven(int64_t size, int64_t total_cost, const F& f) {
  const int64_t threads = std::min(count_parts(total_cost), size);
  const int64_t batch = ceil_div(size, 64 * std::max<int64_t>(threads, 1));
  std::atomic<int64_t> next = 0;
  parallel_parts(threads, size, [&](int64_t, int64_t, int64_t) {
    for (int64_t begin; (begin = next.fetch_add(batch)) < size;) {
      for (int64_t i = begin; i < std::min(begin + batch, size); ++i) f(i);
    }
  });
}

template <typename T>
class Forest {
 public:
  Forest(Device<kTarget>& device, const Clouds<T>& clouds)
      : clouds_(clouds), points_(device.allocate<Point<T>>(clouds.num_points)) {
    std::vector<Range> ranges;
    for (int cloud = 0; cloud < clouds.num_clouds; ++cloud) {
      const TreeShape shape(clouds.size_of(cloud));
      first_leaf_.push_back(first_leaf_.back() + shape.num_leaves);
      first_node_.push_back(first_node_.back() + shape.num_nodes);
      ranges.push_back({points_ + clouds.ptr[cloud], clouds.size_of(cloud)});
    }
    leaves_ = device.allocate<Leaf<T>>(first_leaf_.back());
    nodes_ = device.allocate<Node<T>>(first_node_.back());
    rest_ = device.allocate<Row<T>>(first_leaf_.back() * (clouds.rest.axes - 3));
    device.for_each(clouds.num_points, [&](int64_t i) { points_[i] = clouds[i]; });
    arrange_in_parallel(std::move(ranges));
    for_uneven(clouds.num_clouds, 8 * int64_t{clouds.num_points}, [&](int64_t cloud) {
      const Tree<T> tree = (*this)[cloud];
      fill(tree, points_ + clouds.ptr[cloud], clouds.size_of(cloud), tree.top, 0);
    });
  }

  Tree<T> operator[](int64_t cloud) const {
    const int64_t further = clouds_.rest.axes - 3;
    return {TreeShape(clouds_.size_of(cloud)), leaves_ + first_leaf_[cloud],
            nodes_ + first_node_[cloud], rest_ + first_leaf_[cloud] * further, further};
  }

  // Leaf after leaf. Each cloud keeps its range of positions.
  const Point<T>* points() const { return points_; }

 private:
  struct Range {
    Point<T>* points;
    int64_t size;
  };

  // Splits along the widest axis, between two children. Ties go by index, so that equal points are
  // in boxes of ascending `lowest`.
  static std::array<Range, 2> split(Range range) {
    const auto [points, size] = range;
    if (size <= kRow) return {range, Range{points, 0}};
    Box<T> box;
    for (int64_t i = 0; i < size; ++i) box.include(Box<T>::of(points[i]));
    int axis = 0;
    for (int a = 1; a < 3; ++a) {
      if (box.high[a] - box.low[a] > box.high[axis] - box.low[axis]) axis = a;
    }
    int64_t child = kRow;
    while (child * kRow < size) child *= kRow;
    const int64_t left = ceil_div(size, child) / 2 * child;
    std::nth_element(points, points + left, points + size, [=](const auto& a, const auto& b) {
      return Candidate<T>{a.xyz[axis], a.index}.nearer_than({b.xyz[axis], b.index});
    });
    return {Range{points, left}, Range{points + left, size - left}};
  }

  static void arrange(Range range) {
    if (range.size <= kRow) return;
    for (const Range half : split(range)) arrange(half);
  }

  // Splits the large ranges side by side, until none would keep the other threads waiting.
  void arrange_in_parallel(std::vector<Range> ranges) const {
    const int64_t cost = 64 * int64_t{clouds_.num_points};
    const int64_t small = clouds_.num_points / (4 * count_parts(cost)) + kRow;
    while (!ranges.empty()) {
      std::vector<std::array<Range, 2>> halves(ranges.size());
      for_uneven(std::ssize(ranges), cost, [&](int64_t i) {
        if (ranges[i].size <= small) return arrange(ranges[i]);
        halves[i] = split(ranges[i]);
      });
      ranges.clear();
      for (const auto& pair : halves) {
        if (pair[0].size > 0) ranges.insert(ranges.end(), pair.begin(), pair.end());
      }
    }
  }

  Box<T> fill(const Tree<T>& tree, const Point<T>* points, int64_t size, int level,
              int64_t number) const {
    Box<T> all;
    for (int lane = 0; lane < kRow; ++lane) {
      const int64_t child = number * kRow + lane;
      const bool exists = child << kRowBits * level < size;
      if (level == 0) {
        Leaf<T>& leaf = tree.leaves[number];
        for (int a = 0; a < 3; ++a) {
          leaf.xyz[a][lane] = exists ? points[child].xyz[a] : kInfinity<T>;
        }
        for (int64_t a = 0; a < tree.further_axes; ++a) {
          tree.rest[number * tree.further_axes + a][lane] =
              exists ? clouds_.rest[points[child].index][3 + a] : 0;
        }
        leaf.index[lane] = exists ? points[child].index : kNobody;
        if (exists) all.include(Box<T>::of(points[child]));
      } else {
        const Box<T> box = exists ? fill(tree, points, size, level - 1, child) : Box<T>{};
        Node<T>& node = tree.nodes[tree.first_node[level] + number];
        for (int a = 0; a < 3; ++a) {
          node.low[a][lane] = box.low[a];
          node.high[a][lane] = box.high[a];
        }
        node.lowest[lane] = box.lowest;
        all.include(box);
      }
    }
    return all;
  }

  Clouds<T> clouds_;
  Point<T>* points_;
  Leaf<T>* leaves_;
  Node<T>* nodes_;
  Row<T>* rest_;
  std::vector<int64_t> first_leaf_{0}, first_node_{0};
};

}  // namespace POINTATTN_TARGET
}  // namespace pointattn::spatial
