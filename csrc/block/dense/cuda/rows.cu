// The passes over rows without a LayerNorm, for any width.
// Block:  a chunk of the channels, in every so many tiles of rows.
// Thread: four channels of a few rows of each tile.
// Writes: each element has one owner. A block adds its threads' sums in a fixed order, and writes
//         them as one part.
#include "block/dense/cuda/rows.cuh"

namespace pointattn::block::dense {
namespace {

// A block's threads: `span` of them side by side along the channels, in so many rows.
struct Layout {
  uint32_t rows;
  int span, lanes, chunks, parts;

  Layout(const Launcher& launch, const RowMap& map, int64_t width, int rows_per_thread,
         int blocks_per_processor)
      : rows(map.x.size(0)) {
    const int64_t packs = ceil_div(width, 4);
    chunks = ceil_div(packs, kWarp), span = ceil_div(packs, chunks);
    lanes = kThreads / span;
    const int blocks = blocks_per_processor * launch.attribute(cudaDevAttrMultiProcessorCount);
    parts = std::min(ceil_div(rows, lanes * rows_per_thread), ceil_div(blocks, chunks));
  }

  int64_t blocks() const { return int64_t{parts} * chunks; }

  __device__ int part() const { return blockIdx.x / chunks; }
  __device__ int lane() const { return threadIdx.x / span; }
  __device__ int column() const { return 4 * (blockIdx.x % chunks * span + threadIdx.x % span); }
};

// A thread's rows in a tile: kPacksPerThread of them, `step` apart, and its four channels. Rows
// from `end` on do not exist.
template <typename T>
struct Own {
  static constexpr int kRows = kPacksPerThread<T>;

  uint32_t first, step, end;
  int column;

  __device__ __forceinline__ Place operator()(int r) const {
    return {first + r * step, column, first + r * step < end};
  }

  __device__ __forceinline__ auto fetch(const Operand<T>& source) const {
    return source.template fetch<kRows>(*this);
  }

  template <typename... Sources>
  __device__ __forceinline__ void prefetch(const Sources&... sources) const {
    (sources.prefetch((*this)(column / 4 % kRows)), ...);
  }

  __device__ __forceinline__ bool is_valid(const Map<T>& map, int r) const {
    const Place own = (*this)(r);
    return own.exists && (!map.valid || map.valid[own.row]);
  }
};

template <typename T>
__device__ __forceinline__ Own<T> first_tile(const Layout& layout) {
  const uint32_t lanes = layout.lanes, lane = layout.lane();
  return {layout.part() * lanes * Own<T>::kRows + lane, lanes, lane < lanes ? layout.rows : 0,
          layout.column()};
}

// Calls f(own) for each tile of this block, while L2 fetches the next one of `sources`.
template <typename T, typename F, typename... Sources>
__device__ __forceinline__ void for_tiles(const Layout& layout, F f, const Sources&... sources) {
  for (Own<T> own = first_tile<T>(layout); own.first - layout.lane() < layout.rows;) {
    const Own<T> current = own;
    own.first += layout.parts * own.step * own.kRows;
    own.prefetch(sources...);
    f(current);
  }
}

// The map's parameters for four channels. Those past its width give zeros.
template <typename T>
struct Channels {
  using A = Acc<T>;
  using Four = Pack<A, 4>;

  Four offset, gain, shift;
  Four scale;  // of a BatchNorm; else 1, or 0 past the width

  __device__ __forceinline__ Channels(const Map<T>& map, int column) {
    const auto bias = map.bias.fetch(column), given_gain = map.gain.fetch(column),
               given_shift = map.shift.fetch(column);
    const auto mean = map.mean.fetch(column), variance = map.variance.fetch(column);
    offset = bias[0] + mean[0] * A{-1}, scale = variance[0];
    gain = given_gain[0], shift = given_shift[0];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_inside = column + i < map.width;
      scale[i] = map.variance && is_inside ? rsqrt(scale[i] + map.eps) : is_inside;
      if (!map.gain) gain[i] = is_inside;
    }
  }
};

// A thread's part of a tile of x, normalised if there is a BatchNorm.
template <typename T>
struct Piece {
  static constexpr int kRows = Own<T>::kRows;
  using A = Acc<T>;
  using Four = Pack<A, 4>;
  using Fours = Four[kRows];
  using Column = Pack<A, kRows>;  // a number for each row
  using Fetched = typename Operand<T>::template Fetched<kRows>;

  const Map<T>& map;
  const Channels<T>& channels;
  Fours x;
  Column is_valid, factor;  // 1 or 0, and that times the factor of drop path

