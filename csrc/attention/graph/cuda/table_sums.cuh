// Table gradients: millions of terms that fall into a few hundred rows.
//
// A block sums them in shared memory in fixed point, because integer atomics there are native,
// several times faster than floating ones, and indifferent to order. Each row has a scale of its
// own; table_totals.cuh says how it is chosen.
//
// - A block works in epochs of a fixed number of edges. After each it moves its cells into the
//   floating totals in global memory.
// - In an epoch, each thread may fill only its share of a cell's range, so no cell overflows.
// - A term that is too large for that, or not finite, goes straight to the totals. That is slow,
//   and rare at scales that suit the data.
//
// Sums that do not fit in shared memory are taken by edge_sums.cu instead.
#pragma once

#include "attention/graph/cuda/table_totals.cuh"
#include "attention/graph/cuda/tables.cuh"

namespace pointattn::attention::graph {

// A block's edges in an epoch. Longer epochs have fewer barriers, but coarser scales: the first is
// for gradients in float32 or float64, and the second for those in half types.
constexpr int kFineEpoch = 1 << 14, kCoarseEpoch = 1 << 16;

struct SumLayout {
  int rows = 0;   // none if no table wants a gradient
  int slots = 0;  // packs per row and table: a group's lanes, once or repeated
  int epoch_edges = INT32_MAX / kWarp;
  bool is_probe = false;  // whether the sweep only notes the sizes of the terms
};

template <typename T, typename Tables, int kBlockThreads>
class TableSums {
  using A = Acc<T>;
  using Cell = std::conditional_t<sizeof(A) == 4, uint32_t, unsigned long long>;
  static constexpr int V = kSumWidth<T>, kBankCells = Tables::kLineBytes / sizeof(Cell);

  // Whether the layout is known: there are sums, of one line for each row and table.
  static constexpr bool kFixed = Tables::kLanes > 0;

  // The terms may fill this much of a cell; the rest is for their rounding.
  static constexpr A kRange = A(0.99) * (Cell{1} << (8 * sizeof(Cell) - 1));

  // Adding kRounder to a term of up to kLargestTerm leaves the nearest integer in the low bits. The
  // vector tables' cells take all the bits: counting a row's edges costs less than removing the
  // rest.
  static constexpr A kLargestTerm = A(0.99) * (Cell{1} << (std::numeric_limits<A>::digits - 2));
  static constexpr A kRounder = Cell{3} << (std::numeric_limits<A>::digits - 2);

 public:
  // The size of a mean term, at which an epoch fills a quarter of a cell's range at most. A graph
  // that cannot fill an epoch gets finer scales, as long as most of its terms still fit.
  static A mean_units(const SumLayout& layout, int64_t edges) {
    const A finer = std::clamp<A>(A{kFineEpoch} / (edges + 1), 1, 16);
    return finer * std::min(kRange / 4 / layout.epoch_edges, kLargestTerm / 128);
  }

  // A row has `slots` packs for each vector table, its scales, two counts and the bias's cell.
  static int64_t shared_bytes(const SumLayout& layout, int vectors) {
    const int64_t cells = (Tables::kPacked ? kVectorTables : vectors) * layout.slots * V + 3;
    return layout.rows * (cells * sizeof(Cell) + sizeof(RowScales));
  }

  // For a block that has `bytes` to spare.
  static SumLayout plan(const GraphView<T>& view, const TermTensors& dterms, int64_t bytes) {
    if (!dterms.has_tables()) return {};
    const auto is_wide = [](const auto& table) { return table && table->element_size() > 2; };
    const int vectors = std::popcount(dterms.given_tables() % (1 << kVectorTables));
    SumLayout layout = {view.table_rows, std::max(view.lanes, kBankCells / V),
                        std::ranges::any_of(dterms.tables, is_wide) ? kFineEpoch : kCoarseEpoch};
    // Repeated slots prevent bank conflicts, but cached tables need room in L1.
    if (!Tables::kPacked && shared_bytes(layout, vectors) > bytes / 2) layout.slots = view.lanes;
    return layout;
  }

