// The products of wide layers in half types, with what follows them done on the way out.
// Block:  a tile of the output channels, in every so many runs of 64 rows. It reads its part of the
//         weight as that is stored, and rounds it into shared memory, 64 summed channels a step.
// Warp:   16 rows of a run, which it copies for itself two steps ahead.
// Shared: a ring of the weight's steps. If all fit, they stay, and from the second run on the
//         groups of warps need no barrier: one multiplies while another writes.
// Writes: each element has one owner.
#include "block/dense/cuda/banded.cuh"
#include "block/dense/cuda/factors.cuh"

namespace pointattn::block::dense {
namespace {

constexpr int kGroups = 4, kWarps = kGroups * kGroupWarps, kBlockThreads = kWarps * kWarp;

// A lane finishes two fragments at a time: eight channels in each of its two rows.
constexpr int kStretch = 2 * kFragment;
constexpr int kNarrowTile = 64, kWideTile = 128;
using Fours = Pack<float, 4>[4];

template <typename T>
struct Product {
  Units x;
  Weight<T, 4> weight;  // (output channels, summed channels)
  int steps;

  Product(const Tensor& left, const Factor& right)
      : x(units_of(left)),
        weight(right.weight, right.is_backward),
        steps(static_cast<int>(ceil_div(right.depth(), kBand))) {}
};

// Shared memory holds the bias, then `ahead` of XStep, and then `slots` of WeightStep.
struct alignas(1024) Bias : Line<kWideTile> {};

template <typename T>
using XStep = Banded<T, kFragment>[kWarps];

template <typename T, int kColumns>
using WeightStep = Banded<T, kColumns>;

// Blocks that read the same rows run side by side.
struct Plan {
  uint32_t rows;
  int tiles, columns, blocks_per_tile;
  int steps, ahead, slots;
  size_t bytes;

  Plan(const Launcher& launch, const Tensor& out, int tile, int steps)
      : rows(out.size(0)), tiles(ceil_div(out.size(1), tile)), steps(steps) {
    columns = ceil_div(out.size(1), tiles * kStretch) * kStretch;
    const int processors = launch.attribute(cudaDevAttrMultiProcessorCount);
    blocks_per_tile = std::clamp<int64_t>(processors / tiles, 1, ceil_div(rows, kGroupRows));
    const int room = launch.most_shared_bytes() - sizeof(Bias), x = sizeof(XStep<Half>);
    const int slot = tile * kBand * sizeof(Half);
    const bool barely_stays = x + steps * slot <= room && room < 2 * x + steps * slot;
    ahead = room < 2 * (x + slot) || barely_stays ? 1 : 2;
    slots = std::min((room - ahead * x) / slot, steps);
    bytes = sizeof(Bias) + ahead * x + slots * slot;
  }

  bool fits() const { return slots >= std::min(steps, 2); }
  __host__ __device__ bool stays() const { return slots == steps; }
  int64_t blocks() const { return int64_t{tiles} * blocks_per_tile; }
};

template <typename T, int kProducts>
struct Call {
  std::array<Product<T>, kProducts> products;
  Plan plan;
  Operand<T> bias, out;
  Operand<T> other;  // the residual, or with two products the second result
  RowFactors<float> factors;
  Activation activation;

  // Whether a lane's eight channels lie side by side, so that it writes 16 bytes of T at once.
  bool is_joined = kProducts > 1 || (out.has_units() && !other);
};

// Two wide sums leave no registers for a weight on its way.
template <int kColumns, int kProducts>
constexpr bool kMustStay = kColumns * kProducts > kWideTile;

// A thread's way through its rows. For each run of them it must add all products, in their order.
template <typename T, int kColumns, int kProducts>
class Walk {
 public:
  static constexpr int kFragments = kColumns / kFragment;
  using Sums = Accumulator[kFragments];

