// The terms of a call with vector tables, all as matrix products; docs/window_attention.md derives
// them. Counted from its window's lowest, a coordinate is at most (L - 1) / 2, else the call is
// declined. So nothing is clamped, and a point sees each of the other side's values at another row.
#pragma once

#include "window_attention/cuda/table_blocks.cuh"
#include "window_attention/cuda/tile.cuh"
#include "window_attention/cuda/values.cuh"

namespace pointattn {

template <typename T, typename Shape, Pass pass>
class TableTerms {
  static constexpr int kChannels = Shape::kChannels, kDepth = kChannels / kBlock;
  static constexpr int kTile = Shape::kTile, kMostOthers = Shape::kMostOthers;
  static constexpr int kAxes = Shape::kAxes, kLines = Shape::kRows;

  using Layout = Values<Shape>;
  static constexpr int kValueBlocks = Layout::kBlocks, kColumns = kValueBlocks * kBlock;

  static constexpr bool kOwnsKeys = pass == Pass::keys;
  static constexpr Table kOwnTable = kOwnsKeys ? kTableK : kTableQ;

  // Products that go into logits are small, and float16 rounds them finer than bfloat16 would.
  template <Table table>
  using Product = std::conditional_t<table == kTableV, T, Half>;

  // Those with table_k are not scaled down. Beside float16 features they keep their rest as well.
  static constexpr int kOfKey = !Shape::may_have(kTableK) ? 0 : std::is_same_v<T, Half> ? 2 : 1;
  static constexpr int kOfQuery = pass != Pass::forward && Shape::may_have(kTableV) ? 2 : 1;

  using Lines = Matrix<T, kTile, kAxes * kLines>;
  using Total = Sums[kDepth];

 public:
  // How many blocks should share the registers of a processor.
  static constexpr int kBlocks = kChannels == 16 && pass != Pass::queries ? 3 : 2;

  using Own = Side<T, kTile, Shape, uint16_t>;
  using Others = Side<T, kMostOthers, Shape, uint16_t>;

  union Shared {
    // Each row's products by table, axis and value.
    struct {
      Matrix<T, kTile, (kOwnsKeys ? kOfKey : kOfQuery) * kColumns> own;
      Matrix<T, kMostOthers, (kOwnsKeys ? kOfQuery : kOfKey) * kColumns> others;
    } products;
    Lines histograms[pass == Pass::queries ? kOfQuery : 1];  // after a backward sweep
  };

  static size_t extra_bytes(const Sweep<T>&, bool) { return 0; }

  // Columns that are never written must still be finite.
  __device__ TableTerms(const Sweep<T>& s, Shared& shared, float*, const Own& own,
                        const Others& others)
      : s_(s),
        shared_(shared),
        own_(own),
        others_(others),
        head_(blockIdx.x % s.heads),
        blocks_(s, head_),
        sums_(s.sums_of(blockIdx.x / s.heads, head_)) {
    for (int i = threadIdx.x; i < sizeof(Shared) / sizeof(uint4); i += Shape::kThreads) {
      reinterpret_cast<uint4*>(&shared)[i] = {};
    }
  }

  __device__ __forceinline__ uint16_t coordinate(int axis, int offset, bool) const {
    return axis < axes() ? Layout::kZero + offset : 0;
  }

  __device__ __forceinline__ void begin_tile() {
    for_axes([&](int a) { project_side<!kOwnsKeys>(own_, shared_.products.own, warp_row(), a); });
#pragma unroll
    for (int b = 0; b < kValueBlocks; ++b) of_weights_[b] = of_logit_grads_[b] = {};
  }

  // The whole block calls this. Its warps share the rows beyond a tile by axis.
  __device__ __forceinline__ void begin_others(int count) {
    if ((kOwnsKeys ? kOfQuery : kOfKey) == 0) return;
    const auto project = [&](int first, int axis) {
      project_side<kOwnsKeys>(others_, shared_.products.others, first, axis);
    };
    if (warp_row() < count) for_axes([&](int a) { project(warp_row(), a); });
    if (count <= kTile) return;
    __syncthreads();
#pragma unroll 1
    for (int unit = threadIdx.x / kWarp; unit / kAxes * kBlock < count - kTile;
         unit += kTile / kBlock) {
      if (unit % kAxes < axes()) project(kTile + unit / kAxes * kBlock, unit % kAxes);
    }
  }

