// A warp of the plain kernel. It holds a few fragments of own positions in registers. It takes a
// chunk of others without masks if all pairs count, and otherwise the fragments that have any, one
// by one. On Hopper, four warps multiply wide heads together where there is no mask.
#pragma once

#include "attention/window/cuda/plain_dq.cuh"
#include "attention/window/cuda/plain_shapes.cuh"
#include "attention/window/cuda/row_target.cuh"

namespace pointattn::attention::window {

// Of two queries. Their deltas are there twice, as the sum with which a product begins.
struct alignas(16) SummariesOfTwo {
  float minus_delta[4], lse[2], normaliser[2];
};

template <typename T, int kChannels, Pass pass, bool kAddsDq, PlainShape kShape>
class PlainWarp {
  static constexpr int kFragments = kShape.fragments, kChunk = kShape.chunk, kStep = kShape.step;
  static constexpr int kDepth = ceil_div(kChannels, kFragment), kResults = kDepth / kShape.slices;
  static constexpr bool kOwnsKeys = pass == Pass::keys;

 public:
  static constexpr bool kJoinsWarps = kHasWarpgroups<T> && Chunk<T, kChunk, kChannels>::kIsSwizzled;

  // `members` is room in shared memory for those of a tile.
  __device__ PlainWarp(const WindowView<T>& view, Member* members)
      : view_(view), members_(members) {}

  __device__ __forceinline__ int head_of(unsigned item) const {
    return item / kShape.slices % view_.heads;
  }

