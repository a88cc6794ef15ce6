// The backward pass of a narrow FeedForward, which finds the hidden features again.
// Block:  every so many tiles of rows, each in two phases between barriers.
// Warp:   first it takes 16 of the first layer's outputs through all rows, and adds to its sums of
//         the weights' gradients, which stay in registers. Then half of the warps find dx for 16
//         rows each, while the others put the next tile's inputs and incoming gradient into shared
//         memory.
// Writes: each element of dx has one owner. A block's sums are one part of the parameters'
//         gradients.
#include "block/dense/cuda/chip.cuh"

namespace pointattn::block::dense {
namespace {

template <int kDepth>
constexpr int kTile = kOutputs<kDepth> / 2;  // rows

constexpr int kMostNarrow = kDeep * kFragment;
constexpr int kStride = 2;  // fragments of rows that the first phase takes at a time

// The gradients that the warps add up at the end.
enum NarrowSum { kOfSecondBias, kOfNormGain, kOfNormShift, kNarrowSums };

template <typename T, int kDepth, bool kHasHidden>
struct Shared {
  static constexpr int kRows = kTile<kDepth>, kWide = kOutputs<kDepth>;

  Parameters<T, kDepth, kHasHidden> staged;
  Banded<T, kRows> x;
  Banded<T, kHasHidden ? kRows : 8> grad;

  // The gradient of the first layer's outputs. That of hidden ones is transposed.
  Banded<T, kHasHidden ? kWide : kRows, kHasHidden ? kRows : kWide> flow;
  float scale[kRows];  // a LayerNorm's inverse deviations
};

// Where each gradient begins in a part.
struct Offsets {
  int second_weight, bias, narrow, size;

  Offsets(const FeedForward& call) {
    const auto whole_packs = [](int64_t count) { return static_cast<int>(ceil_div(count, 4) * 4); };
    second_weight = whole_packs(call.first().weight.numel());
    bias = second_weight + (call.hidden ? whole_packs(call.linear.weight.numel()) : 0);
    narrow = bias + kOutputs<kDeep>;
    size = narrow + kNarrowSums * kMostNarrow;
  }
};

template <typename T>
struct Grads : Call<T> {
  Paired<T> grad, skip, dx;
  Offsets offsets;
  float* parts;
};

template <typename Target>
__device__ __forceinline__ void put(Target& target, int row, int column, const Fragment& x) {
#if __CUDA_ARCH__ >= 900
  const int lane = threadIdx.x % kWarp;
  const int place = row * kBand + target.place(lane % 16, column + lane / 16 * 8);
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(target.elements + place))),
               "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
#else
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    const int place = target.place(row + row_of(2 * w), column + column_of(2 * w));
    *reinterpret_cast<uint32_t*>(target.elements + place) = x[w];
  }
#endif
}

// Adds up each of the lane's two rows of some fragments.
template <typename T, int kCount>
__device__ __forceinline__ Pack<float, 2> sum_rows(const Fragment (&x)[kCount]) {
  Accumulator sums;
#pragma unroll
  for (const Fragment& one : x) multiply_half<T>(sums, one, ones<T>(), 0);
  return {sums[0], sums[2]};
}

// Adds up a fragment's 16 rows. Of its four channels, a lane gets the one numbered lane / 8.
__device__ __forceinline__ float sum_columns(const Accumulator& x) {
  const Pack<float, 4> own = four_of(x, 0) + four_of(x, 1);
  const auto trade = [](float low, float high, int bit) {
    const bool is_high = threadIdx.x & bit;
    return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, bit);
  };
  const float half = trade(trade(own[0], own[2], 16), trade(own[1], own[3], 16), 8);
  return half + __shfl_xor_sync(kAllLanes, half, 4);
}

template <typename T, int kDepth, bool kHasHidden>
class Backward {
  static constexpr int kRows = kTile<kDepth>, kWarps = kChipThreads<kDepth> / kWarp;
  using Sums = Accumulator[kDepth];
  using Fetched = typename WarpRows<T>::template Fetched<kDepth>;

