// The passes over rows that have a LayerNorm, for any width.
// Block:  a chunk of the channels, in every so many tiles of rows. Only very long rows have several
//         chunks, and another kernel measures those first.
// Thread: some packs of four channels in one row of each tile. The threads of a row are a team of
//         lanes or a few warps, and add up its statistics together.
// Shared: the chunk's parameters, and at the end of the backward pass the threads' sums.
// Writes: each element has one owner. A block adds its threads' sums in a fixed order, and writes
//         them as one part.
#include "block/dense/cuda/rows.cuh"
#include "core/arena.h"

namespace pointattn::block::dense {
namespace {

// A narrower team would write parts of sectors.
constexpr int kLeastSpan = 4, kMostSpan = 128;

// A block's threads: `span` of them side by side along a row, in so many rows.
struct Teams {
  uint32_t rows;
  int span, count, chunks, parts;
  double share;                 // of one channel in a mean
  const void* means = nullptr;  // those of each row, if it has several chunks

  Teams(const Launcher& launch, const RowMap& map, int64_t width, int packs_per_thread,
        int blocks_per_processor)
      : rows(map.x.size(0)), share(1. / map.width) {
    const int64_t threads = ceil_div(width, 4 * packs_per_thread);
    chunks = ceil_div(threads, kMostSpan);
    span = std::max<int>(std::bit_ceil<uint32_t>(ceil_div(threads, chunks)), kLeastSpan);
    count = kThreads / span;
    const int blocks = blocks_per_processor * launch.attribute(cudaDevAttrMultiProcessorCount);
    parts = std::min(ceil_div(rows, count), ceil_div(blocks, chunks));
  }

  int64_t blocks() const { return int64_t{parts} * chunks; }

  __device__ int member() const { return threadIdx.x & (span - 1); }
  __device__ int team() const { return threadIdx.x >> (__ffs(span) - 1); }
};

// kInside is 1, or 0 past the map's width, where the others are zeros too.
enum Parameter { kBias, kGain, kShift, kInside, kParameters };

template <typename T>
__device__ __forceinline__ void read_parameters(const Map<T>& map, int column,
                                                Pack<Acc<T>, 4> (&fours)[kParameters]) {
  const auto bias = map.bias.fetch(column), gain = map.gain.fetch(column);
  const auto shift = map.shift.fetch(column);
#pragma unroll
  for (int i = 0; i < 4; ++i) fours[kInside][i] = column + i < map.width;
  fours[kBias] = bias[0], fours[kGain] = map.gain ? gain[0] : fours[kInside];
  fours[kShift] = shift[0];
}

template <typename T>
using Fours = Pack<Acc<T>, 4>[kPacksPerThread<T>];

// A thread's packs in a row, `step` channels apart.
template <typename T>
struct Own {
  uint32_t row, rows;
  int column, step;

  __device__ __forceinline__ Place operator()(int i) const {
    return {row, column, row < rows, i * step};
  }

  __device__ __forceinline__ auto fetch(const Operand<T>& source) const {
    return source.template fetch<kPacksPerThread<T>>(*this);
  }
};

// A thread's part of a row of x, on its way to being normalised. parameter(which, i) gives the
// parameters of its pack i.
template <typename T, typename Parameters>
struct Row {
  static constexpr int kPacks = kPacksPerThread<T>;
  using A = Acc<T>;
  using Four = Pack<A, 4>;
  using Fetched = typename Operand<T>::template Fetched<kPacks>;

  const Map<T>& map;
  Parameters parameter;
  bool is_valid;
  A factor;  // of drop path
  Fours<T> x;

  __device__ __forceinline__ Row(const Map<T>& map, Parameters parameter, const Own<T>& own,
                                 const Fetched& fetched)
      : map(map), parameter(parameter) {
    const bool exists = own.row < own.rows;
    const float noise = map.factors.fetch(own.row, exists);
    is_valid = exists && (!map.valid || map.valid[own.row]);
    factor = is_valid ? map.factors.of(noise) : 0;
    fetched.unpack(x);
    clear_padding(x);
    if (map.bias) for_packs([&](int i) { x[i] = x[i] + parameter(kBias, i); });
  }

  template <typename F>
  __device__ __forceinline__ static void for_packs(F f) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) f(i);
  }

  template <typename F>
  __device__ __forceinline__ static A sum_of(F f) {
    Four sums = f(0);
#pragma unroll
    for (int i = 1; i < kPacks; ++i) sums = sums + f(i);
    return sum_lanes(sums);
  }

