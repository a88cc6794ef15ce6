// Sums into key rows with atomics, where a few keys may take a large share of all edges.
//
// Atomics on one address queue, and a long float32 sum loses accuracy. So a sample of the edges
// finds such hubs, warps add their terms to one of many replicas, and a last kernel sums those.
// Results do not depend on which hubs are found, beyond rounding.
#pragma once

#include "attention/graph/kernels.h"
#include "primitives/cuda/pack.cuh"

namespace pointattn::attention::graph {

// A key's hash chooses its slot, and there is one for each lane.
constexpr int kHubSlots = kWarp;

__device__ __forceinline__ uint32_t hub_slot(int key) {
  return static_cast<uint32_t>(key) * 0x9e3779b1u >> 27;
}

template <typename A>
struct KeySumsView {
  A* sums[2];       // the gradients of k and v, or null
  const int* hubs;  // the key in each slot, or -1; null if the graph is too small to have hubs
  A* replicas;      // (kHubSlots, copies, 2, width)
  uint32_t copies, width;
};

// One thread's pack of columns in the sums.
template <typename A, int V>
class KeyAdder {
 public:
  __device__ __forceinline__ KeyAdder(const KeySumsView<A>& view, uint32_t offset)
      : view_(view),
        offset_(offset),
        usual_(__all_sync(kAllLanes, view.sums[0] && view.sums[1] &&
                                         (!view.hubs || view.hubs[threadIdx.x % kWarp] < 0))),
        first_{view.sums[0] + offset, view.sums[1] + offset} {}

  __device__ __forceinline__ void add(int key, const Pack<A, V>& dk, const Pack<A, V>& dv) const {
    if (usual_) {
      const uint64_t bytes = add_product(0, key, view_.width * sizeof(A));
      atomic_add(reinterpret_cast<A*>(reinterpret_cast<char*>(first_[0]) + bytes), dk);
      atomic_add(reinterpret_cast<A*>(reinterpret_cast<char*>(first_[1]) + bytes), dv);
      return;
    }
    const bool is_hub = view_.hubs && __ldg(view_.hubs + hub_slot(key)) == key;
    const uint32_t copy =
        (blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp) & (view_.copies - 1);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (!view_.sums[which]) continue;
      const uint32_t row = is_hub ? (hub_slot(key) * view_.copies + copy) * 2 + which : key;
      A* const sums = is_hub ? view_.replicas : view_.sums[which];
      atomic_add(sums + add_product(offset_, row, view_.width), which ? dv : dk);
    }
  }

 private:
  const KeySumsView<A>& view_;
  const uint32_t offset_;
  const bool usual_;   // both sums, and no hubs
  A* const first_[2];  // the thread's addresses in row 0
};

// The gradients of k and v, either of which may be absent, while a kernel adds to them.
class KeySums {
 public:
  // Clears them.
  KeySums(const Launcher& launch, const IndexView& index, const std::optional<Tensor>& dk,
          const std::optional<Tensor>& dv);

  // Adds the replicas.
  void finish(const Launcher& launch) const;

  template <typename A>
  KeySumsView<A> view() const {
    const auto data = [](const std::optional<Tensor>& x) {
      return x ? output_data<A>(*x) : nullptr;
    };
    return {{data(dk_), data(dv_)},
            hubs_ ? input_data<int>(*hubs_) : nullptr,
            data(replicas_),
            copies_,
            width_};
  }

 private:
  std::optional<Tensor> dk_, dv_, hubs_, replicas_;
  uint32_t copies_ = 1, width_ = 0;
};

}  // namespace pointattn::attention::graph
