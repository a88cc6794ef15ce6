// A pass of window_attention with tables on the tensor cores, in the layout of sweep.cuh.
// Block:  a tile of own positions of one head, 64 of them. It loads their windows' others
//         as many at a time, and 32 more at first.
// Warp:   16 own positions. It skips others outside their windows, and masks the pairs of
//         different windows, so that small windows share a block.
// Shared: both sides, and what its Terms need to read the tables. The kernel itself computes plain
//         attention, and calls them at each stage. A new kind of term is a new such class.
#pragma once

#include "attention/window/cuda/bias_terms.cuh"
#include "attention/window/cuda/row_target.cuh"
#include "attention/window/cuda/table_terms.cuh"

namespace pointattn::attention::window {

template <typename T, typename Traits, Pass pass, template <typename, typename, Pass> class TermsOf>
class TensorSweep {
  static constexpr int kChannels = Traits::kChannels, kDepth = kChannels / kFragment;
  static constexpr int kTile = Traits::kTile, kMostOthers = Traits::kMostOthers;
  static constexpr int kStride = kStep * kFragment;
  using Own = Fetch<T, Traits, pass, true>;
  using Others = Fetch<T, Traits, pass, false>;
  using Features = Matrix<T, kMostOthers, kChannels>;

 public:
  using Terms = TermsOf<T, Traits, pass>;

  struct Shared {
    typename Terms::Own own;
    typename Terms::Others others;
    RowStats row_stats[pass == Pass::keys ? kMostOthers : 1];
    unsigned claimed;
    typename Terms::Shared terms;
  };

  __device__ TensorSweep(const WindowView<T>& view, Shared& shared)
      : view_(view),
        shared_(shared),
        terms_(view, shared.terms, reinterpret_cast<float*>(&shared + 1), shared.own,
               shared.others),
        head_(blockIdx.x % view.heads) {}

  __device__ __forceinline__ void run() {
    const unsigned part = blockIdx.x / view_.heads, tiles = (own().count - 1) / kTile + 1;
    Plan plan = plan_tile(part * kTile, locate(part * kTile));
    for (unsigned tile = part, next = part + view_.parts; tile < tiles;) {
      const unsigned claimed =
          threadIdx.x == 0 ? view_.template claim<pass>(head_, next, view_.parts) : 0;
      const unsigned ahead = min(next, tiles - 1) * kTile;
      const int point = own().sites[min(ahead + Own::row(), own().count - 1u)].point;
      const Span span = locate(ahead);
      if (plan.others.begin == plan.others.end) {
        plan = plan_tile(ahead, span);
        __syncthreads();
        if (threadIdx.x == 0) shared_.claimed = claimed;
        __syncthreads();
        tile = std::exchange(next, shared_.claimed);
        continue;
      }
      load_tile(tile * kTile, plan);
      if (threadIdx.x == 0) shared_.claimed = claimed;
      sweep(plan.others);
      view_.template prefetch<pass>(point, head_ * Traits::channels(view_));
      plan = plan_tile(ahead, span);
      end_tile(tile * kTile);
      tile = std::exchange(next, shared_.claimed);
    }
    terms_.finish();
  }

 private:
  __device__ __forceinline__ const Positions& own() const { return view_.own(pass); }

  __device__ __forceinline__ bool takes(unsigned tile) const {
    if (!Terms::kHasValues) return true;
    const int values = own().tile_values[tile];
    return values > view_.served_values && values <= Traits::kValues;
  }

  // What a thread loads ahead of a tile.
  struct Plan {
    Span others;
    Site some, more, own;
    Member member;
  };

  __device__ __forceinline__ Plan plan_tile(unsigned first, Span others) const {
    return {
        others, Others::locate(view_, others.begin, others.end),
        Others::locate(view_, others.begin + kTile, min(others.begin + kMostOthers, others.end)),
        Own::locate(view_, first, own().count),
        first + Own::row() < own().count ? own().members[first + Own::row()] : Member{}};
  }

  // The others of the tile that begins at `first`; none if it is not for this kernel.
  __device__ __forceinline__ Span locate(unsigned first) const {
    const unsigned last = min(first + kTile, unsigned(own().count)) - 1;
    const unsigned begin = own().members[first].begin, end = own().members[last].end;
    return {begin, takes(first / kTile) ? end : begin};
  }

  // Whether logits are scaled on their way into the exponent, which saves a product for each pair.
  __device__ __forceinline__ bool defers_scale() const {
    return !terms_.has_after_scale() && view_.scale > 0;
  }

  __device__ __forceinline__ float to_exponent() const {
    return defers_scale() ? view_.scale * kLog2e : kLog2e;
  }

  __device__ __forceinline__ void deliver(const Others& others, int first) {
    others.deliver(terms_, shared_.others, first);
    if (pass != Pass::keys) return;
    shared_.row_stats[first + Others::row()] = row_stats<T>(others.summary);
  }

