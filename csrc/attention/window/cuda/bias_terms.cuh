// The Terms of a call without vector tables: nothing, or table_bias, looked up pair by pair.
// Coordinates may have any range below kFar. For the gradient each thread keeps a private table.
#pragma once

#include "attention/window/cuda/terms.cuh"

namespace pointattn::attention::window {

constexpr int kMostBiasRows = 128;

template <typename T, typename Traits, Pass pass>
class BiasTerms : public NoTerms<Traits> {
 public:
  static constexpr const char* kName = "window.bias";
  static constexpr int kBlocksPerSm = Traits::kChannels == 16 ? 4 : Traits::kChannels == 32 ? 3 : 2;

  // Coordinates count in bytes of the table. That of a query and that of a key add up to their row.
  using Own = Side<T, Traits::kTile, Traits, int>;
  using Others = Side<T, Traits::kMostOthers, Traits, int>;

  struct Shared {
    float table[kTunedAxes][kMostBiasRows];
  };

  // What follows all fixed shared memory: the private tables, by row, axis and thread.
  static size_t extra_bytes(const WindowView<T>& view, bool with_sums) {
    return with_sums ? view.rows * kTunedAxes * Traits::kThreads * sizeof(float) : 0;
  }

  __device__ BiasTerms(const WindowView<T>& view, Shared& shared, float* extra, const Own& own,
                       const Others& others)
      : view_(view), shared_(shared), sums_(extra), own_(own), others_(others) {
    if (view.axes == 0) return;
    for (int i = threadIdx.x; i < kTunedAxes * view.rows; i += Traits::kThreads) {
      shared.table[i / view.rows][i % view.rows] =
          i < view.table_rows ? view.tables[kTableBias][view.row_of(i, blockIdx.x % view.heads)]
                              : 0;
    }
    for (int i = 0; i < kTunedAxes * view.rows && has_sums(); ++i) {
      sums_[i * Traits::kThreads + threadIdx.x] = 0;
    }
  }

  __device__ __forceinline__ int coordinate(int, int offset, bool is_query) const {
    return 4 * (is_query ? offset + (view_.rows - 1) / 2 : -offset);
  }

  __device__ __forceinline__ void begin_tile() {
#pragma unroll
    for (int a = 0; a < kTunedAxes; ++a) {
      for (int r = 0; r < 2; ++r) places_[a][r] = own_.coords[a][warp_row() + lane_row() + 8 * r];
    }
  }

  __device__ __forceinline__ bool has_after_scale() const { return view_.axes > 0; }

  __device__ __forceinline__ void add_after_scale(StepValues& logits, int first) const {
    if (view_.axes == 0) return;
#pragma unroll
    for (int n = 0; n < kStep; ++n) {
#pragma unroll
      for (int a = 0; a < kTunedAxes; ++a) {
        const Pack<int, 8> rows = rows_of(a, first + n * kFragment);
        const char* const table = reinterpret_cast<const char*>(shared_.table[a]);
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
    const Pack<int, 8> rows[] = {rows_of(0, first), rows_of(1, first), rows_of(2, first)};
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const auto bin = [&](int a) -> float& {
        char* const own = reinterpret_cast<char*>(sums_ + a * Traits::kThreads + threadIdx.x);
        return *reinterpret_cast<float*>(own + rows[a][e] * kTunedAxes * Traits::kThreads);
      };
      const float before[] = {bin(0), bin(1), bin(2)};  // in flight together
#pragma unroll
      for (int a = 0; a < kTunedAxes; ++a) bin(a) = before[a] + dlogits[e];
    }
  }

  __device__ __forceinline__ void finish() const {
    if (!has_sums()) return;
    __syncthreads();
    float* const out = view_.sums_of(blockIdx.x / view_.heads, blockIdx.x % view_.heads);
    for (int slot = threadIdx.x / kWarp; slot < view_.table_rows;
         slot += Traits::kThreads / kWarp) {
      const float* const bins =
          sums_ + (slot % view_.rows * kTunedAxes + slot / view_.rows) * Traits::kThreads;
      float sum = 0;
      for (int i = threadIdx.x % kWarp; i < Traits::kThreads; i += kWarp) sum += bins[i];
      sum = reduce_lanes(sum, 1, kWarp, Plus{});
      if (threadIdx.x % kWarp == 0)
        out[slot / view_.rows * view_.sums.rows + slot % view_.rows] = sum;
    }
  }

 private:
  __device__ __forceinline__ bool has_sums() const {
    return pass == Pass::queries && view_.sums.size > 0;
  }

  // In bytes, for the lane's pairs with a block of the others.
  __device__ __forceinline__ Pack<int, 8> rows_of(int axis, int first) const {
    const auto* const others =
        reinterpret_cast<const Pack<int, 2>*>(others_.coords[axis] + first + lane_column());
    const Pack<int, 2> places[] = {others[0], others[4]};
    const int last = 4 * (view_.rows - 1);
    Pack<int, 8> rows;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      rows[e] = __viaddmin_s32_relu(places_[axis][half_of(e)], places[e / 4][e % 2], last);
    }
    return rows;
  }

  const WindowView<T>& view_;
  Shared& shared_;
  float* const sums_;
  const Own& own_;
  const Others& others_;
  int places_[kTunedAxes][2];
};

}  // namespace pointattn::attention::window
