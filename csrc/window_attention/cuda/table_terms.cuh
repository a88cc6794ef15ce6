// The terms of a call with vector tables, all as matrix products; docs/window_attention.md derives
// them. Counted from its window's lowest, a coordinate is at most (L - 1) / 2, else the call is
// declined. So nothing is clamped, and a point sees each of the other side's values at another row.
#pragma once

#include "window_attention/cuda/tile.cuh"

namespace pointattn {

constexpr int kValues = 32, kMostTableRows = 2 * kValues;  // of an axis

// Tables of the queries are read backwards, so that on both sides the value v of the other point
// lies at the line v - own + (L - 1) / 2.
__device__ __forceinline__ int row_at_line(int table, int line, int rows) {
  const int last = (rows - 1) / 2 * 2;
  return table != kTableK && line <= last ? last - line : line;
}

// In table_blocks, the block that begins at a line and a channel.
__host__ __device__ inline int64_t block_index(int head, int table, int axis, int line, int channel,
                                               int channels) {
  const int64_t lines =
      ((int64_t{head} * kVectorTables + table) * kTensorAxes + axis) * kMostTableRows;
  return (lines + line) / kBlock * (channels / kBlock) + channel / kBlock;
}

template <typename T, int kChannels, Pass pass>
class TableTerms {
  static constexpr int kDepth = kChannels / kBlock, kColumns = kTensorAxes * kValues;
  static constexpr bool kOwnsKeys = pass == Pass::keys;
  static constexpr Table kOwnTable = kOwnsKeys ? kTableK : kTableQ;

  // Products that go into logits are small, and float16 rounds them finer than bfloat16 would.
  template <Table table>
  using Product = std::conditional_t<table == kTableV, T, Half>;

  // One instruction compares two values, and gives float16's 1. As bfloat16 that is 1 / 128.
  template <typename U>
  static constexpr float kUnhot = std::is_same_v<U, Half> ? 1 : 128;

 public:
  using Coordinate = __half;
  using Tile = Side<T, kChannels, Coordinate>;

  // For each table, every row's products by axis and value. After a sweep, histograms by line.
  using Shared = Matrix<T, kTile, (pass == Pass::forward ? 2 : 3) * kColumns>;

  static size_t extra_bytes(const Sweep<T>&, bool) { return 0; }

  // Columns that are never written must still be finite.
  __device__ TableTerms(const Sweep<T>& s, Shared& shared, float*, const Tile& own,
                        const Tile& others)
      : s_(s), shared_(shared), own_(own), others_(others), head_(blockIdx.x % s.heads) {
    for (int i = threadIdx.x; i < sizeof(Shared) / sizeof(uint4); i += kSweepThreads) {
      reinterpret_cast<uint4*>(&shared)[i] = {};
    }
  }

  __device__ __forceinline__ __half coordinate(int axis, int offset, bool) const {
    if (offset > middle()) *s_.declined = 1;
    return __int2half_rn(axis < s_.axes ? min(offset, middle()) : -1);
  }

  __device__ __forceinline__ void begin_tile() {
    project_side<!kOwnsKeys>(own_);
#pragma unroll
    for (int b = 0; b < kColumns / kBlock; ++b) of_weights_[b] = of_logit_grads_[b] = {};
  }

  __device__ __forceinline__ void begin_others() const { project_side<kOwnsKeys>(others_); }

  template <int N>
  __device__ __forceinline__ void add_to_logits(Sums (&logits)[N], int first) const {
    if (projects(kTableQ)) add_products<kTableQ>(logits, first);
    if (projects(kTableK)) add_products<kTableK>(logits, first);
  }

  template <int N>
  __device__ __forceinline__ void add_to_weight_grads(Sums (&grads)[N], int first) const {
    if (projects(kTableV)) add_products<kTableV>(grads, first);
  }

  __device__ __forceinline__ void rescale(float upper, float lower) {
    if (!counts_weights()) return;
#pragma unroll
    for (Sums& sums : of_weights_) sums.scale(upper, lower);
  }

  __device__ __forceinline__ void count_weights(const Block& weights, int first) {
    if (counts_weights()) count(of_weights_, weights, first);
  }

  __device__ __forceinline__ void count_logit_grads(const Sums&, const Block& grads, int first) {
    if (projects(kOwnTable)) count(of_logit_grads_, grads, first);
  }

  // Adds the tables' share to `total`. The factors normalise the lane's rows in the forward pass.
  __device__ __forceinline__ void end_tile(Sums (&total)[kDepth], float upper, float lower,
                                           bool is_first) const {
    if (pass != Pass::forward && projects(kOwnTable)) {
      lay_out(of_logit_grads_, 1, 1);
      if (s_.tables[kOwnTable]) add_rows(total, kOwnTable);
      add_gradient(kOwnTable, own_.x, kOwnsKeys ? 1 : s_.scale, is_first);
    }
    if (counts_weights()) {
      lay_out(of_weights_, upper, lower);
      if (pass == Pass::forward) {
        add_rows(total, kTableV);
      } else {
        add_gradient(kTableV, own_.y, 1, is_first);
      }
    }
  }

