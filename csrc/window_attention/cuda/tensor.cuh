// A pass of window_attention on the tensor cores, in the layout of sweep.cuh.
// Block:  a tile of own positions of one head, 64 for most shapes. It loads their windows' others
//         as many at a time, and 32 more at first.
// Warp:   16 own positions. It skips others outside their windows, and masks the pairs of
//         different windows, so that small windows share a block.
// Shared: both sides, and what Terms, a BiasTerms or TableTerms, needs to read the tables.
// A masked pair multiplies by zero, which would pass inf and NaN on to other windows. So any result
// that is not finite declines the call.
#pragma once

#include "window_attention/cuda/bias_terms.cuh"
#include "window_attention/cuda/table_terms.cuh"

namespace pointattn {

template <typename T, typename Shape, Pass pass, template <typename, typename, Pass> class TermsOf>
class TensorSweep {
  static constexpr int kChannels = Shape::kChannels, kDepth = kChannels / kBlock;
  static constexpr int kTile = Shape::kTile, kMostOthers = Shape::kMostOthers;
  static constexpr int kStep = 2;  // blocks of others that a warp takes at once
  static constexpr int kStride = kStep * kBlock;
  using Own = Fetch<T, Shape, pass, true>;
  using Others = Fetch<T, Shape, pass, false>;
  using Features = Matrix<T, kMostOthers, kChannels>;

  // Sums are rescaled only for an exponent that passes their reference by this much.
  static constexpr float kHeadroom = 4;

 public:
  using Terms = TermsOf<T, Shape, pass>;

  struct Shared {
    typename Terms::Own own;
    typename Terms::Others others;
    Normal normals[pass == Pass::keys ? kMostOthers : 1];
    unsigned claimed;
    typename Terms::Shared terms;
  };

  __device__ TensorSweep(const Sweep<T>& s, Shared& shared)
      : s_(s),
        shared_(shared),
        terms_(s, shared.terms, reinterpret_cast<float*>(&shared + 1), shared.own, shared.others),
        head_(blockIdx.x % s.heads) {}

  __device__ __forceinline__ void run() {
    const unsigned part = blockIdx.x / s_.heads, tiles = (s_.points - 1) / kTile + 1;
    if (pass != Pass::forward) s_.sums.clear(s_.sums_of(part, head_), threadIdx.x, Shape::kThreads);
    Plan plan = plan_tile(part * kTile, locate(part * kTile));
    for (unsigned tile = part, next = part + s_.parts; tile < tiles;) {
      const unsigned claimed =
          threadIdx.x == 0 ? s_.template claim<pass>(head_, next, s_.parts) : 0;
      const unsigned ahead = min(next, tiles - 1) * kTile;
      const int point = s_.sites[min(ahead + Own::row(), s_.points - 1u)].point;
      const Span span = locate(ahead);
      load_tile(tile * kTile, plan);
      if (threadIdx.x == 0) shared_.claimed = claimed;
      sweep(plan.others);
      s_.template prefetch<pass>(point, head_ * Shape::channels(s_));
      plan = plan_tile(ahead, span);
      end_tile(tile * kTile);
      tile = std::exchange(next, shared_.claimed);
    }
    terms_.finish();
    if (!is_sound_) *s_.declined = 1;
  }

 private:
  struct Span {
    unsigned begin, end;
  };

  // What a thread loads ahead of a tile.
  struct Plan {
    Span others;
    Site some, more, own;
    Member member;
  };

  __device__ __forceinline__ Plan plan_tile(unsigned first, Span others) const {
    return {others, Others::locate(s_, others.begin, others.end),
            Others::locate(s_, others.begin + kTile, min(others.begin + kMostOthers, others.end)),
            Own::locate(s_, first, s_.points),
            first + Own::row() < s_.points ? s_.members[first + Own::row()] : Member{}};
  }

  // The others of the tile that begins at `first`.
  __device__ __forceinline__ Span locate(unsigned first) const {
    const unsigned last = min(first + kTile, unsigned(s_.points)) - 1;
    return {unsigned(s_.members[first].begin), unsigned(s_.members[last].end)};
  }

  // Whether logits are scaled on their way into the exponent, which saves a product for each pair.
  __device__ __forceinline__ bool defers_scale() const {
    return !terms_.has_of_key() && s_.scale > 0;
  }

