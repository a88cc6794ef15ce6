// A regular grid, and points sorted into its cells.
#pragma once

#include "spatial/clouds.h"

namespace pointattn::spatial {

// `value` rounded down into [0, rows). NaN, which an overflow can leave, gives 0.
template <typename T>
POINTATTN_HOST_DEVICE int clamped_bin(T value, int rows) {
  if (!(value > 0)) return 0;
  return value < static_cast<T>(rows) ? lesser(static_cast<int>(value), rows - 1) : rows - 1;
}

template <typename T>
struct Grid {
  Rows<T> origins;  // by cloud
  T size[3];
  T shift[3];

  // The origin goes first, so that far from zero the shift is not rounded away.
  POINTATTN_HOST_DEVICE T offset(const Point<T>& point, int cloud, int axis) const {
    return (point.xyz[axis] - origins[cloud][axis]) + shift[axis];
  }

  // In cells.
  POINTATTN_HOST_DEVICE T position(const Point<T>& point, int cloud, int axis) const {
    return offset(point, cloud, axis) / size[axis];
  }

  POINTATTN_HOST_DEVICE SortKey<T> cell_of(const Point<T>& point, int cloud) const {
    const auto along = [&](int axis) { return std::floor(position(point, cloud, axis)); };
    return {{along(0), along(1), along(2)}, cloud, point.index};
  }
};

template <typename T>
Rows<T> lowest_corners(const Box<T>* boxes) {
  return {reinterpret_cast<const T*>(boxes), sizeof(Box<T>) / sizeof(T)};
}

template <typename T, Target target>
Rows<T> origins_of(Device<target>& device, const Clouds<T>& clouds, const GridSpec& spec) {
  if (!spec.origin) return lowest_corners(cloud_boxes(device, clouds));
  const T* const origin = input_data<T>(*spec.origin);
  device.for_each(spec.origin->numel(), [=] POINTATTN_KERNEL(int64_t i) {
    Device<target>::expect(std::isfinite(origin[i]));
  });
  return {origin, spec.origin->dim() == 1 ? 0 : 3};
}

// The grid of `spec`, with cells `zoom` times as large.
template <typename T>
Grid<T> grid_of(Rows<T> origins, const GridSpec& spec, int zoom = 1) {
  Grid<T> grid{origins};
  for (int a = 0; a < 3; ++a) {
    grid.size[a] = static_cast<T>(zoom * spec.size[a]);
    grid.shift[a] = static_cast<T>(zoom * spec.size[a] * spec.shift);
  }
  return grid;
}

// The points in the order of their cells. Occupied cells are numbered in that order.
template <typename T>
struct Cells {
  const SortKey<T>* keys;
  const int64_t* opened;  // how many cells begin before each position, the end included

  POINTATTN_HOST_DEVICE int64_t cell_at(int64_t position) const { return opened[position + 1] - 1; }

  // Called for all positions, the end included, this fills the cells' boundaries.
  template <typename I>
  POINTATTN_HOST_DEVICE void mark_boundary(int64_t position, int64_t end, I* ptr) const {
    if (position == end || opened[position + 1] > opened[position]) {
      ptr[opened[position]] = static_cast<I>(position);
    }
  }
};

template <typename T, Target target>
Cells<T> sort_into_cells(Device<target>& device, Clouds<T> clouds, Grid<T> grid) {
  const int64_t size = clouds.num_points;
  SortKey<T>* const keys = device.template allocate<SortKey<T>>(size);
  device.for_each(size, [=] POINTATTN_KERNEL(int64_t i) {
    keys[i] = grid.cell_of(clouds[i], clouds.cloud_of(i));
  });
  device.sort(keys, size);
  int64_t* const opened = device.template allocate<int64_t>(size + 1);
  device.for_each(size + 1, [=] POINTATTN_KERNEL(int64_t i) {
    opened[i] = i < 2 ? i : !keys[i - 1].same_cell(keys[i - 2]);
  });
  device.running_sum(opened, size + 1);
  return {keys, opened};
}

}  // namespace pointattn::spatial
