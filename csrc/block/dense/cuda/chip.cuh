// What the two kernels share that keep a narrow FeedForward, with GELU, on the chip. A warp holds
// 16 rows as fragments, and the block holds the weights in shared memory. All that lies there has
// its channels at their place_of().
//
// If a LayerNorm comes first, its gain and shift are folded into the first layer, which then takes
// the normalised rows themselves.
#pragma once

#include <cfloat>

#include "block/dense/cuda/banded.cuh"

namespace pointattn::block::dense {

template <typename T>
using Paired = Operand<T, 2>;

// The narrow_channels() take kDepth fragments. The first layer may have four times as many outputs,
// and a block has a warp for each 16 of those.
template <int kDepth>
constexpr int kOutputs = 4 * kDepth * kFragment;
template <int kDepth>
constexpr int kChipThreads = kOutputs<kDepth> / kFragment * kWarp;
constexpr int kShallow = 2, kDeep = 4;

inline int64_t narrow_channels(const FeedForward& call) {
  return std::max(call.x.size(1), call.hidden || call.norm_comes_last ? call.out_channels() : 0);
}

inline int depth_of(const FeedForward& call) {
  const bool is_shallow = narrow_channels(call) <= kShallow * kFragment &&
                          call.first().weight.size(0) <= kOutputs<kShallow>;
  return is_shallow ? kShallow : kDeep;
}

template <typename T>
struct Call {
  Paired<T> x, gain, shift, bias, second_bias;  // The second follow a hidden layer.
  Weight<T, 2> weight, second_weight;           // Both have a row for each output of the first.
  RowFactors<float> factors;
  uint32_t rows;
  int outputs, results;  // of the first layer, and of the last
  int normalised;        // the LayerNorm's channels
  float eps, share;      // The second is one channel's in a mean.
  bool norm_comes_first, norm_comes_last;

  explicit Call(const FeedForward& call)
      : x(call.x),
        gain(call.gain),
        shift(call.shift),
        bias(call.first().bias),
        second_bias(call.hidden ? call.linear.bias : std::nullopt),
        weight(call.first().weight, false),
        second_weight(call.hidden ? Optional(call.linear.weight) : std::nullopt, true),
        factors(call.drop_path),
        rows(call.x.size(0)),
        outputs(static_cast<int>(call.first().weight.size(0))),
        results(static_cast<int>(call.out_channels())),
        normalised(call.norm_comes_last ? outputs : x.width()),
        eps(static_cast<float>(call.eps)),
        share(1.f / normalised),
        norm_comes_first(call.norm == Norm::layer && !call.norm_comes_last),
        norm_comes_last(call.norm_comes_last) {}
};

// The parameters, rounded to T and padded with zeros.
template <typename T, int kDepth, bool kHasHidden>
struct Parameters {
  static constexpr int kNarrow = kDepth * kFragment, kWide = kOutputs<kDepth>;

  Banded<T, kWide> weight;
  Banded<T, kHasHidden ? kWide : 8> second_weight;
  Line<kWide> bias;
  Line<kNarrow> second_bias, gain, shift;

  // Neighbouring lanes take the squares along a row. The block must meet at a barrier afterwards.
  __device__ __forceinline__ void stage(const Call<T>& call) {
    constexpr int kAcross = kNarrow / 4, kRowsAtOnce = 4 * kChipThreads<kDepth> / kAcross;
    const int column = threadIdx.x % kAcross * 4;
    call.weight.prefetch(), call.second_weight.prefetch();
    const auto given_gain = call.gain.fetch(column), given_shift = call.shift.fetch(column);
    const auto given_second_bias = call.second_bias.fetch(column);
    const auto own_gain = [&] { return call.gain ? given_gain[0] : Pack<float, 4>{1, 1, 1, 1}; };
#pragma unroll 1
    for (int row = threadIdx.x / kAcross * 4; row < kWide; row += kRowsAtOnce) {
      const auto first = call.weight.fetch(row, column);
      const auto second = call.second_weight.fetch(row, column, kHasHidden);
      Pack<float, 4> own_bias = call.bias.read(row);
      typename Weight<T, 2>::Square square;
      call.weight.unpack(first, square);
      if (call.norm_comes_first) {
        Pack<float, 4> shifted;
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          shifted[r] = add_dot(0.f, square[r], given_shift[0]), square[r] = square[r] * own_gain();
        }
        own_bias = own_bias + add_across_lanes(shifted, 1, kAcross);
      }
      if (column == 0) put(bias, row, own_bias);
      put(weight, row, column, square);
      if constexpr (kHasHidden) {
        call.second_weight.unpack(second, square);
        put(second_weight, row, column, square);
      }
    }
    if (threadIdx.x < kAcross) {
      put(gain, column, own_gain()), put(shift, column, given_shift[0]);
      put(second_bias, column, given_second_bias[0]);
    }
    show_factors<T>();
  }

 private:
  template <int kSize>
  __device__ __forceinline__ static void put(Line<kSize>& target, int channel,
                                             const Pack<float, 4>& four) {
#pragma unroll
    for (int i = 0; i < 4; ++i) target.values[place_of(channel) + place_of(i)] = four[i];
  }

  __device__ __forceinline__ static void put(Banded<T, kWide>& target, int row, int column,
                                             const Pack<float, 4> (&square)[4]) {
    const unsigned first = target.place(place_of(row), place_of(column));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int r = i / 2, c = i % 2 * 2;
      const unsigned place = (first ^ r % 2 * 8 ^ place_of(c)) + place_of(r) * kBand;
      *reinterpret_cast<uint32_t*>(target.elements + place) =
          rounded<T>(square[r][c], square[r][c + 1]);
    }
  }
};