  __device__ __forceinline__ float to_exponent() const {
    return defers_scale() ? s_.scale * kLog2e : kLog2e;
  }

  __device__ __forceinline__ void deliver(const Others& others, int first) {
    others.deliver(terms_, shared_.others, first);
    if (pass != Pass::keys) return;
    shared_.normals[first + Others::row()] = normal_of(others.summary);
    is_sound_ &= fabs(others.summary.highest) <= kLargestLogit;
  }

  __device__ __forceinline__ void load_tile(unsigned first, const Plan& plan) {
    const unsigned begin = plan.others.begin;
    const Others some(s_, head_, begin, plan.some), more(s_, head_, begin + kTile, plan.more);
    const Own own(s_, head_, first, plan.own);
    __syncthreads();
    own.deliver(terms_, shared_.own);
    deliver(some, 0);
    if (warp_row() < kMostOthers - kTile) deliver(more, kTile);
    __syncwarp();
    begin_tile(plan.member, own.summary);
  }

  __device__ __forceinline__ void sweep(Span others) {
    const auto [begin, end] = others;
    int room = kMostOthers;
    for (unsigned start = begin;; start += room, room = kTile) {
      const int count = min(end - start, unsigned(room));
      terms_.begin_others(count);
      const Site located = Others::locate(s_, start + room, end);
      __syncthreads();

      // Steps begin at the warp's first window, on an even row, unless they would overrun.
      const int low = (max(any_.begin, start) - start) & ~1;
      const int high = min(max(any_.end, start) - start, unsigned(count));
      const int length = (high - low + kStride - 1) & -kStride;
#pragma unroll 1
      for (int row = min(low, room - length); row < high && low < high; row += kStride) {
        step(row, start + row);
      }
      if (start + room >= end) return;
      const Others next(s_, head_, start + room, located);
      __syncthreads();
      deliver(next, 0);
      __syncwarp();
    }
  }

  // The arguments are those of the row that the thread has loaded.
  __device__ __forceinline__ void begin_tile(Member member, Summary<float> summary) {
    terms_.begin_tile();
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      x_[d] = shared_.own.x.block(warp_row(), d * kBlock);
      if (Own::kHasY) y_[d] = shared_.own.y.block(warp_row(), d * kBlock);
      first_[d] = second_[d] = {};
    }
    sum_ = {};
    if (pass == Pass::queries) {
      summary.mean_grad += __shfl_xor_sync(kAllLanes, summary.mean_grad, 1);
      is_sound_ &= fabs(summary.highest) <= kLargestLogit;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto of_row = [&](auto x) { return __shfl_sync(kAllLanes, x, 2 * (quad() + 8 * r)); };
      points_[r] = of_row(member.point);
      windows_[r] = {of_row(unsigned(member.begin)), of_row(unsigned(member.end))};
      highest_[r] = -2 * kLargestLogit * kLog2e;
      if (pass == Pass::queries) {
        normals_[r] = normal_of(
            {of_row(summary.highest), of_row(summary.normaliser), of_row(summary.mean_grad)});
      }
    }
    summary_ = summary;
    const unsigned begin = member.begin, end = member.end;
    any_ = {__shfl_sync(kAllLanes, begin, 0), __reduce_max_sync(kAllLanes, end)};
    all_ = {__reduce_max_sync(kAllLanes, begin), __reduce_min_sync(kAllLanes, end)};
  }