  __device__ __forceinline__ void load_tile(unsigned first, const Plan& plan) {
    const unsigned begin = plan.others.begin;
    const Others some(view_, head_, begin, plan.some), more(view_, head_, begin + kTile, plan.more);
    const Own own(view_, head_, first, plan.own);
    __syncthreads();
    own.deliver(terms_, shared_.own);
    deliver(some, 0);
    if (warp_row() < kMostOthers - kTile) deliver(more, kTile);
    __syncwarp();
    begin_tile(first, plan.member, own.summary);
  }

  __device__ __forceinline__ void sweep(Span others) {
    const auto [begin, end] = others;
    int room = kMostOthers;
    for (unsigned start = begin;; start += room, room = kTile) {
      const int count = min(end - start, unsigned(room));
      terms_.begin_others(count);
      const Site located = Others::locate(view_, start + room, end);
      __syncthreads();

      // Steps begin at the warp's first window, on an even row, unless they would overrun.
      const int low = min(max(any_.begin, start) - start, unsigned(room)) & ~1;
      const int high = min(max(any_.end, start) - start, unsigned(count));
      const int length = (high - low + kStride - 1) & -kStride;
#pragma unroll 1
      for (int row = min(low, room - length); row < high && low < high; row += kStride) {
        step(row, start + row);
      }
      if (start + room >= end) return;
      const Others next(view_, head_, start + room, located);
      __syncthreads();
      deliver(next, 0);
      __syncwarp();
    }
  }

