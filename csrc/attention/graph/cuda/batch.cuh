// Loading and checking a batch of edges, and going through its steps.
#pragma once

#include "attention/graph/cuda/sweep.cuh"

namespace pointattn::attention::graph {

// Calls f(axis, row) with an edge's table row on each axis, and returns whether they are all valid.
// It never calls f with one that is not.
template <int kMostAxes = kMaxAttentionAxes, typename F>
__device__ __forceinline__ bool for_table_rows(const IndexView& rel, uint32_t axes, uint64_t edge,
                                               F f) {
  constexpr int kInFlight = 3;
  const uint32_t length = rel.limit;
#pragma unroll 1
  for (int first = 0; first < (kMostAxes <= kInFlight ? 1 : axes); first += kInFlight) {
    uint32_t bins[kInFlight] = {}, largest = 0;
    rel.visit([&]<typename I>(const I* all) {
      std::make_unsigned_t<I> values[kInFlight] = {};
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        if (u == 0 || first + u < axes) values[u] = __ldg(all + edge * axes + first + u);
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        bins[u] = values[u];
        largest = max(largest, uint64_t{values[u]} >> 32 ? UINT32_MAX : bins[u]);
      }
    });
    if (largest >= length) return false;
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (u == 0 || first + u < axes) f(first + u, (first + u) * length + bins[u]);
    }
  }
  return true;
}

// The edge that a lane loads for its batch.
template <typename A>
struct OwnEdge {
  int point = -1;  // at its other end; -1 if there is none
  A bias = -0.f;   // the part of the logit that has no channels; adding -0 compiles to nothing

  // A thread's share of the logit of a step's edge, with the bias if the edge is its own.
  __device__ __forceinline__ A with_bias(const Place& place, int step, A share) const {
    return place.member == step ? share + bias : share;
  }
};

// Loads `points[position]`, and gives `tables` the rows of `edge`. The whole warp must call it.
// An edge with a bad value reads as absent, and clears `valid`.
template <typename T, typename Tables>
__device__ __forceinline__ OwnEdge<Acc<T>> load_edge(const GraphView<T>& view, const Place& place,
                                                     Tables& tables, const IndexView& points,
                                                     uint64_t position, uint64_t edge, bool used,
                                                     int& valid) {
  OwnEdge<Acc<T>> own;
  tables.sync();
  if (used) {
    // In words, since widening a value would wait for it before the loads of rel begin.
    const bool wide = points.width == 8;
    const int* const words = static_cast<const int*>(points.data) + (position << wide);
    const int point = __ldg(words), high = wide ? __ldg(words + 1) : 0;
    Acc<T> bias = -0.f;
    bool good = true;
    if (Tables::kBiases && view.has_biases) {
      if (view.bias) bias = view.bias[edge * view.heads + place.head];
      if (const Scalars<T> table = view.tables[kTableBias]) {
        good = for_table_rows(view.rel, view.axes, edge, [&](int, int row) {
          bias += table[add_product(place.head, row, view.heads)];
        });
      }
    }
    good &= tables.note_rows(edge);
    good &= (uint32_t(point) + 1 <= uint32_t(points.limit)) & (!wide | (high == point >> 31));
    if (!good) valid = false;
    own = {good ? point : -1, bias};
  }
  tables.sync();
  return own;
}

// Asks for the later batches of a segment's indices, while the first is in use.
template <typename T>
__device__ __forceinline__ void prefetch_edges(const GraphView<T>& view, const Task& task) {
  const int ahead = task.team + task.slot * 4;
  if (ahead >= task.count) return;
  const auto prefetch = [&](const IndexView& view, uint32_t per_edge) {
    const uint64_t offset = (task.begin + ahead) * uint64_t{per_edge * view.width};
    asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const char*>(view.data) + offset));
  };
  prefetch(view.index, 1);
  if (view.axes) prefetch(view.rel, view.axes);
}

// Calls f(step, point, a[point], b[point]) for the steps of the batch that begins at edge `start`.
// The whole warp calls f. Loads are issued for kInFlight steps at once, and with kWhole all of
// those are taken even past the end: where steps are short, a branch between them costs more.
template <int kInFlight, bool kWhole, typename T, int V, typename F>
__device__ __forceinline__ void for_steps(const Place& place, const Task& task, int start,
                                          int own_point, const Column<T, V>& a,
                                          const Column<T, V>& b, F f) {
  static_assert(kMinLanes % kInFlight == 0);
  const int count = min(task.longest - start, task.team);
#pragma unroll 1
  for (int first = 0; first * task.groups < count; first += kInFlight) {
    int points[kInFlight];
    Pack<T, V> as[kInFlight], bs[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      points[u] = place.of_step(own_point, first + u);
      as[u] = a[max(points[u], 0)];
      bs[u] = b[max(points[u], 0)];
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (!kWhole && u > 0 && (first + u) * task.groups >= count) break;
      f(first + u, points[u], widen(as[u]), widen(bs[u]));
    }
  }
}

}  // namespace pointattn::attention::graph
