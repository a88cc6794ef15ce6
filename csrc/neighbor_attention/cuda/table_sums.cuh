// Table gradients: millions of terms that fall into a few hundred rows.
//
// A block sums them in shared memory in fixed point, because integer atomics there are native,
// several times faster than floating ones, and indifferent to order. The scale follows the data:
//
// - A block works in epochs of a fixed number of edges. Its threads also sum the magnitudes of
//   their terms, and this mass bounds every cell.
// - An epoch's scale comes from the largest mass so far, with a margin. The first comes from a
//   short probe.
// - If the mass shows that a cell may have overflowed, or that the scale was too coarse, the block
//   replays the epoch, for the tables alone, at the scale that it now knows to be right.
// - Otherwise it moves the cells into floating sums in global memory. A mass that is not finite
//   turns them into NaN.
//
// Tables too long for shared memory take one sweep for each window of their rows.
#pragma once

#include "neighbor_attention/cuda/tables.cuh"

namespace pointattn {

// Longer epochs have fewer barriers and a wider margin fewer replays, but both coarsen the scale.
struct SumPrecision {
  int epoch_edges;  // per block
  float margin;     // a scale leaves room for this many times the expected mass
};

// The first is for gradients in float32 or float64, the second for those in half types. With cells
// of 32 bits, their errors come to about 1e-5 and 1e-4 of the largest magnitude.
constexpr SumPrecision kFineSums = {1 << 14, 16}, kCoarseSums = {1 << 16, 64};

// The table rows that one sweep sums, and their layout.
struct SumWindow {
  int first = 0, rows = 0;  // no rows if no table wants a gradient
  int position[kTables];    // among the wanted vector tables; negative for an unwanted table
  int vectors = 0;          // how many vector tables are wanted
  int slots = 0;            // packs per row and table: a group's lanes, once or repeated
  int copies = 1;           // of the global sums: one for all blocks, or one per share
};

// Global sums are (copies, rows, H, vectors * D + 1).
template <typename A>
struct TableTotals {
  SumWindow window;
  A* sums;
  SumPrecision precision;
  float block_edges;  // about how many edges a block has in a full epoch
};

template <typename T, typename Tables>
class TableSums {
  using A = Acc<T>;
  using Cell = std::conditional_t<sizeof(A) == 4, uint32_t, unsigned long long>;
  static constexpr int V = kSumWidth<T>, kBankCells = kBankBytes / sizeof(Cell);

  // The mass may fill this much of a cell; the rest is for rounding.
  static constexpr A kRange = A(0.99) * (Cell{1} << (8 * sizeof(Cell) - 1));
  // Beyond the margin, a scale may have room for this many times the block's largest mass.
  static constexpr A kSlack = 4;
  // A probe errs on the high side. It takes the largest of several short sums, which doubles it,
  // and one large term in it counts for a whole epoch.
  static constexpr A kProbeExcess = 4;

  struct alignas(16) Shared {
    A masses[kTables][kWarp];
    A largest[kTables];  // of the masses of past epochs
    uint32_t edges[kWarp];
  };

 public:
  // A row has `slots` packs for each vector table, and one cell for the bias.
  static int64_t shared_bytes(const SumWindow& window) {
    const int64_t cells = (Tables::kStaged ? kVectorTables : window.vectors) * window.slots * V + 1;
    return sizeof(Shared) + window.rows * cells * sizeof(Cell);
  }

  // The first window, in at most `bytes`.
  static SumWindow first_window(const Problem<T>& problem, const Operands& grads, int64_t bytes) {
    SumWindow window;
    for (int t = 0; t < kTables; ++t) {
      window.position[t] = !grads.tables[t] ? -1 : t == kTableBias ? 0 : window.vectors++;
    }
    if (!grads.has_tables()) return window;
    // Repeated slots prevent bank conflicts, but tables that are not staged need room in L1.
    window.rows = problem.table_rows;
    window.slots = std::max(problem.lanes, kBankCells / V);
    if (!Tables::kStaged && shared_bytes(window) > bytes / 2) window.slots = problem.lanes;
    const int64_t needed = shared_bytes(window) - sizeof(Shared), room = bytes - sizeof(Shared);
    if (needed > room) window.rows = static_cast<int>(window.rows * room / needed);
    return window;
  }

