// The tables' share of out, dq and dk, and the tables' own gradients. Each own point sums its
// weights and its dlogits by the other point's values, which is a product with their one-hot form.
// After the sweep these histograms are stored by line. Their product with a table goes into the
// result, and their transposed product with the tile's features is the table's gradient.
#pragma once

#include "attention/window/cuda/table_context.cuh"

namespace pointattn::attention::window {

template <typename T, typename Traits, Pass pass>
class TableHistograms {
  using Columns = OneHot<Traits>;
  static constexpr int kChannels = Traits::kChannels, kDepth = kChannels / kFragment;
  static constexpr int kTile = Traits::kTile, kAxes = Traits::kAxes, kLines = Traits::kRows;
  static constexpr bool kOwnsKeys = pass == Pass::keys;
  static constexpr Table kOwnTable = kOwnsKeys ? kTableK : kTableQ;

  using Histogram = Accumulator[Columns::kFragments];
  using Lines = Matrix<T, kTile, kAxes * kLines>;

 public:
  using Result = Accumulator[kDepth];

  // For backward: those of dlogits, and then any of weights. Large ones take turns.
  using Shared =
      Lines[pass == Pass::queries && Traits::may_have(kTableV) && !Traits::kIsLarge ? 2 : 1];

  __device__ explicit TableHistograms(const TableContext<T, Traits>& context)
      : context_(context),
        sums_(context.view.sums_of(blockIdx.x / context.view.heads, context.head)) {}

  __device__ __forceinline__ bool counts_weights() const {
    return !kOwnsKeys && context_.has(kTableV);
  }

  __device__ __forceinline__ void reset() {
#pragma unroll
    for (int b = 0; b < Columns::kFragments; ++b) of_weights_[b] = of_dlogits_[b] = {};
  }

  // Adds a fragment of pairs, whose others begin at `first`.
  __device__ __forceinline__ void accumulate(const Fragment& weights, const Fragment& dlogits,
                                             const Accumulator&, int first) {
    const auto count_with = [&](auto add) {
      context_.for_value_fragments([&](int b) {
        const FragmentB hot = Columns::hot_columns(context_.others, first, b);
        add(b, hot, 0);
        if (2 * b + 1 < Columns::kHalfFragments) add(b, hot, 1);
      });
    };
    if (counts_weights()) {
      count_with([&](int b, const FragmentB& hot, int half) {
        multiply_half<T>(of_weights_[b], weights, hot, half);
        if (pass == Pass::queries) multiply_half<T>(of_dlogits_[b], dlogits, hot, half);
      });
    } else if (pass != Pass::forward && counts_dlogits()) {
      count_with([&](int b, const FragmentB& hot, int half) {
        multiply_half<T>(of_dlogits_[b], dlogits, hot, half);
      });
    }
  }

  __device__ __forceinline__ void rescale(float upper, float lower) {
    if (!counts_weights()) return;
#pragma unroll
    for (Accumulator& sums : of_weights_) sums.scale(upper, lower);
  }

  // With table_v, dweights are rounded otherwise than delta.
  __device__ __forceinline__ bool needs_recentring() const { return counts_weights(); }

  __device__ __forceinline__ void recentre(float upper, float lower) {
#pragma unroll
    for (int b = 0; b < Columns::kFragments; ++b)
      of_dlogits_[b].add(of_weights_[b], -upper, -lower);
  }

  // Forward: adds the share of table_v to `out`. It works in the warp's own rows of `scratch`.
  template <typename AnyMatrix>
  __device__ __forceinline__ void add_values(Result& out, AnyMatrix& scratch) const {
    if (!counts_weights()) return;
    context_.for_axes([&](int a) {
      __syncwarp();
      clear(scratch, kLines);
      store_by_line(of_weights_, a, scratch, 0);
      __syncwarp();
      add_rows(out, kTableV, a, scratch, 0);
    });
  }

  // Backward: adds the own table's share to dq or dk, and the tile's share to the tables'
  // gradients. The whole block calls this.
  __device__ __forceinline__ void add_gradients(Result& result, Shared& shared) {
    if (!counts_dlogits() && !counts_weights()) return;
    Lines &of_dlogits = shared[0], &of_weights = std::end(shared)[-1];
    drop_unsound_rows();
    __syncthreads();
    if (counts_dlogits()) store_by_line(of_dlogits_, of_dlogits);
    if (counts_weights() && !Traits::kIsLarge) store_by_line(of_weights_, of_weights);
    __syncthreads();
    if (context_.has(kOwnTable)) {
      context_.for_axes([&](int a) { add_rows(result, kOwnTable, a, of_dlogits, a * kLines); });
    }
    for (int i = 0; i < kLines; i += kTile) {
      add_gradient<kOwnTable>(of_dlogits, context_.own.x, kOwnsKeys ? 1 : context_.view.scale,
                              i + warp_row());
    }
    if (!counts_weights()) return;
    if (Traits::kIsLarge) {
      __syncthreads();
      store_by_line(of_weights_, of_weights);
      __syncthreads();
    }
    for (int i = 0; i < kLines; i += kTile)
      add_gradient<kTableV>(of_weights, context_.own.y, 1, i + warp_row());
  }

  // Whether the lane's r-th row is missing from the tables' gradients.
  __device__ __forceinline__ bool has_dropped(int r) const { return is_dropped_[r]; }

