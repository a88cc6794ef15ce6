// What the dense kernels read and write: rows whose type and alignment are known only at run time.
#pragma once

#include "block/dense/formulas.h"
#include "primitives/cuda/fragments.cuh"

namespace pointattn::block::dense {

// Where four channels begin. Places that differ only in a constant `further` share one address.
struct Place {
  uint32_t row;
  int column;
  bool exists = true;
  int further = 0;
};

// A tensor of T or of Acc<T>, taken four channels at a time. A vector is its only row. Channels
// past its width read as zeros, and so does a tensor that is absent. Loads and stores come in
// batches, for each of which the type and the alignment are looked at once. The host has
// made sure that unit() is at least kLeastUnit, which saves the code for less.
template <typename T, int kLeastUnit = 1>
class Operand {
 public:
  using A = Acc<T>;
  using Four = Pack<A, 4>;
  using Bits = Pack<uint32_t, sizeof(A)>;

  // Channels as they lie in memory. Loads overlap only as long as nothing looks at these.
  template <int kCount>
  struct Fetched {
    bool is_narrow;
    Bits bits[kCount];

    __device__ __forceinline__ Four operator[](int i) const {
      if constexpr (sizeof(T) == 2) {
        if (is_narrow) return widen(same_bits<Pack<T, 4>>(uint2{bits[i][0], bits[i][1]}));
      }
      return same_bits<Four>(bits[i]);
    }

    // All of them, with one look at the type.
    __device__ __forceinline__ void unpack(Four (&values)[kCount]) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = same_bits<Four>(bits[i]);
      if (!is_narrow) return;
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = (*this)[i];
    }
  };

  Operand(const Optional& tensor, int64_t most_channels = INT32_MAX) {
    if (!tensor) return;
    const int64_t size = tensor->element_size();
    data_ = static_cast<char*>(const_cast<void*>(tensor->const_data_ptr()));
    stride_ = tensor->dim() > 1 ? static_cast<uint32_t>(tensor->stride(0) * size) : 0;
    width_ = static_cast<int>(std::min(tensor->size(tensor->dim() - 1), most_channels));
    is_narrow_ = size != sizeof(A);
    const uint64_t bytes = reinterpret_cast<uintptr_t>(data_) | stride_ | width_ * size;
    unit_ = bytes % (4 * size) == 0 && size < 8 ? 4 : bytes % (2 * size) == 0 ? 2 : 1;
    has_units_ = is_narrow_ && bytes % 16 == 0;
  }

  int unit() const { return unit_; }
  bool has_units() const { return has_units_; }
  __host__ __device__ explicit operator bool() const { return data_; }
  __host__ __device__ int width() const { return width_; }

  // Starts to load the channels at place(i), for each i below kCount.
  template <int kCount, typename F>
  __device__ __forceinline__ Fetched<kCount> fetch(F place) const {
    Fetched<kCount> fetched{is_narrow_};
    for_pieces<kCount>(place, [&]<int kSize, int kUnit>(int i, int piece, char* address, int left) {
      if constexpr (kUnit == 1) {
        fetched.bits[i] = fetch_singly<kSize>(address, left);
      } else {
        constexpr int kWords = kSize * kUnit / 4;
        const Word<4 * kWords> loaded = *reinterpret_cast<Word<4 * kWords>*>(address);
        const auto words = same_bits<Pack<uint32_t, kWords>>(loaded);
#pragma unroll
        for (int w = 0; w < kWords; ++w) fetched.bits[i][piece * kWords + w] = words[w];
      }
    });
    return fetched;
  }