  // Its shared memory begins at `memory`.
  __device__ __forceinline__ TableSums(const Problem<T>& problem, const Place& place,
                                       const TableTotals<A>& totals, char* memory)
      : problem_(problem),
        place_(place),
        totals_(totals),
        window_(totals.window),
        shared_(*reinterpret_cast<Shared*>(memory)),
        cells_(reinterpret_cast<Cell*>(memory + sizeof(Shared))),
        own_cell_(
            __cvta_generic_to_shared(cell(0, 0, (threadIdx.x & (slots() - 1)) * V + twist()))) {
    asm("" : "+r"(own_cell_));  // keeps the compiler from redoing this for each edge
    for (int i = threadIdx.x; i < window_.rows * (planes() * row_cells() + 1); i += blockDim.x) {
      cells_[i] = 0;
    }
    if (threadIdx.x < kTables) shared_.largest[threadIdx.x] = 0;
    __syncthreads();
  }

  __device__ __forceinline__ bool wants(int table) const {
    if (table < kVectorTables && (Tables::kComplete || !Tables::kAny)) return Tables::kAny;
    return window_.position[table] >= 0;
  }

  // Calls f(task, tables_only) for the warp's segments, some of them again.
  template <typename F>
  __device__ __forceinline__ void sweep(const Sweep& sweep, F f) {
    Cursor start(sweep, place_);
    bool probing = window_.rows > 0, replaying = false;
    while (true) {
      Cursor cursor = start;
      const uint32_t quota = probing        ? 1
                             : window_.rows ? totals_.precision.epoch_edges * kWarp / blockDim.x
                                            : INT32_MAX;
      const uint32_t edges = cursor.run(sweep, place_, quota, [&](const Task& task) {
        f(task, probing || replaying || window_.first > 0);
      });
      const bool more = __any_sync(kAllLanes, __syncthreads_or(!cursor.done(sweep)));
      if (window_.rows) replaying = !end_epoch(edges, probing, replaying);
      if (!std::exchange(probing, false) && !replaying) {
        if (!more) return;
        start = cursor;
      }
    }
  }

  // The four quarters of a warp use the same banks, so each takes its cells in another order.
  __device__ __forceinline__ Channels<T> in_cell_order(Channels<T> x) const {
#pragma unroll
    for (int bit = 1; bit < V; bit *= 2) {
      const Channels<T> before = x;
#pragma unroll
      for (int c = 0; c < V; ++c) x[c] = twist() & bit ? before[c ^ bit] : before[c];
    }
    return x;
  }

  // Adds weights[t] * vectors[t] to an edge's rows of each vector table. The vectors of table_q and
  // table_v belong to the query, and come in cell order already.
  __device__ __forceinline__ void add(const Tables& tables, typename Tables::Rows rows,
                                      const A (&weights)[kVectorTables],
                                      const Channels<T> (&vectors)[kVectorTables]) {
#pragma unroll
    for (int t = 0; t < kVectorTables; ++t) {
      if (!wants(t)) continue;
      const Channels<T> vector = t == kTableK ? in_cell_order(vectors[t]) : vectors[t];
      Cell terms[V];
      A size = 0;
#pragma unroll
      for (int c = 0; c < V; ++c) {
        terms[c] = to_cell(weights[t] * scales_[t] * vector[c]);
        size = c == 0 ? fabs(vector[c]) : fmax(size, fabs(vector[c]));
      }
      // fmax drops a NaN, but a NaN in any vector is one in the gradient of the logit too.
      masses_[t] += fabs(weights[t]) * size;
      if (t == kTableV) masses_[t] += 0 * weights[kTableQ];
      tables.for_rows(rows, [&](int row) {
        if (!Tables::kStaged) {
          row -= window_.first;
          if (!in_window(row)) return;
        }
        const uint32_t first = own_cell_ + row * row_cells() * uint32_t{sizeof(Cell)};
#pragma unroll
        for (int c = 0; c < V; ++c) {
          const uint32_t address =
              (first ^ c * sizeof(Cell)) + position(t) * line_cells() * sizeof(Cell);
          atomicAdd(static_cast<Cell*>(__cvta_shared_to_generic(address)), terms[c]);
        }
      });
    }
  }