  // Padding may hold anything, and reads as zeros.
  __device__ __forceinline__ void clear_padding(Fours<T>& values) const {
    if (map.valid && !is_valid) for_packs([&](int i) { values[i] = {}; });
  }

  __device__ __forceinline__ A sum() const {
    return sum_of([&](int i) { return x[i]; });
  }

  // Returns the sum of the squares.
  __device__ __forceinline__ A centre(A mean) {
    for_packs([&](int i) { x[i] = x[i] + parameter(kInside, i) * -mean; });
    return sum_of([&](int i) { return x[i] * x[i]; });
  }

  // Returns the inverse deviation.
  __device__ __forceinline__ A normalise(A variance) {
    const A scale = is_valid ? rsqrt(variance + map.eps) : 0;
    for_packs([&](int i) { x[i] = x[i] * scale; });
    return scale;
  }

  __device__ __forceinline__ void before_activation(const Fetched& residual, bool has_residual,
                                                    Fours<T>& values) const {
    for_packs([&](int i) { values[i] = x[i] * parameter(kGain, i) + parameter(kShift, i); });
    if (map.valid || map.factors.noise) for_packs([&](int i) { values[i] = values[i] * factor; });
    if (has_residual) for_packs([&](int i) { values[i] = values[i] + residual[i]; });
  }

  // Leads from the gradient before the activation to that of x * gain + shift.
  __device__ __forceinline__ void enter_branch(Fours<T>& flow) const {
    clear_padding(flow);
    if (map.factors.noise) for_packs([&](int i) { flow[i] = flow[i] * factor; });
  }

  // Leads on to the gradient of x. Returns its sum, and that of its products with x.
  __device__ __forceinline__ Pack<A, 2> apply_gain(Fours<T>& flow) const {
    for_packs([&](int i) { flow[i] = flow[i] * parameter(kGain, i); });
    return {sum_of([&](int i) { return flow[i]; }), sum_of([&](int i) { return flow[i] * x[i]; })};
  }
};

// What a LayerNorm finds along a row, in turn. The last two serve the backward pass.
enum RowMean { kOfX, kOfSquares, kOfFlow, kOfFlowTimesX, kRowMeans };

// A block's way through its tiles.
template <typename T>
class Tiles {
 public:
  static constexpr int kPacks = kPacksPerThread<T>;
  using A = Acc<T>;
  using Four = Pack<A, 4>;

  __device__ __forceinline__ Tiles(const Map<T>& map, const Teams& teams)
      : map_(map), teams_(teams) {}

  // Calls f(own, parameter) for each tile, while L2 fetches the next one of `sources`.
  template <typename F, typename... Sources>
  __device__ __forceinline__ void for_each(F f, const Sources&... sources) const {
    const int span = teams_.span, member = teams_.member();
    Own<T> own{part_ * teams_.count + teams_.team(), teams_.rows, column_ + 4 * member, 4 * span};
    const auto prefetch = [&] {
      (sources.prefetch({own.row, column_ + 4 * kPacks * member, own.row < own.rows}), ...);
    };
    prefetch();
    for (int pack = threadIdx.x; pack < kPacks * span; pack += kThreads) {
      Four fours[kParameters];
      read_parameters(map_, column_ + 4 * pack, fours);
#pragma unroll
      for (int which = 0; which < kParameters; ++which) {
        memory()[which * kPacks * kMostSpan + pack] = fours[which];
      }
    }
    __syncthreads();
    const auto parameter = [&](Parameter which, int i) {
      return memory()[which * kPacks * kMostSpan + i * span + member];
    };
    for (uint32_t first = part_ * teams_.count; first < own.rows;) {
      const Own<T> current = own;
      first += teams_.parts * teams_.count, own.row += teams_.parts * teams_.count;
      prefetch();
      f(current, parameter);
    }
  }

