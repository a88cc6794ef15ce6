// The Terms of a call without vector tables: nothing, or table_bias, looked up pair by pair.
// Coordinates may have any range. For the gradient, each three lanes share a private table, and
// take its axes in turns.
#pragma once

#include "attention/window/cuda/tile.cuh"

namespace pointattn::attention::window {

template <typename T, typename Traits, Pass pass>
class BiasTerms {
  static constexpr int kThreads = Traits::kThreads, kWarps = kThreads / kWarp;

 public:
  static constexpr const char* kName = "window.bias";
  static constexpr int kBlocksPerSm = Traits::kChannels == 16 ? 4 : Traits::kChannels == 32 ? 3 : 2;
  static constexpr bool kHasValues = false;

  // Coordinates count in bytes of the table. That of a query and that of a key add up to their row.
  using Own = Side<T, Traits::kTile, Traits, int>;
  using Others = Side<T, Traits::kMostOthers, Traits, int>;

  struct Shared {};

  // What follows all fixed shared memory: the table, and the private ones.
  static size_t extra_bytes(const WindowView<T>& view, bool with_sums) {
    return sizeof(float) * view.rows * (kTunedAxes + with_sums * (kThreads + kWarps));
  }

  __device__ BiasTerms(const WindowView<T>& view, Shared&, float* extra, const Own& own,
                       const Others& others)
      : view_(view),
        table_(extra),
        sums_(extra + kTunedAxes * view.rows),
        own_(own),
        others_(others) {
    for (int i = threadIdx.x; i < kTunedAxes * view.rows; i += kThreads) {
      table_[i] = i < view.table_rows
                      ? view.tables[kTableBias][view.row_of(i, blockIdx.x % view.heads)]
                      : 0;
    }
    for (int i = threadIdx.x; i < view.rows * (kThreads + kWarps) && has_sums(); i += kThreads) {
      sums_[i] = 0;
    }
  }

  __device__ __forceinline__ int coordinate(int axis, const Site& site, bool is_query) const {
    return 4 * (is_query ? site.offsets[axis] + (view_.rows - 1) / 2 : -site.offsets[axis]);
  }

  __device__ __forceinline__ void begin_tile() {
#pragma unroll
    for (int a = 0; a < kTunedAxes; ++a) {
      for (int r = 0; r < 2; ++r) {
        const int row = warp_row() + lane_row() + 8 * r;
        places_[a][r] = own_.coords[a][row];
        if (pass == Pass::queries) turn_places_[a][r] = own_.coords[axis_in_turn(a)][row];
      }
    }
  }

  __device__ __forceinline__ bool has_after_scale() const { return view_.axes > 0; }

  __device__ __forceinline__ void add_after_scale(StepValues& logits, int first) const {
    if (view_.axes == 0) return;
#pragma unroll
    for (int n = 0; n < kStep; ++n) {
#pragma unroll
      for (int a = 0; a < kTunedAxes; ++a) {
        const Pack<int, 8> rows = rows_of(a, places_[a], first + n * kFragment);
        const char* const table = reinterpret_cast<const char*>(table_ + a * view_.rows);
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          logits[n][e] += *reinterpret_cast<const float*>(table + rows[e]);
        }
      }
    }
  }

  __device__ __forceinline__ void accumulate(const Fragment&, const Fragment&,
                                             const Accumulator& dlogits, int first) const {
    if (!has_sums()) return;
#pragma unroll
    for (int turn = 0; turn < kTunedAxes; ++turn) {
      const int axis = axis_in_turn(turn);
      const Pack<int, 8> rows = rows_of(axis, turn_places_[turn], first);
      const Bins own = bins_of(threadIdx.x / kWarp, threadIdx.x % kWarp / kTunedAxes, axis);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        *reinterpret_cast<float*>(reinterpret_cast<char*>(own.first) + rows[e] * own.stride) +=
            dlogits[e];
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ void finish() const {
    if (!has_sums()) return;
    __syncthreads();
    float* const out = view_.sums_of(blockIdx.x / view_.heads, blockIdx.x % view_.heads);
    for (int slot = threadIdx.x; slot < view_.table_rows; slot += kThreads) {
      const int axis = slot / view_.rows, row = slot % view_.rows;
      float sum = 0;
      for (int i = 0; i < kWarps * kTrios; ++i) {
        const Bins bins = bins_of(i / kTrios, i % kTrios, axis);
        sum += bins.first[row * bins.stride];
      }
      out[axis * view_.sums.rows + row] = sum;
    }
  }

  // The stages that only vector tables need.
  __device__ void begin_others(int) const {}
  __device__ void add_before_scale(StepValues&, StepValues&, int) const {}
  __device__ void rescale(float, float) const {}
  __device__ void recentre(float, float) const {}
  __device__ void end_tile(Accumulator*) const {}
  __device__ bool needs_recentring() const { return false; }
  __device__ bool has_dropped(int) const { return false; }

 private:
  static constexpr int kTrios = ceil_div(kWarp, kTunedAxes);  // in a warp

  struct Bins {
    float* first;
    int stride;
  };

  __device__ __forceinline__ bool has_sums() const {
    return pass == Pass::queries && view_.sums.size > 0;
  }

  __device__ __forceinline__ static int axis_in_turn(int turn) {
    return (threadIdx.x % kWarp + turn) % kTunedAxes;
  }

  // Each axis of each trio has a bank to itself, but for the last, which follows all others.
  __device__ __forceinline__ Bins bins_of(int warp, int trio, int axis) const {
    const int bank = trio * kTunedAxes + axis;
    if (bank < kWarp) return {sums_ + warp * kWarp + bank, kThreads};
    return {sums_ + view_.rows * kThreads + warp, kWarps};
  }

  // In bytes, for the lane's pairs with a fragment of the others.
  __device__ __forceinline__ Pack<int, 8> rows_of(int axis, const int (&own)[2], int first) const {
    const auto* const others =
        reinterpret_cast<const Pack<int, 2>*>(others_.coords[axis] + first + lane_column());
    const Pack<int, 2> places[] = {others[0], others[4]};
    const int last = 4 * (view_.rows - 1);
    Pack<int, 8> rows;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      rows[e] = __viaddmin_s32_relu(own[half_of(e)], places[e / 4][e % 2], last);
    }
    return rows;
  }

  const WindowView<T>& view_;
  float *const table_, *const sums_;
  const Own& own_;
  const Others& others_;
  int places_[kTunedAxes][2], turn_places_[kTunedAxes][2];
};

}  // namespace pointattn::attention::window