  // Adds the terms of table_q to logits that are not yet scaled, and those of table_v to the
  // gradients of the weights.
  template <int N>
  __device__ __forceinline__ void add_of_query(Sums (&logits)[N], Sums (&grads)[N],
                                               int first) const {
    const bool of_logits = projects(kTableQ), of_grads = pass != Pass::forward && projects(kTableV);
    if (of_logits && of_grads) {
      for_value_blocks([&](int b) {
        add_products<kTableQ>(logits, first, b);
        add_products<kTableV>(grads, first, b);
      });
    } else if (of_logits) {
      for_value_blocks([&](int b) { add_products<kTableQ>(logits, first, b); });
    } else if (of_grads) {
      for_value_blocks([&](int b) { add_products<kTableV>(grads, first, b); });
    }
  }

  __device__ __forceinline__ bool has_of_key() const { return projects(kTableK); }

  // Adds those of table_k and table_bias to the scaled logits.
  template <int N>
  __device__ __forceinline__ void add_of_key(Sums (&logits)[N], int first) const {
    if (has_of_key()) for_value_blocks([&](int b) { add_products<kTableK>(logits, first, b); });
  }

  // Whether the weights' gradients are rounded otherwise than their mean.
  __device__ __forceinline__ bool drifts() const { return counts_weights(); }

  __device__ __forceinline__ void rescale(float upper, float lower) {
    if (!counts_weights()) return;
#pragma unroll
    for (Sums& sums : of_weights_) sums.scale(upper, lower);
  }

  // Sums a block of pairs by the values of the others.
  __device__ __forceinline__ void count(const Block& weights, const Block& logit_grads, const Sums&,
                                        int first) {
    const auto count_with = [&](auto add) {
      for_value_blocks([&](int b) {
        const Factor hot = Layout::hot_columns(others_, first, b);
        add(b, hot, 0);
        if (2 * b + 1 < Layout::kOctets) add(b, hot, 1);
      });
    };
    if (counts_weights()) {
      count_with([&](int b, const Factor& hot, int half) {
        multiply_half<T>(of_weights_[b], weights, hot, half);
        if (pass == Pass::queries) multiply_half<T>(of_logit_grads_[b], logit_grads, hot, half);
      });
    } else if (pass != Pass::forward && counts_logit_grads()) {
      count_with([&](int b, const Factor& hot, int half) {
        multiply_half<T>(of_logit_grads_[b], logit_grads, hot, half);
      });
    }
  }

  // Adds the share of table_v to the normalised `total`. The factors normalise the lane's rows.
  __device__ __forceinline__ void add_values(Total& total, float upper, float lower) {
    if (!counts_weights()) return;
    rescale(upper, lower);
    auto& lines = shared_.products.own;
    for_axes([&](int a) {
      __syncwarp();
      clear(lines, kLines);
      lay_out(of_weights_, a, lines, 0);
      __syncwarp();
      add_rows(total, kTableV, a, lines, 0);
    });
  }

  // Takes so many times each weight from the gradient of its logit, in the lane's two rows.
  __device__ __forceinline__ void recentre(float upper, float lower) {
#pragma unroll
    for (int b = 0; b < kValueBlocks; ++b) of_logit_grads_[b].add(of_weights_[b], -upper, -lower);
  }

  // Adds the own table's share to `total`, and the tile's share to the gradients of the tables.
  __device__ __forceinline__ void add_grads(Total& total) {
    if (!counts_logit_grads() && !counts_weights()) return;
    Lines &of_grads = shared_.histograms[0], &of_weights = std::end(shared_.histograms)[-1];
    __syncthreads();
    if (counts_logit_grads()) lay_out(of_logit_grads_, of_grads);
    if (counts_weights()) lay_out(of_weights_, of_weights);
    __syncthreads();
    if (Shape::has(s_, kOwnTable)) {
      for_axes([&](int a) { add_rows(total, kOwnTable, a, of_grads, a * kLines); });
    }
    add_gradient<kOwnTable>(of_grads, own_.x, kOwnsKeys ? 1 : s_.scale);
    if (counts_weights()) add_gradient<kTableV>(of_weights, own_.y, 1);
  }

