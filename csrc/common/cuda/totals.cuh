// Sums in global memory that any thread may add to.
//
// In deterministic mode a finite term is cut into limbs of 32 bits, at fixed places across the
// whole range of its type, and those are added as integers. Such a sum is exact, so its order is of
// no account. It takes 9 words of 8 bytes for a float, and 66 for a double.
#pragma once

#include <limits>

#include "common/arena.h"
#include "common/cuda/pack.cuh"

namespace pointattn {

template <typename A>
class Totals {
  using Limits = std::numeric_limits<A>;
  static constexpr int kLimbBits = 32, kLowestBit = Limits::min_exponent - Limits::digits;
  static constexpr int kLimbs = ceil_div(Limits::max_exponent - kLowestBit, kLimbBits);

 public:
  // `size` zeros, an even number, which live as long as `arena`.
  Totals(const Launcher& launch, Arena& arena, int64_t size, bool is_exact) : size_(size) {
    const int64_t limb_bytes = is_exact * kLimbs * size * sizeof(int64_t);
    char* const memory = arena.allocate<char>(size * sizeof(A) + limb_bytes);
    launch.zero(memory, size * sizeof(A) + limb_bytes);
    floats_ = reinterpret_cast<A*>(memory);
    limbs_ = is_exact ? reinterpret_cast<unsigned long long*>(floats_ + size) : nullptr;
  }

  // `first` is a multiple of V.
  template <int V>
  __device__ __forceinline__ void add(int64_t first, Pack<A, V> terms) const {
    if (!limbs_) return atomic_add(floats_ + first, terms);
#pragma unroll 1
    for (int i = 0; i < V; ++i) {
      add_exactly(first + i, terms[0]);
#pragma unroll
      for (int j = 1; j < V; ++j) terms[j - 1] = terms[j];  // An index would leave the registers.
    }
  }

  // For a later kernel than those that add.
  __device__ __forceinline__ A operator[](int64_t i) const {
    double sum = floats_[i];
    for (int limb = 0; limb < kLimbs && limbs_; ++limb) {
      const auto bits = static_cast<int64_t>(limbs_[limb * size_ + i]);
      sum += scalbn(static_cast<double>(bits), kLowestBit + limb * kLimbBits);
    }
    return static_cast<A>(sum);
  }

 private:
  __device__ __forceinline__ void add_exactly(int64_t i, A term) const {
    if (!isfinite(term)) return void(atomicAdd(floats_ + i, term));
    constexpr int kFraction = Limits::digits - 1;
    using Bits = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;
    const uint64_t bits = same_bits<Bits>(fabs(term));
    const int lowest = max(static_cast<int>(bits >> kFraction) - 1, 0);  // from kLowestBit
    const uint64_t digits = bits - (uint64_t(lowest) << kFraction);
    unsigned long long* limb = limbs_ + lowest / kLimbBits * size_ + i;
    uint64_t part = static_cast<uint32_t>(digits << lowest % kLimbBits);
    uint64_t above = digits >> (kLimbBits - lowest % kLimbBits);
#pragma unroll 1
    for (; part | above; limb += size_, part = uint32_t(above), above >>= kLimbBits) {
      if (part) atomicAdd(limb, term < 0 ? -part : part);
    }
  }

  A* floats_;
  unsigned long long* limbs_;  // [limb][element]; null unless the sums are exact
  int64_t size_;
};

}  // namespace pointattn
