// A pass of window_attention without tables, on the tensor cores, in the layout of sweep.cuh.
// Block:  one head of the tiles that begin in a stretch of positions. A large window has tiles of
//         its own, counted from its start, and small ones share a tile.
// Warp:   a few fragments of own positions, in registers. It takes a chunk of others without masks
//         if all pairs count, and otherwise the fragments that have any, one by one. On Hopper,
//         four warps multiply wide heads together where there is no mask.
// Shared: two chunks, of which one is being gathered. For narrow heads the exponentials are much
//         of the work, so the keys' pass can also find dq, as plain_dq.cuh describes.
// A masked pair multiplies by zero, which would pass inf and NaN on to other windows. So a row
// whose result is not finite is left to the general kernel.
#pragma once

#include "attention/window/cuda/plain_dq.cuh"
#include "attention/window/cuda/plain_products.cuh"
#include "attention/window/cuda/plain_shapes.cuh"
#include "attention/window/cuda/row_target.cuh"
#include "primitives/cuda/ring.cuh"

namespace pointattn::attention::window {

template <typename T>
struct PlainCall {
  WindowView<T> view;
  DqSums dq;
  bool has_wide_packs;  // whether rows can be copied 16 bytes at a time
};

template <typename T, int kChannels, Pass pass, bool kAddsDq, bool kIsTuring>
class PlainSweep {
 public:
  static constexpr PlainShape kShape = plain_shape<T>(kChannels, pass, kAddsDq, kIsTuring);
  static constexpr int kFragments = kShape.fragments, kChunk = kShape.chunk, kWarps = kShape.warps;
  static constexpr int kSlices = kShape.slices, kStep = kShape.step, kBlocks = kShape.blocks;
  static constexpr int kThreads = kWarps * kWarp, kTile = kWarps * kFragments * kFragment;
  static constexpr int kDepth = ceil_div(kChannels, kFragment), kResults = kDepth / kSlices;
  static constexpr bool kOwnsKeys = pass == Pass::keys;
  using Others = Chunk<T, kChunk, kChannels>;

  // Of two queries. Their deltas are there twice, as the sum with which a product begins.
  struct alignas(16) Summaries {
    float minus_delta[4], lse[2], normaliser[2];
  };

  struct Stage {
    Others x, y;  // k and v, or q and dout
    int points[kChunk];
    Summaries summaries[kOwnsKeys ? kChunk / 2 : 1];
    std::conditional_t<kAddsDq, DqShares<kWarps, kChunk, kChannels>, Pack<float, 4>> dq;
  };

  struct Shared {
    Stage stages[2];
    Span others[kTile];  // of each own row
  };

  __device__ PlainSweep(const PlainCall<T>& call, Shared& shared)
      : call_(call),
        view_(call.view),
        shared_(shared),
        head_(blockIdx.x / kSlices % view_.heads),
        first_channel_(blockIdx.x % kSlices * kResults * kFragment) {}

  __device__ __forceinline__ void run() {
    if (view_.channels < kChannels) clear_chunks();
    const unsigned first = blockIdx.x / kSlices / view_.heads * kTile;
    const unsigned last = min(first + kTile, unsigned(own().count));
    unsigned begin = first;
    Span window = window_at(first);
    const Span later = window_at(last - 1);
    if (is_large(window)) {
      begin = min(first + (kTile - (first - window.begin) % kTile) % kTile, window.end);
    }
    while (begin < last) {
      if (begin >= window.end) window = begin >= later.begin ? later : Span{};
      const unsigned end = is_large(window)  ? min(begin + kTile, window.end)
                           : is_large(later) ? later.begin
                                             : last;
      take_tile({std::exchange(begin, end), end});
      if (begin < last) __syncthreads();
    }
  }

 private:
  static constexpr bool kJoinsWarps = kHasWarpgroups<T> && Others::kIsSwizzled;

  __device__ __forceinline__ const Positions& own() const { return view_.own(pass); }
  __device__ __forceinline__ float to_exponent() const { return view_.scale * kLog2e; }
  __device__ __forceinline__ static bool is_large(Span x) { return x.end - x.begin >= kTile; }
  __device__ __forceinline__ static int warp() { return uniform(threadIdx.x / kWarp); }

  // In the tile, for the lane's r-th row of fragment f.
  __device__ __forceinline__ static int own_row(int f, int r) {
    return (threadIdx.x / kWarp * kFragments + f) * kFragment + lane_row() + 8 * r;
  }

