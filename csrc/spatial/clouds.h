// A batch of clouds as kernels see it, and boxes around runs of its points.
#pragma once

#include "primitives/device.h"
#include "spatial/point.h"
#include "spatial/points.h"

namespace pointattn::spatial {

struct Boundaries {
  const int* ptr;
  int num_clouds;
  int num_points;

  POINTATTN_HOST_DEVICE int size_of(int64_t cloud) const { return ptr[cloud + 1] - ptr[cloud]; }

  POINTATTN_HOST_DEVICE int cloud_of(int64_t point) const {
    return static_cast<int>(first_at_least(ptr + 1, 0, num_clouds, point + 1));
  }
};

template <typename T>
struct Clouds : Boundaries {
  const T* xyz;
  Rest<T> rest;

  POINTATTN_HOST_DEVICE Point<T> operator[](int64_t i) const {
    return {{xyz[3 * i], xyz[3 * i + 1], xyz[3 * i + 2]}, static_cast<int>(i)};
  }
};

// Every operator begins here. After a failed assertion no later kernel runs, so those may trust the
// boundaries and the coordinates.
template <typename T, Target target>
Clouds<T> checked_clouds(Device<target>& device, const Points& points) {
  const int64_t num_clouds = points.num_clouds(), num_points = points.xyz.size(0);
  const T* const xyz = input_data<T>(points.xyz);
  const IndexView given = points.ptr ? points.ptr->view : IndexView{};
  int* const ptr = device.template allocate<int>(num_clouds + 1);
  const Tensor whole = points.whole.value_or(points.xyz);
  const Rest<T> rest{input_data<T>(whole), whole.size(1)};
  const int64_t asserted = target == Target::cuda ? whole.numel() : 0;
  device.for_each(std::max(num_clouds + 1, asserted), [=] POINTATTN_KERNEL(int64_t i) {
    if (i < asserted) Device<target>::expect(std::isfinite(rest.rows[i]));
    if (i > num_clouds) return;
    if (given.data) Device<target>::expect(is_boundary(given, i));
    ptr[i] = static_cast<int>(given.data ? given[i] : i * num_points);
  });
  return {{ptr, static_cast<int>(num_clouds), static_cast<int>(num_points)}, xyz, rest};
}

// The queries of a search. Without their own they are the sources, and `xyz` is null.
template <typename T, Target target>
Clouds<T> query_clouds(Device<target>& device, const std::optional<Points>& queries,
                       const Clouds<T>& sources) {
  return queries ? checked_clouds<T>(device, *queries) : Clouds<T>{sources, nullptr, sources.rest};
}

constexpr int kFanBits = 5, kFan = 1 << kFanBits;

// A tree for each cloud. A node of level 0 holds kFan consecutive points, and one of a higher level
// kFan nodes of the level below; the last level has a node per cloud. Each cloud gets one spare
// slot per level, so that its nodes are found from its first point, without a scan.
struct Levels : Boundaries {
  int num_levels;

  POINTATTN_HOST_DEVICE static int bits(int level) { return kFanBits * (level + 1); }

  POINTATTN_HOST_DEVICE int64_t slots(int level) const {
    return (int64_t{num_points} >> bits(level)) + num_clouds;
  }

  POINTATTN_HOST_DEVICE int64_t slots_below(int level) const {
    int64_t total = 0;
    for (int below = 0; below < level; ++below) total += slots(below);
    return total;
  }

  // Counted from the level's first slot.
  POINTATTN_HOST_DEVICE int64_t first_slot(int level, int64_t cloud) const {
    return (int64_t{ptr[cloud]} >> bits(level)) + cloud;
  }

  POINTATTN_HOST_DEVICE int cloud_at(int level, int64_t slot) const {
    const auto is_past = [&](int64_t cloud) { return first_slot(level, cloud) > slot; };
    return static_cast<int>(first_where(1, num_clouds, is_past) - 1);
  }

  // Level -1 counts points.
  POINTATTN_HOST_DEVICE static int count(int level, int cloud_size) {
    return static_cast<int>(((int64_t{cloud_size} - 1) >> bits(level)) + 1);
  }
};

inline Levels levels_of(const Boundaries& clouds) {
  Levels levels{clouds, 1};
  while (int64_t{clouds.num_points} >> Levels::bits(levels.num_levels - 1)) ++levels.num_levels;
  return levels;
}

// The boxes of all levels. points[i] gives the Point at position i.
template <typename T, Target target, typename PointList>
const Box<T>* boxes_around(Device<target>& device, Levels levels, PointList points) {
  Box<T>* const boxes = device.template allocate<Box<T>>(levels.slots_below(levels.num_levels));
  constexpr int kTeam = Device<target>::kTeam;
  for (int level = 0; level < levels.num_levels; ++level) {
    device.for_each(levels.slots(level) * kTeam, [=] POINTATTN_KERNEL(int64_t thread) {
      const int64_t slot = thread / kTeam, member = thread % kTeam;
      const int cloud = levels.cloud_at(level, slot);
      const int64_t begin = (slot - levels.first_slot(level, cloud)) * kFan;
      const int64_t end =
          lesser<int64_t>(begin + kFan, Levels::count(level - 1, levels.size_of(cloud)));
      const int64_t first =
          level ? levels.slots_below(level - 1) + levels.first_slot(level - 1, cloud)
                : levels.ptr[cloud];
      Box<T> box;
      for (int64_t i = begin + member; i < end; i += kTeam) {
        box.include(level ? boxes[first + i] : Box<T>::of(points[first + i]));
      }
      for (int bit = 1; bit < kTeam; bit *= 2) box.include(Device<target>::swap_in_team(box, bit));
      if (member == 0) boxes[levels.slots_below(level) + slot] = box;
    });
  }
  return boxes;
}

// A box per cloud.
template <typename T, Target target>
const Box<T>* cloud_boxes(Device<target>& device, const Clouds<T>& clouds) {
  const Levels levels = levels_of(clouds);
  return boxes_around<T>(device, levels, clouds) + levels.slots_below(levels.num_levels - 1);
}

}  // namespace pointattn::spatial