  // Adds the gradient of a lane's own logit to table_bias. The whole warp goes through the loop:
  // atomics in a divergent one would cost the rest of the kernel its uniform registers.
  __device__ __forceinline__ void add_bias(int64_t edge, bool present, A logit_grad) {
    masses_[kTableBias] += fabs(logit_grad);
    const Cell term = to_cell(logit_grad * scales_[kTableBias]);
    const int length = static_cast<int>(problem_.rel.limit);
    for (int axis = 0; axis < problem_.axes; ++axis) {
      int row = -1;
      if (present) row = axis * length + problem_.rel[edge * problem_.axes + axis] - window_.first;
      if (in_window(row)) atomicAdd(bias_cells() + row, term);
    }
  }

  // Whether a sweep after the first has any use for an edge.
  __device__ __forceinline__ bool concerns(int64_t edge) const {
    bool inside = false;
    for_table_rows(problem_.rel, problem_.axes, edge,
                   [&](int, int row) { inside |= in_window(row - window_.first); });
    return inside;
  }

 private:
  // Cells lie in lines that cover the banks once, [plane][row][table][line], and then come those of
  // the bias. Beside staged tables the strides are fixed, which saves address arithmetic.
  __device__ int slots() const { return Tables::kComplete ? kBankCells / V : window_.slots; }
  __device__ int line_cells() const {
    return Tables::kStaged ? kBankCells : min(slots() * V, kBankCells);
  }
  __device__ int planes() const { return max(slots() * V / kBankCells, 1); }
  __device__ int position(int table) const {
    return Tables::kStaged ? table : window_.position[table];
  }
  __device__ int row_cells() const {
    return (Tables::kStaged ? kVectorTables : window_.vectors) * line_cells();
  }
  __device__ Cell* cell(int row, int position, int i) const {
    return cells_ + (i / kBankCells * window_.rows + row) * row_cells() + position * line_cells() +
           i % kBankCells;
  }
  __device__ Cell* bias_cells() const { return cells_ + planes() * window_.rows * row_cells(); }
  __device__ static int twist() { return threadIdx.x / 8 % V; }
  __device__ bool in_window(uint32_t row) const { return row < window_.rows; }

  __device__ static uint32_t to_cell(float x) { return __float2int_rn(x); }
  __device__ static unsigned long long to_cell(double x) { return __double2ll_rn(x); }

  __device__ static A take(Cell* cell) {
    return static_cast<std::make_signed_t<Cell>>(std::exchange(*cell, 0));
  }

  __device__ static A scale_for(A mass) {
    constexpr A kLargest = std::numeric_limits<A>::max();
    return mass > 0 ? fmin(kRange / fmin(mass, kLargest), kLargest) : 0;
  }

