// The terms of a call without vector tables: nothing, or table_bias, looked up pair by pair.
// Coordinates may have any range below kFar. For the gradient each thread keeps a private table.
#pragma once

#include "window_attention/cuda/tile.cuh"

namespace pointattn {

constexpr int kMostBiasRows = 128;

template <typename T, typename Shape, Pass pass>
class BiasTerms {
  using Total = Sums[Shape::kChannels / kBlock];

 public:
  static constexpr int kBlocks = Shape::kChannels == 16 ? 4 : Shape::kChannels == 32 ? 3 : 2;

  // Coordinates count in bytes of the table. That of a query and that of a key add up to their row.
  using Own = Side<T, Shape::kTile, Shape, int>;
  using Others = Side<T, Shape::kMostOthers, Shape, int>;

  struct Shared {
    float table[kTunedAxes][kMostBiasRows];
  };

  // What follows all fixed shared memory: the private tables, by row, axis and thread.
  static size_t extra_bytes(const Sweep<T>& s, bool with_sums) {
    return with_sums ? s.rows * kTunedAxes * Shape::kThreads * sizeof(float) : 0;
  }

  __device__ BiasTerms(const Sweep<T>& s, Shared& shared, float* extra, const Own& own,
                       const Others& others)
      : s_(s), shared_(shared), sums_(extra), own_(own), others_(others) {
    if (s.axes == 0) return;
    for (int i = threadIdx.x; i < kTunedAxes * s.rows; i += Shape::kThreads) {
      shared.table[i / s.rows][i % s.rows] =
          i < s.slots() ? s.tables[kTableBias][s.row_of(i, blockIdx.x % s.heads)] : 0;
    }
    for (int i = 0; i < kTunedAxes * s.rows && has_sums(); ++i) {
      sums_[i * Shape::kThreads + threadIdx.x] = 0;
    }
  }

  __device__ __forceinline__ int coordinate(int, int offset, bool is_query) const {
    return 4 * (is_query ? offset + (s_.rows - 1) / 2 : -offset);
  }

  __device__ __forceinline__ void begin_tile() {
#pragma unroll
    for (int a = 0; a < kTunedAxes; ++a) {
      for (int r = 0; r < 2; ++r) places_[a][r] = own_.coords[a][warp_row() + quad() + 8 * r];
    }
  }

  __device__ __forceinline__ void begin_others(int) const {}
  __device__ __forceinline__ bool has_of_key() const { return s_.axes > 0; }

  template <int N>
  __device__ __forceinline__ void add_of_query(Sums (&)[N], Sums (&)[N], int) const {}

  template <int N>
  __device__ __forceinline__ void add_of_key(Sums (&logits)[N], int first) const {
    if (s_.axes == 0) return;
#pragma unroll
    for (int n = 0; n < N; ++n) {
#pragma unroll
      for (int a = 0; a < kTunedAxes; ++a) {
        const Pack<int, 8> rows = rows_of(a, first + n * kBlock);
        const char* const table = reinterpret_cast<const char*>(shared_.table[a]);
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          logits[n][e] += *reinterpret_cast<const float*>(table + rows[e]);
        }
      }
    }
  }

  __device__ __forceinline__ void rescale(float, float) const {}
  __device__ __forceinline__ bool drifts() const { return false; }

  __device__ __forceinline__ void count(const Block&, const Block&, const Sums& grads,
                                        int first) const {
    if (!has_sums()) return;
    const Pack<int, 8> rows[] = {rows_of(0, first), rows_of(1, first), rows_of(2, first)};
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const auto bin = [&](int a) -> float& {
        char* const own = reinterpret_cast<char*>(sums_ + a * Shape::kThreads + threadIdx.x);
        return *reinterpret_cast<float*>(own + rows[a][e] * kTunedAxes * Shape::kThreads);
      };
      const float before[] = {bin(0), bin(1), bin(2)};  // in flight together
#pragma unroll
      for (int a = 0; a < kTunedAxes; ++a) bin(a) = before[a] + grads[e];
    }
  }

  __device__ __forceinline__ void add_values(Total&, float, float) const {}
  __device__ __forceinline__ void recentre(float, float) const {}
  __device__ __forceinline__ void add_grads(Total&) const {}

  __device__ __forceinline__ void finish() const {
    if (!has_sums()) return;
    __syncthreads();
    float* const out = s_.sums_of(blockIdx.x / s_.heads, blockIdx.x % s_.heads);
    for (int slot = threadIdx.x / kWarp; slot < s_.slots(); slot += Shape::kThreads / kWarp) {
      const float* const bins =
          sums_ + (slot % s_.rows * kTunedAxes + slot / s_.rows) * Shape::kThreads;
      float sum = 0;
      for (int i = threadIdx.x % kWarp; i < Shape::kThreads; i += kWarp) sum += bins[i];
      sum = reduce_lanes(sum, 1, kWarp, Plus{});
      if (threadIdx.x % kWarp == 0) out[slot / s_.rows * s_.sums.rows + slot % s_.rows] = sum;
    }
  }

 private:
  __device__ __forceinline__ bool has_sums() const {
    return pass == Pass::queries && s_.sums.size > 0;
  }

  // In bytes, for the lane's pairs with a block of the others.
  __device__ __forceinline__ Pack<int, 8> rows_of(int axis, int first) const {
    const auto* const others =
        reinterpret_cast<const Pack<int, 2>*>(others_.coords[axis] + first + pair());
    const Pack<int, 2> places[] = {others[0], others[4]};
    const int last = 4 * (s_.rows - 1);
    Pack<int, 8> rows;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      rows[e] = __viaddmin_s32_relu(places_[axis][half_of(e)], places[e / 4][e % 2], last);
    }
    return rows;
  }

  const Sweep<T>& s_;
  Shared& shared_;
  float* const sums_;
  const Own& own_;
  const Others& others_;
  int places_[kTunedAxes][2];
};

}  // namespace pointattn
