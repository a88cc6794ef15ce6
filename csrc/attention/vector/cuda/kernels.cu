// The sweeps of sweeps.h on CUDA.
// Warp:   one task. The warps of a block have the same weights, which they read through L1.
// Thread: four channels of two points in each square.
// Writes: dk is added by atomics. In deterministic mode its terms are sorted, a slab at a time.
#include "attention/vector/cuda/squares.cuh"
#include "primitives/cuda/device.cuh"
#include "primitives/cuda/scatter.cuh"
// The squares come first.
#include "attention/vector/generic.h"

namespace pointattn::attention::vector {
namespace {

constexpr int kBlockThreads = kWarpsPerBlock * kWarp;

// The blocks that a processor should hold, which limits their registers.
constexpr int kBlocksByWidth[] = {0, 6, 4, 3};
template <typename Sweep>
constexpr int kBlocks = sizeof(typename Sweep::A) == 8 ? 1 : kBlocksByWidth[Sweep::Channels::kMost];
constexpr int kEncoderBlocksByWidth[][2] = {{2, 2}, {3, 3}, {3, 2}, {2, 2}};  // for 1 unit, or more
template <typename T, Form form, int kWidth, int kUnits>
constexpr int kBlocks<EncoderSweep<T, form, kWidth, kUnits>> =
    kEncoderBlocksByWidth[kWidth][kUnits != 1];

// A bare call has only a row of k for each edge. Saying so spares the tests for everything else.
template <typename Sweep>
constexpr bool kMayBeBare = false;
template <template <typename, Form, int> class Sweep, typename T, int kWidth>
constexpr bool kMayBeBare<Sweep<T, Form::relation, kWidth>> = kWidth == 1 || kWidth == 2;

template <typename Sweep>
constexpr bool kSumsRows = requires(Sweep sweep) { sweep.dq; };

template <typename Sweep>
bool is_bare(const Sweep& sweep) {
  if constexpr (kSumsRows<Sweep>) {
    if (sweep.dq) return false;
  }
  return !sweep.view.index.data && !sweep.view.q && !sweep.view.offsets && !sweep.view.hidden &&
         !sweep.view.skips_missing;
}

template <typename Sweep, bool kIsBare>
__global__ void __launch_bounds__(kBlockThreads, kBlocks<Sweep>)
    relation_kernel(Sweep sweep, int64_t tasks) {
  if constexpr (kIsBare) {
    auto& view = sweep.view;
    view.index.data = nullptr, view.skips_missing = false;
    view.q.width = view.offsets.width = view.hidden = 0;
    if constexpr (kSumsRows<Sweep>) sweep.dq.width = sweep.dk.width = sweep.terms_of_dk.width = 0;
  }
  if (const int64_t task = global_thread() / kWarp; task < tasks) sweep(task);
}

template <typename Sweep>
auto kernel_for(const Sweep& sweep) {
  return is_bare(sweep) ? relation_kernel<Sweep, kMayBeBare<Sweep>> : relation_kernel<Sweep, false>;
}

template <typename A>
void add_tensor(const CudaDevice& device, const Tensor& terms, const Tensor& sums) {
  const A* const source = input_data<A>(terms);
  A* const target = output_data<A>(sums);
  device.for_each(sums.numel(), [=] __device__(int64_t i) { target[i] += source[i]; });
}

// A block takes consecutive elements of one of two matrices. Each gets so many `lanes` of its
// threads, which take the parts in turn.
template <typename A>
struct Adding {
  static constexpr int kBlock = 1024, kMostLanes = 256, kPartsPerLane = 8;

  PartSums<A> x;
  int lanes;
  int64_t blocks;

  explicit Adding(const PartSums<A>& sums)
      : x(sums),
        lanes(std::bit_ceil<uint32_t>(std::min<int64_t>(x.parts / kPartsPerLane, kMostLanes))),
        blocks(ceil_div(x.size, kBlock / lanes)) {}

  __device__ __forceinline__ void add_up(int64_t block, A* shared) const {
    const int width = kBlock / lanes, lane = threadIdx.x / width;
    const int64_t i = block * width + threadIdx.x % width;
    A sum = 0;
    if (i < x.size) {
      const A* const terms = x.terms_of(i);
#pragma unroll 16
      for (int part = lane; part < x.parts; part += lanes) sum += terms[part * x.part_size];
    }
    for (int half = lanes / 2; half > 0; half /= 2) {
      if (lane >= half && lane < 2 * half) shared[threadIdx.x] = sum;
      __syncthreads();
      if (lane < half) sum += shared[threadIdx.x + half * width];
    }
    if (lane == 0 && i < x.size) x.out[i] = sum;
  }
};

template <typename A>
__global__ void __launch_bounds__(Adding<A>::kBlock)
    add_blocks_kernel(Adding<A> first, Adding<A> second) {
  __shared__ A shared[Adding<A>::kBlock];
  if (blockIdx.x < first.blocks) return first.add_up(blockIdx.x, shared);
  second.add_up(blockIdx.x - first.blocks, shared);
}

struct Runner : CudaDevice {
  using CudaDevice::CudaDevice;

  template <typename Sweep>
  void run(const Sweep& sweep, int64_t tasks) const {
    launch(kernel_for(sweep), ceil_div(tasks, kWarpsPerBlock), kBlockThreads, 0, sweep, tasks);
  }

  template <typename Sweep>
  int64_t teams(const Sweep& sweep) const {
    return kWarpsPerBlock * launch.resident_blocks(kernel_for(sweep), kBlockThreads, 0);
  }

  // The terms of a slab are as many as twice the points.
  template <typename T>
  int64_t slab(const View<T>& view) const {
    return deterministic_algorithms()
               ? ceil_div(2 * view.points, kSide * std::max<int64_t>(view.slots, 1))
               : 0;
  }

  void clear(const Tensor& tensor) const { launch.zero(tensor); }

  template <typename A>
  void add_up(const PartSums<A>& first, const PartSums<A>& second) const {
    const Adding<A> a(first), b(second);
    launch(add_blocks_kernel<A>, a.blocks + b.blocks, a.kBlock, 0, a, b);
  }

  template <typename A>
  void add_rows(const IndexView& index, const Tensor& terms, const Tensor& sums) const {
    const Tensor own = empty(sums, sums.sizes());
    scatter_sum<A, 1>(index, RowTerm<A, 1>{{}, rows_of<A>(terms)}, own, /*sort=*/true);
    add_tensor<A>(*this, own, sums);
  }
};

}  // namespace

template <>
void Kernels<Target::cuda>::partials(const Params& params) {
  dispatch_floating(*params.given[kKey], [&]<typename T>() { find_partials<T, Runner>(params); });
}

template void Kernels<Target::cuda>::group_matrix(int64_t, int64_t, const Tensor&);

}  // namespace pointattn::attention::vector
