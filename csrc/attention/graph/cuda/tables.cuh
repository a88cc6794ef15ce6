// Three ways to read the vector tables in a sweep. Each has the traits below, and:
//   shared_bytes(view, threads)  what it takes at the start of dynamic shared memory
//   note_rows(edge)                 loads and checks the rows of the lane's own edge, between two
//                                   calls of sync()
//   of_step(place, step)            the Rows of the group's edge; the whole warp calls it
//   for_rows(rows, f)               calls f(row) for each axis
//   look_up(rows, column, f)        calls f(table, sum over the axes) for each given table
#pragma once

#include "attention/graph/cuda/batch.cuh"
#include "core/choices.h"

namespace pointattn::attention::graph {

constexpr int kBankBytes = 128;  // one word of every bank of shared memory

__device__ __forceinline__ char* dynamic_shared() {
  extern __shared__ uint4 shared_words[];
  return reinterpret_cast<char*>(shared_words);
}

struct TableTraits {
  // Of a table's row in shared memory, and of its sums.
  static constexpr int kLineBytes = kBankBytes;

  static constexpr int kLanes = 0;          // a group's size, if it is fixed
  static constexpr bool kAny = true;        // whether there may be vector tables
  static constexpr bool kBiases = true;     // whether there may be table_bias or bias
  static constexpr bool kPacked = false;    // whether an edge's rows are PackedRows
  static constexpr bool kStaged = false;    // whether the tables are in shared memory
  static constexpr bool kComplete = false;  // whether all three are given, with three axes
  static constexpr bool kAnyWidth = false;  // whether a head may have several tiles
};

// With a number of lanes, it is for plain attention on heads of just that width.
template <typename T, int lanes = 0>
struct NoTables : TableTraits {
  static constexpr int kLanes = lanes;
  static constexpr bool kAny = false, kBiases = lanes == 0;
  static constexpr const char* kName = "graph.plain";
  struct Rows {};

  POINTATTN_HOST_DEVICE static int shared_bytes(const GraphView<T>&, int) { return 0; }

  __device__ NoTables(const GraphView<T>&, const Place&) {}
  __device__ void sync() const {}
  __device__ bool note_rows(int64_t) { return true; }
  __device__ Rows of_step(const Place&, int) const { return {}; }

  template <typename F>
  __device__ void for_rows(Rows, F) const {}

  template <typename F>
  __device__ void look_up(Rows, int, F) const {}
};

// An edge's rows in one word, for up to three axes.
template <typename T, bool complete = false>
class PackedRows : public TableTraits {
 public:
  static constexpr bool kPacked = true, kComplete = complete;
  using Rows = uint32_t;  // kRowBits for each axis

  static bool fits(const GraphView<T>& view) {
    return view.axes <= kAxes && view.table_rows <= 1 << kRowBits;
  }

  __device__ explicit PackedRows(const GraphView<T>& view) : view_(view) {}
  __device__ void sync() const {}

  __device__ __forceinline__ bool note_rows(int64_t edge) {
    own_rows_ = 0;
    return for_table_rows<kAxes>(view_.rel, axes(), edge,
                                 [&](int axis, int row) { own_rows_ += row << axis * kRowBits; });
  }

  __device__ __forceinline__ Rows of_step(const Place& place, int step) const {
    return place.of_step(own_rows_, step);
  }

  template <typename F>
  __device__ __forceinline__ void for_rows(Rows rows, F f) const {
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      if (axis == 0 || axis < axes()) f(row_of(rows, axis));
    }
  }

 protected:
  static constexpr int kAxes = 3, kRowBits = 10;

  __device__ int axes() const { return complete ? kAxes : view_.axes; }

  __device__ __forceinline__ static int row_of(Rows rows, int axis) {
    rows >>= axis * kRowBits;
    return axis == kAxes - 1 ? rows : rows % (1 << kRowBits);
  }

  const GraphView<T>& view_;

 private:
  Rows own_rows_ = 0;
};

// The block's head of each table in shared memory, as S. Reads never conflict: a narrow row is
// repeated to fill all banks, and each group keeps to its own copy. A wide one is cut into such
// lines, laid out [line][row][table]. Lanes beyond the last channel ignore what they read.
template <typename T, typename S, bool complete = false, int lanes = 0, int line_bytes = kBankBytes>
class StagedTables : public PackedRows<T, complete> {
  using Base = PackedRows<T, complete>;
  using Base::kAxes, Base::axes, Base::row_of, Base::view_;
  static constexpr int V = kSumWidth<T>, kSlots = line_bytes / sizeof(Pack<S, V>);

