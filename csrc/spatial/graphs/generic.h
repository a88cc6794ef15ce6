// stratified_graph and relative_bins, for every Device.
#pragma once

#include "spatial/cells.h"
#include "spatial/graphs/kernels.h"

namespace pointattn::spatial::graphs {

template <typename T>
struct PlainBins {
  T extent, step;

  POINTATTN_HOST_DEVICE T operator()(T displacement) const {
    return (displacement + extent) / step;
  }
};

// Stratified Transformer's rule. Its `//` is the floor of the exact quotient, and the rounded
// quotient may have reached the next integer.
template <typename T>
struct StratifiedBins {
  T extent, step;

  POINTATTN_HOST_DEVICE T operator()(T displacement) const {
    const T offset = (std::rint(displacement * T(1e5)) / T(1e5) + extent) - T(1e-4);
    const T bin = std::floor(offset / step);
    return std::fma(bin, step, -offset) > 0 ? bin - 1 : bin;
  }
};

// The bins of each edge's query less its key, or zeros for the key -1. `ptr` has been checked.
template <template <typename> class Rule, typename T, Target target>
Tensor bins_of_edges(Device<target>& device, Clouds<T> queries, Clouds<T> keys, IndexView ptr,
                     IndexView index, const BinSpec& spec) {
  const Rule<T> rule{static_cast<T>(spec.extent), static_cast<T>(spec.step)};
  const int rows = spec.rows;
  const Tensor out = device.indices({index.size, 3});
  int* const rel = output_data<int>(out);
  for_each_member(device, ptr, index.size, [=] POINTATTN_KERNEL(int64_t row, int64_t e) {
    const int64_t key = index[e];
    Device<target>::expect(index.allows(key));
    const bool absent = key < 0 || key >= index.limit;
    const Point<T> from = queries[row], to = absent ? from : keys[key];
    for (int a = 0; a < 3; ++a) {
      rel[3 * e + a] = absent ? 0 : clamped_bin(rule(from.xyz[a] - to.xyz[a]), rows);
    }
  });
  return out;
}

template <typename T, Target target>
Tensor bins_of_graph(const Points& queries, const Points& keys, IndexView ptr, IndexView index,
                     const BinSpec& bins) {
  Device<target> device(keys.xyz);
  const Clouds<T> to = checked_clouds<T>(device, keys);
  const Clouds<T> from = &queries == &keys ? to : checked_clouds<T>(device, queries);
  device.for_each(ptr.size,
                  [=] POINTATTN_KERNEL(int64_t i) { Device<target>::expect(is_boundary(ptr, i)); });
  if (bins.stratified) return bins_of_edges<StratifiedBins>(device, from, to, ptr, index, bins);
  return bins_of_edges<PlainBins>(device, from, to, ptr, index, bins);
}

// The keys of a row are its small window, and the samples elsewhere in its large one. Both lists
// ascend, so a row merges them, in time proportional to its length.
template <typename T>
struct StratifiedRows {
  Clouds<T> clouds;
  Cells<T> small;
  const int* small_ptr;
  const int* small_of;  // by point
  Grid<T> large;
  const SortKey<T>* samples;  // by large window
  int64_t num_samples;

  // Calls f(sample), in ascending order, for the point at a position of `small`.
  template <typename F>
  POINTATTN_HOST_DEVICE void for_far_keys(int64_t position, F f) const {
    const int row = small.keys[position].index, home = small_of[row];
    SortKey<T> cell = large.cell_of(clouds[row], small.keys[position].cloud);
    cell.index = -1;
    int64_t s = first_where(0, num_samples, [&](int64_t i) { return cell < samples[i]; });
    for (int last = -1; s < num_samples && cell.same_cell(samples[s]); last = samples[s++].index) {
      const int sample = samples[s].index;
      if (sample != last && small_of[sample] != home) f(sample);
    }
  }

  POINTATTN_HOST_DEVICE int64_t count_near_keys(int64_t position) const {
    const int64_t home = small.cell_at(position);
    return small_ptr[home + 1] - small_ptr[home];
  }

  POINTATTN_HOST_DEVICE int64_t count_keys(int64_t position) const {
    int64_t count = count_near_keys(position);
    for_far_keys(position, [&](int) { ++count; });
    return count;
  }

