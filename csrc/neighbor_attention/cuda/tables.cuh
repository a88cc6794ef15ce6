// Three ways to read the vector tables in a sweep, and an edge's terms with any of them.
//
// Each has:
//   kLanes                      the size of a group, or 0 for any
//   kAnyWidth                   whether it serves heads of several tiles
//   shared_bytes(problem)       what it takes at the start of dynamic shared memory
//   note_rows(edge)             loads the rows of the lane's own edge, between two calls of sync()
//   of_step(place, step)        the Rows of the edge that the group takes; the whole warp calls it
//   for_rows(rows, f)           calls f(row) for each axis
//   look_up(rows, column, f)    calls f(table, sum over the axes) for each table that is given
#pragma once

#include "neighbor_attention/cuda/sweep.cuh"

namespace pointattn {

constexpr int kBankBytes = 128;  // one word of every bank of shared memory

__device__ __forceinline__ char* dynamic_shared() {
  extern __shared__ uint4 shared_words[];
  return reinterpret_cast<char*>(shared_words);
}

template <typename T>
struct NoTables {
  static constexpr bool kAny = false, kStaged = false, kComplete = false, kAnyWidth = false;
  struct Rows {};

  POINTATTN_HOST_DEVICE static int shared_bytes(const Problem<T>&, int) { return 0; }

  __device__ NoTables(const Problem<T>&, const Place&) {}
  __device__ void sync() const {}
  __device__ bool note_rows(int64_t) { return true; }
  __device__ Rows of_step(const Place&, int) const { return {}; }

  template <typename F>
  __device__ void for_rows(Rows, F) const {}

  template <typename F>
  __device__ void look_up(Rows, int, F) const {}
};

// The block's head of each table in shared memory, as S, for up to 16 channels and three axes.
// A row is repeated to fill all banks and each group keeps to its own copy, so reads never
// conflict.
template <typename T, typename S, bool complete>
class StagedTables {
  static constexpr int V = kSumWidth<T>, kAxes = 3, kRowBits = 10;
  static constexpr int kSlots = kBankBytes / sizeof(Pack<S, V>);

 public:
  static constexpr bool kAny = true, kStaged = true, kComplete = complete, kAnyWidth = false;
  static constexpr int kRowBytes = kVectorTables * kBankBytes;
  using Rows = uint32_t;  // kRowBits for each axis

  static bool fits(const Problem<T>& problem, int64_t bytes) {
    return problem.tiles == 1 && problem.axes <= kAxes && problem.table_rows <= 1 << kRowBits &&
           shared_bytes(problem, 0) <= bytes;
  }

  POINTATTN_HOST_DEVICE static int shared_bytes(const Problem<T>& problem, int) {
    return problem.table_rows * kRowBytes * std::max(problem.lanes / kSlots, 1);
  }

  __device__ __forceinline__ StagedTables(const Problem<T>& problem, const Place& place)
      : problem_(problem),
        own_slot_(__cvta_generic_to_shared(dynamic_shared()) +
                  threadIdx.x % kSlots * sizeof(Pack<S, V>) +
                  place.member / kSlots * problem.table_rows * kRowBytes) {
    const int per_row = max(place.lanes, kSlots);
    asm("" : "+r"(own_slot_));  // keeps the compiler from redoing this for each edge
    const int width = problem.heads * problem.channels;
#pragma unroll 2
    for (int row = threadIdx.x / per_row; row < problem.table_rows; row += blockDim.x / per_row) {
      Pack<S, V> packs[kVectorTables] = {};
#pragma unroll
      for (int t = 0; t < kVectorTables; ++t) {
        const S* const table = static_cast<const S*>(problem.tables[t].data);
        if (given(t)) packs[t] = load<V>(table + int64_t{row} * width + place.offset);
      }
#pragma unroll
      for (int t = 0; t < kVectorTables; ++t) at(row, t) = packs[t];
    }
    __syncthreads();
  }

  __device__ void sync() const {}

