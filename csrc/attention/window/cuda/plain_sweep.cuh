// A pass of window_attention without tables, on the tensor cores, in the layout of sweep.cuh.
// Item:   one head of the tiles that begin in a stretch of positions. A large window has tiles of
//         its own, counted from its start, and small ones share a tile.
// Block:  an item. It gathers one chunk of others while its warps (plain_warp.cuh) take another.
//         For large windows on Hopper it has feeders instead, which claim items and run ahead.
#pragma once

#include "attention/window/cuda/plain_warp.cuh"
#include "primitives/cuda/ring.cuh"

namespace pointattn::attention::window {

template <typename T>
struct PlainCall {
  WindowView<T> view;
  DqSums dq;
  bool has_wide_packs;   // whether rows can be copied 16 bytes at a time
  unsigned tile, items;  // the most positions of a tile, and how many items that makes
};

template <typename T, int kChannels, Pass pass, bool kAddsDq, Form form>
class PlainSweep {
 public:
  static constexpr PlainShape kShape = plain_shape<T>(kChannels, pass, kAddsDq, form);
  static constexpr bool kIsFed = kShape.stages > 0, kOwnsKeys = pass == Pass::keys;
  static constexpr int kChunk = kShape.chunk, kStages = kIsFed ? kShape.stages : 2;
  static constexpr int kUsers = kShape.warps * kWarp, kGatherers = kIsFed ? kFeeders : kUsers;
  using Warp = PlainWarp<T, kChannels, pass, kAddsDq, kShape>;
  using Gather = Gatherer<T, kChunk, kChannels, kGatherers>;

  // A tile, and its others from a chunk on. An empty one ends a relay.
  struct Work {
    unsigned item;
    Span tile, others;
  };

  struct Stage {
    Chunk<T, kChunk, kChannels> rows[2];  // k and v, or q and dout
    typename Gather::List points;
    SummariesOfTwo summaries[kOwnsKeys ? kChunk / 2 : 1];
    std::conditional_t<kAddsDq, DqShares<kShape.warps, kChunk, kChannels>, int> dq;
    RelayBarriers barriers;
    Work work;
    unsigned claimed;
  };

  struct Shared {
    Stage stages[kStages];
    Member own[kShape.tile()];
  };

  __device__ PlainSweep(const PlainCall<T>& call, Shared& shared)
      : call_(call), view_(call.view), stages_(shared.stages), warp_(call.view, shared.own) {}

  __device__ __forceinline__ void run() {
    const int units = view_.channels < kChannels ? sizeof(Stage::rows) / sizeof(uint4) : 0;
    for (int i = threadIdx.x; i < units; i += kShape.threads()) {
      for (Stage& stage : stages_) reinterpret_cast<uint4*>(stage.rows)[i] = {};
    }
    if constexpr (kIsFed) {
      relay_.template run<kUsers>([&] { take_fed_tiles(); }, [&] { feed(); });
    } else {
      for_tiles(blockIdx.x, [&](const Work& work) { take_tile(work); });
    }
  }

 private:
  template <typename F>
  __device__ __forceinline__ void for_tiles(unsigned item, F f) const {
    const Positions& own = view_.own(pass);
    const unsigned size = kIsFed ? call_.tile : kShape.tile();
    const unsigned first = item / kShape.slices / view_.heads * size;
    const unsigned last = min(first + size, unsigned(own.count));
    const int of_end = own.members[threadIdx.x & 2 ? last - 1 : first].window;
    const unsigned bound = own.ptr[of_end + threadIdx.x % 2];  // of the first and last window
    const auto of_lane = [&](int lane) { return __shfl_sync(kAllLanes, bound, lane); };
    const auto is_large = [&](Span x) { return x.end - x.begin >= size; };
    Span window{of_lane(0), of_lane(1)}, later{of_lane(2), of_lane(3)};
    const unsigned skipped = is_large(window) ? (size - (first - window.begin) % size) % size : 0;
    for (unsigned begin = min(first + skipped, window.end), end; begin < last; begin = end) {
      if (begin >= window.end) window = begin >= later.begin ? later : Span{};
      end = is_large(window) ? min(begin + size, window.end) : is_large(later) ? later.begin : last;
      f(Work{item, {begin, end}, own.others_of(begin, end - 1)});
      if (!kIsFed && end < last) __syncthreads();
    }
  }

  __device__ __forceinline__ void take_tile(const Work& work) {
    const auto [begin, end] = work.others;
    // A load into registers would make the warp wait for it at once.
    const auto list_points = [&](Stage& stage, unsigned first) {
      if (threadIdx.x < kChunk)
        start_copy<sizeof(int)>(&Gather::entry(stage.points), point_of({first, end}));
      end_copy_group();
    };
    const auto fill = [&](int turn, unsigned first) {
      gather(stages_[turn], work.item, {first, end});
      list_points(stages_[turn ^ 1], first + kChunk);
    };
    warp_.begin_tile(work.item, work.tile, [&] {
      if (begin == end) return;
      list_points(stages_[0], begin), wait_for_copies<0>(), __syncthreads();
      fill(0, begin);
    });
    for (unsigned first = begin; first < end + kAddsDq * kChunk; first += kChunk) {
      const int turn = (first - begin) / kChunk % 2;
      wait_for_copies<0>();
      if constexpr (Warp::kJoinsWarps) show_to_warpgroup();
      __syncthreads();
      if (first + kChunk < end) fill(turn ^ 1, first + kChunk);
      if (first > begin) add_dq(stages_[turn ^ 1], work.item, {first - kChunk, end});
      if (first < end) warp_.take_chunk(stages_[turn], first, first == begin);
    }
    warp_.end_tile(work.tile);
  }