  __device__ __forceinline__ explicit Walk(const Call<T, kProducts>& call) : call_(call) {
    const unsigned lane = threadIdx.x % kWarp;
    const Banded<T, kFragment>& own = x_step(0)[warp_];
    const uint32_t first = __cvta_generic_to_shared(own.elements);
    x_target_ = first + own.place(lane / 8, lane % 8 * 8) * sizeof(T);
    x_source_ = first + own.place(lane % kFragment, lane / kFragment * 8) * sizeof(T);
    asm volatile("" : "+r"(x_target_), "+r"(x_source_));  // Else each step finds them again.
    aim(0);
    for (int slot = 0; slot < plan().ahead; ++slot) start_x();

    for (const Product<T>& product : call.products) product.weight.prefetch();
    const auto own_bias = call.bias.fetch(column_ + 4 * threadIdx.x);
    if (plan().stays()) put_weights();
    if (threadIdx.x < kColumns / 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        bias().values[first_place(4 * threadIdx.x) + place_of(i)] = own_bias[0][i];
    }
    __syncthreads();
  }

  __device__ __forceinline__ bool goes_on() const { return first_ < plan().rows; }
  __device__ __forceinline__ bool has_rows() const { return first_ + group_row() < plan().rows; }
  __device__ __forceinline__ bool has_stretch(int s) const { return s * kStretch < plan().columns; }

  __device__ __forceinline__ void go_on() { first_ += step(); }

  __device__ __forceinline__ uint32_t row(int r) const {
    return first_ + warp_row() + lane_row() + 8 * r;
  }

  // The lane's four channels i % 2 of a stretch, in its row i / 2, unless the call `is_joined`.
  __device__ __forceinline__ auto places(int stretch) const {
    return [=, this](int i) {
      return Place{row(i / 2), column_ + lane_channel(), row(i / 2) < plan().rows,
                   stretch * kStretch + i % 2 * kFragment};
    };
  }

  __device__ __forceinline__ static void read(const Sums& sums, int stretch, Fours& values) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = four_of(sums[2 * stretch + i % 2], i / 2);
  }

