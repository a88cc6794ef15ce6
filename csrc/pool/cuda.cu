// group, pool and interpolate: gathers into rows that each have one owner.
// Block:  consecutive output rows along y, and their packs of columns along x.
// Thread: one pack of one row; it has kInFlight gathers under way at a time.
// Writes: no atomics, so results repeat bit for bit. A first kernel reduces each aligned piece of
//         kPoolPiece edges that lies within one row, so that a long row is shared by many threads.
// The gradient of group is a scatter_sum.
#include "common/cuda/scatter.cuh"
#include "pool/kernels.h"

namespace pointattn {
namespace {

constexpr int kInFlight = 4;

// The rows of x that an index lists.
template <typename T, int V>
struct Listed {
  Rows<T> x;
  IndexView index;
  int width;

  // Checks kInFlight keys from `first` on. Those beyond `count` are -1.
  __device__ __forceinline__ Pack<int, kInFlight> keys_from(int64_t first, int count) const {
    Pack<int, kInFlight> keys;
    bool valid = true;
    index.visit([&](const auto* values) {
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const auto value = values[first + min(u, count - 1)];
        valid &= index.allows(value);
        keys[u] = u < count && valid ? static_cast<int>(value) : -1;
      }
    });
    assert_valid_index(valid);
    return keys;
  }

  // Calls f(e, key, pack) for each edge in order. The key -1 comes with zeros.
  template <typename F>
  __device__ __forceinline__ void gather(int64_t begin, int64_t end, int column, F f) const {
    const Column<T, V> rows(x, column);
    for (int64_t first = begin; first < end; first += kInFlight) {
      const int count = static_cast<int>(min(end - first, int64_t{kInFlight}));
      const Pack<int, kInFlight> keys = keys_from(first, count);
      Pack<T, V> packs[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) packs[u] = rows.or_zeros(width > 0 ? keys[u] : -1);
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        if (u < count) f(first + u, keys[u], packs[u]);
      }
    }
  }

  // Calls f(row, column) for this thread's share of `rows`. Rows without columns still get a call,
  // for what is written per row.
  template <typename F>
  __device__ __forceinline__ void for_own_packs(int64_t rows, F f) const {
    const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    if (row >= rows) return;
    for (int column = threadIdx.x * V; column < max(width, 1); column += blockDim.x * V) {
      f(row, column);
    }
  }

  __host__ __device__ int packs() const { return width > 0 ? width / V : 1; }
};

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

// The first of equal maxima wins, and NaN wins over all numbers.
template <typename A, int V>
struct Maximum {
  Pack<A, V> value = {};
  int source[V];

  __device__ __forceinline__ Maximum() {
#pragma unroll
    for (int i = 0; i < V; ++i) source[i] = -1;
  }

  __device__ __forceinline__ void offer(int i, int key, A other) {
    if (key >= 0 && (source[i] < 0 || (value[i] == value[i] && !(other <= value[i])))) {
      value[i] = other;
      source[i] = key;
    }
  }

  __device__ __forceinline__ void add(int key, const Pack<A, V>& pack) {
#pragma unroll
    for (int i = 0; i < V; ++i) offer(i, key, pack[i]);
  }

  __device__ __forceinline__ void merge(const Maximum& later) {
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

// Calls f(rows, run), where run(kernel, count, arguments...) launches a kernel over `count` rows.
// A copy moves more elements at a time than a sum does.
template <bool kCopy, typename F>
void dispatch_listed(const Tensor& x, const IndexView& index, F f) {
  const Launcher launch(x);
  const int width = static_cast<int>(row_size(x));
  dispatch_floating(x, [&]<typename T>() {
    const auto with_width = [&]<int V>() {
      const Listed<T, V> rows{rows_of<T>(x), index, width};
      const int across = std::min(rows.packs(), kThreads);
      const dim3 threads(across, kThreads / across);
      f(rows, [&](auto kernel, int64_t count, auto... arguments) {
        launch(kernel, ceil_div(count, threads.y), threads, 0, rows, arguments...);
      });
    };
    dispatch_width<kCopy ? kLoadWidth<T> : kSumWidth<T>>(with_width, width, rows_of<T>(x));
  });
}

}  // namespace

template <>
void PoolKernels<Target::cuda>::group(const Tensor& x, const IndexView& index, const Tensor& out) {
  dispatch_listed<true>(x, index, [&]<typename T, int V>(const Listed<T, V>&, auto run) {
    run(group_kernel<T, V>, ceil_div(index.size, kInFlight), output_data<T>(out));
  });
}

template <>
void PoolKernels<Target::cuda>::group_backward(const Tensor& grad, const IndexView& index,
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
void PoolKernels<Target::cuda>::pool(const Tensor& x, const IndexView& ptr, const IndexView& index,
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
      reduce.template operator()<Maximum<Acc<T>, V>>();
    } else {
      reduce.template operator()<Sum<Acc<T>, V>>();
    }
  });
}

template <>
void PoolKernels<Target::cuda>::interpolate(const Tensor& x, const IndexView& index,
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

}  // namespace pointattn
