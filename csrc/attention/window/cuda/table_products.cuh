// The tables' share of the logits and of dweights. Once per point, its vector is multiplied with
// every line of a table, and the products are stored by the value that would see that line. A pair
// then picks its products by one more multiplication, with the other point's one-hot values.
#pragma once

#include "attention/window/cuda/table_context.cuh"

namespace pointattn::attention::window {

template <typename T, typename Traits, Pass pass>
class TableProducts {
  using Columns = OneHot<Traits>;
  static constexpr int kDepth = Traits::kChannels / kFragment, kAxes = Traits::kAxes;
  static constexpr int kTile = Traits::kTile, kLines = Traits::kRows;
  static constexpr int kColumns = Columns::kFragments * kFragment;
  static constexpr bool kOwnsKeys = pass == Pass::keys;

  // Products that go into logits are small, and float16 rounds them finer than bfloat16 would.
  template <Table table>
  using Product = std::conditional_t<table == kTableV, T, Half>;

  static constexpr bool kHasRoom = kAxes <= kTunedAxes;

  // How many sets of columns a point has. A query has those of table_q, and in backward of table_v.
  // A key's are not scaled down, so beside float16 features it also keeps what rounding took,
  // where there is room.
  static constexpr int kOfQuery = pass != Pass::forward && Traits::may_have(kTableV) ? 2 : 1;
  static constexpr int kOfKey = !Traits::may_have(kTableK)            ? 0
                                : std::is_same_v<T, Half> && kHasRoom ? 2
                                                                      : 1;

 public:
  static constexpr int kBlocksPerSm =
      Traits::kChannels == 16 && !Traits::kIsLarge && pass != Pass::queries ? 3 : 2;

  // Each row's products by table, axis and value.
  struct Shared {
    Matrix<T, kTile, (kOwnsKeys ? kOfKey : kOfQuery) * kColumns> own;
    Matrix<T, Traits::kMostOthers, (kOwnsKeys ? kOfQuery : kOfKey) * kColumns> others;
  };

  __device__ TableProducts(const TableContext<T, Traits>& context, Shared& shared)
      : context_(context), shared_(shared) {}

  // The bias joins the products with table_k.
  __device__ __forceinline__ bool has(Table table) const {
    return context_.has(table) || (table == kTableK && context_.has(kTableBias));
  }

  __device__ __forceinline__ bool has_after_scale() const { return has(kTableK); }

  __device__ __forceinline__ uint16_t coordinate(int axis, const Site& site, bool) const {
    return axis < context_.axes() ? Columns::kZero + site.value(axis) : 0;
  }

  __device__ __forceinline__ void project_own() {
    context_.for_axes(
        [&](int a) { project_side<!kOwnsKeys>(context_.own, shared_.own, warp_row(), a); });
  }

  // The whole block calls this. Its warps share the rows beyond a tile by axis.
  __device__ __forceinline__ void begin_others(int count) {
    if ((kOwnsKeys ? kOfQuery : kOfKey) == 0) return;
    const auto project = [&](int first, int axis) {
      project_side<kOwnsKeys>(context_.others, shared_.others, first, axis);
    };
    if (warp_row() < count) context_.for_axes([&](int a) { project(warp_row(), a); });
    if (Traits::kMostOthers == kTile || count <= kTile) return;
    __syncthreads();
#pragma unroll 1
    for (int unit = threadIdx.x / kWarp; unit / kAxes * kFragment < count - kTile;
         unit += kTile / kFragment) {
      if (unit % kAxes < context_.axes()) project(kTile + unit / kAxes * kFragment, unit % kAxes);
    }
  }

  // Adds those of table_q to the logits, and those of table_v to dweights.
  __device__ __forceinline__ void add_before_scale(StepValues& logits, StepValues& dweights,
                                                   int first) const {
    const bool of_logits = has(kTableQ), of_dweights = pass != Pass::forward && has(kTableV);
    if (of_logits && of_dweights) {
      context_.for_value_fragments([&](int b) {
        add_products<kTableQ>(logits, first, b);
        add_products<kTableV>(dweights, first, b);
      });
    } else if (of_logits) {
      context_.for_value_fragments([&](int b) { add_products<kTableQ>(logits, first, b); });
    } else if (of_dweights) {
      context_.for_value_fragments([&](int b) { add_products<kTableV>(dweights, first, b); });
    }
  }

