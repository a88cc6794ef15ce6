// The vector tables, rounded to T and cut into the very words that the tensor cores take.
#pragma once

#include "attention/window/cuda/sweep.cuh"
#include "primitives/cuda/fragments.cuh"

namespace pointattn::attention::window {

constexpr int kMostLines = 2 * kMostValues;  // of an axis
constexpr int kLineFragments = kMostLines / kFragment;

// One instruction compares two values, and gives float16's 1. As bfloat16 those bits are
// 1 / 128, so whatever meets a one-hot operand is scaled by this.
template <typename T>
constexpr float kOneHotScale = std::is_same_v<T, Half> ? 1 : 128;

// The query's value less the key's. Tables of the queries are read backwards, so that on both sides
// the other point's value u lies at the line u - own + values - 1. A table is thereby cut to the
// differences that can occur, or its first and last row are repeated, so nothing need be clamped.
__device__ __forceinline__ int difference_at_line(int table, int line, int values) {
  return (line - (values - 1)) * (table == kTableK ? 1 : -1);
}

// Each table is there twice. A product with its `lines` leaves every fourth of them in a lane, and
// a product with its `channels` weighs the lines in their order.
enum class Cut { lines, channels };

// Fragments are numbered by tier, head, table, cut, axis, lines and channels.
struct CutShape {
  int channels, axes;

  __host__ __device__ constexpr int of_head() const {
    return kVectorTables * 2 * axes * kLineFragments * (channels / kFragment);
  }

  __host__ __device__ int64_t words(int heads) const {
    return int64_t{heads} * of_head() * 4 * kWarp;
  }
};

template <typename Traits>
class TableFragments {
  static constexpr int kChannels = Traits::kChannels;

 public:
  template <typename T>
  __device__ TableFragments(const WindowView<T>& view, int head)
      : fragments_(view.fragments +
                   view.row_of(Traits::kTier, head) * CutShape{kChannels, Traits::kAxes}.of_head() *
                       kWarp +
                   threadIdx.x % kWarp) {
    asm("" : "+l"(fragments_));  // keeps the compiler from redoing this for each fragment
  }

  __device__ __forceinline__ FragmentB operator()(Table table, Cut cut, int axis, int lines,
                                                  int depth) const {
    const int line_fragment =
        ((table * 2 + int(cut)) * Traits::kAxes + axis) * kLineFragments + lines;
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
__device__ void cut_tables(const WindowView<T>& view, CutShape shape, int64_t i) {
  int64_t digits = i;
  const auto next = [&](int base) { return int(std::exchange(digits, digits / base) % base); };
  const int word = next(4), lane = next(kWarp), depth = next(shape.channels / kFragment);
  const int lines = next(kLineFragments), axis = next(shape.axes);
  const Cut cut = Cut(next(2));
  const int table = next(kVectorTables), head = next(view.heads), most_values = values_of(digits);

  const auto element = [&](const Scalars<T>& source, int width, int line, int channel) {
    line += lines * kFragment;
    if (!source || axis >= view.axes || line >= 2 * most_values - 1 || channel >= width) return 0.f;
    const int row = row_of_pair(difference_at_line(table, line, most_values), 0, view.rows);
    return source[view.row_of(axis * view.rows + row, head) * width + channel];
  };
  const int row = lane / 4 + word / 2 * 8, column = lane % 4 * 2 + word % 2 * 8;
  const int dealt = row / 8 * 8 + row % 8 / 2 + row % 2 * 4;
  float values[2];
  for (int e = 0; e < 2; ++e) {
    values[e] = element(view.tables[table], view.channels, cut == Cut::lines ? dealt : column + e,
                        depth * kFragment + (cut == Cut::lines ? column + e : row));
    if (cut == Cut::channels || table == kTableV) values[e] *= kOneHotScale<T>;
  }
  reinterpret_cast<uint32_t*>(view.fragments)[i] = rounded<T>(values[0], values[1]);
  if (table == kTableK && cut == Cut::lines && depth == 0 && column == 0) {
    view.bias_rows[((view.row_of(digits, head) * shape.axes + axis) * kLineFragments + lines) *
                       kFragment +
                   row] = element(view.tables[kTableBias], 1, row / 4 + row % 4 * 4, 0);
  }
}

}  // namespace pointattn::attention::window