 private:
  // Clears the histograms of a row that are not finite, or might not be once they are rounded.
  __device__ __forceinline__ void drop_unsound_rows() {
    constexpr bool kIsNarrow = std::is_same_v<T, Half>;
    float sizes[2] = {};  // One NaN or inf reaches all of a row, but an overflow does not.
#pragma unroll
    for (int i = 0; i < (kIsNarrow ? Columns::kHalfFragments * 4 : 4); ++i) {
      sizes[half_of(i)] += kIsNarrow ? fabs(of_dlogits_[i / 8][i % 8]) : of_dlogits_[0][i] * 0;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (counts_weights()) sizes[r] += of_weights_[0][2 * r];
      is_dropped_[r] =
          kIsNarrow ? !(reduce_lanes(sizes[r], 1, 4, Plus{}) <= 65504) : !isfinite(sizes[r]);
    }
    if (!__any_sync(kAllLanes, is_dropped_[0] | is_dropped_[1])) return;
#pragma unroll
    for (int i = 0; i < Columns::kFragments * 8; ++i) {
      if (is_dropped_[half_of(i)]) of_dlogits_[i / 8][i % 8] = of_weights_[i / 8][i % 8] = 0;
    }
  }

  __device__ __forceinline__ bool counts_dlogits() const {
    return context_.has(kOwnTable) || (!kOwnsKeys && context_.has(kTableBias));
  }

  // Clears the first columns of the warp's rows.
  template <typename AnyMatrix>
  __device__ __forceinline__ static void clear(AnyMatrix& lines, int columns) {
    auto* const words = reinterpret_cast<uint4*>(lines[warp_row() + threadIdx.x % kFragment]);
#pragma unroll
    for (int i = 0; i < columns / 8; i += 2) words[i + threadIdx.x / kFragment % 2] = {};
    __syncwarp();
  }

  // Writes the warp's histograms of an axis by line, from `column` on.
  template <typename AnyMatrix>
  __device__ __forceinline__ void store_by_line(const Histogram& histogram, int axis,
                                                AnyMatrix& lines, int column) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = warp_row() + lane_row() + 8 * r;
      Columns::store_by_line(histogram, r, axis,
                             lines[row] + column + context_.first_line(context_.own, axis, row));
    }
  }

  __device__ __forceinline__ void store_by_line(const Histogram& histogram, Lines& lines) const {
    clear(lines, kAxes * kLines);
    context_.for_axes([&](int a) { store_by_line(histogram, a, lines, a * kLines); });
  }

  template <typename AnyMatrix>
  __device__ __forceinline__ void add_rows(Result& total, Table table, int axis,
                                           const AnyMatrix& histograms, int column) const {
#pragma unroll
    for (int lines = 0; lines < kLines / kFragment; ++lines) {
      const Fragment bins = histograms.fragment(warp_row(), column + lines * kFragment);
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        multiply<T>(total[d], bins, context_.tables(table, Cut::channels, axis, lines, d));
      }
    }
  }

  // Here a warp takes 16 lines from `first` on, over the whole tile.
  template <Table table>
  __device__ __forceinline__ void add_gradient(const Lines& histograms,
                                               const Matrix<T, kTile, kChannels>& features,
                                               float factor, int first) {
    const bool with_vectors = context_.has(table) && context_.view.sums.wants(table);
    const bool with_bias =
        table == kTableQ && Traits::may_have(kTableBias) && context_.view.sums.wants(kTableBias);
    if ((!with_vectors && !with_bias) || first >= kLines) return;
    const int middle = context_.view.sums.margin + (context_.view.rows - 1) / 2;
    int line = first + lane_row();
    asm volatile("" : "+r"(line));  // keeps the compiler from holding all addresses in registers
    context_.for_axes([&](int a) {
      Result vectors;
      Accumulator totals;
#pragma unroll
      for (int row = 0; row < kTile; row += kFragment) {
        const Fragment bins = histograms.transposed_fragment(row, a * kLines + first);
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          multiply<T>(vectors[d], bins, features.transposed_fragment_b(row, d * kFragment));
        }
        if (with_bias) multiply_half<T>(totals, bins, ones<T>(), 0);
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (r == 1 && line + 8 == kLines - 1) continue;  // No difference is that large.
        const int row = a * context_.view.sums.rows + middle +
                        difference_at_line(table, line + 8 * r, Traits::kValues);
        float* const target =
            sums_ + context_.view.sums.starts[table] + (row * kChannels + lane_column());
#pragma unroll
        for (int c = 0; c < kChannels && with_vectors; c += 8) {
          const float* const terms = vectors[c / kFragment].values + c % kFragment / 2 + 2 * r;
          atomic_add(target + c, Pack<float, 2>{terms[0], terms[1]} * (factor * kOneHotScale<T>));
        }
        if (with_bias && lane_column() == 0) {
          atomicAdd(sums_ + context_.view.sums.starts[kTableBias] + row,
                    totals[2 * r] * kOneHotScale<T>);
        }
      }
    });
  }

  const TableContext<T, Traits> context_;  // A reference would put everything on the stack.
  float* const sums_;
  bool is_dropped_[2] = {};
  Histogram of_weights_, of_dlogits_;
};

}  // namespace pointattn::attention::window
