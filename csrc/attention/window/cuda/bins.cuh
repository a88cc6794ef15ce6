// Table gradients for the 32 points of a warp group, the warps that share a tile in lookup.cuh:
// each point sums its pairs by table row, and the product of those histograms with the points'
// features is added to the part's sums. It takes three products in TF32, of each number's upper and
// lower bits, which together are as exact as float.
#pragma once

#include "attention/window/cuda/sweep.cuh"
#include "primitives/cuda/fragments.cuh"

namespace pointattn::attention::window {

constexpr int kWarpGroupPoints = kWarp;

template <typename Traits, Pass pass>
class Bins {
  static constexpr int kChannels = Traits::kChannels;
  static constexpr int kLanes = kChannels / kChannelPack,
                       kWarpGroupThreads = kWarpGroupPoints * kLanes;

  // Of the logits' gradients, and of the weights.
  static constexpr int kHistograms = pass == Pass::queries ? 2 : 1;

  // In fours of points, whose padding keeps them in different banks.
  using Features = float[kHistograms][kWarpGroupPoints / 4][4 * kChannels + 8];

 public:
  // Floats of shared memory. The features come first, and then [axis][row][histogram][point].
  __host__ __device__ static int size(const WindowView<float>& view) {
    const int rows = (view.rows + kFragment - 1) / kFragment * kFragment;
    return sizeof(Features) / sizeof(float) + view.axes * rows * kHistograms * kWarpGroupPoints;
  }

  __device__ Bins(const WindowView<float>& view, float* memory, int head, int part)
      : view_(view),
        features_(*reinterpret_cast<Features*>(memory)),
        bins_(reinterpret_cast<float*>(&features_ + 1)),
        own_(pinned(__cvta_generic_to_shared(line(threadIdx.x % kLanes * view.sums.rows, 0) +
                                             column(threadIdx.x % kLanes, thread() / kLanes)))),
        sums_(view.sums_of(part, head)) {}

  // Once: each tile leaves the histograms clear.
  __device__ __forceinline__ void clear() const {
    const int packs = Traits::axes(view_) * view_.sums.rows * kHistograms * kWarpGroupPoints / 4;
    for (int i = thread(); i < packs; i += kWarpGroupThreads)
      reinterpret_cast<uint4*>(bins_)[i] = {};
  }

  // For the warp group to finish with the histograms, before a tile's first pair.
  __device__ __forceinline__ void wait() const { meet(); }

  // The first lanes of a team call these, each for its axis. An early read hides its latency.
  __device__ __forceinline__ Pack<float, 2> read(int row) const {
    return {bin(row, 0), bin(row, kHistograms - 1)};
  }

  __device__ __forceinline__ void write(int row, const Pack<float, 2>& sums) const {
    for (int h = 0; h < kHistograms; ++h) bin(row, h) = sums[h];
  }

  // Takes the thread's channels of the features. While the warp group meets for this, its first
  // thread hands `message` to the others, in padding.
  __device__ __forceinline__ unsigned add_to_sums(const Channels<float>& x,
                                                  const Channels<float>& y,
                                                  unsigned message) const {
#pragma unroll
    for (int h = 0; h < kHistograms; ++h) {
      float* const four = features_[h][thread() / (4 * kLanes)];
      reinterpret_cast<Channels<float>*>(four)[thread() % (4 * kLanes)] = h ? y : x;
    }
    unsigned& mail = reinterpret_cast<unsigned&>(features_[0][0][4 * kChannels]);
    if (thread() == 0) mail = message;
    meet();
    add_product<pass == Pass::keys ? kTableK : kTableQ>();
    if (kHistograms > 1) add_product<kTableV>();

    // A warp clears the rows that it has read. Those of wide heads have had other readers too.
    kLanes > 4 ? meet() : __syncwarp();
#pragma unroll
    for (int h = 0; h < kHistograms; ++h) {
      for (int slot = first_slot(h); slot < Traits::axes(view_) * view_.sums.rows;
           slot += 4 * kFragment) {
        const int first = thread() / (4 * kWarp) * 4 + threadIdx.x % kWarp / 8;
#pragma unroll
        for (int row = 0; row < kFragment; row += kLanes) {
          reinterpret_cast<uint4*>(line(slot + first + row, h))[threadIdx.x % 8] = {};
        }
      }
    }
    return mail;
  }