  __device__ __forceinline__ Piece(const Map<T>& map, const Channels<T>& channels,
                                   const Own<T>& own, const Fetched& fetched)
      : map(map), channels(channels) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      is_valid[r] = own.is_valid(map, r);
      factor[r] = is_valid[r] * map.factors.of(map.factors.fetch(own(r).row, own(r).exists));
    }
    unpack(fetched, x);
#pragma unroll
    for (int r = 0; r < kRows; ++r) x[r] = (x[r] + channels.offset) * channels.scale;
  }

  // Padding may hold anything, and reads as zeros.
  __device__ __forceinline__ void unpack(const Fetched& fetched, Fours& values) const {
    fetched.unpack(values);
    clear_padding(values);
  }

  __device__ __forceinline__ void clear_padding(Fours& values) const {
    if (!map.valid) return;
#pragma unroll
    for (int r = 0; r < kRows; ++r) values[r] = is_valid[r] != 0 ? values[r] : Four{};
  }

  __device__ __forceinline__ void before_activation(const Fetched& residual, bool has_residual,
                                                    Fours& values) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) values[r] = (x[r] * channels.gain + channels.shift) * factor[r];
    if (!has_residual) return;
    Fours added;
    residual.unpack(added);
#pragma unroll
    for (int r = 0; r < kRows; ++r) values[r] = values[r] + added[r];
  }

  // Leads from the gradient before the activation to that of x * gain + shift.
  __device__ __forceinline__ void enter_branch(Fours& flow) const {
    clear_padding(flow);
#pragma unroll
    for (int r = 0; r < kRows; ++r) flow[r] = flow[r] * factor[r];
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kForwardBlocks)
    map_rows_kernel(const __grid_constant__ Map<T> map, Layout layout, Operand<T> residual,
                    Operand<T> out) {
  first_tile<T>(layout).prefetch(map.x, residual);
  const Channels<T> channels(map, layout.column());
  const auto map_tile = [&](const Own<T>& own) {
    const auto x = own.fetch(map.x), added = own.fetch(residual);
    Piece<T> piece(map, channels, own, x);
    typename Piece<T>::Fours values;
    piece.before_activation(added, bool(residual), values);
    activate(map.activation, values);
    out.write(own, values);
  };
  for_tiles<T>(layout, map_tile, map.x, residual);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks)
    map_rows_backward_kernel(const __grid_constant__ Map<T> map, Layout layout,
                             const __grid_constant__ MapGrads<T> grads) {
  using A = Acc<T>;
  using Four = Pack<A, 4>;
  constexpr int kRows = Own<T>::kRows;
  __shared__ Four memory[kSums][kThreads];
  first_tile<T>(layout).prefetch(map.x, grads.grad, grads.added);
  const Channels<T> channels(map, layout.column());
  Four drift = {}, drift_slope = {}, sums[kSums] = {};
  if (grads.count) {
    const A share = -1 / max(*grads.count, A{1});
    drift = grads.dshift.read(layout.column()) * share;
    drift_slope = grads.dgain.read(layout.column()) * share;
  }
  const bool is_activated = map.activation != Activation::none;

  const auto map_tile = [&](const Own<T>& own) {
    const auto x = own.fetch(map.x), grad = own.fetch(grads.grad), added = own.fetch(grads.added);
    Piece<T> piece(map, channels, own, x);
    Four flow[kRows];
    grad.unpack(flow);
    if (is_activated || grads.gives_out) {
      Four values[kRows];
      piece.before_activation(added, is_activated && grads.added, values);
      activate(map.activation, values, flow);
      if (grads.gives_out) grads.first_result.write(own, values);
    }
    if (!grads.gives_out) grads.first_result.write(own, flow);

    piece.enter_branch(flow);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Four& normal = piece.x[r];
      sums[kOfGain] = sums[kOfGain] + flow[r] * normal, sums[kOfShift] = sums[kOfShift] + flow[r];
      flow[r] = flow[r] + (drift + drift_slope * normal) * piece.is_valid[r];
      flow[r] = flow[r] * (channels.gain * channels.scale);
      sums[kOfBias] = sums[kOfBias] + flow[r];
    }
    if (!is_activated && grads.added) {
      Four skip[kRows];
      added.unpack(skip);
#pragma unroll
      for (int r = 0; r < kRows; ++r) flow[r] = flow[r] + skip[r];
    }
    grads.dx.write(own, flow);
  };
  for_tiles<T>(layout, map_tile, map.x, grads.grad, grads.added);

#pragma unroll
  for (int sum = 0; sum < kSums; ++sum) memory[sum][threadIdx.x] = sums[sum];
  __syncthreads();
  const int first_column = blockIdx.x % layout.chunks * layout.span * 4;
  for (int i = threadIdx.x; i < kSums * layout.span * 4; i += kThreads) {
    const int sum = i / (layout.span * 4), own = i % (layout.span * 4);
    if (first_column + own >= map.width) continue;
    A total = 0;
    for (int other = 0; other < layout.lanes; ++other) {
      total += memory[sum][other * layout.span + own / 4][own % 4];
    }
    grads.parts[(int64_t{layout.part()} * kSums + sum) * map.width + first_column + own] = total;
  }
}

