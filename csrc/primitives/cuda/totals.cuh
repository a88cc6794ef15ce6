// Sums in global memory that any thread may add to.
//
// In deterministic mode they are exact, so that their order is of no account. The whole range of
// the type is cut into limbs of 16 bits, each an integer of 64. A term's digits go to the limb that
// holds the lowest of them, which leaves room for 2^24 terms. One more limb counts those that are
// not finite. A float so takes 17 limbs, and a double 132.
#pragma once

#include <limits>

#include "core/arena.h"
#include "primitives/cuda/pack.cuh"

namespace pointattn {

template <typename A>
class Totals {
  using Limits = std::numeric_limits<A>;
  static constexpr int kLimbBits = 16, kLowestBit = Limits::min_exponent - Limits::digits;

  // A double's digits are added in three pieces.
  static constexpr int kPieceBits = 24, kPieces = ceil_div(Limits::digits, kPieceBits);
  static constexpr int kLimbs =
      (Limits::max_exponent - Limits::min_exponent + (kPieces - 1) * kPieceBits) / kLimbBits + 1;

 public:
  // `size` zeros, which live as long as `arena`.
  Totals(const Launcher& launch, Arena& arena, int64_t size, bool is_exact)
      : size_(size), is_exact_(is_exact) {
    const int64_t bytes = size * (is_exact ? (kLimbs + 1) * sizeof(int64_t) : sizeof(A));
    launch.zero(memory_ = arena.allocate<char>(bytes), bytes);
  }

  // Adds the same terms at several places: for_places(f) calls f with each, a multiple of V.
  template <int V, typename Places>
  __device__ __forceinline__ void add_at_each(Places for_places, const Pack<A, V>& terms) const {
    if (!is_exact_) {
      return for_places([&](int64_t i) { atomic_add(static_cast<A*>(memory_) + i, terms); });
    }
    using Bits = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;
    constexpr int kFraction = Limits::digits - 1;
#pragma unroll
    for (int n = 0; n < V * kPieces; ++n) {
      const A term = terms[n / kPieces];
      const Bits bits = same_bits<Bits>(fabs(term));
      const int exponent = max(static_cast<int>(bits >> kFraction) - 1, 0);
      const int skipped = n % kPieces * kPieceBits, lowest = exponent + skipped;
      const int piece = ((bits - (Bits(exponent) << kFraction)) >> skipped) % (1 << kPieceBits);
      const bool is_finite = isfinite(term);
      const int64_t value =
          !is_finite ? 1 : int64_t{term < 0 ? -piece : piece} << lowest % kLimbBits;
      auto* const limb = static_cast<unsigned long long*>(memory_) + n / kPieces +
                         (is_finite ? lowest / kLimbBits : kLimbs) * size_;
      for_places([&](int64_t i) { atomicAdd(limb + i, value); });
    }
  }

  template <int V>
  __device__ __forceinline__ void add(int64_t place, const Pack<A, V>& terms) const {
    add_at_each([=](auto f) { f(place); }, terms);
  }

  // For a later kernel than those that add.
  __device__ __forceinline__ A operator[](int64_t i) const {
    if (!is_exact_) return static_cast<const A*>(memory_)[i];
    const int64_t* const limbs = static_cast<const int64_t*>(memory_) + i;
    double sum = limbs[kLimbs * size_] ? NAN : 0;
    for (int limb = 0; limb < kLimbs; ++limb) {
      sum += scalbn(static_cast<double>(limbs[limb * size_]), kLowestBit + limb * kLimbBits);
    }
    return static_cast<A>(sum);
  }

 private:
  void* memory_;  // [element] of A, or [limb][element]
  int64_t size_;
  bool is_exact_;
};

}  // namespace pointattn
