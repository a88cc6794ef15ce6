// A narrow FeedForward on the tensor cores, whose hidden features never leave the registers.
// Block:  stages the parameters once; its groups of warps then work by themselves.
// Warp:   16 rows of every so many runs of 64. It takes the hidden channels 32 at a time.
// Writes: each element has one owner.
#include "block/dense/cuda/chip.cuh"

namespace pointattn::block::dense {
namespace {

constexpr int kSlice = 2;  // fragments of hidden channels

template <typename T>
struct Forward : Call<T> {
  Paired<T> residual, out;
};

template <typename T, int kDepth, bool kHasHidden>
__global__ void __launch_bounds__(kChipThreads<kDepth>, kDepth == kDeep ? 1 : 3)
    feed_forward_kernel(const __grid_constant__ Forward<T> call) {
  if constexpr (kHasTensorCores<T>) {
    auto& staged = aligned_shared<Parameters<T, kDepth, kHasHidden>>();
    const uint32_t warp = warp_index(), own = warp % kGroupWarps * kFragment;
    const uint32_t step = gridDim.x * kDepth * kGroupRows;
    WarpRows<T> rows{(warp / kGroupWarps * gridDim.x + blockIdx.x) * kGroupRows + own, call.rows};
    rows.prefetch(call.x);
    staged.stage(call);
    __syncthreads();

    for (; rows.first - own < call.rows; rows.first += step) {
      const auto fetched = rows.template fetch<kDepth>(call.x);
      const Pack<float, 2> noise = rows.noise(call.factors);
      rows.prefetch(call.residual);
      const Inputs<T, kDepth> inputs(call, fetched);
      WarpRows<T>{rows.first + step, call.rows}.prefetch(call.x);

      const auto finish = [&](Accumulator(&sums)[kDepth], int first) {
        const auto residual = rows.template fetch<kDepth>(call.residual, first);
        finish_products<kHasWarpgroups<T>>(sums);
        if (!kHasHidden && call.norm_comes_last) {
          normalise(call, sums);
#pragma unroll
          for (int f = 0; f < kDepth; ++f) {
            const Accumulator gain = staged.gain.rows(f), shift = staged.shift.rows(f);
#pragma unroll
            for (int e = 0; e < 8; ++e) sums[f][e] = sums[f][e] * gain[e] + shift[e];
          }
        }
        Accumulator out[kDepth];
        residual.unpack(out);
#pragma unroll
        for (int f = 0; f < kDepth; ++f) {
          out[f].add(sums[f], call.factors.of(noise[0]), call.factors.of(noise[1]));
        }
        rows.write(call.out, out, first);
      };

      Accumulator sums[kDepth];
      if constexpr (kHasHidden) {
#pragma unroll
        for (int f = 0; f < kDepth; ++f) sums[f] = staged.second_bias.rows(f);
        Accumulator hidden[kSlice];
        inputs.start_layer(staged, hidden, 0, [] {});
        finish_products<kHasWarpgroups<T>>(hidden);
#pragma unroll 1
        for (unsigned first = 0; first * kFragment < call.outputs; first += kSlice) {
          Fragment factors[kSlice];
#pragma unroll
          for (int f = 0; f < kSlice; ++f) {
#pragma unroll
            for (float& value : hidden[f].values) value = gelu(value).value;
            factors[f] = rounded<T>(hidden[f]);
          }
          const auto second_layer = [&] {
#pragma unroll
            for (int f = 0; f < kSlice; ++f) {
              add_product<true>(sums, factors[f], staged.second_weight, (first + f) * kFragment, 0);
            }
          };
          // One wait serves this slice and the next. That after the last is not used.
          inputs.start_layer(staged, hidden, (first + kSlice) % (4 * kDepth), second_layer, sums);
          finish_products<kHasWarpgroups<T>>(hidden, sums);
        }
        finish(sums, 0);
      } else {
#pragma unroll 1
        for (int first = 0; first * kFragment < call.outputs; first += kDepth) {
          inputs.start_layer(staged, sums, first, [] {});
          finish(sums, first);
        }
      }
    }
  }
}

}  // namespace

template <>
void Kernels<Target::cuda>::forward_on_chip(const FeedForward& call, const Tensor& out) {
  dispatch_on_chip(call, [&]<typename T, int kDepth, bool kHasHidden>() {
    const Launcher launch(out);
    const auto kernel = feed_forward_kernel<T, kDepth, kHasHidden>;
    constexpr size_t kBytes = sizeof(Parameters<T, kDepth, kHasHidden>);
    const int64_t blocks =
        std::min<int64_t>(ceil_div(out.size(0), kGroupRows),
                          launch.resident_blocks(kernel, kChipThreads<kDepth>, kBytes));
    launch(kernel, blocks, kChipThreads<kDepth>, kBytes,
           Forward<T>{Call<T>(call), call.residual, {out}});
  });
}

}  // namespace pointattn::block::dense