  // Returns whether the epoch stands, and sets the scales for what comes next.
  __device__ __forceinline__ bool end_epoch(uint32_t edges, bool probing, bool replaying) {
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
#pragma unroll
    for (int t = 0; t < kTables; ++t) {
      // Only lanes with the same slot add to the same cells.
      const int apart = t == kTableBias ? 1 : max(slots(), 1);
      A mass = reduce_lanes(std::exchange(masses_[t], 0), apart, kWarp, Plus{});
      mass = reduce_lanes(mass, 1, apart, [](A a, A b) { return a > b || a != a ? a : b; });
      if (lane == 0) shared_.masses[t][warp] = wants(t) ? mass : 0;
    }
    if (lane == 0) shared_.edges[warp] = edges;
    __syncthreads();

    edges = reduce_lanes(lane < warps ? shared_.edges[lane] : 0, 1, kWarp, Plus{});
    const A to_full_epoch = fmax(1.f, totals_.block_edges / max(edges, 1u));
    const A margin = totals_.precision.margin / (probing ? kProbeExcess : 1);
    A masses[kTables], expected[kTables];
    bool stands = true;
#pragma unroll
    for (int t = 0; t < kTables; ++t) {
      masses[t] = reduce_lanes(lane < warps ? shared_.masses[t][lane] : 0, 1, kWarp, Plus{});
      expected[t] = fmax(masses[t] * to_full_epoch, shared_.largest[t]);
      const bool fits = scales_[t] <= scale_for(masses[t]);
      const bool fine = scales_[t] >= scale_for(expected[t] * margin * kSlack);
      stands &= (fits && fine) || masses[t] == 0 || !isfinite(masses[t]);
    }
    stands |= probing || replaying;
    if (!probing) drain(masses, stands);
#pragma unroll
    for (int t = 0; t < kTables; ++t) {
      // A replay gets a little room, in case its mass rounds otherwise.
      scales_[t] = scale_for(stands ? expected[t] * margin : masses[t] * A(1.001));
    }
    __syncthreads();
#pragma unroll
    for (int t = 0; t < kTables; ++t) {
      if (threadIdx.x == 0 && !probing) shared_.largest[t] = fmax(shared_.largest[t], masses[t]);
    }
    return __all_sync(kAllLanes, stands);  // Threads agree; this lets the compiler see it.
  }

  // Clears the cells, and if the epoch stands adds them to the global sums.
  __device__ __forceinline__ void drain(const A (&masses)[kTables], bool stands) const {
    const int channels = problem_.channels, width = window_.vectors * channels + 1;
    const int64_t copy = window_.copies > 1 ? place_.share : 0;
    A* const sums = totals_.sums + (copy * window_.rows * problem_.heads + place_.head) * width;
    const auto move = [&](int table, int row, int column, A total) {
      const A unit = !isfinite(masses[table]) ? NAN : scales_[table] > 0 ? 1 / scales_[table] : 0;
      const A value = total * unit;
      A* const sum = sums + int64_t{row} * problem_.heads * width + column;
      if (stands && value != 0) atomicAdd(sum, value);
    };
    const int tile_cells = place_.lanes * V, own = threadIdx.x & (tile_cells - 1);
    const int column = place_.tile * tile_cells + own;
#pragma unroll
    for (int t = 0; t < kVectorTables; ++t) {
      if (!wants(t)) continue;
      for (int row = threadIdx.x / tile_cells; row < window_.rows; row += blockDim.x / tile_cells) {
        A total = 0;
        for (int i = own; i < slots() * V; i += tile_cells) {
          total += take(cell(row, position(t), i));
        }
        if (column < channels) move(t, row, window_.position[t] * channels + column, total);
      }
    }
    if (!wants(kTableBias)) return;
    for (int row = threadIdx.x; row < window_.rows; row += blockDim.x) {
      const A total = take(bias_cells() + row);
      if (place_.tile == 0) move(kTableBias, row, width - 1, total);
    }
  }

  const Problem<T>& problem_;
  const Place& place_;
  const TableTotals<A>& totals_;
  const SumWindow& window_;
  Shared& shared_;
  Cell* const cells_;
  uint32_t own_cell_;  // its address in row 0 of the first table
  A scales_[kTables] = {}, masses_[kTables] = {};
};

// Adds up the copies of a window's sums, in a fixed order, into the gradients of the tables.
void store_table_grads(const Launcher& launch, const Attention& attention, const SumWindow& window,
                       const Tensor& sums, const Operands& grads);

}  // namespace pointattn
