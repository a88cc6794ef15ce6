// One instruction of the tensor cores: c += a b, for 16 rows of a and 8 columns of b.
//
// Lane 4 g + q has the rows g and g + 8 of a and of c, and the column g of b. Along the summed axis
// it has the words q and q + 4 of both: a[0] and a[1] go with b0, and a[2] and a[3] with b1. In c
// it has the columns 2 q and 2 q + 1, first of the one row and then of the other.
#pragma once

#include "primitives/cuda/pack.cuh"

namespace pointattn {

// Whether the GPU that this code is compiled for multiplies T there. Only device code may ask.
#if __CUDA_ARCH__ >= 800
template <typename T>
constexpr bool kHasTensorCores = !std::is_same_v<T, double>;
#else
template <typename T>
constexpr bool kHasTensorCores = std::is_same_v<T, Half>;
#endif

// It sums over 8 elements of a half type, which is all that sm_75 has.
template <typename T>
__device__ __forceinline__ void mma(float* c, uint32_t a0, uint32_t a1, uint32_t b) {
#define POINTATTN_MMA(type)                                      \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type      \
      ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])           \
      : "r"(a0), "r"(a1), "r"(b))
  if constexpr (std::is_same_v<T, Half>) {
    POINTATTN_MMA("f16");
  } else {
    POINTATTN_MMA("bf16");
  }
#undef POINTATTN_MMA
}

// A word holds two of a half type, or one float that is read as TF32.
template <typename T>
__device__ __forceinline__ void mma(float* c, const Pack<uint32_t, 4>& a, uint32_t b0,
                                    uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define POINTATTN_MMA(shape, type)                                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    POINTATTN_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    POINTATTN_MMA("m16n8k16", "bf16");
  } else {
    POINTATTN_MMA("m16n8k8", "tf32");
  }
#undef POINTATTN_MMA
#else
  mma<Half>(c, a[0], a[1], b0), mma<Half>(c, a[2], a[3], b1);
#endif
}

// A float as two TF32 numbers.
struct Split {
  uint32_t upper, lower;
};

__device__ __forceinline__ Split split(float x) {
  const uint32_t upper = __float_as_uint(x) & 0xffffe000;
  return {upper, __float_as_uint(x - __uint_as_float(upper))};
}

// Three products of such parts are as exact as float32. The tensor cores round their sums towards
// zero, so `c` should not run long.
__device__ __forceinline__ void mma(float* c, const Split (&a)[4], Split b0, Split b1) {
  const auto add = [&](uint32_t Split::* of_a, uint32_t Split::* of_b) {
    mma<float>(c, {a[0].*of_a, a[1].*of_a, a[2].*of_a, a[3].*of_a}, b0.*of_b, b1.*of_b);
  };
  add(&Split::lower, &Split::upper);
  add(&Split::upper, &Split::lower);
  add(&Split::upper, &Split::upper);
}

}  // namespace pointattn
