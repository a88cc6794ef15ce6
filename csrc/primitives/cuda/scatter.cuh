// Sums of per-edge terms into rows: out[index[e]] += term(e). The layout is that of tile.cuh.
//
// Team:   a run of consecutive edges. It sums in registers while the row stays the same, so
//         sorted edges need few atomics.
// Writes: one atomic add per stretch of equal rows, or one per block if the tile is all one row.
//
// In deterministic mode the edges are sorted first, and each run's first stretch is written to a
// carry list in place of being added. All other stretches begin their row, so no two adds of a
// launch meet. The carries are a sorted list again, a run times shorter, and are summed likewise.
//
// A Term has:
//   kRun                     the edges per team that suit it
//   arrays()                 how many arrays it stages, numbered from kTermArrays
//   stage(tile, edge)        stages them; edge(slot) counts from tile.base
//   at(tile, column)         a function (slot, rows, edges, terms) that computes one batch of
//                            terms; `edges` is -1 in unused slots
#pragma once

#include "primitives/cuda/sort.cuh"
#include "primitives/cuda/tile.cuh"

namespace pointattn {

constexpr int kRowArray = 0, kEdgeArray = 1, kTermArrays = 2;

// Edges per team. An odd number of batches lets the teams of a warp read different banks.
// Terms that gather need few atomics above all; those that stream memory do best in small tiles.
constexpr int kGatherRun = 7 * kBatch, kStreamRun = 3 * kBatch;

template <typename A>
struct Carries {
  int* rows = nullptr;
  A* sums = nullptr;
};

template <typename A, int V, typename Term>
__global__ void __launch_bounds__(kThreads)
    scatter_sum_kernel(Tiling tiling, IndexView index, const int* order, Term term, A* out,
                       int width, Carries<A> carries) {
  const Tile tile(tiling);
  int* const edges = tile.array(kEdgeArray);
  if (order) {  // Then `index` is the sorted copy of one slab.
    tile.stage(kRowArray, index, 0);
    tile.fill(
        kEdgeArray, order + tile.first, [](int slot) { return slot; },
        [](int edge) { return edge; }, -1);
  } else {
    tile.stage(kRowArray, index, tile.base);
    for (int slot = tile.thread(); slot < tile.size; slot += blockDim.x * blockDim.y) {
      edges[slot] = slot < tile.used ? tile.first + slot : -1;
    }
  }
  term.stage(tile, [=](int slot) { return edges[slot]; });
  __syncthreads();

  const bool active = tile.pack < width / V;
  const int column = tile.pack * V, begin = threadIdx.y * tiling.run;
  int row = tile.array(kRowArray)[begin];
  bool first_stretch = true;
  Pack<A, V> sum = {};
  const auto flush = [&] {
    if (carries.rows && first_stretch) {
      const int64_t run = (tile.first + begin) / tiling.run;
      if (column == 0) carries.rows[run] = row;
      *reinterpret_cast<Pack<A, V>*>(carries.sums + run * width + column) = sum;
    } else if (row >= 0) {
      atomic_add(out + int64_t{row} * width + column, sum);
    }
  };

  const int end = active ? min(begin + tiling.run, tile.used) : 0;
  const auto compute = term.at(tile, column);
  for (int slot = begin; slot < end; slot += kBatch) {
    const Batch rows = tile.batch(kRowArray, slot);
    Pack<A, V> terms[kBatch];
    compute(slot, rows, tile.batch(kEdgeArray, slot), terms);
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (rows[u] != row) {
        flush();
        row = rows[u];
        first_stretch = false;
        sum = {};
      }
      sum = sum + terms[u];
    }
  }

  __shared__ Pack<A, V> team_sums[kThreads];
  team_sums[tile.thread()] = sum;
  if (__syncthreads_and(!carries.rows && (row == tile.array(kRowArray)[0] || !active))) {
    if (threadIdx.y > 0) return;
    for (int team = 1; team < blockDim.y; ++team) {
      sum = sum + team_sums[team * blockDim.x + threadIdx.x];
    }
  }
  if (begin < end) flush();
}

// The base of the terms that read a row per edge, and stage nothing.
struct StreamTerm {
  static constexpr int kRun = kStreamRun;

  int arrays() const { return 0; }

  template <typename Edge>
  __device__ void stage(const Tile&, Edge) const {}
};

// The edge's row as it is.
template <typename T, int V>
struct RowTerm : StreamTerm {
  Rows<T> rows;

  __device__ auto at(const Tile& tile, int column) const {
    const Column<T, V, Reuse::once> of_edge(rows, column, tile.base);
    return [=](int, Batch, Batch edges, Pack<Acc<T>, V>* terms) {
      Pack<T, V> packs[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) packs[u] = of_edge.or_zeros(edges[u]);
#pragma unroll
      for (int u = 0; u < kBatch; ++u) terms[u] = widen(packs[u]);
    };
  }
};

template <typename A, int V, typename Term>
void scatter_sorted(const Launcher& launch, const Index& sorted, const int* order, int64_t base,
                    const Term& term, const Tensor& out) {
  const int count = static_cast<int>(sorted.view.size), width = static_cast<int>(row_size(out));
  const Tiling tiling(base, count, width / V, 1, kThreads, Term::kRun, kTermArrays + term.arrays());
  const auto run = [&](Carries<A> carries) {
    tiling.launch(launch, scatter_sum_kernel<A, V, Term>, sorted.view, order, term,
                  output_data<A>(out), width, carries);
  };
  const int64_t runs = ceil_div(count, Term::kRun);
  if (runs == 1) return run({});
  const Index rows(empty(out, {runs}, ScalarType::Int), -1, sorted.view.limit);
  const Tensor sums = empty(out, {runs, width});
  run({output_data<int>(rows.tensor), output_data<A>(sums)});
  scatter_sorted<A, V>(launch, rows, nullptr, 0, RowTerm<A, V>{{}, rows_of<A>(sums)}, out);
}

// Overwrites `out`, whose dtype is A.
template <typename A, int V, typename Term>
void scatter_sum(const IndexView& index, const Term& term, const Tensor& out, bool sort) {
  const Launcher launch(out);
  const int width = static_cast<int>(row_size(out));
  if (width == 0) return;
  launch.zero(out);
  for_slabs(index.size, [&](int64_t base, int count) {
    if (sort) {
      const SortedIndex sorted = sort_index(launch, out, index, base, count);
      scatter_sorted<A, V>(launch, Index(sorted.values, -1, index.limit),
                           input_data<int>(sorted.order), base, term, out);
    } else {
      Tiling(base, count, width / V, 1, kThreads, Term::kRun, kTermArrays + term.arrays())
          .launch(launch, scatter_sum_kernel<A, V, Term>, index, nullptr, term, output_data<A>(out),
                  width, Carries<A>{});
    }
  });
}

}  // namespace pointattn
