// Copies from global to shared memory that go on in the background. Before sm_80 they do not.
#pragma once

#include "primitives/cuda/pack.cuh"

namespace pointattn {

// Starts to copy 16 aligned bytes. Unless `is_wanted`, it writes zeros and reads nothing.
__device__ __forceinline__ void start_copy(void* target, const void* source,
                                           bool is_wanted = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(target))),
               "l"(source), "r"(is_wanted ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(target) = is_wanted ? __ldg(static_cast<const uint4*>(source)) : uint4{};
#endif
}

// The same for 4, 8 or 16 bytes that are always wanted.
template <int kBytes>
__device__ __forceinline__ void start_copy(void* target, const void* source) {
  if constexpr (kBytes == 16) {
    start_copy(target, source);
  } else {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(
                     static_cast<uint32_t>(__cvta_generic_to_shared(target))),
                 "l"(source), "n"(kBytes)
                 : "memory");
#else
    *static_cast<Word<kBytes>*>(target) = __ldg(static_cast<const Word<kBytes>*>(source));
#endif
  }
}

// Ends a group of this thread's copies, which may be empty.
__device__ __forceinline__ void end_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the last kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace pointattn