  // Calls run(sweep, layout) for the probe, if there are sums, and then for the real sweep.
  template <typename F>
  static void probe_and_run(const Launcher& launch, const Segments& segments, const Sweep& sweep,
                            const TableTotals<A>& totals, const SumLayout& layout, F run) {
    if (layout.rows > 0) {
      SumLayout probe = layout;
      probe.is_probe = true;
      run(sweep.sample(segments), probe);
      choose_scales(launch, totals, mean_units(layout, segments.edges));
    }
    run(sweep, layout);
  }

  // Its shared memory begins at `memory`.
  __device__ __forceinline__ TableSums(const GraphView<T>& view, const Place& place,
                                       const TableTotals<A>& totals, const SumLayout& layout,
                                       char* memory)
      : view_(view),
        place_(place),
        totals_(totals),
        layout_(layout),
        cells_(reinterpret_cast<Cell*>(memory)),
        own_cell_(
            __cvta_generic_to_shared(cell(0, 0, (threadIdx.x & (slots() - 1)) * V + twist()))) {
    asm("" : "+r"(own_cell_));  // keeps the compiler from redoing this for each edge
    if (layout.is_probe) return;
    for (int i = threadIdx.x; i < layout.rows * planes() * row_cells(); i += kBlockThreads) {
      cells_[i] = 0;
    }
    for (int row = threadIdx.x; row < layout.rows; row += kBlockThreads) {
      scales()[row] = totals.scales[int64_t{place.head} * totals.rows + row];
      bias_cells()[row] = counts()[2 * row] = counts()[2 * row + 1] = 0;
    }
    __syncthreads();
  }

  __device__ __forceinline__ bool wants(int table) const {
    if (table < kVectorTables && (Tables::kComplete || !Tables::kAny)) return Tables::kAny;
    return totals_.position[table] >= 0;
  }

  // Calls f(task, is_probe) for the warp's segments.
  template <typename F>
  __device__ __forceinline__ void sweep(const Sweep& sweep, F f) {
    Cursor cursor(sweep, place_);
    for (bool more = true; more;) {
#pragma unroll
      for (int t = 0; t < kTables; ++t) {
        // Of the vector tables' cells, only threads with the same slot share any.
        room_[t] = kRange / kBlockThreads * (t == kTableBias ? 1 : slots());
      }
      cursor.run(sweep, place_, layout_.epoch_edges * kWarp / kBlockThreads,
                 [&](const Task& task) { f(task, layout_.is_probe); });
      more = __any_sync(kAllLanes, __syncthreads_or(!cursor.done(sweep)));
      if (layout_.rows == 0 || layout_.is_probe) continue;
      drain();
      __syncthreads();
    }
  }

  // The four quarters of a warp use the same banks, so each takes its cells in another order. Doing
  // this twice restores the channels' own.
  __device__ __forceinline__ Channels<T> in_cell_order(Channels<T> x) const {
#pragma unroll
    for (int bit = 1; bit < V; bit *= 2) {
      const Channels<T> before = x;
#pragma unroll
      for (int c = 0; c < V; ++c) x[c] = twist() & bit ? before[c ^ bit] : before[c];
    }
    return x;
  }

  // Adds weights[t] * vectors[t] to an edge's rows of each vector table, unless a term is too
  // large; the result tells. The vectors come in cell order.
  __device__ __forceinline__ bool try_add(const Tables& tables, typename Tables::Rows rows,
                                          const A (&weights)[kVectorTables],
                                          const Channels<T> (&vectors)[kVectorTables]) {
    if (!Tables::kAny || (!kFixed && layout_.rows == 0)) return true;
    if (layout_.is_probe) return false;
    constexpr float kNone = Tables::kComplete ? NAN : 0;  // fmax with NaN compiles to nothing
    float finest[kVectorTables] = {kNone, kNone, kNone};
    for_own_rows(tables, rows, [&](int row) {
      const Pack<float, kTables> scales = scales_of(row);
#pragma unroll
      for (int t = 0; t < kVectorTables; ++t) finest[t] = fmax(finest[t], scales[t]);
    });
    // fmax drops a NaN, but a NaN in any vector is one in the gradient of the logit too.
    bool fits = weights[kTableQ] == weights[kTableQ];
    A units[kVectorTables];
#pragma unroll
    for (int t = 0; t < kVectorTables; ++t) {
      units[t] = wants(t) ? fabs(weights[t]) * largest(vectors[t]) * finest[t] : 0;
      fits &= units[t] <= fmin(room_[t], kLargestTerm);
    }
    Channels<T> terms[kVectorTables];
#pragma unroll
    for (int t = 0; t < kVectorTables; ++t) {
      if (fits) room_[t] -= units[t];
      terms[t] = vectors[t] * (fits ? weights[t] : 0);
    }
    for_own_rows(tables, rows, [&](int row) {
      const Pack<float, kTables> scales = scales_of(row);
      const uint32_t first = own_cell_ + row * row_cells() * uint32_t{sizeof(Cell)};
#pragma unroll
      for (int t = 0; t < kVectorTables; ++t) {
        if (!wants(t)) continue;
#pragma unroll
        for (int c = 0; c < V; ++c) {
          const uint32_t address =
              (first ^ c * sizeof(Cell)) + position(t) * line_cells() * sizeof(Cell);
          atomicAdd(static_cast<Cell*>(__cvta_shared_to_generic(address)),
                    rounded(scales[t], terms[t][c]));
        }
      }
    });
    return fits;
  }

