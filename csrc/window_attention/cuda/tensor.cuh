// A pass of window_attention on the tensor cores, in the layout of sweep.cuh.
// Block:  a tile of 64 own positions of one head. It loads their windows' others 64 at a time.
// Warp:   16 own positions. It skips others outside their windows, and masks the pairs of
//         different windows, so that small windows share a block.
// Shared: both tiles, and what Terms, a BiasTerms or TableTerms, needs to read the tables.
// A masked pair multiplies by zero, which would pass inf and NaN on to other windows. So any result
// that is not finite declines the call.
#pragma once

#include "window_attention/cuda/bias_terms.cuh"
#include "window_attention/cuda/table_terms.cuh"

namespace pointattn {

template <typename T, int kChannels, Pass pass, template <typename, int, Pass> class TermsOf>
class TensorSweep {
  static constexpr int kDepth = kChannels / kBlock;
  static constexpr int kStep = 2;  // blocks of others that a warp takes at once
  using Own = Fetch<T, kChannels, pass, true>;
  using Others = Fetch<T, kChannels, pass, false>;

 public:
  using Terms = TermsOf<T, kChannels, pass>;

  struct Shared {
    typename Terms::Tile own, others;
    typename Terms::Shared terms;
  };

  __device__ TensorSweep(const Sweep<T>& s, Shared& shared)
      : s_(s),
        own_(shared.own),
        others_(shared.others),
        terms_(s, shared.terms, reinterpret_cast<float*>(&shared + 1), own_, others_),
        head_(blockIdx.x % s.heads) {}

  __device__ __forceinline__ void run() {
    const int part = blockIdx.x / s_.heads;
    for (int tile = part; tile <= (s_.points - 1) / kTile; tile += s_.parts) {
      sweep(tile * kTile);
      end_tile(tile == part);
    }
    terms_.finish();
  }

 private:
  // Each load starts a tile of others before it is needed.
  __device__ __forceinline__ void sweep(unsigned first) {
    const unsigned begin = s_.members[first].begin;
    const unsigned end = s_.members[min(first + kTile, unsigned(s_.points)) - 1].end;
    const Own own(s_, head_, first, Own::locate(s_, first, s_.points));
    Member located = Others::locate(s_, begin + kTile, end);
    Others next(s_, head_, begin, Others::locate(s_, begin, end));
    __syncthreads();
    own.deliver(terms_, own_);
    begin_tile();
    for (unsigned start = begin; start < end; start += kTile) {
      if (start > begin) __syncthreads();
      next.deliver(terms_, others_);
      if (start + kTile < end) {
        next = Others(s_, head_, start + kTile, located);
        located = Others::locate(s_, start + 2 * kTile, end);
      }
      if (start + warp_row() < end) terms_.begin_others();
      __syncthreads();
#pragma unroll 1
      for (int row = 0; row < kTile; row += kStep * kBlock) {
        const unsigned from = start + row, to = from + kStep * kBlock;
        if (from < any_end_ && to > any_begin_) step(row, from, from < all_begin_ || to > all_end_);
      }
    }
  }