  // The arguments are those of the row that the thread has loaded.
  __device__ __forceinline__ void begin_tile(unsigned first, Member member,
                                             Summary<float> summary) {
    terms_.begin_tile();
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      x_[d] = shared_.own.x.fragment(warp_row(), d * kFragment);
      if (Own::kHasY) y_[d] = shared_.own.y.fragment(warp_row(), d * kFragment);
      result_[d] = dv_[d] = mean_key_[d] = {};
    }
    softmax_.sum = sum_ = {};
    if (pass == Pass::queries) {
      summary.minus_delta += __shfl_xor_sync(kAllLanes, summary.minus_delta, 1);
      if (member.end > 0 && isnan(lse_of<T>(summary))) {
        view_.leave(pass, head_, first + Own::row(), Left::result_and_sums);
        member.end = 0;
      }
    }
    if (member.is_left() || member.end == 0) member = {}, summary.normaliser = 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto of_row = [&](auto x) {
        return __shfl_sync(kAllLanes, x, 2 * (lane_row() + 8 * r));
      };
      points_[r] = of_row(member.point);
      windows_[r] = {of_row(unsigned(member.begin)), of_row(unsigned(member.end))};
      softmax_.begin(r);
      if (pass == Pass::queries) {
        row_stats_[r] = row_stats<T>(
            {of_row(summary.highest), of_row(summary.normaliser), of_row(summary.minus_delta)});
      }
    }
    summary_ = summary;
    const unsigned begin = member.begin, end = member.end;
    any_ = {__reduce_min_sync(kAllLanes, end > 0 ? begin : ~0u), __reduce_max_sync(kAllLanes, end)};
    all_ = {__reduce_max_sync(kAllLanes, begin), __reduce_min_sync(kAllLanes, end)};
  }

  // sums[n] += own . the others from `row` on
  __device__ __forceinline__ void dot(StepValues& sums, const Fragment (&own)[kDepth],
                                      const Features& others, int row) const {
#pragma unroll
    for (int n = 0; n < kStep; ++n) {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        multiply<T>(sums[n], own[d], others.fragment_b(row + n * kFragment, d * kFragment));
      }
    }
  }

  // total += terms * the fragment of others at `row`
  __device__ __forceinline__ void weigh(Accumulator (&total)[kDepth], const Fragment& terms,
                                        const Features& others, int row) const {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      multiply<T>(total[d], terms, others.transposed_fragment_b(row, d * kFragment));
    }
  }

  __device__ __forceinline__ void step(int row, unsigned position) {
    StepValues logits, dweights;
    dot(logits, x_, shared_.others.x, row);
    if (pass != Pass::forward) dot(dweights, y_, shared_.others.y, row);
    terms_.add_before_scale(logits, dweights, row);
    if (!defers_scale()) {
#pragma unroll
      for (Accumulator& block : logits) block.scale(view_.scale, view_.scale);
      terms_.add_after_scale(logits, row);
    }
    if (position < all_.begin || position + kStride > all_.end)
      mask(logits, windows_[0], windows_[1], position);
    if constexpr (pass == Pass::forward) {
      attend(logits, row);
    } else {
      pull_back(logits, dweights, row);
    }
  }

  __device__ __forceinline__ void attend(StepValues& logits, int row) {
    softmax_.raise(logits, to_exponent(), [&](float upper, float lower) { rescale(upper, lower); });
#pragma unroll
    for (int n = 0; n < kStep; ++n) {
      const Fragment weights = rounded<T>(softmax_.weights(logits[n], to_exponent()));
      multiply_half<T>(softmax_.sum, weights, ones<T>(), 0);
      weigh(result_, weights, shared_.others.y, row + n * kFragment);
      terms_.accumulate(weights, {}, {}, row + n * kFragment);
    }
  }

  __device__ __forceinline__ void rescale(float upper, float lower) {
#pragma unroll
    for (Accumulator& total : result_) total.scale(upper, lower);
    if (pass == Pass::forward) terms_.rescale(upper, lower);
  }

  __device__ __forceinline__ void pull_back(StepValues& logits, StepValues& dweights, int row) {
#pragma unroll
    for (int n = 0; n < kStep; ++n) {
      const int first = row + n * kFragment;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const RowStats query =
            pass == Pass::keys ? shared_.row_stats[first + column_of(e)] : row_stats_[half_of(e)];
        logits[n][e] = weight_of<T>(logits[n][e], to_exponent(), query.lse);
        dweights[n][e] = logits[n][e] * fma(dweights[n][e], query.varies, query.minus_delta);
      }
      const Fragment weights = rounded<T>(logits[n]), dlogits = rounded<T>(dweights[n]);
      weigh(result_, dlogits, shared_.others.x, first);
      if (pass == Pass::keys) {
        weigh(dv_, weights, shared_.others.y, first);
      } else if (terms_.needs_recentring()) {
        weigh(mean_key_, weights, shared_.others.x, first);
        multiply_half<T>(sum_, dlogits, ones<T>(), 0);
      }
      terms_.accumulate(weights, dlogits, dweights[n], first);
    }
  }

  __device__ __forceinline__ void end_tile(unsigned first) {
    if (pass == Pass::forward) rescale(normaliser(softmax_.sum[0]), normaliser(softmax_.sum[2]));
    if (pass == Pass::queries) recentre(first);
    if (pass == Pass::keys) rescale(view_.scale, view_.scale);
    terms_.end_tile(result_);
    if (pass == Pass::queries) rescale(view_.scale, view_.scale);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool exists = windows_[r].end > 0;
      const RowTarget<T, pass> target{view_, points_[r], head_, 0,
                                      exists ? Traits::channels(view_) : -1};
      const bool is_sound = target.template write<kChannels>(r, result_, dv_, softmax_);
      if (!exists || (is_sound && !terms_.has_dropped(r))) continue;
      view_.leave(pass, head_, first + warp_row() + lane_row() + 8 * r,
                  terms_.has_dropped(r) ? Left::result_and_sums : Left::result);
    }
  }

  // The gradients of a query's logits should add up to zero. What rounding has left of their sum
  // belongs to delta, and would bring what the keys have in common into the gradient of q.
  __device__ __forceinline__ void recentre(unsigned first) {
    if (terms_.needs_recentring()) {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) result_[d].add(mean_key_[d], -sum_[0], -sum_[2]);
      terms_.recentre(sum_[0], sum_[2]);
    }
    const int lane = threadIdx.x % kFragment / 2 * 4;
    const float upper = __shfl_sync(kAllLanes, sum_[0], lane);
    const float lower = __shfl_sync(kAllLanes, sum_[2], lane);
    summary_.minus_delta -= threadIdx.x % kWarp < kFragment ? upper : lower;
    if (threadIdx.x % 2 == 0 && first + Own::row() < own().count) {
      view_.summaries[add_product(first + Own::row(), head_, own().count)] = summary_;
    }
  }

  const WindowView<T>& view_;
  Shared& shared_;
  Terms terms_;
  const int head_;

  Span any_, all_;  // the positions that any of the warp's rows attends to, and that all do
  Fragment x_[kDepth], y_[kDepth];  // as in Side
  Accumulator result_[kDepth];      // out, dq or dk
  Accumulator dv_[kDepth];
  Accumulator mean_key_[kDepth];  // under the weights, for recentre()
  Accumulator sum_;               // of dlogits, likewise
  FragmentSoftmax<T> softmax_;
  Summary<float> summary_;

  // Of the lane's two rows.
  int points_[2];
  Span windows_[2];
  RowStats row_stats_[2];
};

template <typename T, typename Traits, Pass pass, template <typename, typename, Pass> class Terms>
__global__ void __launch_bounds__(Traits::kThreads, Terms<T, Traits, pass>::kBlocksPerSm)
    window_tensor_kernel(const __grid_constant__ WindowView<T> view) {
#if __CUDA_ARCH__ >= 800
  using Kernel = TensorSweep<T, Traits, pass, Terms>;
  extern __shared__ uint4 shared[];
  if (view.served_values > 0 && *view.most_values <= view.served_values) return;
  if (Kernel::Terms::kHasValues && view.is_all_left()) return;
  Kernel(view, *reinterpret_cast<typename Kernel::Shared*>(shared)).run();
#endif
}

}  // namespace pointattn::attention::window
