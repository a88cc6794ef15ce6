// group, pool and interpolate, in the layout of listed.cuh.
// Writes: no atomics, so results repeat bit for bit. A first kernel reduces each aligned piece of
//         kPoolPiece edges that lies within one row, so that a long row is shared by many threads.
// The gradient of group is a scatter_sum.
#include "primitives/cuda/listed.cuh"
#include "primitives/cuda/scatter.cuh"
#include "segment/pool/kernels.h"

namespace pointattn::segment::pool {
namespace {

template <typename A, int V>
struct Sum {
  Pack<A, V> value = {};
  int64_t count = 0;

  __device__ __forceinline__ void add(int key, const Pack<A, V>& pack) { merge({pack, key >= 0}); }

  __device__ __forceinline__ void merge(const Sum& later) {
    value = value + later.value;
    count += later.count;
  }
};

// The first of equal extremes wins, and NaN wins over all numbers.
template <typename A, int V, bool kIsMin>
struct Extreme {
  Pack<A, V> value = {};
  int source[V];

  __device__ __forceinline__ Extreme() {
#pragma unroll
    for (int i = 0; i < V; ++i) source[i] = -1;
  }

  __device__ __forceinline__ void offer(int i, int key, A other) {
    const bool loses = kIsMin ? other >= value[i] : other <= value[i];
    if (key >= 0 && (source[i] < 0 || (value[i] == value[i] && !loses))) {
      value[i] = other;
      source[i] = key;
    }
  }

  __device__ __forceinline__ void add(int key, const Pack<A, V>& pack) {
#pragma unroll
    for (int i = 0; i < V; ++i) offer(i, key, pack[i]);
  }

  __device__ __forceinline__ void merge(const Extreme& later) {
#pragma unroll
    for (int i = 0; i < V; ++i) offer(i, later.source[i], later.value[i]);
  }
};

template <typename State, typename T, int V>
__device__ __forceinline__ void add_edges(State& state, const Listed<T, V>& rows, int64_t begin,
                                          int64_t end, int column) {
  rows.gather(begin, end, column,
              [&](int64_t, int key, const Pack<T, V>& pack) { state.add(key, widen(pack)); });
}

template <typename T, int V>
__global__ void group_kernel(Listed<T, V> rows, T* out) {
  rows.for_own_packs(ceil_div(rows.index.size, kInFlight), [&](int64_t run, int column) {
    const int64_t end = min((run + 1) * kInFlight, rows.index.size);
    rows.gather(run * kInFlight, end, column, [&](int64_t e, int, const Pack<T, V>& pack) {
      if (column < rows.width) store(out + e * rows.width + column, pack);
    });
  });
}

template <typename State, typename T, int V>
__global__ void pool_pieces_kernel(Listed<T, V> rows, IndexView ptr, State* pieces) {
  rows.for_own_packs(rows.index.size / kPoolPiece, [&](int64_t piece, int column) {
    const int64_t begin = piece * kPoolPiece, end = begin + kPoolPiece;
    if (ptr[first_at_least(ptr, 0, ptr.size - 1, begin + 1)] < end) return;
    State state;
    add_edges(state, rows, begin, end, column);
    pieces[piece * rows.packs() + column / V] = state;
  });
}

template <typename State, typename T, int V>
__global__ void pool_kernel(Listed<T, V> rows, IndexView ptr, const State* pieces, bool mean,
                            T* out, void* trace) {
  rows.for_own_packs(ptr.size - 1, [&](int64_t row, int column) {
    const bool valid = is_boundary(ptr, row) && is_boundary(ptr, row + 1);
    assert_valid_index(valid);
    if (!valid) return;
    const int64_t begin = ptr[row], end = ptr[row + 1];
    const int64_t first_piece = ceil_div(begin, kPoolPiece), last_piece = end / kPoolPiece;
    const bool has_pieces = first_piece < last_piece;
    State state;
    add_edges(state, rows, begin, has_pieces ? first_piece * kPoolPiece : end, column);
    if (has_pieces) {
      for (int64_t p = first_piece; p < last_piece; ++p) {
        state.merge(pieces[p * rows.packs() + column / V]);
      }
      State tail;
      add_edges(tail, rows, last_piece * kPoolPiece, end, column);
      state.merge(tail);
    }

    const int64_t offset = row * rows.width + column;
    if constexpr (std::is_same_v<State, Sum<Acc<T>, V>>) {
      if (column == 0) static_cast<int64_t*>(trace)[row] = state.count;
      if (mean && state.count > 0) state.value = state.value * (Acc<T>{1} / state.count);
    } else if (column < rows.width) {
      Pack<int, V> sources;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        sources[i] = state.source[i] < 0 ? static_cast<int>(rows.index.limit) : state.source[i];
      }
      store(static_cast<int*>(trace) + offset, sources);
    }
    if (column < rows.width) store(out + offset, state.value);
  });
}

// A thread per row.
template <typename A>
__global__ void weigh_kernel(IndexView index, int64_t num_rows, int64_t k, const A* distance,
                             A* weight) {
  const int64_t row = global_thread(), begin = row * k, end = begin + k;
  if (row >= num_rows) return;
  A total = 0;
  for (int64_t e = begin; e < end; ++e) total += closeness(index[e], distance[e]);
  const A scale = total == 0 ? 1 : 1 / total;
  for (int64_t e = begin; e < end; ++e) weight[e] = closeness(index[e], distance[e]) * scale;
}

template <typename T, int V>
__global__ void interpolate_kernel(Listed<T, V> rows, int64_t num_rows, int64_t k,
                                   const Acc<T>* weight, T* out) {
  rows.for_own_packs(num_rows, [&](int64_t row, int column) {
    Pack<Acc<T>, V> sum = {};
    rows.gather(row * k, row * k + k, column, [&](int64_t e, int, const Pack<T, V>& pack) {
      sum = sum + widen(pack) * __ldg(weight + e);
    });
    if (column < rows.width) store(out + row * rows.width + column, sum);
  });
}

}  // namespace