  // Calls meanwhile() while the own points are on their way. Rows beyond the tile repeat its last.
  template <typename F>
  __device__ __forceinline__ void begin_tile(unsigned item, Span tile, F meanwhile) {
    head_ = head_of(item), first_channel_ = item % kShape.slices * kResults * kFragment;
    const auto position = [&](int i) {
      return min(tile.begin + own_row(i / 2, i % 2), tile.end - 1);
    };
    Member members[2 * kFragments];
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) members[i] = view_.own(pass).members[position(i)];
    meanwhile();
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) load_row(i / 2, i % 2, members[i], position(i));
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      softmax_[f].sum = {};
#pragma unroll
      for (int d = 0; d < kResults; ++d) result_[f][d] = dv_[f][d] = {};
#pragma unroll
      for (int i = 0; i < 4 * kDepth && kAddsDq; ++i) {
        const bool exists = tile.begin + own_row(f, i % 2) < tile.end;
        keys_[f][i / 4][i % 4] = transposed(exists ? x_[f][i / 4].of[0][i % 4] : 0);
      }
    }
    __syncwarp();
    const auto span_of = [&](int warps, bool is_common) {
      const unsigned rows = warps * kFragments * kFragment;
      const unsigned first = tile.begin + warp_index() / warps * rows,
                     last = min(first + rows, tile.end) - 1;
      if (first + is_common > last) return Span{};  // A lone key must get a mask.
      return view_.own(pass).others_of(is_common ? last : first, is_common ? first : last);
    };
    any_ = span_of(1, false), all_ = span_of(kJoinsWarps ? 4 : 1, true);
  }

  // The stage holds the others from `first` on.
  __device__ __forceinline__ void take_chunk(auto& stage, unsigned first, bool begins) {
    if (first >= all_.begin && first + kChunk <= all_.end) {
#pragma unroll 1
      for (int row = 0; row < kChunk; row += kStep * kFragment)
        step<kStep, false>(stage, row, 0, std::exchange(begins, false));
      return;
    }
#pragma unroll 1
    for (int row = 0; row < kChunk; row += kFragment) {
      if (first + row < any_.end && first + row + kFragment > any_.begin) {
        step<1, true>(stage, row, first + row, begins);
      } else if constexpr (kAddsDq) {
        for (int d = 0; d < kDepth; ++d) stage.dq.set(row, d, {});
      }
    }
  }

  __device__ __forceinline__ void end_tile(Span tile) {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const unsigned f = i / 2, r = i % 2, position = tile.begin + own_row(f, r);
      const bool exists = position < tile.end;
      float factor = pass == Pass::forward ? normaliser(softmax_[f].sum[2 * r]) : view_.scale;
      if (pass == Pass::queries && summaries_[f][r].normaliser == 1) factor = 0;
#pragma unroll
      for (Accumulator& total : result_[f]) total.scale(r ? 1 : factor, r ? factor : 1);
      const RowTarget<T, pass> target{view_, members_[own_row(f, r)].point, head_, first_channel_,
                                      exists ? view_.channels : -1};
      const bool is_sound =
          target.template write<kChannels / kShape.slices>(r, result_[f], dv_[f], softmax_[f]);
      if (exists && !is_sound) view_.leave(pass, head_, position, Left::result);
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ float to_exponent() const { return view_.scale * kLog2e; }

  // In the tile, for the lane's r-th row of fragment f.
  __device__ __forceinline__ static int own_row(int f, int r) {
    return (threadIdx.x / kWarp * kFragments + f) * kFragment + lane_row() + 8 * r;
  }

  __device__ __forceinline__ void load_row(int f, int r, const Member& member, unsigned position) {
    if (lane_column() == 0) members_[own_row(f, r)] = member;
    const auto read = [&](Parts<T>(&target)[kDepth], Rows<T> rows) {
      const T* const source = row_at(rows, member.point, head_ * view_.channels + lane_column());
#pragma unroll
      for (int half = 0; half < 2 * kDepth; ++half) {
        Word<2 * sizeof(T)> pair = {};
        if (8 * half < kChannels && 8 * half < view_.channels - lane_column())
          pair = same_bits<decltype(pair)>(load<2>(source + 8 * half));
        target[half / 2].set(half % 2 * 2 + r, same_bits<Pack<T, 2>>(pair));
      }
    };
    read(x_[f], kOwnsKeys ? view_.keys.k : view_.queries.q);
    if (pass != Pass::forward) read(y_[f], kOwnsKeys ? view_.keys.v : view_.queries.dout);
    if (pass == Pass::forward) softmax_[f].begin(r);
    if (pass == Pass::queries) summaries_[f][r] = view_.summaries_of(head_)[position];
  }

  template <int kCount>
  __device__ __forceinline__ void mask_all(Accumulator (&logits)[kFragments][kCount],
                                           unsigned position) const {
#pragma unroll
    for (int f = 0; f < kFragments; ++f)
      mask(logits[f], members_[own_row(f, 0)].others(), members_[own_row(f, 1)].others(), position);
  }

  // Only a wary step looks for its highest logits. Another is repeated if its weights are too
  // large, which a warp that has joined others could not do alone.
  template <int kCount, bool kIsMasked, bool kJoins = kJoinsWarps && !kIsMasked>
  __device__ __forceinline__ void step(const auto& stage, int row, unsigned position, bool is_wary)
    requires(pass == Pass::forward)
  {
    Parts<T> weights[kCount][kFragments];
    Accumulator sums[kFragments];
#pragma unroll 1
    for (is_wary |= kIsMasked || kJoins;; is_wary = true) {
      Accumulator logits[kFragments][kCount];
      with_products<kJoins>([&] { dot_others<kJoins>(logits, x_, stage.rows[0], row); }, logits);
      if (kIsMasked) mask_all(logits, position);
#pragma unroll
      for (int f = 0; f < kFragments && is_wary; ++f) {
        softmax_[f].raise(logits[f], to_exponent(), [&](float upper, float lower) {
#pragma unroll
          for (Accumulator& total : result_[f]) total.scale(upper, lower);
        });
      }
      float total = 0;  // In float32, an infinite weight makes it NaN.
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        sums[f] = {};
#pragma unroll
        for (int n = 0; n < kCount; ++n) {
          weights[n][f].set(softmax_[f].weights(logits[f][n], to_exponent()));
          add_row_sums(sums[f], weights[n][f]);
        }
        total += sums[f][0] + sums[f][2];
      }
      if (is_wary || __all_sync(kAllLanes, total <= kLargestSum)) break;
    }
#pragma unroll
    for (int f = 0; f < kFragments; ++f) softmax_[f].sum.add(sums[f], 1, 1);
    const auto weigh_all = [&] {
#pragma unroll
      for (int n = 0; n < kCount; ++n)
        weigh<kJoins>(result_, weights[n], stage.rows[1], row + n * kFragment, first_channel_);
    };
    with_products<kJoins>(weigh_all, result_);
  }

  template <int kCount, bool kIsMasked, bool kJoins = kJoinsWarps && !kIsMasked>
  __device__ __forceinline__ void step(auto& stage, int row, unsigned position, bool)
    requires(pass != Pass::forward)
  {
    const auto queries = [&](int n, int e) -> const SummariesOfTwo& {
      return (stage.summaries + (row >> 1) + threadIdx.x % 4)[8 * n + e / 4 * 4];
    };
    Accumulator logits[kFragments][kCount], dweights[kFragments][kCount];
#pragma unroll
    for (int i = 0; i < kFragments * kCount * 8; ++i) {
      const int f = i / 8 / kCount, n = i / 8 % kCount, e = i % 8;
      dweights[f][n][e] =
          kOwnsKeys ? queries(n, e).minus_delta[e % 4] : summaries_[f][half_of(e)].minus_delta;
    }
    const auto dot_both = [&] {
      dot_others<kJoins>(logits, x_, stage.rows[0], row);
      dot_others<kJoins>(dweights, y_, stage.rows[1], row);
    };
    with_products<kJoins>(dot_both, logits, dweights);
    if (kIsMasked) mask_all(logits, position);
    Parts<T> weights[kCount][kFragments], dlogits[kCount][kFragments];
#pragma unroll
    for (int i = 0; i < kCount * kFragments; ++i) {
      const int n = i / kFragments, f = i % kFragments;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        // As in softmax_grad. For half types only a lone key matters, whose step has a mask.
        const bool varies =
            !(kOwnsKeys && (kIsMasked || kParts<T> > 1)) || queries(n, e).normaliser[e % 2] != 1;
        const float lse = kOwnsKeys ? queries(n, e).lse[e % 2] : summaries_[f][half_of(e)].lse;
        logits[f][n][e] = weight_of<T>(logits[f][n][e], to_exponent(), lse);
        dweights[f][n][e] *= varies ? logits[f][n][e] : 0;
      }
      weights[n][f].set(logits[f][n]), dlogits[n][f].set(dweights[f][n]);
    }
    const auto weigh_all = [&] {
#pragma unroll
      for (int n = 0, first = row; n < kCount; ++n, first += kFragment) {
        if (kOwnsKeys) weigh<kJoins>(dv_, weights[n], stage.rows[1], first, first_channel_);
        weigh<kJoins>(result_, dlogits[n], stage.rows[0], first, first_channel_);
        if constexpr (kAddsDq) stage.dq.find(first, dlogits[n], keys_);
      }
    };
    kOwnsKeys ? with_products<kJoins>(weigh_all, result_, dv_)
              : with_products<kJoins>(weigh_all, result_);
  }

  const WindowView<T>& view_;
  Member* const members_;
  int head_, first_channel_;
  Span any_, all_;  // the positions that any of the warp's rows pairs with, and that all do
  Parts<T> x_[kFragments][kDepth], y_[kFragments][kDepth];  // q and dout, or k and v
  FragmentB keys_[kFragments][kDepth];                      // transposed, for dq
  Accumulator result_[kFragments][kResults], dv_[kFragments][kResults];
  FragmentSoftmax<T> softmax_[kFragments];
  Summary<float> summaries_[kFragments][2];  // in the queries' pass
};

}  // namespace pointattn::attention::window