 public:
  __device__ explicit Backward(const Grads<T>& call) : call_(call) {}

  __device__ __forceinline__ void run() {
    const bool loads = warp_ >= kWarps / 2;
    const WarpRows<T> rows{blockIdx.x * kRows + own_row(), call_.rows};
    for (int tiles = 0; tiles < kAhead; ++tiles)
      after(rows, tiles).prefetch(loads ? call_.x : call_.grad);
    shared_.staged.stage(call_);
    if (norm_comes_last()) __syncthreads();
    // With a loop of their own, the loaders' registers can hold the next tile.
    kHasHidden ? take_tiles(rows, loads) : loads ? take_tiles(rows, true) : take_tiles(rows, false);
    write_sums();
  }

 private:
  // How many tiles L2 is ahead. Without a hidden layer, the next one is loaded in the first phase.
  static constexpr int kAhead = kHasHidden ? 1 : 2;

  __device__ __forceinline__ void take_tiles(WarpRows<T> rows, bool loads) {
    Fetched x, grad;
    const auto fetch = [&](const WarpRows<T>& wanted) {
      x = wanted.template fetch<kDepth>(call_.x);
      if (!kHasHidden) grad = wanted.template fetch<kDepth>(call_.grad);
    };
    if (loads && !kHasHidden) fetch(rows);
    for (; rows.first - own_row() < rows.count; rows = after(rows, 1)) {
      if (loads) {
        if (kHasHidden) fetch(rows);
        put_rows(rows, x, grad);
        if (!kHasHidden) fetch(after(rows, 1));
      } else {
        rows.prefetch(call_.skip);
      }
      after(rows, kAhead).prefetch(loads ? call_.x : call_.grad);
      meet();
      if (group_output() < flow_columns()) add_outputs();
      if constexpr (kHasHidden) add_second_bias(), show_factors<T>();
      loads ? meet() : find_dx(rows);
    }
  }

  __device__ __forceinline__ static WarpRows<T> after(const WarpRows<T>& rows, int tiles) {
    return {rows.first + tiles * gridDim.x * kRows, rows.count};
  }

  // The warp's first row in a tile, and the first outputs of the warp and of its group.
  __device__ __forceinline__ int own_row() const { return warp_ % (kWarps / 2) * kFragment; }
  __device__ __forceinline__ int own_output() const { return warp_ * kFragment; }
  __device__ __forceinline__ int group_output() const { return warp_ / kGroupWarps * kGroupRows; }

  // If the norm comes last, the terms of its gain's and its shift's gradient follow the outputs,
  // and are summed as those of the bias are.
  __device__ __forceinline__ bool norm_comes_last() const {
    return !kHasHidden && call_.norm_comes_last;
  }
  __device__ __forceinline__ int flow_columns() const {
    return norm_comes_last() ? kNarrowSums * kDepth * kFragment : call_.outputs;
  }

  // The barrier before each phase, which each half of the warps reaches in its own code.
  __device__ __forceinline__ static void meet() { asm volatile("barrier.sync 1;" ::: "memory"); }

  __device__ __forceinline__ void put_rows(const WarpRows<T>& rows, const Fetched& x,
                                           Fetched& next) {
    const Pack<float, 2> noise = rows.noise(call_.factors);
    const Inputs<T, kDepth> inputs(call_, x);
    if (kHasHidden) next = rows.template fetch<kDepth>(call_.grad);
#pragma unroll
    for (int f = 0; f < kDepth; ++f) put(shared_.x, own_row(), f * kFragment, inputs.x[f]);
    if (call_.norm_comes_first && lane_column() == 0) {
      for (int r = 0; r < 2; ++r) shared_.scale[own_row() + row_of(2 * r)] = inputs.scale[r];
    }
    if (norm_comes_last()) {
      put_through_norm(next, noise, inputs);
    } else {
#pragma unroll 1
      for (int first = 0; first * kFragment < call_.results; first += kDepth) {
        Sums grad;
        read_grad(next, noise, grad);
        if (!kHasHidden && (first + kDepth) * kFragment < call_.results) {
          next = rows.template fetch<kDepth>(call_.grad, first + kDepth);
        }
        put_grad(first, grad);
        if (kHasHidden) break;
      }
    }
    show_factors<T>();
  }