template <>
void Kernels<Target::cuda>::group(const Tensor& x, const IndexView& index, const Tensor& out) {
  dispatch_listed<true>(x, index, [&]<typename T, int V>(const Listed<T, V>&, auto run) {
    run(group_kernel<T, V>, ceil_div(index.size, kInFlight), output_data<T>(out));
  });
}

template <>
void Kernels<Target::cuda>::group_backward(const Tensor& grad, const IndexView& index,
                                           const Tensor& out) {
  dispatch_floating(grad, [&]<typename T>() {
    const Rows<T> rows = rows_of<T>(grad);
    const auto run = [&]<int V>() {
      scatter_sum<Acc<T>, V>(index, RowTerm<T, V>{{}, rows}, out, deterministic_algorithms());
    };
    dispatch_width<kSumWidth<T>>(run, row_size(grad), rows);
  });
}

template <>
void Kernels<Target::cuda>::pool(const Tensor& x, const IndexView& ptr, const IndexView& index,
                                 Reduction reduction, const Tensor& out, const Tensor& trace) {
  dispatch_listed<false>(x, index, [&]<typename T, int V>(const Listed<T, V>& rows, auto run) {
    const auto reduce = [&]<typename State>() {
      const int64_t num_pieces = index.size / kPoolPiece, bytes = rows.packs() * sizeof(State);
      const Tensor scratch = empty(x, {num_pieces, bytes}, ScalarType::Byte);
      State* const pieces = output_data<State>(scratch);
      run(pool_pieces_kernel<State, T, V>, num_pieces, ptr, pieces);
      run(pool_kernel<State, T, V>, ptr.size - 1, ptr, pieces, reduction == Reduction::mean,
          output_data<T>(out), trace.mutable_data_ptr());
    };
    if (reduction == Reduction::max) {
      reduce.template operator()<Extreme<Acc<T>, V, false>>();
    } else if (reduction == Reduction::min) {
      reduce.template operator()<Extreme<Acc<T>, V, true>>();
    } else {
      reduce.template operator()<Sum<Acc<T>, V>>();
    }
  });
}

template <>
void Kernels<Target::cuda>::interpolate(const Tensor& x, const IndexView& index,
                                        const Tensor& distance, const Tensor& out,
                                        const Tensor& weight) {
  dispatch_listed<false>(x, index, [&]<typename T, int V>(const Listed<T, V>&, auto run) {
    const int64_t num_rows = distance.size(0), k = distance.size(1);
    Acc<T>* const weights = output_data<Acc<T>>(weight);
    Launcher{x}(weigh_kernel<Acc<T>>, ceil_div(num_rows, kThreads), kThreads, 0, index, num_rows, k,
                input_data<Acc<T>>(distance), weights);
    run(interpolate_kernel<T, V>, num_rows, num_rows, k, weights, output_data<T>(out));
  });
}

}  // namespace pointattn::segment::pool