  __device__ __forceinline__ void begin_tile() {
    terms_.begin_tile();
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      x_[d] = own_.x.block(warp_row(), d * kBlock);
      if (Own::kHasY) y_[d] = own_.y.block(warp_row(), d * kBlock);
      first_[d] = second_[d] = {};
    }
    sum_ = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Member member = own_.members[warp_row() + quad() + 8 * r];
      begin_[r] = member.begin;
      size_[r] = member.end - member.begin;
      highest_[r] = std::numeric_limits<float>::lowest();
      if (pass == Pass::queries) summaries_[r] = own_.summaries[warp_row() + quad() + 8 * r];
    }
    const Member upper = own_.members[warp_row()], lower = own_.members[warp_row() + kBlock - 1];
    any_begin_ = upper.begin;
    any_end_ = upper.end == 0 ? 0 : lower.end == 0 ? s_.points : lower.end;
    all_begin_ = lower.begin;
    all_end_ = min(upper.end, lower.end);
  }

  // sums[n] = own . the others from `row` on
  __device__ __forceinline__ void dot(Sums (&sums)[kStep], const Block (&own)[kDepth],
                                      const Matrix<T, kTile, kChannels>& others, int row) const {
#pragma unroll
    for (int n = 0; n < kStep; ++n) {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        multiply<T>(sums[n], own[d], others.block(row + n * kBlock, d * kBlock));
      }
    }
  }

  // total += terms * the block of others at `row`
  __device__ __forceinline__ void weigh(Sums (&total)[kDepth], const Block& terms,
                                        const Matrix<T, kTile, kChannels>& others, int row) const {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      multiply<T>(total[d], terms, others.transposed_block(row, d * kBlock));
    }
  }

  __device__ __forceinline__ void step(int row, unsigned position, bool is_masked) {
    Sums logits[kStep];
    dot(logits, x_, others_.x, row);
#pragma unroll
    for (Sums& block : logits) block.scale(s_.scale, s_.scale);
    terms_.add_to_logits(logits, row);
    if (is_masked) {
#pragma unroll
      for (int e = 0; e < 8 * kStep; ++e) {
        const unsigned rank = position + e / 8 * kBlock + column_of(e % 8) - begin_[half_of(e)];
        if (rank >= size_[half_of(e)])
          logits[e / 8][e % 8] = -std::numeric_limits<float>::infinity();
      }
    }
    if constexpr (pass == Pass::forward) {
      attend(logits, row);
    } else {
      pull_back(logits, row);
    }
  }

  __device__ __forceinline__ void attend(Sums (&logits)[kStep], int row) {
    float raised[] = {highest_[0], highest_[1]};
#pragma unroll
    for (int e = 0; e < 8 * kStep; ++e)
      raised[half_of(e)] = fmax(raised[half_of(e)], logits[e / 8][e % 8]);
    if (__any_sync(kAllLanes, (raised[0] > highest_[0]) | (raised[1] > highest_[1]))) {
      float factors[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        raised[r] = reduce_lanes(raised[r], 1, 4, Max{});
        factors[r] = exp_nonpositive(highest_[r] - raised[r]);
        highest_[r] = raised[r];
      }
#pragma unroll
      for (Sums& total : first_) total.scale(factors[0], factors[1]);
      sum_.scale(factors[0], factors[1]);
      terms_.rescale(factors[0], factors[1]);
    }
#pragma unroll
    for (int n = 0; n < kStep; ++n) {
#pragma unroll
      for (int e = 0; e < 8; ++e)
        logits[n][e] = exp_nonpositive(logits[n][e] - highest_[half_of(e)]);
      // The sum is of the rounded weights, so that what the values have in common is kept.
      const Block weights = rounded<T>(logits[n]);
      multiply_half<T>(sum_, weights, ones<T>(), 0);
      weigh(first_, weights, others_.y, row + n * kBlock);
      terms_.count_weights(weights, row + n * kBlock);
    }
  }

  __device__ __forceinline__ void pull_back(Sums (&logits)[kStep], int row) {
    Sums grads[kStep];
    dot(grads, y_, others_.y, row);
    terms_.add_to_weight_grads(grads, row);
#pragma unroll
    for (int n = 0; n < kStep; ++n) {
      const int first = row + n * kBlock;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const Summary<float> query =
            pass == Pass::keys ? others_.summaries[first + column_of(e)] : summaries_[half_of(e)];
        logits[n][e] = query.weight(logits[n][e]);
        grads[n][e] = softmax_grad(logits[n][e], grads[n][e], query.mean_grad);
      }
      const Block weights = rounded<T>(logits[n]), logit_grads = rounded<T>(grads[n]);
      weigh(first_, logit_grads, others_.x, first);
      if (pass == Pass::keys) weigh(second_, weights, others_.y, first);
      terms_.count_weights(weights, first);
      terms_.count_logit_grads(grads[n], logit_grads, first);
    }
  }

  __device__ __forceinline__ void end_tile(bool is_first) {
    const auto scale_first = [&](float upper, float lower) {
#pragma unroll
      for (Sums& total : first_) total.scale(upper, lower);
    };
    const float upper = pass == Pass::forward ? normaliser(sum_[0]) : 1;
    const float lower = pass == Pass::forward ? normaliser(sum_[2]) : 1;
    if (pass == Pass::forward) scale_first(upper, lower);
    if (pass == Pass::keys) scale_first(s_.scale, s_.scale);
    terms_.end_tile(first_, upper, lower, is_first);
    if (pass == Pass::queries) scale_first(s_.scale, s_.scale);

    float probe = 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (size_[r] == 0) continue;
      const int64_t row = s_.row_of(own_.members[warp_row() + quad() + 8 * r].point, head_);
      if (pass == Pass::forward && pair() == 0) s_.stats[row] = {highest_[r], sum_[2 * r]};
#pragma unroll
      for (int c = 0; c < kChannels; c += 8) {
        const int e = c % kBlock / 2 + 2 * r;
        const Pack<float, 2> first{first_[c / kBlock][e], first_[c / kBlock][e + 1]};
        Pack<float, 2> second{second_[c / kBlock][e], second_[c / kBlock][e + 1]};
        probe = fma(first[0] + first[1] + second[0] + second[1], 0.f, probe);
        if (pass == Pass::forward) second = rest_of<T>(first);
        if (c + pair() >= s_.channels) continue;
        const auto write = [&](T* target, const Pack<float, 2>& pack) {
          *reinterpret_cast<uint32_t*>(target + row * s_.channels + c + pair()) =
              rounded<T>(pack[0], pack[1]);
        };
        write(s_.first, first);
        if (pass != Pass::queries) write(s_.second, second);
      }
    }
    if (probe != 0) *s_.declined = 1;
  }

  const Sweep<T>& s_;
  typename Terms::Tile &own_, &others_;
  Terms terms_;
  const int head_;

  // The positions that any of the warp's rows attends to, and that all do.
  unsigned any_begin_, any_end_, all_begin_, all_end_;
  Block x_[kDepth], y_[kDepth];
  Sums first_[kDepth], second_[kDepth], sum_;

  // Of the lane's two rows.
  unsigned begin_[2], size_[2];
  float highest_[2];
  Summary<float> summaries_[2];
};

template <typename T, int kChannels, Pass pass, template <typename, int, Pass> class Terms>
__global__ void __launch_bounds__(kSweepThreads, 1) window_tensor_kernel(Sweep<T> sweep) {
#if __CUDA_ARCH__ >= 800
  using Kernel = TensorSweep<T, kChannels, pass, Terms>;
  extern __shared__ uint4 shared[];
  if (__syncthreads_or(*sweep.declined)) return;
  Kernel(sweep, *reinterpret_cast<typename Kernel::Shared*>(shared)).run();
#else
  *sweep.declined = 1;
#endif
}

// The channels that the tensor cores take for so many, or 0.
inline int tensor_channels(int channels) {
  return channels <= 16 ? 16 : channels <= 32 ? 32 : channels <= 64 ? 64 : 0;
}

template <typename T>
bool suits_tensor_cores(const Sweep<T>& s) {
  return sizeof(T) == 2 && tensor_channels(s.channels) && s.axes <= kTensorAxes &&
         s.rows <= (s.has_vector_tables() ? kMostTableRows : kMostBiasRows);
}

}  // namespace pointattn