 public:
  static constexpr int kLanes = lanes, kLineBytes = line_bytes;
  static constexpr bool kStaged = true;
  static constexpr const char* kName = complete ? "graph.staged.cubic" : "graph.staged";
  static constexpr int kRowBytes = kVectorTables * kLineBytes;
  using typename Base::Rows;

  // Whether kernels need no branches on the axes, nor on `tables`, which has a bit for each.
  static bool is_complete(const GraphView<T>& view, unsigned tables) {
    return view.axes == kAxes && (tables & kAllVectorTables) == kAllVectorTables &&
           may_choose(StagedTables<T, S, true>::kName);
  }

  // Calls f<Tables>() with the most special case that serves the call. The last has Stratified
  // Transformer's and SphereFormer's width.
  template <typename F>
  static void specialise(const GraphView<T>& view, unsigned tables, F f) {
    if (!is_complete(view, tables)) return f.template operator()<StagedTables>();
    if (view.channels != kMinLanes * V) return f.template operator()<StagedTables<T, S, true>>();
    f.template operator()<StagedTables<T, S, true, kMinLanes>>();
  }

  static bool fits(const GraphView<T>& view, int64_t bytes) {
    return view.tiles == 1 && Base::fits(view) && shared_bytes(view, 0) <= bytes;
  }

  POINTATTN_HOST_DEVICE static int shared_bytes(const GraphView<T>& view, int) {
    return view.table_rows * kRowBytes * lines(view);
  }

  __device__ __forceinline__ StagedTables(const GraphView<T>& view, const Place& place)
      : Base(view),
        own_slot_(__cvta_generic_to_shared(dynamic_shared()) +
                  threadIdx.x % kSlots * sizeof(Pack<S, V>) +
                  place.column / V / kSlots * view.table_rows * kRowBytes) {
    asm("" : "+r"(own_slot_));  // keeps the compiler from redoing this for each edge
    const int width = view.heads * view.channels, per_row = max(place.lanes, kSlots);
#pragma unroll 2
    for (int row = threadIdx.x / per_row; row < view.table_rows; row += blockDim.x / per_row) {
      Pack<S, V> packs[kVectorTables] = {};
#pragma unroll
      for (int t = 0; t < kVectorTables; ++t) {
        const S* const table = static_cast<const S*>(view.tables[t].data);
        if (given(t)) packs[t] = load<V>(table + int64_t{row} * width + place.offset);
      }
#pragma unroll
      for (int t = 0; t < kVectorTables; ++t) {
        if (place.active) at(row, t) = packs[t];
      }
    }
    __syncthreads();
  }

  template <typename F>
  __device__ __forceinline__ void look_up(Rows rows, int, F f) const {
#pragma unroll
    for (int t = 0; t < kVectorTables; ++t) {
      if (given(t)) f(t, sum_rows(rows, t));
    }
  }

 private:
  POINTATTN_HOST_DEVICE static int lines(const GraphView<T>& view) {
    return lanes ? 1 : (view.channels / V + kSlots - 1) / kSlots;
  }

  __device__ bool given(int table) const { return complete || view_.given >> table & 1; }

  __device__ __forceinline__ Channels<T> sum_rows(Rows rows, int table) const {
    Pack<S, V> packs[kAxes] = {};
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      using Bits = Word<sizeof(Pack<S, V>)>;
      Bits bits = {};
      if (axis == 0 || axis < axes()) {
        bits = reinterpret_cast<const Bits&>(at(row_of(rows, axis), table));
      }
      packs[axis] = same_bits<Pack<S, V>>(bits);
    }
    return widen(packs[0]) + widen(packs[1]) + widen(packs[2]);
  }

  __device__ __forceinline__ Pack<S, V>& at(int row, int table) const {
    const uint32_t address = own_slot_ + row * kRowBytes + table * kLineBytes;
    return *static_cast<Pack<S, V>*>(__cvta_shared_to_generic(address));
  }

  uint32_t own_slot_;
};