  // sums[n] += own . the others from `row` on
  __device__ __forceinline__ void dot(Sums (&sums)[kStep], const Block (&own)[kDepth],
                                      const Features& others, int row) const {
#pragma unroll
    for (int n = 0; n < kStep; ++n) {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        multiply<T>(sums[n], own[d], others.factor(row + n * kBlock, d * kBlock));
      }
    }
  }

  // total += terms * the block of others at `row`
  __device__ __forceinline__ void weigh(Sums (&total)[kDepth], const Block& terms,
                                        const Features& others, int row) const {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      multiply<T>(total[d], terms, others.transposed_factor(row, d * kBlock));
    }
  }

  __device__ __forceinline__ void step(int row, unsigned position) {
    Sums logits[kStep], grads[kStep];
    dot(logits, x_, shared_.others.x, row);
    if (pass != Pass::forward) dot(grads, y_, shared_.others.y, row);
    terms_.add_of_query(logits, grads, row);
    if (!defers_scale()) {
#pragma unroll
      for (Sums& block : logits) block.scale(s_.scale, s_.scale);
      terms_.add_of_key(logits, row);
    }
    if (position < all_.begin || position + kStride > all_.end) mask(logits, position);
    if constexpr (pass == Pass::forward) {
      attend(logits, row);
    } else {
      pull_back(logits, grads, row);
    }
  }

  __device__ __forceinline__ void mask(Sums (&logits)[kStep], unsigned position) const {
    const auto from = [&](unsigned bound) {
      return __funnelshift_lc(0, ~0u, max(bound, position) - position);
    };
    unsigned columns[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      columns[r] = (from(windows_[r].begin) & ~from(windows_[r].end)) >> pair();
    }
#pragma unroll
    for (int e = 0; e < 8 * kStep; ++e) {
      if (!(columns[half_of(e)] >> (e / 4 * 8 + e % 2) & 1)) logits[e / 8][e % 8] = -INFINITY;
    }
  }

  __device__ __forceinline__ void attend(Sums (&logits)[kStep], int row) {
    float raised[] = {logits[0][0], logits[0][2]};
#pragma unroll
    for (int e = 0; e < 8 * kStep; ++e) {
      raised[half_of(e)] = fmax(raised[half_of(e)], logits[e / 8][e % 8]);
    }
    for (float& exponent : raised) exponent *= to_exponent();
    const float excess = fmax(raised[0] - highest_[0], raised[1] - highest_[1]);
    if (__any_sync(kAllLanes, excess > kHeadroom)) raise(raised);
#pragma unroll
    for (int n = 0; n < kStep; ++n) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        logits[n][e] = power_of_two(fma(logits[n][e], to_exponent(), -highest_[half_of(e)]));
      }
      // The sum is of the rounded weights, so that what the values have in common is kept.
      const Block weights = rounded<T>(logits[n]);
      multiply_half<T>(sum_, weights, ones<T>(), 0);
      weigh(first_, weights, shared_.others.y, row + n * kBlock);
      terms_.count(weights, {}, {}, row + n * kBlock);
    }
  }

  __device__ __forceinline__ void raise(const float (&exponents)[2]) {
    float factors[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float raised = fmax(highest_[r], reduce_lanes(exponents[r], 1, 4, Max{}));
      factors[r] = power_of_two(std::exchange(highest_[r], raised) - raised);
    }
    const auto changes = [&](int r) { return (sum_[2 * r] > 0) & (factors[r] < 1); };
    if (!__any_sync(kAllLanes, changes(0) | changes(1))) return;
#pragma unroll
    for (Sums& total : first_) total.scale(factors[0], factors[1]);
    sum_.scale(factors[0], factors[1]);
    terms_.rescale(factors[0], factors[1]);
  }

  __device__ __forceinline__ void pull_back(Sums (&logits)[kStep], Sums (&grads)[kStep], int row) {
#pragma unroll
    for (int n = 0; n < kStep; ++n) {
      const int first = row + n * kBlock;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const Normal query =
            pass == Pass::keys ? shared_.normals[first + column_of(e)] : normals_[half_of(e)];
        logits[n][e] = power_of_two(fma(logits[n][e], to_exponent(), -query.log_sum));
        grads[n][e] = logits[n][e] * fma(grads[n][e], query.varies, -query.mean_grad);
      }
      const Block weights = rounded<T>(logits[n]), logit_grads = rounded<T>(grads[n]);
      weigh(first_, logit_grads, shared_.others.x, first);
      if (pass == Pass::keys) {
        weigh(second_, weights, shared_.others.y, first);
      } else if (terms_.drifts()) {
        weigh(second_, weights, shared_.others.x, first);
        multiply_half<T>(sum_, logit_grads, ones<T>(), 0);
      }
      terms_.count(weights, logit_grads, grads[n], first);
    }
  }

  __device__ __forceinline__ void end_tile(unsigned first) {
    const auto scale_first = [&](float upper, float lower) {
#pragma unroll
      for (Sums& total : first_) total.scale(upper, lower);
    };
    if constexpr (pass == Pass::forward) {
      const float upper = normaliser(sum_[0]), lower = normaliser(sum_[2]);
      scale_first(upper, lower);
      terms_.add_values(first_, upper, lower);
    } else if constexpr (pass == Pass::queries) {
      recentre(first);
      terms_.add_grads(first_);
      scale_first(s_.scale, s_.scale);
    } else {
      scale_first(s_.scale, s_.scale);
      terms_.add_grads(first_);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (windows_[r].end > 0) write_row(r);
    }
  }

  // The gradients of a query's logits should add up to zero. What rounding has left of their sum
  // belongs to mean_grad, and would bring what the keys have in common into the gradient of q.
  __device__ __forceinline__ void recentre(unsigned first) {
    if (terms_.drifts()) {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) first_[d].add(second_[d], -sum_[0], -sum_[2]);
      terms_.recentre(sum_[0], sum_[2]);
    }
    const int lane = threadIdx.x % kBlock / 2 * 4;
    const float upper = __shfl_sync(kAllLanes, sum_[0], lane);
    const float lower = __shfl_sync(kAllLanes, sum_[2], lane);
    summary_.mean_grad += threadIdx.x % kWarp < kBlock ? upper : lower;
    if (threadIdx.x % 2 == 0 && first + Own::row() < s_.points) {
      s_.summaries[add_product(first + Own::row(), head_, s_.points)] = summary_;
    }
  }

  __device__ __forceinline__ void write_row(int r) {
    const int channels = Shape::channels(s_);
    const int64_t row = add_product(uint32_t(head_), points_[r], s_.heads),
                  start = row * channels + pair();
    float probe = 0;
    if (pass == Pass::forward) {
      const float highest = highest_[r] * (1 / kLog2e);
      is_sound_ &= fabs(highest) <= kLargestLogit;
      if (pair() == 0) s_.stats[row] = {highest, sum_[2 * r]};
    }
#pragma unroll
    for (int c = 0; c < kChannels; c += 8) {
      const auto write = [&](T* target, const Pack<float, 2>& pack) {
        const uint32_t word = rounded<T>(pack[0], pack[1]);
        if (Shape::kIsFixed || c + pair() < channels) {
          *reinterpret_cast<uint32_t*>(target + start + c) = word;
        }
        return widen(same_bits<Pack<T, 2>>(word));
      };
      const int e = c % kBlock / 2 + 2 * r;
      const Pack<float, 2> first{first_[c / kBlock][e], first_[c / kBlock][e + 1]};
      const Pack<float, 2> second{second_[c / kBlock][e], second_[c / kBlock][e + 1]};
      const Pack<float, 2> written = write(s_.first, first);
      probe += first[0] + first[1];
      if (pass == Pass::forward) write(s_.second, first + written * -1.f);
      if (pass == Pass::keys) write(s_.second, second), probe += second[0] + second[1];
    }
    is_sound_ &= isfinite(probe);
  }

  const Sweep<T>& s_;
  Shared& shared_;
  Terms terms_;
  const int head_;
  bool is_sound_ = true;

  Span any_, all_;  // the positions that any of the warp's rows attends to, and that all do
  Block x_[kDepth], y_[kDepth];
  Sums first_[kDepth], second_[kDepth], sum_;
  Summary<float> summary_;

  // Of the lane's two rows.
  int points_[2];
  Span windows_[2];
  float highest_[2];  // as exponents
  Normal normals_[2];
};

template <typename T, typename Shape, Pass pass, template <typename, typename, Pass> class Terms>
__global__ void __launch_bounds__(Shape::kThreads, Terms<T, Shape, pass>::kBlocks)
    window_tensor_kernel(const __grid_constant__ Sweep<T> sweep) {
#if __CUDA_ARCH__ >= 800
  using Kernel = TensorSweep<T, Shape, pass, Terms>;
  extern __shared__ uint4 shared[];
  if (__syncthreads_or(*sweep.declined)) return;
  Kernel(sweep, *reinterpret_cast<typename Kernel::Shared*>(shared)).run();
#else
  *sweep.declined = 1;
#endif
}

}  // namespace pointattn