 private:
  __device__ __forceinline__ static int thread() { return threadIdx.x % kWarpGroupThreads; }

  __device__ __forceinline__ static void meet() {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / kWarpGroupThreads),
                 "n"(kWarpGroupThreads)
                 : "memory");
  }

  __device__ __forceinline__ float* line(int slot, int histogram) const {
    return bins_ + (slot * kHistograms + histogram) * kWarpGroupPoints;
  }

  __device__ __forceinline__ float& bin(int row, int histogram) const {
    const uint32_t address =
        own_ + (row * kHistograms + histogram) * uint32_t{kWarpGroupPoints * sizeof(float)};
    return *static_cast<float*>(__cvta_shared_to_generic(address));
  }

  // Each axis begins in other banks, so that a warp's additions never conflict.
  __device__ __forceinline__ static int column(int axis, int point) {
    return (point + 8 * axis) % kWarpGroupPoints;
  }

  __device__ __forceinline__ static int first_slot(int histogram) {
    return (thread() / kWarp + 2 * histogram) % 4 * kFragment;
  }

  // A warp takes 16 channels, and every fourth block of 16 rows. A lane supplies eight points, and
  // gets two channels of four rows.
  template <Table table>
  __device__ __forceinline__ void add_product() const {
    constexpr int kHistogram = table == kTableV ? kHistograms - 1 : 0;
    const bool with_vectors = view_.sums.wants(table);
    const bool with_bias =
        table == kTableQ && Traits::may_have(kTableBias) && view_.sums.wants(kTableBias);
    if (!with_vectors && !with_bias) return;
    const int warp = thread() / kWarp, first = warp / 4 * kFragment, member = threadIdx.x % 4;
    Split x[4][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* const row = features_[kHistogram][i / 4 * 4 + member] + i % 4 * kChannels;
      const auto two = *reinterpret_cast<const Pack<float, 2>*>(row + first + 2 * lane_row());
      for (int c = 0; c < 2; ++c) x[i / 2][i % 2 * 2 + c] = split(two[c]);
    }
    const int rows = view_.sums.rows, supplied = lane_row() / 2 + lane_row() % 2 * 4;
    int slot = first_slot(kHistogram);
    float* target =
        sums_ + view_.sums.starts[table] + ((slot + member) * kChannels + first + 2 * lane_row());
#pragma unroll 1
    for (; slot < Traits::axes(view_) * rows;
         slot += 4 * kFragment, target += 4 * kFragment * kChannels) {
      const int axis = (slot >= rows) + (slot >= 2 * rows);
      float sums[2][4] = {}, totals[2] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int n = i % 2, half = i / 2;
        const auto bins = *reinterpret_cast<const Pack<float, 4>*>(
            line(slot + 8 * n + supplied, kHistogram) + column(axis, 16 * half + 4 * member));
        if (with_bias) totals[n] += sum_lanes(bins);
        for (int j = 0; j < 2; ++j) {
          mma(sums[n], x[2 * half + j], split(bins[2 * j]), split(bins[2 * j + 1]));
        }
      }
#pragma unroll
      for (int i = 0; i < 4 && (!Traits::may_have(kTableBias) || with_vectors); ++i) {
        atomic_add(target + 4 * i * kChannels,
                   Pack<float, 2>{sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]});
      }
#pragma unroll
      for (int n = 0; n < 2 && with_bias; ++n) {
        const float total = reduce_lanes(totals[n], 1, 4, Plus{});
        if (first + member > 0) continue;
        atomicAdd(sums_ + view_.sums.starts[kTableBias] + slot + 8 * n + supplied, total);
      }
    }
  }

  const WindowView<float>& view_;
  Features& features_;
  float* const bins_;
  const uint32_t own_;  // the address of the lane's bin in the first row of its axis
  float* const sums_;
};

}  // namespace pointattn::attention::window
