#include "attention/graph/cuda/hubs.cuh"

namespace pointattn::attention::graph {
namespace {

constexpr int64_t kMinEdges = 1 << 13;  // with fewer, even one key for all of them does no harm
constexpr int kSamples = 1024, kMinHits = 6;
constexpr int64_t kEdgesPerCopy = 1 << 15, kMinCopies = 16, kMaxCopies = 256;

// Block: one slot. It takes the most frequent of its sampled keys, and clears its replicas.
template <typename A>
__global__ void __launch_bounds__(kSamples)
    find_hubs_kernel(IndexView index, int* hubs, A* replicas, int64_t size) {
  __shared__ int keys[kSamples], count;
  __shared__ unsigned long long best;  // hits, then the key
  // Multiples of the golden ratio spread evenly, and fall into step with no row length.
  const uint64_t fraction = (threadIdx.x + 1) * 0x9e3779b97f4a7c15ull;
  const int64_t key = index[__umul64hi(fraction, index.size)];
  if (threadIdx.x == 0) count = 0, best = 0;
  __syncthreads();
  const bool mine = key >= 0 && index.allows(key) && hub_slot(key) == blockIdx.x;
  if (mine) keys[atomicAdd(&count, 1)] = static_cast<int>(key);
  __syncthreads();
  if (threadIdx.x < count) {
    const int candidate = keys[threadIdx.x];
    unsigned long long hits = 0;
    for (int i = 0; i < count; ++i) hits += keys[i] == candidate;
    if (hits >= kMinHits) atomicMax(&best, hits << 32 | candidate);
  }
  __syncthreads();
  if (threadIdx.x == 0) hubs[blockIdx.x] = best ? static_cast<int>(best) : -1;
  if (!best) return;
  for (int64_t i = threadIdx.x; i < size; i += kSamples) replicas[blockIdx.x * size + i] = 0;
}

// Block: one slot of one of the two gradients. Thread: some columns (x) of some copies (y).
template <typename A>
__global__ void add_replicas_kernel(KeySumsView<A> view) {
  const int key = view.hubs[blockIdx.x / 2], which = blockIdx.x % 2;
  A* const sums = which ? view.sums[1] : view.sums[0];
  if (key < 0 || !sums) return;
  const int64_t width = view.width;
  const A* const replicas = view.replicas + (blockIdx.x / 2 * view.copies * 2 + which) * width;
  for (int64_t column = threadIdx.x; column < width; column += blockDim.x) {
    A sum = 0;
#pragma unroll 4
    for (int copy = threadIdx.y; copy < view.copies; copy += blockDim.y) {
      sum += replicas[2 * copy * width + column];
    }
    atomicAdd(sums + key * width + column, sum);
  }
}

}  // namespace

KeySums::KeySums(const Launcher& launch, const IndexView& index, const std::optional<Tensor>& dk,
                 const std::optional<Tensor>& dv)
    : dk_(dk), dv_(dv) {
  if (!dk && !dv) return;
  for (const auto& grad : {dk, dv}) {
    if (grad) launch.zero(*grad);
  }
  const Tensor& like = dk ? *dk : *dv;
  width_ = static_cast<uint32_t>(row_size(like));
  if (index.size < kMinEdges) return;
  copies_ = std::bit_ceil<uint32_t>(std::clamp(index.size / kEdgesPerCopy, kMinCopies, kMaxCopies));
  hubs_ = empty(like, {kHubSlots}, ScalarType::Int);
  replicas_ = empty(like, {kHubSlots, copies_, 2, width_});
  dispatch_floating(like, [&]<typename T>() {
    launch(find_hubs_kernel<Acc<T>>, kHubSlots, kSamples, 0, index, output_data<int>(*hubs_),
           output_data<Acc<T>>(*replicas_), row_size(*replicas_));
  });
}

void KeySums::finish(const Launcher& launch) const {
  if (!hubs_) return;
  dispatch_floating(*replicas_, [&]<typename T>() {
    launch(add_replicas_kernel<Acc<T>>, 2 * kHubSlots, dim3(2 * kWarp, kMinCopies), 0,
           view<Acc<T>>());
  });
}

}  // namespace pointattn::attention::graph
