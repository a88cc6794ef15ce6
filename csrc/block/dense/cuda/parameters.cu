// The kernels on parameters and their gradients. One launch serves several tensors.
#include "block/dense/cuda/operand.cuh"
#include "core/scalars.h"

namespace pointattn::block::dense {
namespace {

constexpr int kMostTotals = 6, kAdders = 256;
constexpr int kBatch = 8;  // parts that a thread loads at once

template <typename T>
struct Totals {
  struct One {
    Rows<Acc<T>> parts;
    int count, pack, span, first_block;
    int64_t size;
    Scalars<T> target;
  } of[kMostTotals];
  int count = 0;
};

// A block takes `span` packs of one total, and each `span` threads take every so many parts.
template <typename T, int kPack>
__device__ __forceinline__ void add_up_packs(const typename Totals<T>::One& total, void* memory) {
  using Sums = Pack<Acc<T>, kPack>;
  const auto sums = static_cast<Sums*>(memory);
  const int span = total.span, step = kAdders / span;
  const int64_t i = (int64_t{blockIdx.x - total.first_block} * span + threadIdx.x % span) * kPack;
  Sums sum = {};
  const int count = i < total.size ? total.count : 0;
  for (int first = threadIdx.x / span; first < count; first += kBatch * step) {
    Sums parts[kBatch] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (first + b * step < count) parts[b] = load<kPack>(total.parts[first + b * step] + i);
    }
#pragma unroll
    for (const Sums& part : parts) sum = sum + part;
  }
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= span || i >= total.size) return;
  for (int other = threadIdx.x + span; other < kAdders; other += span) sum = sum + sums[other];
  if (kPack > 1 && (sizeof(T) > 2 || total.target.widened)) {
    static_cast<Sums*>(total.target.data)[i / kPack] = sum;
  } else {
#pragma unroll
    for (int c = 0; c < kPack; ++c) total.target.set(i + c, sum[c]);
  }
}

template <typename T>
__global__ void add_up_kernel(const __grid_constant__ Totals<T> totals) {
  __shared__ uint4 memory[kAdders];
  int which = totals.count - 1;
  while (totals.of[which].first_block > blockIdx.x) --which;
  const auto& total = totals.of[which];
  total.pack > 1 ? add_up_packs<T, kSumWidth<T>>(total, memory) : add_up_packs<T, 1>(total, memory);
}

// One block, so that the counter is read before it moves.
template <typename T>
__global__ void track_kernel(const Acc<T>* moments, int64_t width, double momentum, T* mean,
                             T* variance, int64_t* batches) {
  if (!(moments[kCount * width] > 1)) return;
  const int64_t before = batches ? *batches : 0;
  for (int64_t c = threadIdx.x; c < width; c += kThreads) {
    track_channel(moments + c, width, momentum, before, mean[c], variance[c]);
  }
  __syncthreads();
  if (batches && threadIdx.x == 0) *batches = before + 1;
}

}  // namespace

template <>
void Kernels<Target::cuda>::add_up(ScalarType dtype, const std::vector<Total>& given) {
  dispatch_type(dtype, [&]<typename T>() {
    Totals<T> totals;
    int blocks = 0;
    for (const auto& [parts, first, target] : given) {
      const Rows<Acc<T>> rows{input_data<Acc<T>>(parts) + first, parts.stride(0)};
      const int64_t size = target.numel();
      const int count = parts.size(0), span = kAdders / lanes_for(ceil_div(count, kBatch));
      const bool has_packs = size % kSumWidth<T> == 0 && is_aligned<kSumWidth<T>>(rows) &&
                             reinterpret_cast<uintptr_t>(target.const_data_ptr()) % 16 == 0;
      const int pack = has_packs ? kSumWidth<T> : 1;
      totals.of[totals.count++] = {rows, count, pack, span, blocks, size, Scalars<T>(target)};
      blocks += ceil_div(size, span * pack);
    }
    const Launcher launch(given[0].target);
    launch(add_up_kernel<T>, blocks, kAdders, 0, totals);
  });
}

template <>
void Kernels<Target::cuda>::track(const Tensor& moments, const Tensor& mean, const Tensor& variance,
                                  const Optional& batches, std::optional<double> momentum) {
  dispatch_floating(mean, [&]<typename T>() {
    const Launcher launch(mean);
    launch(track_kernel<T>, 1, kThreads, 0, input_data<Acc<T>>(moments), mean.numel(),
           momentum.value_or(-1), output_data<T>(mean), output_data<T>(variance),
           batches ? output_data<int64_t>(*batches) : nullptr);
  });
}

}  // namespace pointattn::block::dense
