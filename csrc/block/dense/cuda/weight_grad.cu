// The gradients of the weights and biases of one or two wide layers in a half type.
// Block:  a square of output and input channels, and a run of the rows; square_sums.cuh has its
//         sums. The first of each row of squares also sums the columns of `grad`.
// Thread: it copies one unit of some rows of each stage.
// Shared: a ring of the next rows.
// Writes: each run of rows is one part, which add_up() sums in order.
#include "block/dense/cuda/factors.cuh"
#include "primitives/cuda/ring.cuh"
#include "primitives/cuda/square_sums.cuh"

namespace pointattn::block::dense {
namespace {

constexpr int kSide = 128, kBlockThreads = 4 * kWarp;

// A block's square costs as much to write and to add up as about so many rows cost to read.
constexpr int64_t kLeastRows = 256;

struct Squares {
  struct Layer {
    Units grad, x;
    int height, width, across, first_square;
    bool with_bias;
    int64_t offset;  // in a part, of the weight's gradient; that of the bias follows it
  } of[2];
  int layers, count;
  int64_t rows, run;
  float* parts;
  int64_t part_size;
};

template <typename T>
struct SumsWithBias : SquareSums<T, kSide> {
  using Rows = PairRows<T, kSide>;
  static constexpr int kAtOnce = kBlockThreads / Rows::kUnits;

  bool with_bias;
  Pack<float, kUnit<T>> bias = {};

  // A thread's i-th unit of a stage.
  __device__ static int row(int i) { return threadIdx.x / Rows::kUnits + i * kAtOnce; }
  __device__ static int unit() { return threadIdx.x % Rows::kUnits; }

  __device__ __forceinline__ void begin(const SquareStage<T, kSide>& stage) {
    SquareSums<T, kSide>::begin(stage);
    if (!with_bias) return;
#pragma unroll
    for (int i = 0; i < Rows::kPairs / kAtOnce; ++i) {
      const uint4 own = stage.grad.units[Rows::place(row(i), unit())];
      bias = bias + widen(same_bits<Pack<T, kUnit<T>>>(own));
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    weight_squares_kernel(const __grid_constant__ Squares all) {
  using Sums = SumsWithBias<T>;
  using Rows = typename Sums::Rows;
  using Stage = SquareStage<T, kSide>;
  const int part = blockIdx.x / all.count, index = blockIdx.x % all.count;
  const Squares::Layer& view = all.of[all.layers > 1 && index >= all.of[1].first_square];
  const int square = index - view.first_square;
  const int top = square / view.across * kSide, left = square % view.across * kSide;
  const int of_grad = top / kUnit<T> + Sums::unit(), of_x = left / kUnit<T> + Sums::unit();
  const auto first_row = [&](const Units& x, int unit) {
    const uint64_t skipped = part * all.run * x.stride;
    return Units::Column{x.column(unit).first + skipped, x.stride};
  };
  const Units::Column grad = first_row(view.grad, of_grad), x = first_row(view.x, of_x);
  const int count = min(all.run, all.rows - part * all.run);
  const int grad_end = of_grad < view.grad.count ? count : 0;
  const int x_end = of_x < view.x.count ? count : 0;

  int next = 0;
  const auto start = [&](Stage& stage) {
    const int first = std::exchange(next, next + Rows::kPairs);
#pragma unroll
    for (int i = 0; i < Rows::kPairs / Sums::kAtOnce; ++i) {
      const int row = first + Sums::row(i), place = Rows::place(Sums::row(i), Sums::unit());
      start_copy(stage.grad.units + place, grad[row], row < grad_end);
      start_copy(stage.x.units + place, x[row], row < x_end);
    }
    return first < count;
  };
  Sums sums;
  sums.with_bias = view.with_bias && left == 0;
  run_ring(aligned_shared<Stage[kStages]>(), start, sums);

  float* const out = all.parts + part * all.part_size + view.offset;
#pragma unroll
  for (int i = 0; i < Sums::kDown * 2; ++i) {
    const int m = i / 2, row = top + Sums::top(m) + row_of(i % 2 * 2);
    if (row >= view.height) continue;
#pragma unroll
    for (int j = 0; j < Sums::kAcross * 2; ++j) {
      const int n = j / 2, e = j % 2 * 4 + i % 2 * 2;
      store_channels(out + int64_t{row} * view.width, left + Sums::left(n) + column_of(e),
                     view.width, Pack<float, 2>{sums.at(m, n, e), sums.at(m, n, e + 1)});
    }
  }
  if (!sums.with_bias) return;
  auto& of_threads = aligned_shared<float[Sums::kAtOnce][kSide]>();
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kUnit<T>; ++i) {
    of_threads[Sums::row(0)][Sums::unit() * kUnit<T> + i] = sums.bias[i];
  }
  __syncthreads();
  float sum = 0;
  for (int i = 0; i < Sums::kAtOnce; ++i) sum += of_threads[i][threadIdx.x];
  const int channel = top + threadIdx.x;
  if (channel < view.height) out[int64_t{view.height} * view.width + channel] = sum;
}

}  // namespace

template <>
std::vector<Total> Kernels<Target::cuda>::weight_grads(const std::vector<WeightGrad>& layers) {
  const Tensor& like = layers[0].x;
  Squares all{.rows = like.size(0)};
  for (const auto& [grad, x, dweight, dbias] : layers) {
    const int height = dweight.size(0), width = dweight.size(1), across = ceil_div(width, kSide);
    all.of[all.layers++] = {units_of(grad), units_of(x),       height,       width, across,
                            all.count,      dbias.has_value(), all.part_size};
    all.count += ceil_div(height, kSide) * across;
    all.part_size += ceil_div(dweight.numel() + height, 4) * 4;
  }
  const Launcher launch(like);
  const int64_t resident = 2 * launch.attribute(cudaDevAttrMultiProcessorCount);
  const int64_t even = ceil_div(all.rows, std::max<int64_t>(resident / all.count, 1));
  all.run = std::clamp<int64_t>(ceil_div(even, kWarp) * kWarp, kLeastRows, 1 << 16);
  const Tensor parts = empty(like, {ceil_div(all.rows, all.run), all.part_size}, ScalarType::Float);
  all.parts = output_data<float>(parts);
  dispatch_half(like.scalar_type(), [&]<typename T>() {
    launch(weight_squares_kernel<T>, parts.size(0) * all.count, kBlockThreads,
           kStages * sizeof(SquareStage<T, kSide>), all);
  });
  std::vector<Total> totals;
  for (int i = 0; i < all.layers; ++i) {
    const auto& [grad, x, dweight, dbias] = layers[i];
    totals.push_back({parts, all.of[i].offset, dweight});
    if (dbias) totals.push_back({parts, all.of[i].offset + dweight.numel(), *dbias});
  }
  return totals;
}

}  // namespace pointattn::block::dense
