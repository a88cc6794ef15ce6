// A ring of stages that four warps of a Hopper block, the feeders, fill for its other warps. Each
// of those goes at its own pace, so that one's products run beside another's arithmetic.
#pragma once

#include "primitives/cuda/copies.cuh"
#include "primitives/cuda/joined.cuh"

namespace pointattn {

constexpr int kFeeders = 4 * kWarp;

// A stage must have these as `barriers`.
struct RelayBarriers {
  uint64_t filled, emptied;
};

// Each thread has a Relay of its own, and passes through all stages in their order.
template <typename Stage, int kStages>
class Relay {
 public:
  __device__ explicit Relay(Stage (&stages)[kStages]) : stages_(stages) {}

  // The whole block calls this once. Its first kUsers threads then call use(). The feeders call
  // feed(), and give most of their registers to those. The kernel's bounds must be one such block.
  template <int kUsers, typename Use, typename Feed>
  __device__ __forceinline__ void run(Use use, Feed feed) {
    constexpr int kAll = kUsers + kFeeders, kGiven = 65536 / kAll / 8 * 8;
    constexpr int kOfUser = (kGiven * kAll - 32 * kFeeders) / kUsers / 8 * 8;
    constexpr int kOfFeeder = (kGiven * kAll - kOfUser * kUsers) / kFeeders;
    if (threadIdx.x < kStages) {
      expect(stages_[threadIdx.x].barriers.filled, kFeeders);
      expect(stages_[threadIdx.x].barriers.emptied, kUsers);
    }
    __syncthreads();
    if (uniform(threadIdx.x / kFeeders) == kUsers / kFeeders) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kOfFeeder));
      feed();
      end_copy_group(), wait_for_copies<0>();
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kOfUser));
      use();
    }
  }

  __device__ __forceinline__ bool has_gone_round() const { return round_ > 0; }

  // A barrier for the feeders alone.
  __device__ __forceinline__ static void meet() {
    asm volatile("bar.sync 1, %0;" ::"n"(kFeeders) : "memory");
  }

  __device__ __forceinline__ Stage& wait_until_empty() const {
    return wait(stages_[slot_].barriers.emptied, round_ + 1), stages_[slot_];
  }

  __device__ __forceinline__ Stage& wait_until_full() const {
    return wait(stages_[slot_].barriers.filled, round_), stages_[slot_];
  }

  // The stage is full once the copies that the feeders have started are done.
  __device__ __forceinline__ void hand_over() {
    asm volatile(
        "cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address(stages_[slot_].barriers.filled))
        : "memory");
    arrive(stages_[slot_].barriers.filled), advance();
  }

  __device__ __forceinline__ void hand_back() {
    arrive(stages_[slot_].barriers.emptied), advance();
  }

 private:
  __device__ __forceinline__ static uint32_t address(const uint64_t& barrier) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(&barrier));
  }

  __device__ __forceinline__ static void expect(uint64_t& barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(barrier)), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ static void arrive(uint64_t& barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address(barrier)) : "memory");
  }

  // A new barrier counts as having ended an odd round.
  __device__ __forceinline__ static void wait(const uint64_t& barrier, unsigned round) {
    asm volatile(
        "{.reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;\n"
        "@!ended bra.uni again;}" ::"r"(address(barrier)),
        "r"(round % 2)
        : "memory");
  }

  __device__ __forceinline__ void advance() {
    if (++slot_ == kStages) slot_ = 0, ++round_;
  }

  Stage (&stages_)[kStages];
  unsigned slot_ = 0, round_ = 0;
};

}  // namespace pointattn