  // Turns each thread's sums into the means over its row. All threads of the block take part.
  template <RowMean kFirst, int kCount>
  __device__ __forceinline__ Pack<A, kCount> means(const Own<T>& own, Pack<A, kCount> sums) const {
    if (teams_.means) {
      const A* const of_row = static_cast<const A*>(teams_.means) + int64_t{own.row} * kRowMeans;
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = own.row < own.rows ? of_row[kFirst + i] : 0;
      return sums;
    }
#pragma unroll
    for (int bit = 1; bit < kWarp; bit *= 2) {
      if (bit < kLeastSpan || bit < teams_.span) sums = add_across_lanes(sums, bit, 2 * bit);
    }
    if (teams_.span > kWarp) {  // Another mean's barrier comes before these are written again.
      __shared__ Pack<A, kCount> of_warps[kThreads / kWarp];
      const int warps = teams_.span / kWarp, first = teams_.team() * warps;
      if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = sums;
      __syncthreads();
      sums = of_warps[first];
#pragma unroll 1
      for (int warp = first + 1; warp < first + warps; ++warp) sums = sums + of_warps[warp];
    }
    return sums * share_;
  }

  // Returns the inverse deviation.
  template <typename R>
  __device__ __forceinline__ A normalise(const Own<T>& own, R& row) const {
    const A squares = row.centre(means<kOfX, 1>(own, {row.sum()})[0]);
    return row.normalise(means<kOfSquares, 1>(own, {squares})[0]);
  }

  // Adds up the teams' sums, as one of the block's part.
  __device__ __forceinline__ void write(Sum sum, const Four (&own)[kPacks], A* parts) const {
    const int packs = kPacks * teams_.span;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      memory()[teams_.team() * packs + i * teams_.span + teams_.member()] = own[i];
    }
    __syncthreads();
    const A* const terms = reinterpret_cast<const A*>(memory());
    for (int i = threadIdx.x; i < min(4 * packs, map_.width - column_); i += kThreads) {
      A total = 0;
#pragma unroll 8
      for (int team = 0; team < teams_.count; ++team) total += terms[team * 4 * packs + i];
      parts[(int64_t{part_} * kSums + sum) * map_.width + column_ + i] = total;
    }
  }

 private:
  __device__ __forceinline__ static Four* memory() {
    __shared__ Four fours[kPacks * std::max(kParameters * kMostSpan, kThreads)];
    return fours;
  }

  const Map<T>& map_;
  const Teams& teams_;
  const uint32_t part_ = blockIdx.x / teams_.chunks;
  const int column_ = (blockIdx.x - part_ * teams_.chunks) * teams_.span * kPacks * 4;
  const A share_ = static_cast<A>(teams_.share);
};

// A warp finds the means of one row that is too long for a chunk.
template <typename T>
__global__ void long_rows_kernel(const __grid_constant__ Map<T> map, Teams teams, Operand<T> grad,
                                 Operand<T> residual, Acc<T>* out) {
  using A = Acc<T>;
  constexpr int kPacks = kPacksPerThread<T>;
  const uint32_t index = global_thread() / kWarp;
  if (index >= teams.rows) return;
  A* const means = out + int64_t{index} * kRowMeans;
#pragma unroll 1
  for (int stage = kOfX; stage <= (grad ? kOfFlow : kOfSquares); ++stage) {
    Pack<A, 2> sums = {};
    for (Own<T> own{index, teams.rows, int(threadIdx.x % kWarp * 4), 4 * kWarp};
         own.column < map.width; own.column += kPacks * own.step) {
      Pack<A, 4> fours[kPacks][kParameters];
#pragma unroll
      for (int i = 0; i < kPacks; ++i) read_parameters(map, own.column + i * own.step, fours[i]);
      const auto parameter = [&](Parameter which, int i) { return fours[i][which]; };
      Row<T, decltype(parameter)> row(map, parameter, own, own.fetch(map.x));
      if (stage < kOfFlow) {
        sums[0] += stage == kOfX ? row.sum() : row.centre(means[kOfX]);
        continue;
      }
      row.centre(means[kOfX]), row.normalise(means[kOfSquares]);
      Fours<T> values, flow;
      own.fetch(grad).unpack(flow);
      row.before_activation(own.fetch(residual), true, values);
      activate(map.activation, values, flow);
      row.enter_branch(flow);
      sums = sums + row.apply_gain(flow);
    }
    sums = add_across_lanes(sums, 1, kWarp) * static_cast<A>(teams.share);
    if (threadIdx.x % kWarp == 0) means[stage] = sums[0], means[stage + 1] = sums[1];
    __syncwarp();
  }
}