  template <int kCount, typename F>
  __device__ __forceinline__ void write(F place, const Four (&values)[kCount]) const {
    for_pieces<kCount>(place, [&]<int kSize, int kUnit>(int i, int piece, char* address, int left) {
      Bits bits = same_bits<Bits>(values[i]);
      if constexpr (kSize == 2) {
        bits = {rounded<T>(values[i][0], values[i][1]), rounded<T>(values[i][2], values[i][3])};
      }
      if constexpr (kUnit == 1) {
        write_singly<kSize>(address, left, bits);
      } else {
        using Piece = Word<kSize * kUnit>;
        const auto pieces = same_bits<Pack<Piece, sizeof(Bits) / sizeof(Piece)>>(bits);
        *reinterpret_cast<Piece*>(address) = pieces[piece];
      }
    });
  }

  // Of a vector, however it is aligned.
  __device__ __forceinline__ Fetched<1> fetch(int column) const {
    Fetched<1> fetched{is_narrow_};
    fetched.bits[0] = is_narrow_
                          ? fetch_singly<sizeof(T)>(data_ + column * sizeof(T), width_ - column)
                          : fetch_singly<sizeof(A)>(data_ + column * sizeof(A), width_ - column);
    return fetched;
  }

  __device__ __forceinline__ Four read(int column) const { return fetch(column)[0]; }

  // Eight channels of T at once, which needs has_units().
  __device__ __forceinline__ void write_unit(Place own, const Four& low, const Four& high) const {
    if (!own.exists || own.further >= width_ - own.column) return;
    *reinterpret_cast<uint4*>(address_of(own.row, own.column * sizeof(T)) +
                              own.further * sizeof(T)) = {
        rounded<T>(low[0], low[1]), rounded<T>(low[2], low[3]), rounded<T>(high[0], high[1]),
        rounded<T>(high[2], high[3])};
  }

  // Asks L2 for the channels of a row from `column` up to `end`, as the given one of some lanes.
  __device__ __forceinline__ void prefetch_row(uint32_t row, int lane, int lanes, int column = 0,
                                               int end = INT32_MAX) const {
    const int size = is_narrow_ ? sizeof(T) : sizeof(A), bytes = min(width_, end) * size;
#pragma unroll 1
    for (int i = column * size + lane * kLineBytes; i < bytes; i += lanes * kLineBytes) {
      prefetch_line(address_of(row, i));
    }
  }

  // The same for all of a contiguous matrix, as one of the grid's threads.
  __device__ __forceinline__ void prefetch_all(uint32_t rows) const {
    const int64_t bytes = int64_t{rows} * stride_,
                  step = int64_t{gridDim.x} * blockDim.x * kLineBytes;
#pragma unroll 1
    for (int64_t i = global_thread() * kLineBytes; i < bytes; i += step) prefetch_line(data_ + i);
  }

  // The same for one place.
  __device__ __forceinline__ void prefetch(Place own) const {
    if (!own.exists || own.column >= width_) return;
    const int offset = own.column * (is_narrow_ ? sizeof(T) : sizeof(A));
    prefetch_line(address_of(own.row, offset));
  }

 private:
  static constexpr int kLineBytes = 128;  // of the caches

  __device__ __forceinline__ static void prefetch_line(const char* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
  }

  __device__ __forceinline__ char* address_of(uint32_t row, uint32_t offset) const {
    return data_ + uint64_t{row} * stride_ + offset;
  }