  __device__ __forceinline__ void take_fed_tiles() {
    while (true) {
      const Work& work = relay_.wait_until_full().work;
      const Span tile{uniform(work.tile.begin), uniform(work.tile.end)};
      const unsigned begin = uniform(work.others.begin), end = uniform(work.others.end);
      if (tile.end == 0) return;
      warp_.begin_tile(uniform(work.item), tile, [] {});
      for (unsigned first = begin; first < max(end, begin + 1); first += kChunk) {
        Stage& stage = relay_.wait_until_full();
        if constexpr (Warp::kJoinsWarps) show_to_warpgroup();
        warp_.take_chunk(stage, first, first == begin), relay_.hand_back();
      }
      warp_.end_tile(tile);
    }
  }

  // A tile without others still takes a stage. The last, empty ones bring back the shares of dq.
  __device__ __forceinline__ void feed() {
    const unsigned thread = threadIdx.x % kFeeders;
    const auto send = [&](const Work& work) {
      const int point = work.others.begin < work.others.end ? *point_of(work.others) : 0;
      Stage& stage = relay_.wait_until_empty();
      if (relay_.has_gone_round()) add_dq(stage, stage.work.item, stage.work.others);
      if (thread < kChunk) Gather::entry(stage.points) = point;
      relay_.meet();
      if (thread == 0) stage.work = work;
      if (work.others.begin < work.others.end) gather(stage, work.item, work.others);
      relay_.hand_over();
    };
    for (unsigned item = blockIdx.x, turn = 0; item < call_.items; turn ^= 1) {
      const unsigned claimed = thread == 0 ? atomicAdd(view_.claims->of_pass + int(pass), 1) : 0;
      for_tiles(item, [&](Work work) {
        do send(work);
        while ((work.others.begin += kChunk) < work.others.end);
      });
      if (thread == 0) stages_[turn].claimed = gridDim.x + claimed;
      relay_.meet();
      item = uniform(stages_[turn].claimed);
    }
#pragma unroll 1
    for (int i = 0; i < (kAddsDq ? kStages : 1); ++i) send({});
  }

  // The thread's other in the first chunk of these. Any beyond them repeat the last.
  __device__ __forceinline__ static unsigned position_in(Span others) {
    return min(others.begin + threadIdx.x % kGatherers, others.end - 1);
  }

  __device__ __forceinline__ const int* point_of(Span others) const {
    return &view_.others(pass).members[position_in(others)].point;
  }

  // Starts to fill a stage with the others that it lists.
  __device__ __forceinline__ void gather(Stage& stage, unsigned item, Span others) const {
    const int head = warp_.head_of(item);
    const auto& [q, dout, out, rest, stats] = view_.queries;
    const Rows<T> rows[] = {kOwnsKeys ? q : view_.keys.k, kOwnsKeys ? dout : view_.keys.v};
    if (call_.has_wide_packs) {
      Gather::template gather<kLoadWidth<T>>(stage.rows, rows, stage.points, head, view_.channels);
    } else {
      Gather::template gather<kPlainPack>(stage.rows, rows, stage.points, head, view_.channels);
    }
    if (const unsigned row = threadIdx.x % kGatherers, i = row % 2; kOwnsKeys && row < kChunk) {
      const auto& source = view_.summaries_of(head)[position_in(others)];
      auto& [minus_delta, lse, normaliser] = stage.summaries[row / 2];
      for (int j : {i, i + 2}) start_copy<4>(minus_delta + j, &source.minus_delta);
      start_copy<4>(lse + i, &source.lse), start_copy<4>(normaliser + i, &source.normaliser);
    }
  }

  __device__ __forceinline__ void add_dq(const Stage& stage, unsigned item, Span queries) const {
    if constexpr (kAddsDq)
      stage.dq.template add_to<kGatherers>(call_.dq, warp_.head_of(item), queries);
  }

  const PlainCall<T>& call_;
  const WindowView<T>& view_;
  Stage (&stages_)[kStages];
  Warp warp_;
  Relay<Stage, kStages> relay_{stages_};
};

// The form in which this GPU runs an instance.
constexpr Form kUnfed = kHasTensorCores<BFloat16> ? Form::usual : Form::turing;
template <bool kIsFed>
constexpr Form kForm = kIsFed ? Form::fed : kUnfed;

template <typename T, int kChannels, Pass pass, bool kAddsDq, bool kIsFed>
__global__ void __launch_bounds__(plain_shape<T>(kChannels, pass, kAddsDq, kForm<kIsFed>).threads(),
                                  plain_shape<T>(kChannels, pass, kAddsDq, kForm<kIsFed>).blocks)
    window_plain_kernel(const __grid_constant__ PlainCall<T> call) {
  using Kernel = PlainSweep<T, kChannels, pass, kAddsDq, kForm<kIsFed>>;
  if constexpr (kIsFed ? kHasWarpgroups<T> : kHasTensorCores<T>)
    Kernel(call, aligned_shared<typename Kernel::Shared>()).run();
}

}  // namespace pointattn::attention::window