  // Takes the terms that try_add has left, with the channels in their own order. In a probe, the
  // lanes of a group take turns by step, so that all channels count.
  __device__ __forceinline__ void add_slowly(const Tables& tables, typename Tables::Rows rows,
                                             int step,
                                             const Channels<T> (&terms)[kVectorTables]) const {
    if (layout_.is_probe) {
      const int active = min(place_.lanes, view_.channels / V - place_.tile * place_.lanes);
      if (place_.member != step % active) return;
      const Pack<A, 4> sizes{largest(terms[0]), largest(terms[1]), largest(terms[2]), 1};
      const auto for_notes = [&](auto f) {
        tables.for_rows(rows, [&](int row) { f(notes(row)); });
      };
      return totals_.sums.add_at_each(for_notes, sizes);
    }
#pragma unroll
    for (int t = 0; t < kVectorTables; ++t) {
      const auto for_gradients = [&](auto f) {
        for_own_rows(tables, rows,
                     [&](int row) { f(totals_.gradient(row, place_.head, t) + place_.column); });
      };
      if (wants(t)) totals_.sums.add_at_each(for_gradients, terms[t]);
    }
  }

  // Counts a lane's own edge, once try_add has seen it. The whole warp calls this.
  __device__ __forceinline__ void count(const Tables& tables, bool present) const {
    if (!Tables::kAny || layout_.is_probe) return;
    for_own_rows(tables, tables.of_step(place_, place_.member), [&](int row) {
      if (present) atomicAdd(count_of(row, threadIdx.x & (slots() - 1)), 1);
    });
  }

  // Adds the gradient of a lane's own logit to table_bias. The whole warp goes through the loops:
  // atomics in a divergent one would cost the rest of the kernel its uniform registers.
  __device__ __forceinline__ void add_bias(int64_t edge, bool present, A logit_grad) {
    const int length = static_cast<int>(view_.rel.limit);
    const A room = room_[kTableBias];
    A least_room = room;
    for (int axis = 0; axis < view_.axes; ++axis) {
      int row = -1;
      if (present && place_.tile == 0) row = axis * length + view_.rel[edge * view_.axes + axis];
      if (layout_.is_probe && row >= 0) {
        totals_.sums.add(notes(row) + totals_.kBiasNotes, Pack<A, 2>{fabs(logit_grad), 1});
      } else if (row >= 0) {
        const float scale = scales_of(row)[kTableBias];
        if (const A units = fabs(logit_grad) * scale; units <= fmin(room, kLargestTerm)) {
          least_room = fmin(least_room, room - units);
          atomicAdd(bias_cells() + row, rounded(scale, logit_grad) - rounded(0, 0));
        } else {
          totals_.sums.add(totals_.gradient(row, place_.head, kTableBias), Pack<A, 1>{logit_grad});
        }
      }
    }
    room_[kTableBias] = least_room;
  }