  __device__ __forceinline__ Span window_at(unsigned position) const {
    const int window = own().members[position].window;
    return {uniform(own().ptr[window]), uniform(own().ptr[window + 1])};
  }

  // The others from the first of one own position to the last of another.
  __device__ __forceinline__ Span others_of(unsigned first, unsigned last) const {
    return {uniform(own().members[first].begin), uniform(own().members[last].end)};
  }

  __device__ __forceinline__ void clear_chunks() const {
    for (int i = threadIdx.x; i < 2 * sizeof(Others) / sizeof(uint4); i += kThreads) {
      for (Stage& stage : shared_.stages) reinterpret_cast<uint4*>(&stage)[i] = {};
    }
  }

  // Starts to list the others from `first` on. Those from `end` on repeat the one before. A load
  // into registers would make the warp wait for it at once.
  __device__ __forceinline__ void locate(Stage& stage, unsigned first, unsigned end) const {
    static_assert(kChunk <= kThreads);
    if (threadIdx.x >= kChunk) return;
    const Member* const member = view_.others(pass).members + min(first + threadIdx.x, end - 1);
    start_copy<sizeof(int)>(stage.points + threadIdx.x, &member->point);
  }

  // Starts to fill a stage with the others that it lists, and to list the next in `later`.
  __device__ __forceinline__ void gather(Stage& stage, Stage& later, unsigned first,
                                         unsigned end) const {
    const auto gather_both = [&]<int V>() {
      gather_chunk<V, kThreads>(stage.x, kOwnsKeys ? view_.queries.q : view_.keys.k, stage.points,
                                head_, view_.channels);
      gather_chunk<V, kThreads>(stage.y, kOwnsKeys ? view_.queries.dout : view_.keys.v,
                                stage.points, head_, view_.channels);
    };
    if (call_.has_wide_packs) {
      gather_both.template operator()<kLoadWidth<T>>();
    } else {
      gather_both.template operator()<kPlainPack>();
    }
    if (kOwnsKeys && threadIdx.x < kChunk) {
      const auto& source = view_.summaries_of(head_)[min(first + threadIdx.x, end - 1)];
      auto& [minus_delta, lse, normaliser] = stage.summaries[threadIdx.x / 2];
      const int i = threadIdx.x % 2;
      for (int j : {i, i + 2}) start_copy<4>(minus_delta + j, &source.minus_delta);
      start_copy<4>(lse + i, &source.lse), start_copy<4>(normaliser + i, &source.normaliser);
    }
    locate(later, first + kChunk, end);
    end_copy_group();
  }