  __device__ __forceinline__ bool note_rows(int64_t edge) {
    own_rows_ = 0;
    return for_table_rows<kAxes>(problem_.rel, axes(), edge,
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

  template <typename F>
  __device__ __forceinline__ void look_up(Rows rows, int, F f) const {
#pragma unroll
    for (int t = 0; t < kVectorTables; ++t) {
      if (given(t)) f(t, sum_rows(rows, t));
    }
  }

 private:
  __device__ int axes() const { return complete ? kAxes : problem_.axes; }
  __device__ bool given(int table) const { return complete || problem_.given >> table & 1; }

  __device__ __forceinline__ Channels<T> sum_rows(Rows rows, int table) const {
    Pack<S, V> packs[kAxes] = {};
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      using Bits = Word<sizeof(Pack<S, V>)>;
      Bits bits = {};
      if (axis == 0 || axis < axes())
        bits = reinterpret_cast<const Bits&>(at(row_of(rows, axis), table));
      packs[axis] = same_bits<Pack<S, V>>(bits);
    }
    return widen(packs[0]) + widen(packs[1]) + widen(packs[2]);
  }

  __device__ __forceinline__ static int row_of(Rows rows, int axis) {
    rows >>= axis * kRowBits;
    return axis == kAxes - 1 ? rows : rows % (1 << kRowBits);
  }

  __device__ __forceinline__ Pack<S, V>& at(int row, int table) const {
    const uint32_t address = own_slot_ + row * kRowBytes + table * kBankBytes;
    return *static_cast<Pack<S, V>*>(__cvta_shared_to_generic(address));
  }

  const Problem<T>& problem_;
  uint32_t own_slot_;
  Rows own_rows_ = 0;
};

// Tables of any size, in the accumulation type, read through L1. Shared memory holds the rows of
// each warp's batch, laid out [axis][thread].
template <typename T>
class CachedTables {
  using A = Acc<T>;
  static constexpr int V = kSumWidth<T>, kInFlight = 3;

 public:
  static constexpr bool kAny = true, kStaged = false, kComplete = false, kAnyWidth = true;
  using Rows = const int*;

  POINTATTN_HOST_DEVICE static int shared_bytes(const Problem<T>& problem, int threads) {
    return problem.axes * threads * sizeof(int);
  }

  __device__ CachedTables(const Problem<T>& problem, const Place& place)
      : problem_(problem), head_offset_(place.offset - place.column) {
    for (int axis = 0; axis < problem.axes; ++axis) own_rows()[axis * blockDim.x] = 0;
  }

  __device__ void sync() const { __syncwarp(); }

  __device__ __forceinline__ bool note_rows(int64_t edge) {
    return for_table_rows(problem_.rel, problem_.axes, edge,
                          [&](int axis, int row) { own_rows()[axis * blockDim.x] = row; });
  }

  __device__ __forceinline__ Rows of_step(const Place& place, int step) const {
    return own_rows() - place.member + step;
  }

  template <typename F>
  __device__ __forceinline__ void for_rows(Rows rows, F f) const {
#pragma unroll kInFlight
    for (int axis = 0; axis < problem_.axes; ++axis) f(rows[axis * blockDim.x]);
  }

  template <typename F>
  __device__ __forceinline__ void look_up(Rows rows, int column, F f) const {
    const uint32_t width = problem_.heads * problem_.channels;
    Channels<T> sums[kVectorTables] = {};
#pragma unroll 1
    for (int first = 0; first < problem_.axes; first += kInFlight) {
      uint64_t offsets[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const int axis = min(first + u, problem_.axes - 1);
        offsets[u] = add_product(head_offset_ + column, rows[axis * blockDim.x], width);
      }
#pragma unroll
      for (int t = 0; t < kVectorTables; ++t) {
        if (!(problem_.given >> t & 1)) continue;
        const A* const table = static_cast<const A*>(problem_.tables[t].data);
        Channels<T> packs[kInFlight];
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) packs[u] = load<V>(table + offsets[u]);
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) {
          if (u == 0 || first + u < problem_.axes) sums[t] = sums[t] + packs[u];
        }
      }
    }
#pragma unroll
    for (int t = 0; t < kVectorTables; ++t) {
      if (problem_.given >> t & 1) f(t, sums[t]);
    }
  }

 private:
  __device__ static int* own_rows() {
    return reinterpret_cast<int*>(dynamic_shared()) + threadIdx.x;
  }

  const Problem<T>& problem_;
  const uint32_t head_offset_;
};