  __device__ __forceinline__ void read_grad(const Fetched& fetched, const Pack<float, 2>& noise,
                                            Sums& grad) const {
    fetched.unpack(grad);
#pragma unroll
    for (Accumulator& own : grad) own.scale(call_.factors.of(noise[0]), call_.factors.of(noise[1]));
  }

  __device__ __forceinline__ void put_grad(int first, const Sums& grad) {
#pragma unroll
    for (int f = 0; f < kDepth; ++f) {
      if constexpr (kHasHidden) {
        put(shared_.grad, own_row(), f * kFragment, rounded<T>(grad[f]));
      } else {
        put(shared_.flow, own_row(), (first + f) * kFragment, rounded<T>(grad[f]));
      }
    }
  }

  __device__ __forceinline__ void put_through_norm(const Fetched& fetched,
                                                   const Pack<float, 2>& noise,
                                                   const Inputs<T, kDepth>& inputs) {
    Sums normal, grad;
    inputs.start_layer(shared_.staged, normal, 0, [] {});
    finish_products<kHasWarpgroups<T>>(normal);
    const Pack<float, 2> scale = normalise(call_, normal);
    read_grad(fetched, noise, grad), put_grad(kOfNormShift * kDepth, grad);
#pragma unroll
    for (int f = 0; f < kDepth; ++f) {
      const Accumulator gain = shared_.staged.gain.rows(f);
      Accumulator terms;
#pragma unroll
      for (int e = 0; e < 8; ++e) terms[e] = grad[f][e] * normal[f][e];
      put(shared_.flow, own_row(), (kOfNormGain * kDepth + f) * kFragment, rounded<T>(terms));
#pragma unroll
      for (int e = 0; e < 8; ++e) grad[f][e] *= gain[e];
    }
    through_norm([&](int f, int e) { return normal[f][e]; }, scale, grad);
    put_grad(0, grad);
  }

  // Every product here has the outputs as its rows, so that its result is the next one's left
  // factor as it stands.
  __device__ __forceinline__ void add_outputs() {
#pragma unroll 1
    for (int row = 0; row < kRows; row += kStride * kFragment) {
      Fragment hidden[kStride], flow[kStride];
      if constexpr (kHasHidden) {
        find_hidden(row, hidden, flow);
      } else {
#pragma unroll
        for (int s = 0; s < kStride; ++s) {
          flow[s] = shared_.flow.transposed_fragment(row + s * kFragment, own_output());
        }
        dbias_ = dbias_ + sum_rows<T>(flow);
      }
      const auto add = [&](Sums& sums, const Fragment(&left)[kStride], const auto& right) {
#pragma unroll
        for (int s = 0; s < kStride; ++s) {
          add_product<true>(sums, left[s], right, row + s * kFragment, 0);
        }
      };
      if constexpr (kHasHidden) {
        const auto add_both = [&] {
          add(dweight_, flow, shared_.x), add(dsecond_weight_, hidden, shared_.grad);
        };
        start_products<kHasWarpgroups<T>>(add_both, dweight_, dsecond_weight_);
        finish_products<kHasWarpgroups<T>>(dweight_, dsecond_weight_);
      } else {
        start_products<kHasWarpgroups<T>>([&] { add(dweight_, flow, shared_.x); }, dweight_);
        finish_products<kHasWarpgroups<T>>(dweight_);
      }
    }
  }