  POINTATTN_HOST_DEVICE void list_keys(int64_t position, int* out) const {
    const int64_t home = small.cell_at(position);
    const SortKey<T>* near = small.keys + small_ptr[home];
    const SortKey<T>* const end = small.keys + small_ptr[home + 1];
    for_far_keys(position, [&](int sample) {
      for (; near < end && sample > near->index; ++near) *out++ = near->index;
      *out++ = sample;
    });
    for (; near < end; ++near) *out++ = near->index;
  }
};

template <typename T, Target target>
StratifiedRows<T> stratified_rows(Device<target>& device, Clouds<T> clouds, const GridSpec& spec,
                                  IndexView samples) {
  const int64_t size = clouds.num_points;
  const Rows<T> origins = origins_of(device, clouds, spec);
  const Cells<T> small = sort_into_cells(device, clouds, grid_of(origins, spec));
  int* const small_ptr = device.template allocate<int>(size + 1);
  int* const small_of = device.template allocate<int>(size);
  device.for_each(size + 1, [=] POINTATTN_KERNEL(int64_t i) {
    small.mark_boundary(i, size, small_ptr);
    if (i < size) small_of[small.keys[i].index] = static_cast<int>(small.cell_at(i));
  });

  const Grid<T> large = grid_of(origins, spec, 2);
  SortKey<T>* const keys = device.template allocate<SortKey<T>>(samples.size);
  device.for_each(samples.size, [=] POINTATTN_KERNEL(int64_t s) {
    const int64_t sample = samples[s];
    Device<target>::expect(samples.allows(sample));
    if (samples.allows(sample)) keys[s] = large.cell_of(clouds[sample], clouds.cloud_of(sample));
  });
  device.sort(keys, samples.size);
  return {clouds, small, small_ptr, small_of, large, keys, samples.size};
}

// Counting the keys takes a step for each, which for a graph far too large would take hours. The
// pairs of the small windows are quick to count, and at worst a fixed share of those steps.
template <typename T, Target target>
void refuse_huge_graph(Device<target>& device, StratifiedRows<T> rows) {
  const int64_t size = rows.clouds.num_points;
  if (size * rows.num_samples < Device<target>::kTeam << 30) return;
  int64_t* const pairs = device.template allocate<int64_t>(size);
  device.for_each(size, [=] POINTATTN_KERNEL(int64_t i) { pairs[i] = rows.count_near_keys(i); });
  device.running_sum(pairs, size);
  device.indices({device.read(pairs + size - 1)});
  begin_host_budget();  // as that tensor is gone
}

template <typename T, Target target>
Groups graph_of_windows(const Points& points, const GridSpec& spec, const IndexView& samples,
                        const std::optional<BinSpec>& bins) {
  Device<target> device(points.xyz);
  const Clouds<T> clouds = checked_clouds<T>(device, points);
  const StratifiedRows<T> rows = stratified_rows(device, clouds, spec, samples);
  const int64_t size = clouds.num_points;
  constexpr int64_t kRowCost = 32;
  refuse_huge_graph(device, rows);

  const Tensor boundaries = device.boundaries(size);
  int64_t* const ptr = output_data<int64_t>(boundaries);
  device.for_each(
      size + 1,
      [=] POINTATTN_KERNEL(int64_t i) {
        if (i == size) {
          ptr[0] = 0;
        } else {
          ptr[rows.small.keys[i].index + 1] = rows.count_keys(i);
        }
      },
      kRowCost);
  device.running_sum(ptr, size + 1);

  const int64_t edges = device.read(ptr + size);
  const Tensor keys = device.indices({edges});
  int* const index = output_data<int>(keys);
  device.for_each(
      size,
      [=] POINTATTN_KERNEL(int64_t i) { rows.list_keys(i, index + ptr[rows.small.keys[i].index]); },
      kRowCost);
  if (!bins) return {boundaries, keys, device.indices({edges, 0})};
  return {
      boundaries, keys,
      bins_of_edges<StratifiedBins>(device, clouds, clouds, Index(boundaries, 0, edges + 1).view,
                                    Index(keys, 0, size).view, *bins)};
}

template <Target target>
Groups Kernels<target>::stratified_graph(const Points& points, const GridSpec& grid,
                                         const IndexView& samples,
                                         const std::optional<BinSpec>& bins) {
  return dispatch_coordinates(points.xyz, [&]<typename T>() {
    return graph_of_windows<T, target>(points, grid, samples, bins);
  });
}

template <Target target>
Tensor Kernels<target>::relative_bins(const Points& queries, const Points& keys,
                                      const IndexView& ptr, const IndexView& index,
                                      const BinSpec& bins) {
  return dispatch_coordinates(keys.xyz, [&]<typename T>() {
    return bins_of_graph<T, target>(queries, keys, ptr, index, bins);
  });
}

}  // namespace pointattn::spatial::graphs