// A warp's 16 rows from `first` on. Those past the last read as zeros.
template <typename T>
struct WarpRows {
  uint32_t first, count;

  // Some fragments of a tensor's channels, on their way.
  template <int kCount>
  struct Fetched {
    typename Paired<T>::template Fetched<2 * kCount> fetched;

    __device__ __forceinline__ void unpack(Accumulator (&x)[kCount]) const {
      Pack<float, 4> fours[2 * kCount];
      fetched.unpack(fours);
#pragma unroll
      for (int i = 0; i < 8 * kCount; ++i)
        x[i / 8][element_of(i / 4 % 2, i % 4)] = fours[i / 4][i % 4];
    }
  };

  __device__ __forceinline__ uint32_t row(int r) const { return first + lane_row() + 8 * r; }

  // The lane's places in the fragments from `from` on, two in each.
  __device__ __forceinline__ auto places(int from) const {
    return [=, *this](int i) {
      return Place{row(i % 2), from * kFragment + lane_channel(), row(i % 2) < count,
                   i / 2 * kFragment};
    };
  }

  template <int kCount>
  __device__ __forceinline__ Fetched<kCount> fetch(const Paired<T>& source, int from = 0) const {
    return {source.template fetch<2 * kCount>(places(from))};
  }

  template <int kCount>
  __device__ __forceinline__ void write(const Paired<T>& target, const Accumulator (&x)[kCount],
                                        int from = 0) const {
    Pack<float, 4> values[2 * kCount];
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) values[i] = four_of(x[i / 2], i % 2);
    target.write(places(from), values);
  }

  __device__ __forceinline__ Pack<float, 2> noise(const RowFactors<float>& factors) const {
    return {factors.fetch(row(0), row(0) < count), factors.fetch(row(1), row(1) < count)};
  }

  __device__ __forceinline__ void prefetch(const Paired<T>& source) const {
    const int lane = threadIdx.x % kWarp;
    if (first + lane / 2 < count) source.prefetch_row(first + lane / 2, lane % 2, 2);
  }
};

// The mean over each of the lane's two rows, of the terms f(fragment, element).
template <int kDepth, typename F>
__device__ __forceinline__ Pack<float, 2> row_means(float share, F f) {
  Pack<float, 2> sums = {};
#pragma unroll
  for (int i = 0; i < 8 * kDepth; ++i) sums[half_of(i % 8)] += f(i / 8, i % 8);
  return add_across_lanes(sums, 1, 4) * share;
}

// A LayerNorm without its gain and shift. Returns the inverse deviations.
template <typename T, int kDepth>
__device__ __forceinline__ Pack<float, 2> normalise(const Call<T>& call, Accumulator (&x)[kDepth]) {
  const int left = call.normalised - lane_channel();
  const Pack<float, 2> mean = row_means<kDepth>(call.share, [&](int f, int e) { return x[f][e]; });
  Pack<float, 2> scale = row_means<kDepth>(call.share, [&](int f, int e) {
    if (f * kFragment + e / 4 * 2 < left) x[f][e] -= mean[half_of(e)];
    return x[f][e] * x[f][e];
  });
  // A row past the last stays zeros even if eps is 0.
  for (int r = 0; r < 2; ++r) scale[r] = fminf(rsqrtf(scale[r] + call.eps), FLT_MAX);
#pragma unroll
  for (int f = 0; f < kDepth; ++f) x[f].scale(scale[0], scale[1]);
  return scale;
}

// The warp's rows of x as the first layer takes them, and a LayerNorm's inverse deviations.
template <typename T, int kDepth>
struct Inputs {
  Fragment x[kDepth];
  Pack<float, 2> scale;

  __device__ __forceinline__ Inputs(const Call<T>& call,
                                    const typename WarpRows<T>::template Fetched<kDepth>& fetched) {
    Accumulator own[kDepth];
    fetched.unpack(own);
    if (call.norm_comes_first) scale = normalise(call, own);
#pragma unroll
    for (int f = 0; f < kDepth; ++f) x[f] = rounded<T>(own[f]);
  }

  // Starts to find the first layer's outputs from fragment `first` on. The products of more() go
  // with them, into `others`.
  template <typename Staged, int kCount, typename F, typename... Sums>
  __device__ __forceinline__ void start_layer(const Staged& staged, Accumulator (&sums)[kCount],
                                              int first, F more, Sums&... others) const {
#pragma unroll
    for (int f = 0; f < kCount; ++f) sums[f] = staged.bias.rows(first + f);
    const auto add = [&] {
#pragma unroll
      for (int f = 0; f < kDepth; ++f) {
        add_product<false>(sums, x[f], staged.weight, first * kFragment, f * kFragment);
      }
      more();
    };
    start_products<kHasWarpgroups<T>>(add, sums, others...);
  }
};

// Calls f<T, kDepth, kHasHidden>() for a call in a half type.
template <typename F>
auto dispatch_on_chip(const FeedForward& call, F f) {
  const auto by_depth = [&]<typename T, bool kHasHidden>() {
    return depth_of(call) == kDeep ? f.template operator()<T, kDeep, kHasHidden>()
                                   : f.template operator()<T, kShallow, kHasHidden>();
  };
  return dispatch_half(call.dtype, [&]<typename T>() {
    return call.hidden ? by_depth.template operator()<T, true>()
                       : by_depth.template operator()<T, false>();
  });
}

}  // namespace pointattn::block::dense