  __device__ __forceinline__ void write_units(const Operand<T>& target, int stretch,
                                              const Fours& values) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      target.write_unit(
          {row(r), column_ + 2 * lane_channel(), row(r) < plan().rows, stretch * kStretch},
          values[2 * r], values[2 * r + 1]);
    }
  }

  __device__ __forceinline__ void prefetch(const Operand<T>& source) const {
    const uint32_t row = first_ + warp_row() + threadIdx.x % kWarp / 2;
    if (row >= plan().rows) return;
    source.prefetch_row(row, threadIdx.x % 2, 2, column_, column_ + plan().columns);
  }

  // The first product starts from the bias.
  template <int kWhich>
  __device__ __forceinline__ void find(Sums& sums) {
    const Product<T>& product = call_.products[kWhich];
#pragma unroll
    for (int f = 0; f < kFragments; ++f) sums[f] = kWhich == 0 ? bias().rows(f) : Accumulator{};
    if (kMustStay<kColumns, kProducts> || plan().stays()) {
      if (!has_rows()) return;
#pragma unroll 1
      for (int step = 0; step < product.steps; ++step) {
        start_step(sums), next_slot(), start_x();
        finish_products<kHasWarpgroups<T>>(sums);
      }
      return;
    }
    auto next = fetch_weight(product, 0);
    const auto pass_on = [&](int step) {
      put_weight(product, next), show_factors<T>();
      next = fetch_weight(product, step);
    };
    pass_on(1);
#pragma unroll 1
    for (int step = 1; step <= product.steps; ++step) {
      __syncthreads();
      if (has_rows()) start_step(sums);
      next_slot();
      if (step < product.steps) pass_on(step + 1);
      if (has_rows()) start_x();
      finish_products<kHasWarpgroups<T>>(sums);
    }
  }

 private:
  __device__ __forceinline__ const Plan& plan() const { return call_.plan; }
  __device__ __forceinline__ uint32_t spacing() const {
    return plan().blocks_per_tile * kGroupRows;
  }
  __device__ __forceinline__ uint32_t step() const { return kGroups * spacing(); }
  __device__ __forceinline__ uint32_t group_row() const { return warp_ / kGroupWarps * spacing(); }
  __device__ __forceinline__ uint32_t warp_row() const {
    return group_row() + warp_ % kGroupWarps * kFragment;
  }

  __device__ __forceinline__ static Bias& bias() { return aligned_shared<Bias>(); }
  __device__ __forceinline__ static XStep<T>& x_step(int slot) {
    return reinterpret_cast<XStep<T>*>(&bias() + 1)[slot];
  }
  __device__ __forceinline__ WeightStep<T, kColumns>& weight_step() const {
    return reinterpret_cast<WeightStep<T, kColumns>*>(&x_step(plan().ahead))[slot_];
  }

  // Of the tile's channel, which is a multiple of four.
  __device__ __forceinline__ int first_place(unsigned channel) const {
    if (!call_.is_joined) return place_of(channel);
    return channel / kStretch * kStretch + channel % 8 * 4 + channel % kStretch / 8 * 2;
  }

  __device__ __forceinline__ void next_slot() { slot_ = slot_ + 1 < plan().slots ? slot_ + 1 : 0; }

  // The thread's square in a step. A warp's squares span 128 bytes of the weight's stored rows.
  __device__ __forceinline__ static uint2 square_of(const Product<T>& product) {
    const unsigned along = threadIdx.x % 8, across = threadIdx.x / 8 % 8, rest = threadIdx.x / 64;
    const bool turns = product.weight.is_transposed;
    return {4 * (rest / 2 * 8 + (turns ? along : across)),
            4 * (rest % 2 * 8 + (turns ? across : along))};
  }

  __device__ __forceinline__ auto fetch_weight(const Product<T>& product, int step) const {
    const auto [channel, summed] = square_of(product);
    return product.weight.fetch(column_ + channel, step * kBand + summed, channel < plan().columns);
  }

  // Into the current slot.
  __device__ __forceinline__ void put_weight(const Product<T>& product,
                                             const typename Weight<T, 4>::Fetched& fetched) const {
    const auto [channel, summed] = square_of(product);
    if (channel >= kColumns) return;
    typename Weight<T, 4>::Square square;
    product.weight.unpack(fetched, square);
    const unsigned first = weight_step().place(first_place(channel), summed);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned place = (first ^ i % 2 * 8) + place_of(i) * kBand;
      *reinterpret_cast<uint2*>(weight_step().elements + place) = {
          rounded<T>(square[i][0], square[i][1]), rounded<T>(square[i][2], square[i][3])};
    }
  }

  __device__ __forceinline__ void put_weights() {
    constexpr int kBatch = 3;
#pragma unroll 1
    for (const Product<T>& product : call_.products) {
#pragma unroll 1
      for (int first = 0; first < product.steps; first += kBatch) {
        typename Weight<T, 4>::Fetched fetched[kBatch];
#pragma unroll
        for (int b = 0; b < kBatch; ++b) fetched[b] = fetch_weight(product, first + b);
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          if (first + b < product.steps) put_weight(product, fetched[b]), next_slot();
        }
      }
    }
    show_factors<T>();
  }

  // Turns the copies to a product's x, in the rows from x_row_ on. A lane copies one unit of every
  // fourth row.
  __device__ __forceinline__ void aim(int which) {
    const Product<T>& product = call_.products[which];
    const unsigned lane = threadIdx.x % kWarp, row = x_row_ + lane / 8;
    x_ = {reinterpret_cast<uint64_t>(product.x.column(lane % 8)[row]), product.x.stride};
    x_rows_ = plan().rows - min(row, plan().rows), x_units_ = product.x.count - lane % 8;
    x_steps_ = product.steps, x_product_ = which;
  }

  __device__ __forceinline__ void start_x() {
    const int rows = x_units_ > 0 ? x_rows_ : 0;
#pragma unroll
    for (int i = 0; i < kFragment; i += 4) {
      const uint32_t target = (x_target_ ^ i % 8 * sizeof(uint4)) + x_slot_ + i * kBand * sizeof(T);
      start_copy(__cvta_shared_to_generic(target), x_[i], i < rows);
    }
    end_copy_group();
    x_slot_ = (plan().ahead - 1) * sizeof(XStep<T>) - x_slot_;
    x_.first += kBand * sizeof(T), x_units_ -= 8;
    if (--x_steps_ > 0) return;
    if (x_product_ + 1 == kProducts) x_row_ += step();
    aim((x_product_ + 1) % kProducts);
  }

  // Frees the oldest slot of x.
  __device__ __forceinline__ void start_step(Sums& sums) {
    plan().ahead > 1 ? wait_for_copies<1>() : wait_for_copies<0>();
    __syncwarp();
    Fragment x[kBand / kFragment];
#pragma unroll
    for (int f = 0; f < kBand / kFragment; ++f) {
      x[f] = read_quarters<false>((x_source_ ^ f * kFragment * sizeof(T)) + x_slot_);
    }
    __syncwarp();
    const auto add = [&] {
#pragma unroll
      for (int f = 0; f < kBand / kFragment; ++f) {
        add_product<false>(sums, x[f], weight_step(), 0, f * kFragment);
      }
    };
    start_products<kHasWarpgroups<T>>(add, sums);
  }

  const Call<T, kProducts>& call_;
  const int warp_ = warp_index(), column_ = blockIdx.x % plan().tiles * plan().columns;
  uint32_t first_ = blockIdx.x / plan().tiles * kGroupRows;  // the row of the block's first group
  int slot_ = 0;

  // The next copy of x: where it begins, and how much is left from there on.
  Units::Column x_;
  uint32_t x_row_ = first_ + warp_row();
  int x_product_, x_rows_, x_units_, x_steps_;

  // The lane's addresses in the first slot of x, and the bytes from there to the oldest.
  uint32_t x_target_, x_source_, x_slot_ = 0;
};