  __device__ __forceinline__ void finish() const {
    if (!__hbeq2(probe_, probe_) || !isfinite(sums_probe_)) *s_.declined = 1;
  }

 private:
  using Histogram = Sums[kValueBlocks];

  __device__ __forceinline__ int axes() const { return Shape::axes(s_); }

  // The bias joins the products with table_k.
  __device__ __forceinline__ bool projects(Table table) const {
    return Shape::has(s_, table) || (table == kTableK && Shape::has(s_, kTableBias));
  }

  __device__ __forceinline__ bool counts_weights() const {
    return !kOwnsKeys && Shape::has(s_, kTableV);
  }

  __device__ __forceinline__ bool counts_logit_grads() const {
    return Shape::has(s_, kOwnTable) || (!kOwnsKeys && Shape::has(s_, kTableBias));
  }

  template <typename F>
  __device__ __forceinline__ void for_axes(F f) const {
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      if (a == 0 || a < axes()) f(a);
    }
  }

  // A second axis that is absent matches no value, which costs less than a branch.
  template <typename F>
  __device__ __forceinline__ void for_value_blocks(F f) const {
    constexpr int kOfTwoAxes = kLines / kBlock;
#pragma unroll
    for (int b = 0; b < kOfTwoAxes; ++b) f(b);
    if (axes() <= 2) return;
#pragma unroll
    for (int b = kOfTwoAxes; b < kValueBlocks; ++b) f(b);
  }

  // The line at which a row sees the value 0.
  template <typename AnySide>
  __device__ __forceinline__ int first_line(const AnySide& side, int axis, int row) const {
    return ((s_.rows - 1) >> 1) + Layout::kZero - side.coords[axis][row];
  }

  template <bool kIsQuery, typename AnySide, typename Products>
  __device__ __forceinline__ void project_side(const AnySide& side, Products& products, int first,
                                               int axis) {
    if (kBlocks > 2) __syncwarp();  // or the compiler loads all axes at once, and spills
    if constexpr (kIsQuery) {
      if (projects(kTableQ)) project<kTableQ>(side, products, first, axis);
      if (pass != Pass::forward && projects(kTableV)) project<kTableV>(side, products, first, axis);
    } else if constexpr (kOfKey > 0) {
      if (projects(kTableK)) project<kTableK>(side, products, first, axis);
    }
  }