  __device__ __forceinline__ void finish() const {}

 private:
  using Histogram = Sums[kColumns / kBlock];
  using Features = Matrix<T, kTile, kChannels>;

  __device__ __forceinline__ int middle() const { return (s_.rows - 1) / 2; }

  // The bias joins the products with table_q.
  __device__ __forceinline__ bool projects(Table table) const {
    return s_.tables[table] || (table == kTableQ && s_.tables[kTableBias]);
  }

  __device__ __forceinline__ bool counts_weights() const {
    return pass == Pass::forward ? bool(s_.tables[kTableV]) : !kOwnsKeys && s_.sums[kTableV];
  }

  // A second axis that is absent matches no value, which costs less than a branch.
  template <typename F>
  __device__ __forceinline__ void for_axes(F f) const {
    f(0);
    f(1);
    if (s_.axes > 2) f(2);
  }

  __device__ __forceinline__ Block table_block(int table, int axis, int line, int channel) const {
    const int64_t index = block_index(head_, table, axis, line, channel, kChannels);
    return same_bits<Block>(__ldg(s_.table_blocks + index * kWarp + threadIdx.x % kWarp));
  }

  template <bool kIsQuery>
  __device__ __forceinline__ void project_side(const Tile& side) const {
    if (kIsQuery) {
      if (projects(kTableQ)) project<kTableQ>(side, side.x);
      if (pass != Pass::forward && projects(kTableV)) project<kTableV>(side, side.y);
    } else if (projects(kTableK)) {
      project<kTableK>(side, side.x);
    }
  }