// The last case without the repeats, for backward on a GPU with 99 KB. Half of the reads conflict.
template <typename T>
using CompactTables = StagedTables<T, float, true, kMinLanes, kBankBytes / 2>;

// Tables of any size, in the accumulation type, read through L1. Shared memory holds the rows of
// each warp's batch, laid out [axis][thread].
template <typename T>
class CachedTables : public TableTraits {
  using A = Acc<T>;
  static constexpr int V = kSumWidth<T>, kInFlight = 3;

 public:
  static constexpr bool kAnyWidth = true;
  static constexpr const char* kName = "graph.cached";
  using Rows = const int*;

  POINTATTN_HOST_DEVICE static int shared_bytes(const GraphView<T>& view, int threads) {
    return view.axes * threads * sizeof(int);
  }

  __device__ CachedTables(const GraphView<T>& view, const Place& place)
      : view_(view), head_offset_(place.offset - place.column) {
    for (int axis = 0; axis < view.axes; ++axis) own_rows()[axis * blockDim.x] = 0;
  }

  __device__ void sync() const { __syncwarp(); }

  __device__ __forceinline__ bool note_rows(int64_t edge) {
    return for_table_rows(view_.rel, view_.axes, edge,
                          [&](int axis, int row) { own_rows()[axis * blockDim.x] = row; });
  }

  __device__ __forceinline__ Rows of_step(const Place& place, int step) const {
    return own_rows() - place.member + step;
  }

  template <typename F>
  __device__ __forceinline__ void for_rows(Rows rows, F f) const {
#pragma unroll kInFlight
    for (int axis = 0; axis < view_.axes; ++axis) f(rows[axis * blockDim.x]);
  }

  template <typename F>
  __device__ __forceinline__ void look_up(Rows rows, int column, F f) const {
    const uint32_t width = view_.heads * view_.channels;
    Channels<T> sums[kVectorTables] = {};
#pragma unroll 1
    for (int first = 0; first < view_.axes; first += kInFlight) {
      uint64_t offsets[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const int axis = min(first + u, view_.axes - 1);
        offsets[u] = add_product(head_offset_ + column, rows[axis * blockDim.x], width);
      }
#pragma unroll
      for (int t = 0; t < kVectorTables; ++t) {
        if (!(view_.given >> t & 1)) continue;
        const A* const table = static_cast<const A*>(view_.tables[t].data);
        Channels<T> packs[kInFlight];
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) packs[u] = load<V>(table + offsets[u]);
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) {
          if (u == 0 || first + u < view_.axes) sums[t] = sums[t] + packs[u];
        }
      }
    }
#pragma unroll
    for (int t = 0; t < kVectorTables; ++t) {
      if (view_.given >> t & 1) f(t, sums[t]);
    }
  }

 private:
  __device__ static int* own_rows() {
    return reinterpret_cast<int*>(dynamic_shared()) + threadIdx.x;
  }

  const GraphView<T>& view_;
  const uint32_t head_offset_;
};

// Calls f<Tables>(view) with the fastest way that serves this call. Staged tables may take
// `shared_bytes`.
template <typename F>
void dispatch_tables(GraphParams params, int64_t shared_bytes, F f) {
  dispatch_floating(*params.queries.q, [&]<typename T>() {
    const GraphView<T> given(params);
    const auto widened = [&] {
      for (int t = 0; t < kVectorTables; ++t) {
        if (auto& table = params.terms.tables[t]) table = cast(*table, acc_type(*table));
      }
      return GraphView<T>(params);
    };
    if constexpr (!std::is_same_v<T, double>) {
      if (!params.terms.has_tables(kVectorTables)) {
        if (given.tiles == 1 && may_choose(NoTables<T>::kName))
          return f.template operator()<NoTables<T>>(given);
      } else if (may_choose(StagedTables<T, T>::kName)) {
        const bool narrow = std::none_of(given.tables, given.tables + kVectorTables,
                                         [](Scalars<T> table) { return table.widened; });
        if (narrow && StagedTables<T, T>::fits(given, shared_bytes)) {
          return f.template operator()<StagedTables<T, T>>(given);
        }
        if (StagedTables<T, float>::fits(given, shared_bytes)) {
          return f.template operator()<StagedTables<T, float>>(widened());
        }
      }
    }
    f.template operator()<CachedTables<T>>(widened());
  });
}

}  // namespace pointattn::attention::graph