  __device__ __forceinline__ void take_tile(Span tile) {
    const Span others = others_of(tile.begin, tile.end - 1);
    Member members[2 * kFragments];
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) members[i] = own().members[own_position(tile, i)];
    if (others.begin < others.end) {
      locate(shared_.stages[0], others.begin, others.end);
      end_copy_group();
      wait_for_copies<0>();
      __syncthreads();
      gather(shared_.stages[0], shared_.stages[1], others.begin, others.end);
    }
    load_own(tile, members);
    int turn = 0;
    unsigned first = others.begin;
    for (; first < others.end; first += kChunk, turn ^= 1) {
      wait_for_copies<0>();
      if constexpr (kJoinsWarps) show_to_warpgroup();
      __syncthreads();
      Stage& idle = shared_.stages[turn ^ 1];
      if (first + kChunk < others.end)
        gather(idle, shared_.stages[turn], first + kChunk, others.end);
      if (kAddsDq && first > others.begin) add_dq(idle, first - kChunk, others.end);
      take_chunk(shared_.stages[turn], first, first == others.begin);
    }
    if (kAddsDq && first > others.begin) {
      __syncthreads();
      add_dq(shared_.stages[turn ^ 1], first - kChunk, others.end);
    }
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const unsigned position = tile.begin + own_row(i / 2, i % 2);
      if (position < tile.end) write_row(i / 2, i % 2, position);
    }
  }

  // Of the lane's i-th row. Rows beyond the tile repeat its last, and are not written.
  __device__ __forceinline__ static unsigned own_position(Span tile, int i) {
    return min(tile.begin + own_row(i / 2, i % 2), tile.end - 1);
  }

  __device__ __forceinline__ void load_own(Span tile, const Member (&members)[2 * kFragments]) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int f = i / 2, r = i % 2;
      const Member member = members[i];
      if (lane_column() == 0)
        shared_.others[own_row(f, r)] = {unsigned(member.begin), unsigned(member.end)};
      const auto read = [&](Parts<T>(&target)[kDepth], Rows<T> rows) {
        const T* const source =
            rows.data + add_product(head_ * view_.channels, member.point, rows.stride);
#pragma unroll
        for (int half = 0; half < 2 * kDepth; ++half) {
          const int channel = 8 * half + lane_column();
          Word<2 * sizeof(T)> pair = {};
          if (8 * half < kChannels && channel < view_.channels)
            pair = same_bits<decltype(pair)>(load<2>(source + channel));
          target[half / 2].set(half % 2 * 2 + r, same_bits<Pack<T, 2>>(pair));
        }
      };
      read(x_[f], kOwnsKeys ? view_.keys.k : view_.queries.q);
      if (pass != Pass::forward) read(y_[f], kOwnsKeys ? view_.keys.v : view_.queries.dout);
      if (pass == Pass::forward) softmax_[f].begin(r);
      if (pass == Pass::queries) {
        const Summary<float> summary = view_.summaries_of(head_)[own_position(tile, i)];
        lse_[f][r] = summary.lse, minus_delta_[f][r] = summary.minus_delta;
      }
    }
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
      const unsigned first = tile.begin + warp() / warps * rows,
                     last = min(first + rows, tile.end) - 1;
      return first > last ? Span{} : is_common ? others_of(last, first) : others_of(first, last);
    };
    any_ = span_of(1, false), all_ = span_of(kJoinsWarps ? 4 : 1, true);
  }

  __device__ __forceinline__ void take_chunk(Stage& stage, unsigned first, bool begins) {
    if (first >= all_.begin && first + kChunk <= all_.end) {
#pragma unroll 1
      for (int row = 0; row < kChunk; row += kStep * kFragment) {
        step<kStep, false>(stage, row, 0, std::exchange(begins, false));
      }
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

  template <int kCount>
  __device__ __forceinline__ void mask_all(Accumulator (&logits)[kFragments][kCount],
                                           unsigned position) const {
#pragma unroll
    for (int f = 0; f < kFragments; ++f)
      mask(logits[f], shared_.others[own_row(f, 0)], shared_.others[own_row(f, 1)], position);
  }

  template <int kCount, bool kIsMasked>
  __device__ __forceinline__ void step(Stage& stage, int row, unsigned position, bool is_wary) {
    if constexpr (pass == Pass::forward) {
      attend<kCount, kIsMasked, kJoinsWarps && !kIsMasked>(stage, row, position, is_wary);
    } else {
      pull_back<kCount, kIsMasked, kJoinsWarps && !kIsMasked>(stage, row, position);
    }
  }

  // Only a wary step looks for its highest logits. Another is repeated if its weights are too
  // large, which a warp that has joined others could not do alone.
  template <int kCount, bool kIsMasked, bool kJoins>
  __device__ __forceinline__ void attend(const Stage& stage, int row, unsigned position,
                                         bool is_wary) {
    Parts<T> weights[kCount][kFragments];
    Accumulator sums[kFragments];
#pragma unroll 1
    for (is_wary |= kIsMasked || kJoins;; is_wary = true) {
      Accumulator logits[kFragments][kCount];
      with_products<kJoins>([&] { dot_others<kJoins>(logits, x_, stage.x, row); }, logits);
      if (kIsMasked) mask_all(logits, position);
      if (is_wary) raise(logits);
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
        weigh<kJoins>(result_, weights[n], stage.y, row + n * kFragment, first_channel_);
    };
    with_products<kJoins>(weigh_all, result_);
  }

  template <int kCount>
  __device__ __forceinline__ void raise(const Accumulator (&logits)[kFragments][kCount]) {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      softmax_[f].raise(logits[f], to_exponent(), [&](float upper, float lower) {
#pragma unroll
        for (Accumulator& total : result_[f]) total.scale(upper, lower);
      });
    }
  }

  template <int kCount, bool kIsMasked, bool kJoins>
  __device__ __forceinline__ void pull_back(Stage& stage, int row, unsigned position) {
    const auto queries = [&](int n, int e) -> const Summaries& {
      return stage.summaries[(row + n * kFragment + e / 4 * 8) / 2 + threadIdx.x % 4];
    };
    Accumulator logits[kFragments][kCount], dweights[kFragments][kCount];
#pragma unroll
    for (int i = 0; i < kFragments * kCount * 8; ++i) {
      const int f = i / 8 / kCount, n = i / 8 % kCount, e = i % 8;
      dweights[f][n][e] =
          kOwnsKeys ? queries(n, e).minus_delta[e % 4] : minus_delta_[f][half_of(e)];
    }
    const auto dot_both = [&] {
      dot_others<kJoins>(logits, x_, stage.x, row);
      dot_others<kJoins>(dweights, y_, stage.y, row);
    };
    with_products<kJoins>(dot_both, logits, dweights);
    if (kIsMasked) mask_all(logits, position);
    Parts<T> weights[kCount][kFragments], dlogits[kCount][kFragments];
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          // As in softmax_grad. For half types only a lone key matters, whose step has a mask.
          const bool varies =
              !(kOwnsKeys && (kIsMasked || kParts<T> > 1)) || queries(n, e).normaliser[e % 2] != 1;
          const float lse = kOwnsKeys ? queries(n, e).lse[e % 2] : lse_[f][half_of(e)];
          logits[f][n][e] = weight_of<T>(logits[f][n][e], to_exponent(), lse);
          dweights[f][n][e] *= varies ? logits[f][n][e] : 0;
        }
        weights[n][f].set(logits[f][n]), dlogits[n][f].set(dweights[f][n]);
      }
    }
    const auto weigh_all = [&] {
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        if (kOwnsKeys) weigh<kJoins>(dv_, weights[n], stage.y, row + n * kFragment, first_channel_);
        weigh<kJoins>(result_, dlogits[n], stage.x, row + n * kFragment, first_channel_);
        if constexpr (kAddsDq) stage.dq.find(row + n * kFragment, dlogits[n], keys_);
      }
    };
    if constexpr (kOwnsKeys) {
      with_products<kJoins>(weigh_all, result_, dv_);
    } else {
      with_products<kJoins>(weigh_all, result_);
    }
  }

  __device__ __forceinline__ void add_dq(const Stage& stage, unsigned first, unsigned end) const {
    if constexpr (kAddsDq) stage.dq.add_to(call_.dq, head_, view_.of_queries.count, first, end);
  }

  __device__ __forceinline__ void write_row(int f, int r, unsigned position) {
    float factor = pass == Pass::forward ? normaliser(softmax_[f].sum[2 * r]) : view_.scale;
    if (pass == Pass::queries && view_.summaries_of(head_)[position].normaliser == 1) factor = 0;
#pragma unroll
    for (Accumulator& total : result_[f]) total.scale(r ? 1 : factor, r ? factor : 1);
    const RowTarget<T, pass> target{view_, own().members[position].point, head_, first_channel_,
                                    view_.channels};
    if (!target.template write<kChannels / kSlices>(r, result_[f], dv_[f], softmax_[f])) {
      view_.leave(pass, head_, position, Left::result);
    }
  }

  const PlainCall<T>& call_;
  const WindowView<T>& view_;
  Shared& shared_;
  const int head_, first_channel_;

  Span any_, all_;  // the positions that any of the warp's rows pairs with, and that all do
  Parts<T> x_[kFragments][kDepth], y_[kFragments][kDepth];  // q and dout, or k and v
  FragmentB keys_[kFragments][kDepth];                      // transposed, for dq
  Accumulator result_[kFragments][kResults], dv_[kFragments][kResults];
  FragmentSoftmax<T> softmax_[kFragments];
  float lse_[kFragments][2], minus_delta_[kFragments][2];  // in the queries' pass
};

// As it is compiled for this GPU.
template <typename T, int kChannels, Pass pass, bool kAddsDq>
using CompiledSweep = PlainSweep<T, kChannels, pass, kAddsDq, !kHasTensorCores<BFloat16>>;

template <typename T, int kChannels, Pass pass, bool kAddsDq>
__global__ void __launch_bounds__(CompiledSweep<T, kChannels, pass, kAddsDq>::kThreads,
                                  CompiledSweep<T, kChannels, pass, kAddsDq>::kBlocks)
    window_plain_kernel(const __grid_constant__ PlainCall<T> call) {
  using Kernel = CompiledSweep<T, kChannels, pass, kAddsDq>;
  if constexpr (kHasTensorCores<T>) {
    Kernel(call, aligned_shared<typename Kernel::Shared>()).run();
  }
}

}  // namespace pointattn::attention::window