// Each thread sums about the first value that it meets. `parts` is (parts, width).
template <typename T>
__global__ void __launch_bounds__(kThreads)
    measure_rows_kernel(const __grid_constant__ Map<T> map, Layout layout, Moments* parts) {
  using A = Acc<T>;
  constexpr int kRows = kPacksPerThread<T>;
  __shared__ double memory[kThreads * 4 * sizeof(Moments) / sizeof(double)];
  const auto moments = reinterpret_cast<Moments*>(memory);
  Pack<A, 4> pivot = {}, sum = {}, squares = {};
  int count = 0;
  const auto add_tile = [&](const Own<T>& own) {
    Pack<A, 4> x[kRows];
    own.fetch(map.x).unpack(x);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (!own.is_valid(map, r)) continue;
      if (count++ == 0) pivot = x[r];
      const Pack<A, 4> apart = x[r] + pivot * A{-1};
      sum = sum + apart, squares = squares + apart * apart;
    }
  };
  for_tiles<T>(layout, add_tile, map.x);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    moments[4 * threadIdx.x + i] = Moments::about(pivot[i], count, sum[i], squares[i]);
  }
  __syncthreads();
  const int own = blockIdx.x % layout.chunks * layout.span * 4 + threadIdx.x;
  if (threadIdx.x >= layout.span * 4 || own >= map.width) return;
  Moments total;
  for (int other = 0; other < layout.lanes; ++other) {
    total.merge(moments[other * layout.span * 4 + threadIdx.x]);
  }
  parts[int64_t{layout.part()} * map.width + own] = total;
}

// A warp for each channel.
template <typename T>
__global__ void merge_moments_kernel(const Moments* parts, int count, int width, Operand<T> bias,
                                     Acc<T>* out) {
  const int64_t column = global_thread() / kWarp;
  if (column >= width) return;
  Moments total;
  for (int part = threadIdx.x % kWarp; part < count; part += kWarp) {
    total.merge(parts[int64_t{part} * width + column]);
  }
  for (int bit = 1; bit < kWarp; bit *= 2) {
    const auto swap = [&](double x) { return __shfl_xor_sync(kAllLanes, x, bit); };
    total.merge({swap(total.count), swap(total.mean), swap(total.squares)});
  }
  if (threadIdx.x % kWarp > 0) return;
  total.write(out + column, width, bias.read(column / 4 * 4)[column % 4]);
}

}  // namespace

template <>
void Kernels<Target::cuda>::map_rows(ScalarType dtype, const RowMap& map, const Tensor& out) {
  if (map.norm == Norm::layer) return map_layer_norm(dtype, map, out);
  dispatch_type(dtype, [&]<typename T>() {
    const Launcher launch(out);
    const Layout layout(launch, map, out.size(1), kPacksPerThread<T>, kForwardBlocks);
    launch(map_rows_kernel<T>, layout.blocks(), kThreads, 0, Map<T>(map), layout,
           Operand<T>(map.residual), Operand<T>(out));
  });
}

template <>
Tensor Kernels<Target::cuda>::map_rows_backward(ScalarType dtype, const RowMap& map,
                                                const RowGrads& given) {
  if (map.norm == Norm::layer) return map_layer_norm_backward(dtype, map, given);
  return dispatch_type(dtype, [&]<typename T>() {
    const Launcher launch(map.x);
    const Layout layout(launch, map, written_width(map, given), kPacksPerThread<T>,
                        kBackwardBlocks);
    const Tensor parts = empty(map.x, {layout.parts, kSums * map.width}, acc_type(map.x));
    Map<T> own(map);
    if (!map.variance && !map.gain && map.activation == Activation::none && !given.out) {
      own.x = {std::nullopt};  // No gradient depends on it.
    }
    launch(map_rows_backward_kernel<T>, layout.blocks(), kThreads, 0, own, layout,
           MapGrads<T>(map, given, parts));
    return parts;
  });
}

template <>
void Kernels<Target::cuda>::measure(ScalarType dtype, const RowMap& map, const Tensor& moments) {
  dispatch_type(dtype, [&]<typename T>() {
    const Launcher launch(map.x);
    const Layout layout(launch, map, map.width, kPacksPerThread<T>, 4);
    const Tensor memory = empty(map.x, {layout.parts, map.width, kMoments}, ScalarType::Double);
    Moments* const parts = output_data<Moments>(memory);
    launch(measure_rows_kernel<T>, layout.blocks(), kThreads, 0, Map<T>(map), layout, parts);
    launch(merge_moments_kernel<T>, ceil_div(map.width * kWarp, kThreads), kThreads, 0, parts,
           layout.parts, map.width, Operand<T>(map.bias), output_data<Acc<T>>(moments));
  });
}

}  // namespace pointattn::block::dense
