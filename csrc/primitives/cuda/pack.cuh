// A few consecutive elements in registers, moved by one memory instruction.
#pragma once

#include "primitives/cuda/launch.cuh"

namespace pointattn {

template <typename T, int V>
struct alignas(sizeof(T) * V) Pack {
  T values[V];

  __device__ __forceinline__ T& operator[](int i) { return values[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return values[i]; }
};

template <int kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <typename To, typename From>
__device__ __forceinline__ To same_bits(const From& value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// A hint for L2. Data that is read `once` leaves it first, and rows that are `kept` leave it last.
enum class Reuse { once, normal, kept };

template <int V, Reuse reuse = Reuse::normal, typename T>
__device__ __forceinline__ Pack<T, V> load(const T* source) {
  const auto* address = reinterpret_cast<const Word<sizeof(T) * V>*>(source);
#if __CUDA_ARCH__ >= 800
  if constexpr (reuse == Reuse::kept && sizeof(T) * V == 16) {
    uint64_t policy;
    uint4 word;
    asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("ld.global.nc.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                 : "l"(address), "l"(policy));
    return same_bits<Pack<T, V>>(word);
  } else
#endif
  {
    return same_bits<Pack<T, V>>(reuse == Reuse::once ? __ldcs(address) : __ldg(address));
  }
}

// base + a * b in one instruction. The compiler alone would sometimes multiply in 64 bits, and the
// assembler turns mad.wide into three instructions.
__device__ __forceinline__ uint64_t add_product(uint64_t base, uint32_t a, uint32_t b) {
  asm("{.reg .u32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low;"
      "madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high};}"
      : "+l"(base)
      : "r"(a), "r"(b));
  return base;
}

// An element of a row. The compiler would work such an address out anew for each one after it.
template <typename T>
__device__ __forceinline__ const T* row_at(Rows<T> rows, uint32_t row, uint32_t column) {
  const auto first = reinterpret_cast<uint64_t>(rows.data + column);
  return reinterpret_cast<const T*>(add_product(first, row, rows.stride * sizeof(T)));
}

// One pack of columns in each row of a tensor, addressed by a single multiply-add.
template <typename T, int V, Reuse reuse = Reuse::normal>
class Column {
 public:
  __device__ Column(Rows<T> rows, int column, int64_t first_row = 0)
      : first_(reinterpret_cast<uint64_t>(rows[first_row] + column)),
        stride_(static_cast<uint32_t>(rows.stride * sizeof(T))) {
    asm("" : "+l"(first_), "+r"(stride_));  // keeps the compiler from redoing this for each row
  }

  __device__ __forceinline__ Pack<T, V> operator[](uint32_t row) const {
    return load<V, reuse>(reinterpret_cast<const T*>(add_product(first_, row, stride_)));
  }

  // Row -1 reads as zeros.
  __device__ __forceinline__ Pack<T, V> or_zeros(int row) const {
    Word<sizeof(T) * V> word = {};
    if (row >= 0) word = same_bits<decltype(word)>((*this)[row]);
    return same_bits<Pack<T, V>>(word);
  }

 private:
  uint64_t first_;
  uint32_t stride_;
};

template <typename To, typename From, int V>
__device__ __forceinline__ Pack<To, V> convert(const Pack<From, V>& pack) {
  Pack<To, V> result;
#pragma unroll
  for (int i = 0; i < V; ++i) result[i] = static_cast<To>(pack[i]);
  return result;
}

template <typename T, int V>
__device__ __forceinline__ Pack<Acc<T>, V> widen(const Pack<T, V>& pack) {
  if constexpr (std::is_same_v<T, BFloat16> && V % 2 == 0) {
    // One instruction per element, where the plain conversion takes two for every other one.
    const auto pairs = same_bits<Pack<uint32_t, V / 2>>(pack);
    Pack<float, V> result;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      result[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
    }
    return result;
  } else {
    return convert<Acc<T>>(pack);
  }
}

// Rounds to T and stores an output that this kernel does not read again.
template <typename T, typename A, int V>
__device__ __forceinline__ void store(T* target, const Pack<A, V>& pack) {
  using Bits = Word<sizeof(T) * V>;
  __stcs(reinterpret_cast<Bits*>(target), same_bits<Bits>(convert<T>(pack)));
}

template <typename A, int V>
__device__ __forceinline__ void atomic_add(A* target, const Pack<A, V>& pack) {
#if __CUDA_ARCH__ >= 900
  if constexpr (std::is_same_v<A, float> && V == 4) {
    atomicAdd(reinterpret_cast<float4*>(target), make_float4(pack[0], pack[1], pack[2], pack[3]));
  } else if constexpr (std::is_same_v<A, float> && V == 2) {
    atomicAdd(reinterpret_cast<float2*>(target), make_float2(pack[0], pack[1]));
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < V; ++i) atomicAdd(target + i, pack[i]);
  }
}

template <typename A, int V>
__device__ __forceinline__ Pack<A, V> operator+(Pack<A, V> a, const Pack<A, V>& b) {
#pragma unroll
  for (int i = 0; i < V; ++i) a[i] += b[i];
  return a;
}

template <typename A, int V>
__device__ __forceinline__ Pack<A, V> operator*(Pack<A, V> a, const Pack<A, V>& b) {
#pragma unroll
  for (int i = 0; i < V; ++i) a[i] *= b[i];
  return a;
}

template <typename A, int V>
__device__ __forceinline__ Pack<A, V> operator*(Pack<A, V> a, A factor) {
#pragma unroll
  for (int i = 0; i < V; ++i) a[i] *= factor;
  return a;
}

template <typename A, int V>
__device__ __forceinline__ A sum_lanes(const Pack<A, V>& pack) {
  A sum = pack[0];
#pragma unroll
  for (int i = 1; i < V; ++i) sum += pack[i];
  return sum;
}

// sum + dot(a, b), rounded in the same way wherever it is inlined.
template <typename A, int V>
__device__ __forceinline__ A add_dot(A sum, const Pack<A, V>& a, const Pack<A, V>& b) {
#pragma unroll
  for (int i = 0; i < V; ++i) sum = fma(a[i], b[i], sum);
  return sum;
}

struct Max {
  template <typename A>
  __device__ A operator()(A a, A b) const {
    return fmax(a, b);
  }
};

struct Plus {
  template <typename A>
  __device__ A operator()(A a, A b) const {
    return a + b;
  }
};

// Combines the lanes of a warp that differ in the bits from `low` up to below `high`, both powers
// of two. Every lane of the warp must call it, and gets the result.
template <typename A, typename F>
__device__ __forceinline__ A reduce_lanes(A value, int low, int high, F combine) {
  for (int bit = low; bit < high; bit *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

// As reduce_lanes, for the sums of several values at once.
template <typename A, int V>
__device__ __forceinline__ Pack<A, V> add_across_lanes(Pack<A, V> pack, int low, int high) {
  for (int bit = low; bit < high; bit *= 2) {
#pragma unroll
    for (int i = 0; i < V; ++i) pack[i] += __shfl_xor_sync(kAllLanes, pack[i], bit);
  }
  return pack;
}

}  // namespace pointattn
