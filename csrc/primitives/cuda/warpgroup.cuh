// Hopper's products: four warps multiply two matrices in shared memory, in the background.
//
// A product has 64 rows and sums over 16 elements of a half type. Warp w has the rows from 16 w on,
// and holds each 8 columns of them as mma.cuh describes.
#pragma once

#include "primitives/cuda/pack.cuh"

namespace pointattn {

// Whether the code is being compiled for sm_90a, and T is a half type. Only device code may ask.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <typename T>
constexpr bool kHasWarpgroups = sizeof(T) == 2;
#else
template <typename T>
constexpr bool kHasWarpgroups = false;
#endif

// An operand lies in lines of kUnits units of 16 bytes, 4 or 8, from a multiple of 1,024 bytes on.
// The units of a line are permuted, so that the same unit of eight lines fills all banks.
template <int kUnits>
struct Swizzled {
  __device__ __forceinline__ static int place(int line, int unit) {
    return line * kUnits + (unit ^ line % 8 * kUnits / 8);
  }

  // Where the lines run along the summed axis, each kUnits units of the other axis have lines of
  // their own, `next` units further on.
  __device__ __forceinline__ static uint64_t describe(const uint4* first, int next = 0) {
    const uint32_t address = static_cast<uint32_t>(__cvta_generic_to_shared(first));
    constexpr uint64_t kMode = kUnits == 8 ? 1 : 2, kEightLines = 8 * kUnits;
    return (address >> 4 & 0x3fff) | next << 16 | kEightLines << 32 | kMode << 62;
  }
};

// Lets the products see what this thread has written. A barrier must follow.
__device__ __forceinline__ void show_to_warpgroup() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Keeps the compiler from moving any use of the sums past this point.
template <int kRows, int kSize>
__device__ __forceinline__ void hold(float (&sums)[kRows][kSize]) {
#pragma unroll
  for (int i = 0; i < kRows * kSize; ++i) asm volatile("" : "+f"(sums[i / kSize][i % kSize]));
}

template <typename... Sums>
__device__ __forceinline__ void wait_for_products(Sums&... sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  (hold(sums), ...);
}

#define POINTATTN_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define POINTATTN_16(i) POINTATTN_4(i), POINTATTN_4(i + 4), POINTATTN_4(i + 8), POINTATTN_4(i + 12)
#define POINTATTN_TENS(t) \
  ", %" t "0, %" t "1, %" t "2, %" t "3, %" t "4, %" t "5, %" t "6, %" t "7, %" t "8, %" t "9"
#define POINTATTN_FIRST "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9"
#define POINTATTN_WGMMA(type, columns, sums, rest, ...)                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" columns "k16.f32." type "." type " {" sums \
               "}, " rest ";"                                                                 \
               : __VA_ARGS__)
#define POINTATTN_BY_TYPE(...)             \
  if constexpr (std::is_same_v<T, Half>) { \
    POINTATTN_WGMMA("f16", __VA_ARGS__);   \
  } else {                                 \
    POINTATTN_WGMMA("bf16", __VA_ARGS__);  \
  }

// Each size has its own numbers for the operands that follow the sums.
#define POINTATTN_BY_SIZE(after_16, after_32, after_64, ...)                                      \
  if constexpr (kSize == 16) {                                                                    \
    POINTATTN_BY_TYPE("32", POINTATTN_FIRST ", %10, %11, %12, %13, %14, %15", after_16,           \
                      POINTATTN_16(0) : __VA_ARGS__)                                              \
  } else if constexpr (kSize == 32) {                                                             \
    POINTATTN_BY_TYPE("64", POINTATTN_FIRST POINTATTN_TENS("1") POINTATTN_TENS("2") ", %30, %31", \
                      after_32, POINTATTN_16(0), POINTATTN_16(16) : __VA_ARGS__)                  \
  } else {                                                                                        \
    static_assert(kSize == 64);                                                                   \
    POINTATTN_BY_TYPE("128",                                                                      \
                      POINTATTN_FIRST POINTATTN_TENS("1") POINTATTN_TENS("2") POINTATTN_TENS("3") \
                          POINTATTN_TENS("4") POINTATTN_TENS("5") ", %60, %61, %62, %63",         \
                      after_64, POINTATTN_16(0), POINTATTN_16(16), POINTATTN_16(32),              \
                      POINTATTN_16(48) : __VA_ARGS__)                                             \
  }

// Starts c += a b^T, for 2 kSize columns. A line is a row of its operand, unless kSumsOverLines.
template <typename T, bool kSumsOverLines, int kSize>
__device__ __forceinline__ void start_product(float (&c)[kSize], uint64_t a, uint64_t b) {
  POINTATTN_BY_SIZE("%16, %17, 1, 1, 1, %18, %18", "%32, %33, 1, 1, 1, %34, %34",
                    "%64, %65, 1, 1, 1, %66, %66", "l"(a), "l"(b), "n"(int{kSumsOverLines}))
}

// The same with each warp's rows of `a` in its registers.
template <typename T, bool kSumsOverLines, int kSize>
__device__ __forceinline__ void start_product(float (&c)[kSize], const Pack<uint32_t, 4>& a,
                                              uint64_t b) {
  POINTATTN_BY_SIZE("{%16, %17, %18, %19}, %20, 1, 1, 1, %21",
                    "{%32, %33, %34, %35}, %36, 1, 1, 1, %37",
                    "{%64, %65, %66, %67}, %68, 1, 1, 1, %69", "r"(a[0]), "r"(a[1]), "r"(a[2]),
                    "r"(a[3]), "l"(b), "n"(int{kSumsOverLines}))
}

#undef POINTATTN_BY_SIZE
#undef POINTATTN_4
#undef POINTATTN_16
#undef POINTATTN_TENS
#undef POINTATTN_FIRST
#undef POINTATTN_WGMMA
#undef POINTATTN_BY_TYPE

}  // namespace pointattn