template <typename T, int kColumns>
__global__ void __launch_bounds__(kBlockThreads, 1)
    multiply_kernel(const __grid_constant__ Call<T, 1> call) {
  const Operand<T>& residual = call.other;
  for (Walk<T, kColumns, 1> walk(call); walk.goes_on(); walk.go_on()) {
    walk.prefetch(residual);
    const auto noise_of = [&](uint32_t row) {
      return call.factors.fetch(row, row < call.plan.rows);
    };
    const float noise[] = {noise_of(walk.row(0)), noise_of(walk.row(1))};
    typename decltype(walk)::Sums sums;
    walk.template find<0>(sums);
    if (!walk.has_rows()) continue;

#pragma unroll
    for (int s = 0; s < kColumns / kStretch; ++s) {
      if (!walk.has_stretch(s)) break;
      Fours values;
      walk.read(sums, s, values);
      if (residual || call.factors.noise) {
        Fours added;
        residual.template fetch<4>(walk.places(s)).unpack(added);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          values[i] = values[i] * call.factors.of(noise[i / 2]) + added[i];
      }
      activate(call.activation, values);
      if (call.is_joined) {
        walk.write_units(call.out, s, values);
      } else {
        call.out.write(walk.places(s), values);
      }
    }
  }
  wait_for_copies<0>();
}