  // Calls f<bytes of a channel, channels of a piece>(i, piece, address, channels left in the row).
  // Single channels come as one piece.
  template <int kCount, typename P, typename F>
  __device__ __forceinline__ void for_pieces(P place, F f) const {
    const auto by_unit = [&]<int kSize, int kUnit>() {
      // Else the compiler finds the addresses of all six forms before a loop, and keeps them.
      int zero = 0;
      asm volatile("" : "+r"(zero));
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Place own = place(i);
        const int column = own.column + zero, left = own.exists ? width_ - column : 0;
        char* const first = address_of(own.row, column * kSize);
#pragma unroll
        for (int piece = 0; piece < (kUnit == 2 ? 2 : 1); ++piece) {
          const int further = own.further + piece * kUnit;
          if (further >= left) continue;
          f.template operator()<kSize, kUnit>(i, piece, first + further * kSize, left - further);
        }
      }
    };
    const auto by_size = [&]<int kSize>() {
      if constexpr (kSize < 8 && kLeastUnit < 4) {
        if (unit_ == 4) return by_unit.template operator()<kSize, 4>();
      }
      if constexpr (kLeastUnit < 2) {
        if (unit_ == 2) return by_unit.template operator()<kSize, 2>();
      }
      by_unit.template operator()<kSize, kLeastUnit>();
    };
    if (!data_) return;
    if constexpr (sizeof(T) == 2) {
      if (is_narrow_) return by_size.template operator()<2>();
    }
    by_size.template operator()<sizeof(A)>();
  }

  template <int kSize>
  __device__ __forceinline__ static Bits fetch_singly(const char* source, int count) {
    Pack<Word<kSize>, sizeof(Bits) / kSize> x = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) x[i] = reinterpret_cast<const Word<kSize>*>(source)[i];
    }
    return same_bits<Bits>(x);
  }

  template <int kSize>
  __device__ __forceinline__ static void write_singly(char* target, int count, const Bits& bits) {
    const auto x = same_bits<Pack<Word<kSize>, sizeof(Bits) / kSize>>(bits);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) reinterpret_cast<Word<kSize>*>(target)[i] = x[i];
    }
  }

  char* data_ = nullptr;
  uint32_t stride_ = 0;  // in bytes
  int width_ = 0;
  int unit_ = 4;  // how many channels one instruction may move
  bool is_narrow_ = false, has_units_ = false;
};

// The factor that drop path gives a row.
template <typename A>
struct RowFactors {
  const float* noise;
  float rate;
  A kept;

  RowFactors(const DropPath& drop)
      : noise(drop.noise ? input_data<float>(*drop.noise) : nullptr),
        rate(static_cast<float>(drop.rate)),
        kept(static_cast<A>(1 / (1 - drop.rate))) {}

  __device__ __forceinline__ float fetch(uint32_t row, bool exists) const {
    return noise && exists ? noise[row] : 1;
  }

  __device__ __forceinline__ A of(float fetched) const { return fetched < rate ? 0 : kept; }
};

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ Activated<float> gelu(float x) {
  const float size = fabsf(x), tail = fast_exp2(log2_of_tail(size));
  const float density = fast_exp2(x * x * -0.721347520f - 1.32574806f);
  return {fmaxf(x, 0) - size * tail, (x > 0 ? 1 - tail : tail) + x * density};
}

// Activates `values`, and multiplies `flow` by the slopes.
template <typename A, int kCount>
__device__ __forceinline__ void activate(Activation activation, Pack<A, 4> (&values)[kCount],
                                         Pack<A, 4> (&flow)[kCount]) {
  if (activation == Activation::gelu) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      const auto activated = gelu(values[i / 4][i % 4]);
      values[i / 4][i % 4] = activated.value, flow[i / 4][i % 4] *= activated.slope;
    }
  } else if (activation == Activation::relu) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      A& value = values[i / 4][i % 4];
      flow[i / 4][i % 4] *= value > 0 ? 1 : 0;
      if (value < 0) value = 0;
    }
  }
}

template <typename A, int kCount>
__device__ __forceinline__ void activate(Activation activation, Pack<A, 4> (&values)[kCount]) {
  Pack<A, 4> unused[kCount] = {};
  activate(activation, values, unused);
}

// Calls f<T>() for a floating type, as dispatch_floating does for a tensor.
template <typename F>
auto dispatch_type(ScalarType dtype, F f) {
  switch (dtype) {
    case ScalarType::Half: return f.template operator()<Half>();
    case ScalarType::BFloat16: return f.template operator()<BFloat16>();
    case ScalarType::Double: return f.template operator()<double>();
    default: return f.template operator()<float>();
  }
}

template <typename F>
auto dispatch_half(ScalarType dtype, F f) {
  return dtype == ScalarType::Half ? f.template operator()<Half>()
                                   : f.template operator()<BFloat16>();
}

}  // namespace pointattn::block::dense