  // Adds those of table_k and table_bias.
  __device__ __forceinline__ void add_after_scale(StepValues& logits, int first) const {
    if (!has(kTableK)) return;
    context_.for_value_fragments([&](int b) { add_products<kTableK>(logits, first, b); });
  }

 private:
  template <bool kIsQuery, typename AnySide, typename AnyMatrix>
  __device__ __forceinline__ void project_side(const AnySide& side, AnyMatrix& products, int first,
                                               int axis) {
    if (kBlocksPerSm > 2) __syncwarp();  // or the compiler loads all axes at once, and spills
    if constexpr (kIsQuery) {
      if (has(kTableQ)) project<kTableQ>(side, products, first, axis);
      if (pass != Pass::forward && has(kTableV)) project<kTableV>(side, products, first, axis);
    } else if constexpr (kOfKey > 0) {
      if (has(kTableK)) project<kTableK>(side, products, first, axis);
    }
  }

  // Multiplies 16 rows by all lines of a table's axis, and stores the products by value.
  template <Table table, typename AnySide, typename AnyMatrix>
  __device__ __forceinline__ void project(const AnySide& side, AnyMatrix& products, int first,
                                          int a) {
    using U = Product<table>;
    Fragment x[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      x[d] = (table == kTableV ? side.y : side.x).fragment(first, d * kFragment);
    }
    Accumulator sums[kLines / kFragment];
#pragma unroll
    for (int i = 0; i < kLines / kFragment * kDepth; ++i) {
      const int lines = i / kDepth, d = i % kDepth;
      multiply<T>(sums[lines], x[d], context_.tables(table, Cut::lines, a, lines, d));
    }
    if (table == kTableK && context_.has(kTableBias)) add_bias(sums, a);
#pragma unroll
    for (int i = 0; i < 2 * (table == kTableK ? kOfKey : 1); ++i) {
      const int r = i % 2, part = i / 2;
      uint32_t words[kLines / 8];
#pragma unroll
      for (int w = 0; w < kLines / 8; ++w) {
        const float* const exact = sums[w / 2].values + w % 2 * 4 + 2 * r;
        const Pack<float, 2> rest = rest_of<U>(Pack<float, 2>{exact[0], exact[1]});
        words[w] = part ? rounded<U>(rest[0], rest[1]) : rounded<U>(exact[0], exact[1]);
      }
      const int row = first + lane_row() + 8 * r, column = (table == kTableV ? 1 : part) * kColumns;
      Columns::template store_by_value<table != kTableV>(
          words, a, context_.first_line(side, a, row), products[row] + column);
    }
  }

  __device__ __forceinline__ void add_bias(Accumulator (&sums)[kLines / kFragment],
                                           int axis) const {
    const float* const rows =
        context_.view.bias_rows +
        (context_.view.row_of(Traits::kTier, context_.head) * kAxes + axis) * kMostLines;
#pragma unroll
    for (int lines = 0; lines < kLines / kFragment; ++lines) {
      const Pack<float, 4> bias = load<4>(rows + lines * kFragment + 2 * lane_column());
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[lines][e] += bias[e / 4 * 2 + e % 2];
    }
  }

  // Adds each pair's products: those of one side, times the one-hot coordinates of the other.
  template <Table table>
  __device__ __forceinline__ void add_products(StepValues& sums, int first, int b) const {
    constexpr bool kIsOwn = (table == kTableK) == kOwnsKeys;
#pragma unroll
    for (int part = 0; part < (table == kTableK ? kOfKey : 1); ++part) {
      const int column = (table == kTableV ? 1 : part) * kColumns + b * kFragment;
      const Fragment own = kIsOwn ? shared_.own.fragment(warp_row(), column)
                                  : Columns::hot_fragment(context_.own, warp_row(), b);
#pragma unroll
      for (int n = 0; n < kStep; ++n) {
        const int row = first + n * kFragment;
        multiply<Product<table>>(sums[n], own,
                                 kIsOwn ? Columns::hot_fragment_b(context_.others, row, b)
                                        : shared_.others.fragment_b(row, column));
      }
    }
  }

  const TableContext<T, Traits> context_;  // A reference would put everything on the stack.
  Shared& shared_;
};

}  // namespace pointattn::attention::window