template <typename T, int kColumns>
__global__ void __launch_bounds__(kBlockThreads, 1)
    hidden_backward_kernel(const __grid_constant__ Call<T, 2> call) {
  constexpr int kStretches = kColumns / kStretch;
  for (Walk<T, kColumns, 2> walk(call); walk.goes_on(); walk.go_on()) {
    typename decltype(walk)::Sums sums;
    uint2 slopes[kStretches][4];  // in float16, which holds them better than bfloat16
    walk.template find<0>(sums);
#pragma unroll
    for (int s = 0; s < kStretches; ++s) {
      if (!walk.has_rows() || !walk.has_stretch(s)) break;
      Fours values, own;
      walk.read(sums, s, values);
#pragma unroll
      for (Pack<float, 4>& four : own) four = {1, 1, 1, 1};
      activate(call.activation, values, own);
      walk.write_units(call.out, s, values);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        slopes[s][i] = {rounded<Half>(own[i][0], own[i][1]), rounded<Half>(own[i][2], own[i][3])};
      }
    }
    walk.template find<1>(sums);
#pragma unroll
    for (int s = 0; s < kStretches; ++s) {
      if (!walk.has_rows() || !walk.has_stretch(s)) break;
      Fours flows;
      walk.read(sums, s, flows);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        flows[i] = flows[i] * widen(same_bits<Pack<Half, 4>>(slopes[s][i]));
      }
      walk.write_units(call.other, s, flows);
    }
  }
  wait_for_copies<0>();
}

// The kernels read a weight four channels at a time. Where that needs a padded copy, this makes it.
Factor in_fours(ScalarType dtype, Factor factor) {
  const Tensor weight = factor.weight;
  if (Operand<Half>(weight).unit() == 4) return factor;
  factor.weight = empty(weight, {weight.size(0), ceil_div(weight.size(1), 4) * 4});
  Kernels<Target::cuda>::map_rows(dtype, {.x = weight, .width = weight.size(1)}, factor.weight);
  return factor;
}

// Wide tiles read x half as often, but narrow ones keep more processors busy. For a single product
// they are faster unless both x and the result are wider than this.
constexpr int kMostNarrowWidth = 256;

template <int kProducts, typename T>
void run(void (*narrow_kernel)(Call<T, kProducts>), void (*wide_kernel)(Call<T, kProducts>),
         const Product<T> (&products)[kProducts], const RowMap& map, const Tensor& out,
         const Optional& other) {
  const Launcher launch(out);
  int steps = 0;
  for (const Product<T>& product : products) steps += product.steps;
  const Plan wide(launch, out, kWideTile, steps);
  const int64_t runs = wide.tiles * ceil_div(wide.rows, kGroupRows);
  const bool are_few = runs < 2 * launch.attribute(cudaDevAttrMultiProcessorCount);
  const bool is_large = kProducts > 1 || std::min(map.x.size(1), out.size(1)) > kMostNarrowWidth;
  const bool fits = kMustStay<kWideTile, kProducts> ? wide.stays() : wide.fits();
  const bool is_wide = fits && wide.columns > kNarrowTile && !are_few && is_large;
  const Plan plan = is_wide ? wide : Plan(launch, out, kNarrowTile, steps);
  const Call<T, kProducts> call{std::to_array(products), plan,          {map.bias}, {out}, other,
                                map.drop_path,           map.activation};
  launch(is_wide ? wide_kernel : narrow_kernel, plan.blocks(), kBlockThreads, plan.bytes, call);
}

}  // namespace

template <>
void Kernels<Target::cuda>::multiply(const RowMap& map, const Factor& factor, const Tensor& out) {
  const Factor right = in_fours(map.x.scalar_type(), factor);
  dispatch_half(map.x.scalar_type(), [&]<typename T>() {
    run<1, T>(multiply_kernel<T, kNarrowTile>, multiply_kernel<T, kWideTile>, {{map.x, right}}, map,
              out, map.residual);
  });
}

template <>
void Kernels<Target::cuda>::hidden_backward(const RowMap& map, const Factor& first,
                                            const Tensor& grad, const Factor& second,
                                            const Tensor& out, const Tensor& dx) {
  const Factor rights[] = {in_fours(out.scalar_type(), first), in_fours(out.scalar_type(), second)};
  dispatch_half(out.scalar_type(), [&]<typename T>() {
    run<2, T>(hidden_backward_kernel<T, kNarrowTile>, hidden_backward_kernel<T, kWideTile>,
              {{map.x, rights[0]}, {grad, rights[1]}}, map, out, dx);
  });
}

}  // namespace pointattn::block::dense