  __device__ __forceinline__ void find_hidden(int row, Fragment (&hidden)[kStride],
                                              Fragment (&flow)[kStride]) {
    const auto& staged = shared_.staged;
    Accumulator values[kStride], flows[kStride];
#pragma unroll
    for (int i = 0; i < 8 * kStride; ++i) {
      values[i / 8][i % 8] = staged.bias.values[own_output() + row_of(i % 8)];
    }
    const auto add = [&] {
#pragma unroll
      for (int c = 0; c < kDepth * kFragment; c += kFragment) {
        add_product<false>(values, staged.weight, group_output(), c, shared_.x, row, c);
        add_product<false>(flows, staged.second_weight, group_output(), c, shared_.grad, row, c);
      }
    };
    start_products<kHasWarpgroups<T>>(add, values, flows);
    finish_products<kHasWarpgroups<T>>(values, flows);
#pragma unroll
    for (int s = 0; s < kStride; ++s) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const Activated<float> activated = gelu(values[s][e]);
        values[s][e] = activated.value, flows[s][e] *= activated.slope;
        dbias_[half_of(e)] += flows[s][e];
      }
      hidden[s] = rounded<T>(values[s]), flow[s] = rounded<T>(flows[s]);
      put(shared_.flow, own_output(), row + s * kFragment, flow[s]);
    }
  }

  // A warp sums a fragment of the channels over a quarter of the rows.
  __device__ __forceinline__ void add_second_bias() {
    Fragment grad[kRows / 4 / kFragment];
#pragma unroll
    for (int i = 0; i < kRows / 4 / kFragment; ++i) {
      const int row = warp_ / kDepth * (kRows / 4) + i * kFragment;
      grad[i] = shared_.grad.transposed_fragment(row, warp_ % kDepth * kFragment);
    }
    dsecond_bias_ = dsecond_bias_ + sum_rows<T>(grad);
  }

  // It reads before the barrier what the other warps overwrite after it.
  __device__ __forceinline__ void find_dx(const WarpRows<T>& rows) {
    Sums dx;
    if (!kHasHidden) multiply_flow(dx);
    Fragment normal[kDepth];
#pragma unroll
    for (int f = 0; f < kDepth; ++f) normal[f] = shared_.x.fragment(own_row(), f * kFragment);
    const float* const scales = shared_.scale + own_row() + lane_row();
    const Pack<float, 2> scale{scales[0], scales[8]};
    meet();
    if (!call_.dx) return;
    if (kHasHidden) multiply_flow(dx);
    if (call_.norm_comes_first) {
      const auto x = [&](int f, int e) {
        return widen(same_bits<Pack<T, 2>>(normal[f][e / 2]))[e % 2];
      };
      through_norm(x, scale, dx);
    }
#pragma unroll
    for (int first = 0; first < kDepth; first += 2) {
      Accumulator out[2];
      rows.template fetch<2>(call_.skip, first).unpack(out);
      out[0].add(dx[first], 1, 1), out[1].add(dx[first + 1], 1, 1);
      rows.write(call_.dx, out, first);
    }
  }

  __device__ __forceinline__ void multiply_flow(Sums& dx) {
    const auto& weight = shared_.staged.weight;
#pragma unroll 1
    for (int first = 0; first < call_.outputs; first += kDepth * kFragment) {
      Fragment flow[kDepth];
#pragma unroll
      for (int f = 0; f < kDepth * !kHasHidden; ++f) {
        flow[f] = shared_.flow.fragment(own_row(), first + f * kFragment);
      }
      const auto add = [&] {
#pragma unroll
        for (int f = 0; f < kDepth; ++f) {
          const int output = first + f * kFragment, row = own_row() / kGroupRows * kGroupRows;
          if constexpr (kHasHidden) {
            add_product<true>(dx, shared_.flow, output, row, weight, output, 0);
          } else {
            add_product<true>(dx, flow[f], weight, output, 0);
          }
        }
      };
      start_products<kHasWarpgroups<T>>(add, dx);
      finish_products<kHasWarpgroups<T>>(dx);
    }
  }

  // x(fragment, element) gives the normalised rows. Channels past the last stay zeros.
  template <typename F>
  __device__ __forceinline__ void through_norm(F x, const Pack<float, 2>& scale, Sums& dx) const {
    const int left = call_.normalised - lane_channel();
    const auto mean = row_means<kDepth>(call_.share, [&](int f, int e) { return dx[f][e]; });
    const auto along =
        row_means<kDepth>(call_.share, [&](int f, int e) { return dx[f][e] * x(f, e); });
#pragma unroll
    for (int i = 0; i < 8 * kDepth; ++i) {
      const int f = i / 8, e = i % 8, r = half_of(e);
      if (f * kFragment + e / 4 * 2 < left) dx[f][e] -= mean[r];
      dx[f][e] = (dx[f][e] - along[r] * x(f, e)) * scale[r];
    }
  }

  __device__ __forceinline__ int output(int r) const {
    return channel_at(own_output() + row_of(2 * r));
  }

  // The first layer's sums are those of its folded form, and give the norm's gradients too.
  __device__ __forceinline__ void unfold(float (&sums)[kNarrowSums][kMostNarrow]) {
    const auto fetched = call_.weight.stored.template fetch<2 * kDepth>([&](int i) {
      return Place{uint32_t(output(i % 2)), lane_channel(), output(i % 2) < call_.outputs,
                   i / 2 * kFragment};
    });
    Sums weight;
    typename WarpRows<T>::template Fetched<kDepth>{fetched}.unpack(weight);
#pragma unroll
    for (int f = 0; f < kDepth; ++f) {
      const Accumulator gain = shared_.staged.gain.rows(f), shift = shared_.staged.shift.rows(f);
      Accumulator dgain, dshift;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float dbias = dbias_[half_of(e)];
        if (output(half_of(e)) < call_.outputs) {
          dgain[e] = weight[f][e] * dweight_[f][e], dshift[e] = weight[f][e] * dbias;
        }
        dweight_[f][e] = dweight_[f][e] * gain[e] + dbias * shift[e];
      }
      const int channel = f * kFragment + lane_channel() + threadIdx.x % kWarp / 8;
      const float of_gain = sum_columns(dgain), of_shift = sum_columns(dshift);
      if (threadIdx.x % 8 < 4)
        sums[kOfNormGain][channel] = of_gain, sums[kOfNormShift][channel] = of_shift;
    }
  }

  __device__ __forceinline__ void write_sums() {
    const Offsets& offsets = call_.offsets;
    float* const part = call_.parts + int64_t{blockIdx.x} * offsets.size;
    const auto of_warps = reinterpret_cast<float (*)[kNarrowSums][kMostNarrow]>(&shared_.flow);
    static_assert(sizeof(shared_.flow) >= kWarps * sizeof(*of_warps));
    if (kHasHidden) dbias_ = add_across_lanes(dbias_, 1, 4);
    __syncthreads();
    if (call_.norm_comes_first) unfold(of_warps[warp_]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (lane_column() == 0) part[offsets.bias + output(r)] = dbias_[r];
#pragma unroll
      for (int f = 0; f < kDepth * kHasHidden; ++f) {
        const int channel = channel_at(f * kFragment + row_of(2 * r));
        if (lane_column() == 0)
          of_warps[warp_][kOfSecondBias][channel] = f == warp_ % kDepth ? dsecond_bias_[r] : 0;
      }
      if (output(r) >= call_.outputs) continue;
      float* const first = part + output(r) * call_.x.width() + lane_channel();
      float* const second =
          part + offsets.second_weight + lane_channel() * call_.outputs + output(r);
#pragma unroll
      for (int i = 0; i < 4 * kDepth; ++i) {
        const int f = i / 4, e = element_of(r, i % 4), further = f * kFragment + i % 4;
        if (i % 2 == 0 && further < call_.x.width() - lane_channel()) {
          *reinterpret_cast<float2*>(first + further) = {dweight_[f][e], dweight_[f][e + 1]};
        }
        if (kHasHidden && further < call_.results - lane_channel()) {
          second[further * call_.outputs] = dsecond_weight_[f][e];
        }
      }
    }
    __syncthreads();
    const int which = threadIdx.x / kMostNarrow, channel = threadIdx.x % kMostNarrow;
    if (which >= kNarrowSums || channel >= kDepth * kFragment) return;
    float sum = 0;
    for (int warp = 0; warp < kWarps; ++warp) sum += of_warps[warp][which][channel];
    part[offsets.narrow + threadIdx.x] = sum;
  }

  const Grads<T>& call_;
  Shared<T, kDepth, kHasHidden>& shared_ = aligned_shared<Shared<T, kDepth, kHasHidden>>();
  const int warp_ = warp_index();

  Sums dweight_, dsecond_weight_;  // The second is transposed.
  Pack<float, 2> dbias_ = {}, dsecond_bias_ = {};
};

