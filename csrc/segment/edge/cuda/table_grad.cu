// Table gradients: out[a, rel[e, a]] += weight[e] * x[index[e]].
// Millions of edges fall into a few hundred rows, so atomics would queue. Instead:
// Team:   a private copy of the table and every teams-th batch of edges, across block borders.
// Thread: one pack of columns of one axis, for all L rows.
// Shared: those sums, laid out [row][thread], which is free of bank conflicts whatever the rows.
//         No thread touches another's, so there is no barrier.
// Writes: each team stores its copy, and a second kernel adds the copies in a fixed order.
// Shared memory leaves room for few warps. To hide latency a thread loads a large batch at once,
// from indices that a first kernel has checked, narrowed and padded, and prefetches a later one.
#include "primitives/cuda/pack.cuh"
#include "segment/edge/kernels.h"

namespace pointattn::segment::edge {
namespace {

constexpr int kTableBatch = 16;
constexpr int kTableThreads = 256;
constexpr int kMaxTeamEdges = 8192;  // keeps float32 sums accurate
constexpr int kMinTeamEdges = 128;   // pays for clearing and storing a copy

// points is (padded,) and bins is (A, padded). An absent edge gets point 0 and bin L, a spare row
// that nobody reads, so that the sums need no branch.
__global__ void narrow_indices_kernel(IndexView index, IndexView rel, int axes, int64_t padded,
                                      int* points, uint8_t* bins) {
  const int64_t e = global_thread();
  if (e >= padded) return;
  const bool used = e < index.size;
  const int64_t point = used ? index[e] : -1;
  bool valid = index.allows(point);
#pragma unroll 3
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t bin = used ? rel[e * axes + axis] : 0;
    valid &= !used || rel.allows(bin);
    bins[axis * padded + e] = static_cast<uint8_t>(point < 0 ? rel.limit : bin);
  }
  points[e] = max(static_cast<int>(point), 0);
  assert_valid_index(valid);
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

struct TableLayout {
  int axes, rows, width, channels;
  int64_t teams, edges, padded;
};

// The bound of one block per multiprocessor lets the compiler spend registers on early loads.
template <typename T, int V>
__global__ void __launch_bounds__(kTableThreads, 1)
    table_grad_kernel(TableLayout layout, Rows<T> weight, Rows<T> x, const int* points,
                      const uint8_t* bins, Acc<T>* copies) {
  constexpr int B = kTableBatch;
  using Sum = Pack<Acc<T>, V>;
  extern __shared__ uint4 private_tables[];
  Sum* const sums = reinterpret_cast<Sum*>(private_tables) + threadIdx.x;
  const int packs = layout.width / V;
  const int64_t team = global_thread() / packs / layout.axes;
  const int axis = global_thread() / packs % layout.axes, column = global_thread() % packs * V;
  if (team >= layout.teams) return;
  for (int row = 0; row <= layout.rows; ++row) sums[row * blockDim.x] = {};

  const int64_t step = layout.teams * B, last = (layout.edges - 1) / B * B;
  const int head = column / layout.channels;
  const Column<T, V> features(x, column);
  bins += axis * layout.padded;
  Pack<int, 4> ids[B / 4];
  const auto load_ids = [&](int64_t e) {
#pragma unroll
    for (int i = 0; i < B / 4; ++i) ids[i] = load<4>(points + e + 4 * i);
  };
  load_ids(min(team * B, last));
  for (int64_t e = team * B; e <= last; e += step) {
    const Column<T, 1> weights(weight, head, e);
    const int last_used = static_cast<int>(min(layout.edges - 1 - e, int64_t{B}));
    Pack<T, V> values[B];
    Pack<T, 1> factors[B];
    Pack<uint32_t, 2> rows[B / 8];  // a byte each
#pragma unroll
    for (int u = 0; u < B; ++u) {
      if (u % 8 == 0) rows[u / 8] = load<2>(reinterpret_cast<const uint32_t*>(bins + e + u));
      values[u] = features[ids[u / 4][u % 4]];
      factors[u] = weights[min(u, last_used)];
    }
    load_ids(min(e + step, last));
    const int64_t ahead = min(e + 2 * step, last);
    prefetch(points + ahead);
    prefetch(bins + ahead);
    prefetch(weight[min(ahead + threadIdx.x % B, layout.edges - 1)]);
#pragma unroll
    for (int u = 0; u < B; ++u) {
      Sum& sum = sums[__byte_perm(rows[u / 8][u / 4 % 2], 0, 0x4440 + u % 4) * blockDim.x];
      sum = Sum(sum) + widen(values[u]) * widen(factors[u])[0];
    }
  }

  Acc<T>* const copy = copies + (team * layout.axes + axis) * layout.rows * layout.width + column;
  for (int64_t row = 0; row < layout.rows; ++row) {
    *reinterpret_cast<Sum*>(copy + row * layout.width) = sums[row * blockDim.x];
  }
}

// A block is kWarp x kWarp: threadIdx.x is the element, and threadIdx.y shares out the copies.
template <typename A>
__global__ void add_copies_kernel(const A* copies, int64_t count, int64_t size, A* out) {
  __shared__ A partial[kWarp][kWarp];
  const int64_t i = int64_t{blockIdx.x} * kWarp + threadIdx.x;
  A sum = 0;
#pragma unroll 8
  for (int64_t copy = threadIdx.y; copy < (i < size ? count : 0); copy += kWarp) {
    sum += copies[copy * size + i];
  }
  partial[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || i >= size) return;
  for (int y = 1; y < kWarp; ++y) sum += partial[y][threadIdx.x];
  out[i] = sum;
}

}  // namespace

template <>
void Kernels<Target::cuda>::table_grad(const Tensor& weight, const Tensor& x,
                                       const IndexView& index, const IndexView& rel,
                                       const Tensor& out) {
  const Launcher launch(x);
  const int axes = static_cast<int>(out.size(0)), rows = static_cast<int>(out.size(1));
  const int width = static_cast<int>(row_size(x)), channels = static_cast<int>(x.size(2));
  const int64_t padded = ceil_div(index.size, kTableBatch) * kTableBatch;
  const Tensor points = empty(x, {padded}, ScalarType::Int);
  const Tensor bins = empty(x, {axes, padded}, ScalarType::Byte);
  launch(narrow_indices_kernel, ceil_div(padded, kThreads), kThreads, 0, index, rel, axes, padded,
         output_data<int>(points), output_data<uint8_t>(bins));
  if (out.numel() == 0 || x.size(0) == 0) return launch.zero(out);

  const int shared = launch.most_shared_bytes();
  const int processors = launch.attribute(cudaDevAttrMultiProcessorCount);
  dispatch_floating(x, [&]<typename T>() {
    using A = Acc<T>;
    const auto run = [&]<int V>() {
      const int thread_bytes = (rows + 1) * V * sizeof(A);
      const int per_bank_row = 128 / (V * sizeof(A));
      const int threads =
          std::min(kTableThreads, shared / thread_bytes / per_bank_row * per_bank_row);
      const int64_t team_size = int64_t{axes} * (width / V);
      // Whole waves of one block per multiprocessor, unless there are too few edges for one.
      const int64_t wave = std::max<int64_t>(1, int64_t{processors} * threads / team_size);
      const int64_t teams =
          std::min(ceil_div(padded, wave * kMaxTeamEdges) * wave, ceil_div(padded, kMinTeamEdges));
      const Tensor copies = empty(out, {teams, out.numel()});
      launch(table_grad_kernel<T, V>, ceil_div(teams * team_size, threads), threads,
             threads * thread_bytes,
             TableLayout{axes, rows, width, channels, teams, index.size, padded},
             rows_of<T>(weight), rows_of<T>(x), input_data<int>(points), input_data<uint8_t>(bins),
             output_data<A>(copies));
      launch(add_copies_kernel<A>, ceil_div(out.numel(), kWarp), dim3(kWarp, kWarp), 0,
             input_data<A>(copies), teams, out.numel(), output_data<A>(out));
    };
    if ((rows + 1) * sizeof(Pack<A, kSumWidth<T>>) * kWarp > shared)
      return run.template operator()<1>();
    dispatch_width<kSumWidth<T>>(run, channels, rows_of<T>(x));
  });
}

}  // namespace pointattn::segment::edge
