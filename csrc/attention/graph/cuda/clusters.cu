// A counting sort of the rows. It trusts no value, and leaves the assertions to later kernels.
#include "attention/graph/cuda/clusters.cuh"
#include "primitives/cuda/pack.cuh"
#include "primitives/cuda/sort.cuh"

namespace pointattn::attention::graph {
namespace {

constexpr int kLanesPerRow = 4, kMostPerLane = 8;

// Group: one row, whose first edges it reads. It notes the row's bucket, and its rank in there.
__global__ void count_rows_kernel(IndexView ptr, IndexView keys, int shift, int* counts,
                                  int2* places) {
  const int64_t row = global_thread() / kLanesPerRow;
  const bool used = row < ptr.size - 1;
  uint32_t lowest = static_cast<uint32_t>(keys.limit);
  if (used) {
    const int64_t first = std::clamp<int64_t>(ptr[row], 0, keys.size) + threadIdx.x % kLanesPerRow;
    const int64_t end = min(ptr[row + 1], keys.size);
    keys.visit([&](auto* values) {
#pragma unroll
      for (int u = 0; u < kMostPerLane; ++u) {
        const int64_t edge = first + u * kLanesPerRow;
        if (edge < end) lowest = min(lowest, static_cast<uint32_t>(values[edge]));
      }
    });
  }
  lowest = reduce_lanes(lowest, 1, kLanesPerRow, [](uint32_t a, uint32_t b) { return min(a, b); });

  // One atomic for the rows of a warp that share a bucket, since a hub may put them all in one.
  const bool leads = used && threadIdx.x % kLanesPerRow == 0;
  const int bucket = leads ? static_cast<int>(lowest >> shift) : -1, lane = threadIdx.x % kWarp;
  const unsigned peers = __match_any_sync(kAllLanes, bucket);
  const int before = __popc(peers & ((1u << lane) - 1));
  const int base = leads && before == 0 ? atomicAdd(counts + bucket, __popc(peers)) : 0;
  const int rank = __shfl_sync(kAllLanes, base, __ffs(peers) - 1) + before;
  if (leads) places[row] = {bucket, rank};
}

__global__ void place_rows_kernel(const int2* places, const int* starts, int64_t rows, int* order) {
  const int64_t row = global_thread();
  if (row < rows) order[starts[places[row].x] + places[row].y] = static_cast<int>(row);
}

}  // namespace

Tensor cluster_rows(const Launcher& launch, const GraphParams& params) {
  const IndexView &ptr = params.ptr.view, &keys = params.index.view;
  const int64_t rows = ptr.size - 1;
  int shift = 0;
  while (keys.limit >> shift > 2 * rows) ++shift;
  const int64_t buckets = (keys.limit >> shift) + 1;
  const Tensor counts = empty(*params.queries.q, {buckets}, ScalarType::Int);
  const Tensor places = empty(counts, {rows, 2}), order = empty(counts, {rows});
  int* const starts = output_data<int>(counts);
  launch.zero(counts);
  launch(count_rows_kernel, ceil_div(rows * kLanesPerRow, kThreads), kThreads, 0, ptr, keys, shift,
         starts, output_data<int2>(places));
  exclusive_sum(launch, counts);
  launch(place_rows_kernel, ceil_div(rows, kThreads), kThreads, 0, input_data<int2>(places), starts,
         rows, output_data<int>(order));
  return order;
}

}  // namespace pointattn::attention::graph