template <typename T, int kDepth, bool kHasHidden>
__global__ void __launch_bounds__(kChipThreads<kDepth>, kDepth == kDeep ? 1
                                                        : kHasHidden    ? 2
                                                                        : 3)
    feed_forward_backward_kernel(const __grid_constant__ Grads<T> call) {
  if constexpr (kHasTensorCores<T>) Backward<T, kDepth, kHasHidden>(call).run();
}

}  // namespace

template <>
bool Kernels<Target::cuda>::fits_on_chip(const FeedForward& call, const Optional& grad,
                                         const Optional& skip) {
  const bool is_half = call.dtype == ScalarType::Half;
  if ((!is_half && call.dtype != ScalarType::BFloat16) || narrow_channels(call) > kMostNarrow ||
      call.first().weight.size(0) > kOutputs<kDeep>) {
    return false;
  }
  const auto has_pairs = [](const Optional& x) { return Operand<Half>(x).unit() > 1; };
  const Optional operands[] = {call.x, call.first().weight, call.linear.weight, call.residual, grad,
                               skip};
  if ((call.hidden && call.activation != Activation::gelu) || call.out_channels() % 2 ||
      !std::ranges::all_of(operands, has_pairs)) {
    return false;
  }
  const Launcher launch(call.x);
  const size_t bytes = dispatch_on_chip(call, [&]<typename T, int kDepth, bool kHasHidden>() {
    return sizeof(Shared<T, kDepth, kHasHidden>);
  });
  return bytes <= launch.most_shared_bytes() && (is_half || launch.architecture() >= 80);
}