// Calls f<Tables>(problem) with the fastest way that serves this call. Staged tables may take
// `shared_bytes`.
template <typename F>
void dispatch_tables(Attention attention, int64_t shared_bytes, bool all_wanted, F f) {
  dispatch_floating(*attention.q, [&]<typename T>() {
    const Problem<T> given(attention);
    const auto widened = [&] {
      for (int t = 0; t < kVectorTables; ++t) {
        if (auto& table = attention.tables[t]) table = cast(*table, acc_type(*table));
      }
      return Problem<T>(attention);
    };
    if constexpr (!std::is_same_v<T, double>) {
      if (!attention.has_tables(kVectorTables)) {
        if (given.tiles == 1) return f.template operator()<NoTables<T>>(given);
      } else {
        const auto staged = [&]<typename S>(const Problem<T>& problem) {
          if (problem.axes == 3 && problem.channels == 16 && problem.given % 8 == 7 && all_wanted) {
            return f.template operator()<StagedTables<T, S, true>>(problem);
          }
          f.template operator()<StagedTables<T, S, false>>(problem);
        };
        const bool narrow = std::none_of(given.tables, given.tables + kVectorTables,
                                         [](Scalars<T> table) { return table.widened; });
        if (narrow && StagedTables<T, T, false>::fits(given, shared_bytes)) {
          return staged.template operator()<T>(given);
        }
        if (StagedTables<T, float, false>::fits(given, shared_bytes)) {
          return staged.template operator()<float>(widened());
        }
      }
    }
    f.template operator()<CachedTables<T>>(widened());
  });
}

// One thread's channels of an edge's two ends. q includes the scale; the forward pass has no grad.
template <typename T>
struct Ends {
  Channels<T> q, grad, k, v;
};

template <typename T>
struct EdgeTerms {
  Channels<T> key, query, value;  // k + Tq, q + Tk and v + Tv
  Acc<T> logit = 0;               // this thread's share of q . key + k . Tk
  Acc<T> weight_grad = 0;         // this thread's share of grad . value

  __device__ __forceinline__ explicit EdgeTerms(const Ends<T>& ends)
      : key(ends.k), query(ends.q), value(ends.v) {}

  // Every kernel adds in this order, so that the backward pass finds the forward's very logits.
  template <typename Tables>
  __device__ __forceinline__ void add(const Ends<T>& ends, const Tables& tables,
                                      typename Tables::Rows rows, int column) {
    tables.look_up(rows, column, [&](int table, const Channels<T>& sum) {
      if (table == kTableQ) key = key + sum;
      if (table == kTableV) value = value + sum;
      if (table == kTableK) {
        query = query + sum;
        logit = add_dot(logit, ends.k, sum);
      }
    });
    logit = add_dot(logit, ends.q, key);
    weight_grad = add_dot(weight_grad, ends.grad, value);
  }
};

// The terms of the edge from query i to key j, for a thread's own channels. Where a head has
// several tiles, its shares of the two products cover them all.
template <typename T, typename Tables>
__device__ __forceinline__ EdgeTerms<T> edge_terms(const Problem<T>& problem, const Place& place,
                                                   const Tables& tables, typename Tables::Rows rows,
                                                   int i, int j, const Ends<T>& ends,
                                                   Rows<T> grad = {}) {
  constexpr int V = kSumWidth<T>;
  EdgeTerms<T> terms(ends);
  terms.add(ends, tables, rows, place.column);
  if (!place.active) terms.logit = terms.weight_grad = 0;
  if (Tables::kAnyWidth && problem.tiles > 1) {
    i = max(i, 0), j = max(j, 0);
    terms.logit = terms.weight_grad = 0;
#pragma unroll 1
    for (int column = place.member * V; column < problem.channels; column += kWarp * V) {
      const auto read = [&](const T* row) {
        return widen(load<V>(row + place.offset - place.column + column));
      };
      const Ends<T> far = {read(problem.q[i]) * problem.scale,
                           grad.data ? read(grad[i]) : Channels<T>{}, read(problem.k[j]),
                           read(problem.v[j])};
      EdgeTerms<T> tile(far);
      tile.add(far, tables, rows, column);
      terms.logit += tile.logit;
      terms.weight_grad += tile.weight_grad;
    }
  }
  return terms;
}

}  // namespace pointattn