 private:
  // Cells lie in lines that cover the banks once, [plane][row][table][line]. Then come the scales,
  // the cells of the bias, and the counts. With packed rows the strides are fixed, which saves
  // address arithmetic.
  __device__ int slots() const { return kFixed ? kBankCells / V : layout_.slots; }
  __device__ int line_cells() const {
    return Tables::kPacked ? kBankCells : min(slots() * V, kBankCells);
  }
  __device__ int planes() const { return max(slots() * V / kBankCells, 1); }
  __device__ int position(int table) const {
    return Tables::kPacked ? table : totals_.position[table];
  }
  __device__ int row_cells() const {
    return (Tables::kPacked ? kVectorTables : totals_.vectors) * line_cells();
  }
  __device__ Cell* cell(int row, int position, int i) const {
    return cells_ + (i / kBankCells * layout_.rows + row) * row_cells() + position * line_cells() +
           i % kBankCells;
  }
  __device__ RowScales* scales() const {
    return reinterpret_cast<RowScales*>(cells_ + planes() * layout_.rows * row_cells());
  }
  __device__ Cell* bias_cells() const { return reinterpret_cast<Cell*>(scales() + layout_.rows); }
  __device__ Cell* counts() const { return bias_cells() + layout_.rows; }
  __device__ Cell* count_of(int row, int slot) const {
    return counts() + 2 * row + (slot >= place_.lanes);  // A repeat of the slots has its own.
  }
  __device__ static int twist() { return threadIdx.x / 8 % V; }

  __device__ int64_t notes(int row) const {
    return totals_.notes(row, place_.head, place_.share % totals_.kCopies);
  }

  // In assembly, so that the compiler knows that no atomic changes them, and reads each row's once.
  __device__ __forceinline__ Pack<float, kTables> scales_of(int row) const {
    uint2 words;
    asm("ld.shared.v2.b32 {%0, %1}, [%2];"
        : "=r"(words.x), "=r"(words.y)
        : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(scales() + row))));
    return widen(same_bits<RowScales>(words));
  }

  // Calls f with each of an edge's rows, if there are any sums.
  template <typename F>
  __device__ __forceinline__ void for_own_rows(const Tables& tables, typename Tables::Rows rows,
                                               F f) const {
    if (kFixed || layout_.rows != 0) tables.for_rows(rows, f);
  }

  __device__ __forceinline__ static A largest(const Channels<T>& x) {
    A size = fabs(x[0]);
#pragma unroll
    for (int c = 1; c < V; ++c) size = fmax(size, fabs(x[c]));
    return size;
  }

  __device__ __forceinline__ static Cell rounded(A scale, A x) {
    return same_bits<Cell>(fma(scale, x, kRounder));
  }

  // Returns the sum of a cell's terms, and leaves it as if those had been zeros.
  __device__ static A take(Cell* cell, Cell count) {
    const Cell zeros = count * rounded(0, 0);
    return static_cast<std::make_signed_t<Cell>>(std::exchange(*cell, zeros) - zeros);
  }

  // Moves the cells into the totals. Those of an infinite scale hold nothing but noise.
  __device__ __forceinline__ void drain() const {
    const auto move = [&](int table, int row, int column, A total) {
      const A value = total * normaliser(A{scales()[row][table]});
      const int64_t first = totals_.gradient(row, place_.head, table);
      if (value != 0) totals_.sums.add(first + column, Pack<A, 1>{value});
    };
    const int tile_cells = place_.lanes * V, own = threadIdx.x & (tile_cells - 1);
    const int column = place_.tile * tile_cells + own;
#pragma unroll
    for (int t = 0; t < kVectorTables; ++t) {
      if (!wants(t)) continue;
      for (int row = threadIdx.x / tile_cells; row < layout_.rows;
           row += kBlockThreads / tile_cells) {
        A total = 0;
        for (int i = own; i < slots() * V; i += tile_cells) {
          total += take(cell(row, position(t), i), *count_of(row, i / V));
        }
        if (column < view_.channels) move(t, row, column, total);
      }
    }
    if (!wants(kTableBias)) return;
    for (int row = threadIdx.x; row < layout_.rows; row += kBlockThreads) {
      move(kTableBias, row, 0, take(bias_cells() + row, 0));
    }
  }

  const GraphView<T>& view_;
  const Place& place_;
  const TableTotals<A>& totals_;
  const SumLayout& layout_;
  Cell* const cells_;
  uint32_t own_cell_;  // its address in row 0 of the first table
  A room_[kTables];    // the units that this thread may still add to any one cell
};

}  // namespace pointattn::attention::graph
