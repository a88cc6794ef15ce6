// The vector tables, rounded to T and cut into the very words that the tensor cores take.
#pragma once

#include "attention/window/cuda/sweep.cuh"
#include "primitives/cuda/fragments.cuh"

namespace pointattn::attention::window {

constexpr int kMostTableRows = 64;  // of an axis
constexpr int kLineFragments = kMostTableRows / kFragment;

// One instruction compares two values, and gives float16's 1. As bfloat16 those bits are
// 1 / 128, so whatever meets a one-hot operand is scaled by this.
template <typename T>
constexpr float kOneHotScale = std::is_same_v<T, Half> ? 1 : 128;

// Tables of the queries are read backwards, so that on both sides the value v of the other point
// lies at the line v - own + (L - 1) / 2.
__device__ __forceinline__ int row_at_line(int table, int line, int rows) {
  const int last = (rows - 1) / 2 * 2;
  return table != kTableK && line <= last ? last - line : line;
}

// Each table is there twice. A product with its `lines` leaves every fourth of them in a lane, and
// a product with its `channels` weighs the lines in their order.
enum class Cut { lines, channels };

// Fragments are numbered by head, table, cut, axis, lines and channels.
__host__ __device__ constexpr int fragments_of_head(int channels) {
  return kVectorTables * 2 * kTunedAxes * kLineFragments * (channels / kFragment);
}

template <int kChannels>
class TableFragments {
 public:
  template <typename T>
  __device__ TableFragments(const WindowView<T>& view, int head)
      : fragments_(view.table_fragments + int64_t{head} * fragments_of_head(kChannels) * kWarp +
                   threadIdx.x % kWarp) {
    asm("" : "+l"(fragments_));  // keeps the compiler from redoing this for each fragment
  }

  __device__ __forceinline__ FragmentB operator()(Table table, Cut cut, int axis, int lines,
                                                  int depth) const {
    const int line_fragment = ((table * 2 + int(cut)) * kTunedAxes + axis) * kLineFragments + lines;
    FragmentB x;  // The hint keeps the tables in L1 while features stream through it.
    asm volatile("ld.global.L1::evict_last.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "l"(fragments_ + (line_fragment * (kChannels / kFragment) + depth) * kWarp));
    return x;
  }

 private:
  const uint4* fragments_;
};

// Writes word i of the fragments, and the bias of its line. What the tables lack becomes zeros.
template <typename T>
__device__ void cut_tables(const WindowView<T>& view, int channels, int64_t i, uint32_t* fragments,
                           float* bias_rows) {
  if (i >= int64_t{view.heads} * fragments_of_head(channels) * 4 * kWarp) return;
  int64_t digits = i;
  const auto next = [&](int base) { return int(std::exchange(digits, digits / base) % base); };
  const int word = next(4), lane = next(kWarp), depth = next(channels / kFragment);
  const int lines = next(kLineFragments), axis = next(kTunedAxes);
  const Cut cut = Cut(next(2));
  const int table = next(kVectorTables), head = digits;

  const auto element = [&](const Scalars<T>& source, int width, int line, int channel) {
    line += lines * kFragment;
    if (!source || axis >= view.axes || line >= view.rows || channel >= width) return 0.f;
    const int64_t row = view.row_of(axis * view.rows + row_at_line(table, line, view.rows), head);
    return source[row * width + channel];
  };
  const int row = lane / 4 + word / 2 * 8, column = lane % 4 * 2 + word % 2 * 8;
  const int dealt = row / 8 * 8 + row % 8 / 2 + row % 2 * 4;
  float values[2];
  for (int e = 0; e < 2; ++e) {
    values[e] = element(view.tables[table], view.channels, cut == Cut::lines ? dealt : column + e,
                        depth * kFragment + (cut == Cut::lines ? column + e : row));
    if (cut == Cut::channels || table == kTableV) values[e] *= kOneHotScale<T>;
  }
  fragments[i] = rounded<T>(values[0], values[1]);
  if (table == kTableK && cut == Cut::lines && depth == 0 && column == 0) {
    bias_rows[((int64_t{head} * kTunedAxes + axis) * kLineFragments + lines) * kFragment + row] =
        element(view.tables[kTableBias], 1, row / 4 + row % 4 * 4, 0);
  }
}

}  // namespace pointattn::attention::window