template <typename T>
void measure_long_rows(const Launcher& launch, Arena& arena, const RowMap& map,
                       const Optional& grad, Teams& teams) {
  if (teams.chunks == 1) return;
  const auto means = arena.allocate<Acc<T>>(int64_t{teams.rows} * kRowMeans);
  launch(long_rows_kernel<T>, ceil_div(teams.rows, kThreads / kWarp), kThreads, 0, Map<T>(map),
         teams, Operand<T>(grad, map.width), Operand<T>(map.residual), means);
  teams.means = means;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kForwardBlocks)
    layer_norm_kernel(const __grid_constant__ Map<T> map, const __grid_constant__ Teams teams,
                      Operand<T> residual, Operand<T> out) {
  const Tiles<T> tiles(map, teams);
  const auto map_tile = [&]<typename Parameters>(const Own<T>& own, Parameters parameter) {
    const auto x = own.fetch(map.x), added = own.fetch(residual);
    Row<T, Parameters> row(map, parameter, own, x);
    tiles.normalise(own, row);
    Fours<T> values;
    row.before_activation(added, bool(residual), values);
    activate(map.activation, values);
    out.write(own, values);
  };
  tiles.for_each(map_tile, map.x, residual);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks)
    layer_norm_backward_kernel(const __grid_constant__ Map<T> map,
                               const __grid_constant__ Teams teams,
                               const __grid_constant__ MapGrads<T> grads) {
  using A = Acc<T>;
  const Tiles<T> tiles(map, teams);
  const bool is_activated = map.activation != Activation::none;
  Fours<T> sums[kSums] = {};

  const auto map_tile = [&]<typename Parameters>(const Own<T>& own, Parameters parameter) {
    const auto x = own.fetch(map.x), grad = own.fetch(grads.grad), added = own.fetch(grads.added);
    Row<T, Parameters> row(map, parameter, own, x);
    const A scale = tiles.normalise(own, row);
    Fours<T> flow;
    grad.unpack(flow);
    if (is_activated || grads.gives_out) {
      Fours<T> values;
      row.before_activation(added, is_activated && grads.added, values);
      activate(map.activation, values, flow);
      if (grads.gives_out) grads.first_result.write(own, values);
    }
    if (!grads.gives_out) grads.first_result.write(own, flow);

    row.enter_branch(flow);
    row.for_packs([&](int i) {
      sums[kOfGain][i] = sums[kOfGain][i] + flow[i] * row.x[i];
      sums[kOfShift][i] = sums[kOfShift][i] + flow[i];
    });
    const Pack<A, 2> means = tiles.template means<kOfFlow>(own, row.apply_gain(flow));
    row.for_packs([&](int i) {
      flow[i] = (flow[i] + parameter(kInside, i) * -means[0] + row.x[i] * -means[1]) * scale;
      sums[kOfBias][i] = sums[kOfBias][i] + flow[i];
    });
    if (!is_activated && grads.added) row.for_packs([&](int i) { flow[i] = flow[i] + added[i]; });
    grads.dx.write(own, flow);
  };
  tiles.for_each(map_tile, map.x, grads.grad, grads.added);

  tiles.write(kOfGain, sums[kOfGain], grads.parts);
  tiles.write(kOfShift, sums[kOfShift], grads.parts);
  if (map.bias) tiles.write(kOfBias, sums[kOfBias], grads.parts);
}

}  // namespace

void map_layer_norm(ScalarType dtype, const RowMap& map, const Tensor& out) {
  dispatch_type(dtype, [&]<typename T>() {
    const Launcher launch(out);
    Teams teams(launch, map, out.size(1), kPacksPerThread<T>, kForwardBlocks);
    Arena arena(out);
    measure_long_rows<T>(launch, arena, map, std::nullopt, teams);
    launch(layer_norm_kernel<T>, teams.blocks(), kThreads, 0, Map<T>(map), teams,
           Operand<T>(map.residual), Operand<T>(out));
  });
}

Tensor map_layer_norm_backward(ScalarType dtype, const RowMap& map, const RowGrads& given) {
  return dispatch_type(dtype, [&]<typename T>() {
    const Launcher launch(map.x);
    Teams teams(launch, map, written_width(map, given), kPacksPerThread<T>, kBackwardBlocks);
    Arena arena(map.x);
    measure_long_rows<T>(launch, arena, map, given.grad, teams);
    const Tensor parts = empty(map.x, {teams.parts, kSums * map.width}, acc_type(map.x));
    launch(layer_norm_backward_kernel<T>, teams.blocks(), kThreads, 0, Map<T>(map), teams,
           MapGrads<T>(map, given, parts));
    return parts;
  });
}

}  // namespace pointattn::block::dense