template <>
std::vector<Total> Kernels<Target::cuda>::backward_on_chip(const FeedForward& call,
                                                           const FeedForwardGrads& given) {
  const Offsets offsets(call);
  const Tensor parts = dispatch_on_chip(call, [&]<typename T, int kDepth, bool kHasHidden>() {
    const Launcher launch(call.x);
    const auto kernel = feed_forward_backward_kernel<T, kDepth, kHasHidden>;
    constexpr size_t kBytes = sizeof(Shared<T, kDepth, kHasHidden>);
    const int64_t blocks =
        std::min<int64_t>(ceil_div(call.x.size(0), kTile<kDepth>),
                          launch.resident_blocks(kernel, kChipThreads<kDepth>, kBytes));
    const Tensor parts = empty(call.x, {blocks, offsets.size}, ScalarType::Float);
    const Grads<T> grads{Call<T>(call), {given.grad}, given.skip,
                         given.dx,      offsets,      output_data<float>(parts)};
    launch(kernel, blocks, kChipThreads<kDepth>, kBytes, grads);
    return parts;
  });
  std::vector<Total> totals;
  const auto add = [&](const Optional& target, int first) {
    if (target) totals.push_back({parts, first, *target});
  };
  add(call.hidden ? given.dhidden_weight : given.dweight, 0);
  add(call.hidden ? given.dhidden_bias : given.dbias, offsets.bias);
  if (call.hidden) {
    add(given.dweight, offsets.second_weight);
    add(given.dbias, offsets.narrow + kOfSecondBias * kMostNarrow);
  }
  const auto add_norm = [&](const Optional& target, NarrowSum sum) {
    add(target, call.norm_comes_last ? offsets.bias + sum * depth_of(call) * kFragment
                                     : offsets.narrow + sum * kMostNarrow);
  };
  add_norm(given.dgain, kOfNormGain), add_norm(given.dshift, kOfNormShift);
  return totals;
}

}  // namespace pointattn::block::dense