  // Multiplies 16 rows by all lines of a table's axis, and files the products by value.
  template <Table table, typename AnySide, typename Products>
  __device__ __forceinline__ void project(const AnySide& side, Products& products, int first,
                                          int a) {
    using U = Product<table>;
    Block x[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      x[d] = (table == kTableV ? side.y : side.x).block(first, d * kBlock);
    }
    Sums sums[kLines / kBlock];
#pragma unroll
    for (int i = 0; i < kLines / kBlock * kDepth; ++i) {
      const int lines = i / kDepth, d = i % kDepth;
      multiply<T>(sums[lines], x[d], blocks_(table, Cut::lines, a, lines, d));
    }
    if (table == kTableK && Shape::has(s_, kTableBias)) add_bias(sums, a);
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
      const int row = first + quad() + 8 * r, column = (table == kTableV ? 1 : part) * kColumns;
      const auto values = Layout::file(words, a, first_line(side, a, row), products[row] + column);
#pragma unroll
      for (int w = 0; w < kLines / 16 && table != kTableV && part == 0; ++w) {
        // An overflow to -inf would pass for a mask.
        probe_ = __hfma2(same_bits<__half2>(values[w]), __half2{}, probe_);
      }
    }
  }

  __device__ __forceinline__ void add_bias(Sums (&sums)[kLines / kBlock], int axis) const {
    const float* const rows = s_.bias_rows + (int64_t{head_} * kTunedAxes + axis) * kMostTableRows;
#pragma unroll
    for (int lines = 0; lines < kLines / kBlock; ++lines) {
      const Pack<float, 4> bias = load<4>(rows + lines * kBlock + 2 * pair());
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[lines][e] += bias[e / 4 * 2 + e % 2];
    }
  }

  // Adds each pair's products: those of one side, times the one-hot coordinates of the other.
  template <Table table, int N>
  __device__ __forceinline__ void add_products(Sums (&sums)[N], int first, int b) const {
    constexpr bool kIsOwn = (table == kTableK) == kOwnsKeys;
#pragma unroll
    for (int part = 0; part < (table == kTableK ? kOfKey : 1); ++part) {
      const int column = (table == kTableV ? 1 : part) * kColumns + b * kBlock;
      const Block own = kIsOwn ? shared_.products.own.block(warp_row(), column)
                               : Layout::hot_block(own_, warp_row(), b);
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const int row = first + n * kBlock;
        multiply<Product<table>>(sums[n], own,
                                 kIsOwn ? Layout::hot_factor(others_, row, b)
                                        : shared_.products.others.factor(row, column));
      }
    }
  }

  // Clears the first columns of the warp's rows.
  template <typename AnyMatrix>
  __device__ __forceinline__ static void clear(AnyMatrix& lines, int columns) {
    auto* const words = reinterpret_cast<uint4*>(lines[warp_row() + threadIdx.x % kBlock]);
#pragma unroll
    for (int i = 0; i < columns / 8; i += 2) words[i + threadIdx.x / kBlock % 2] = {};
    __syncwarp();
  }

  // Writes the warp's histograms of an axis by line, from `column` on.
  template <typename AnyMatrix>
  __device__ __forceinline__ void lay_out(const Histogram& histogram, int axis, AnyMatrix& lines,
                                          int column) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = warp_row() + quad() + 8 * r;
      Layout::lay_out(histogram, r, axis, lines[row] + column + first_line(own_, axis, row));
    }
  }

  __device__ __forceinline__ void lay_out(const Histogram& histogram, Lines& lines) const {
    clear(lines, kAxes * kLines);
    for_axes([&](int a) { lay_out(histogram, a, lines, a * kLines); });
  }

  template <typename AnyMatrix>
  __device__ __forceinline__ void add_rows(Total& total, Table table, int axis,
                                           const AnyMatrix& histograms, int column) const {
#pragma unroll
    for (int lines = 0; lines < kLines / kBlock; ++lines) {
      const Block bins = histograms.block(warp_row(), column + lines * kBlock);
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        multiply<T>(total[d], bins, blocks_(table, Cut::channels, axis, lines, d));
      }
    }
  }

  // Here a warp takes 16 lines, over the whole tile.
  template <Table table>
  __device__ __forceinline__ void add_gradient(const Lines& histograms,
                                               const Matrix<T, kTile, kChannels>& features,
                                               float factor) {
    const bool with_vectors = Shape::has(s_, table) && s_.sums.wants(table);
    const bool with_bias =
        table == kTableQ && Shape::may_have(kTableBias) && s_.sums.wants(kTableBias);
    if ((!with_vectors && !with_bias) || warp_row() >= s_.rows) return;
    int line = warp_row() + quad();
    asm volatile("" : "+r"(line));  // keeps the compiler from holding all addresses in registers
    for_axes([&](int a) {
      Total vectors;
      Sums totals;
#pragma unroll
      for (int row = 0; row < kTile; row += kBlock) {
        const Block bins = histograms.transposed_block(row, a * kLines + warp_row());
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          multiply<T>(vectors[d], bins, features.transposed_factor(row, d * kBlock));
        }
        if (with_bias) multiply_half<T>(totals, bins, ones<T>(), 0);
      }
      sums_probe_ = fma(vectors[0][0] + vectors[0][2], 0.f, sums_probe_);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int row = a * s_.sums.rows + row_at_line(table, line + 8 * r, s_.rows);
        float* const target = sums_ + s_.sums.starts[table] + (row * kChannels + pair());
#pragma unroll
        for (int c = 0; c < kChannels && with_vectors; c += 8) {
          const float* const terms = vectors[c / kBlock].values + c % kBlock / 2 + 2 * r;
          atomic_add(target + c, Pack<float, 2>{terms[0], terms[1]} * (factor * kUnhot<T>));
        }
        if (with_bias && pair() == 0) {
          atomicAdd(sums_ + s_.sums.starts[kTableBias] + row, totals[2 * r] * kUnhot<T>);
        }
      }
    });
  }

  const Sweep<T>& s_;
  Shared& shared_;
  const Own& own_;
  const Others& others_;
  const int head_;
  const TableBlocks<kChannels> blocks_;
  float* const sums_;
  __half2 probe_ = {};
  float sums_probe_ = 0;
  Histogram of_weights_, of_logit_grads_;
};

}  // namespace pointattn