  // Multiplies the warp's rows by all lines of a table, and files the products by value.
  template <Table table>
  __device__ __forceinline__ void project(const Tile& side, const Features& features) const {
    Block x[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) x[d] = features.block(warp_row(), d * kBlock);
    const float factor = (table == kTableQ ? s_.scale : 1) * kUnhot<Product<table>>;
    __half2 probe = {};
    for (int a = 0; a < s_.axes; ++a) {
      int values[2];
      uint16_t* targets[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int row = warp_row() + quad() + 8 * r;
        values[r] = __half2int_rn(side.coords[a][row]) - middle() + pair();
        targets[r] =
            reinterpret_cast<uint16_t*>(shared_[row]) + table * kColumns + a * kValues + values[r];
      }
#pragma unroll
      for (int line = 0; line < kMostTableRows; line += kBlock) {
        if (line == kMostTableRows - kBlock && line > 2 * middle()) break;
        Sums products;
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          multiply<T>(products, x[d], table_block(table, a, line, d * kBlock));
        }
        products.scale(factor, factor);
        if (table == kTableQ && s_.tables[kTableBias]) {
          const float* const bias =
              s_.bias_rows + (int64_t{head_} * kTensorAxes + a) * kMostTableRows + line;
#pragma unroll
          for (int e = 0; e < 8; ++e) products[e] += __ldg(bias + column_of(e));
        }
        const Block words = rounded<Product<table>>(products);
#pragma unroll
        for (int w = 0; w < 4 && table != kTableV; ++w) {
          probe = __hfma2(same_bits<__half2>(words[w]), __half2{}, probe);
        }
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const int step = line + e % 2 + e / 4 * 8;
          if (static_cast<unsigned>(values[half_of(e)] + step) < kValues) {
            targets[half_of(e)][step] = words[e / 2] >> e % 2 * 16;
          }
        }
      }
    }
    if (!__hbeq2(probe, probe)) *s_.declined = 1;  // An overflow to -inf would pass for a mask.
  }

  __device__ __forceinline__ static uint32_t equal(__half2 a, __half2 b) {
    return same_bits<uint32_t>(__heq2(a, b));
  }

  // Adds each pair's products: those of one side, times the one-hot coordinates of the other.
  template <Table table, int N>
  __device__ __forceinline__ void add_products(Sums (&sums)[N], int first) const {
    constexpr bool kIsOwn = (table == kTableK) == kOwnsKeys;
    for_axes([&](int a) {
#pragma unroll
      for (int value = 0; value < kValues; value += kBlock) {
        const int column = table * kColumns + a * kValues + value;
        const auto hot = [&](const __half* coords) {
          const __half2 upper = __half2half2(coords[quad()]),
                        lower = __half2half2(coords[quad() + 8]);
          const __half2 left = __floats2half2_rn(value + pair(), value + pair() + 1);
          const __half2 right = __floats2half2_rn(value + pair() + 8, value + pair() + 9);
          return Block{equal(upper, left), equal(lower, left), equal(upper, right),
                       equal(lower, right)};
        };
        const Block own =
            kIsOwn ? shared_.block(warp_row(), column) : hot(own_.coords[a] + warp_row());
#pragma unroll
        for (int n = 0; n < N; ++n) {
          const int row = first + n * kBlock;
          multiply<Product<table>>(
              sums[n], own, kIsOwn ? hot(others_.coords[a] + row) : shared_.block(row, column));
        }
      }
    });
  }

  // Sums a block of pairs by the values of the others.
  __device__ __forceinline__ void count(Histogram& histogram, const Block& terms, int first) const {
    for_axes([&](int a) {
      const auto* const coords =
          reinterpret_cast<const __half2*>(others_.coords[a] + first + pair());
      const __half2 left = coords[0], right = coords[4];
#pragma unroll
      for (int value = 0; value < kValues; value += kBlock) {
        const __half2 upper = __float2half2_rn(value + quad()),
                      lower = __float2half2_rn(value + quad() + 8);
        const Block hot{equal(left, upper), equal(left, lower), equal(right, upper),
                        equal(right, lower)};
        multiply<T>(histogram[(a * kValues + value) / kBlock], terms, hot);
      }
    });
  }

  // Writes the warp's histograms by line, over the products.
  __device__ __forceinline__ void lay_out(const Histogram& histogram, float upper,
                                          float lower) const {
    __syncthreads();
    auto* const cleared = reinterpret_cast<uint4*>(shared_[warp_row() + threadIdx.x % kBlock]);
#pragma unroll
    for (int i = 0; i < kTensorAxes * kMostTableRows / 8; i += 2)
      cleared[i + threadIdx.x / kBlock % 2] = {};
    __syncwarp();
#pragma unroll
    for (int a = 0; a < kTensorAxes; ++a) {
      if (a >= s_.axes) break;
      uint16_t* targets[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int row = warp_row() + quad() + 8 * r;
        const int line = middle() - __half2int_rn(own_.coords[a][row]) + pair();
        targets[r] = reinterpret_cast<uint16_t*>(shared_[row]) + a * kMostTableRows + line;
      }
#pragma unroll
      for (int value = 0; value < kValues; value += kBlock) {
        Sums bins = histogram[(a * kValues + value) / kBlock];
        bins.scale(upper * kUnhot<T>, lower * kUnhot<T>);
        const Block words = rounded<T>(bins);
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          targets[half_of(e)][value + e % 2 + e / 4 * 8] = words[e / 2] >> e % 2 * 16;
        }
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void add_rows(Sums (&total)[kDepth], Table table) const {
    for (int a = 0; a < s_.axes; ++a) {
#pragma unroll
      for (int line = 0; line < kMostTableRows; line += kBlock) {
        if (line == kMostTableRows - kBlock && line > 2 * middle()) break;
        const Block bins = shared_.block(warp_row(), a * kMostTableRows + line);
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          multiply<T>(total[d], bins, transposed(table_block(table, a, line, d * kBlock)));
        }
      }
    }
  }

  // Here a warp takes 16 lines, over the whole tile.
  __device__ __forceinline__ void add_gradient(Table table, const Features& features, float factor,
                                               bool is_first) const {
    float* const sums = s_.sums[table];
    float* const bias_sums = table == kTableQ ? s_.sums[kTableBias] : nullptr;
    if (!sums && !bias_sums) return;
    __syncthreads();
    const int64_t part = blockIdx.x / s_.heads * s_.sums_per_part;
    for (int a = 0; a < s_.axes && warp_row() < s_.rows; ++a) {
      Sums vectors[kDepth], totals;
#pragma unroll
      for (int row = 0; row < kTile; row += kBlock) {
        const Block bins = shared_.transposed_block(row, a * kMostTableRows + warp_row());
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          multiply<T>(vectors[d], bins, features.transposed_block(row, d * kBlock));
        }
        if (table == kTableQ) multiply_half<T>(totals, bins, ones<T>(), 0);
      }
      if (!isfinite(vectors[0][0] + vectors[0][2])) *s_.declined = 1;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int line = warp_row() + quad() + 8 * r;
        if (line >= s_.rows) continue;
        const int64_t row = s_.row_of(a * s_.rows + row_at_line(table, line, s_.rows), head_);
#pragma unroll
        for (int c = 0; c < kChannels; c += 8) {
          const float* const terms = vectors[c / kBlock].values + c % kBlock / 2 + 2 * r;
          if (sums && c + pair() < s_.channels) {
            add_to_own(sums + part + row * s_.channels + c + pair(),
                       Pack<float, 2>{terms[0], terms[1]} * factor, is_first);
          }
        }
        if (bias_sums && pair() == 0)
          add_to_own(bias_sums + part + row, Pack<float, 1>{totals[2 * r]}, is_first);
      }
    }
  }

  const Sweep<T>& s_;
  Shared& shared_;
  const Tile &own_, &others_;
  const int head_;
  Histogram of_weights_, of_logit_grads_;
};

}  // namespace pointattn
