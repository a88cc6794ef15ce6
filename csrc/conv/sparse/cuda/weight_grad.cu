// The weight's gradient: for each tap, a product of grad and x that sums over that tap's pairs.
// Block:  one tap, a square of output and input channels, and a share of the positions. It lists
//         the pairs among those, so that absent taps cost no work. For the bias, the first
//         blocks instead add up a share of the rows of grad, over a square's channels.
// Thread: it copies one unit of some pairs of each stage; square_sums.cuh has its sums.
// Shared: the list, and a ring of the next pairs' rows.
// Writes: each block has its own sums, which a last kernel adds in order. Results repeat bit for
//         bit.
#include "conv/sparse/cuda/rows.cuh"
#include "primitives/cuda/ring.cuh"
#include "primitives/cuda/square_sums.cuh"

namespace pointattn::conv::sparse {
namespace {

constexpr int kWarps = 4, kBlockThreads = kWarps * kWarp;

// A block looks at so many positions at once, and multiplies when its list might not hold more.
constexpr int kEach = 4, kScan = kEach * kBlockThreads, kListSize = 2 * kScan;

template <typename T, int kSide>
struct Shared {
  SquareStage<T, kSide> ring[kStages];
  int2 pairs[kListSize];  // the rows of grad and of x
  int found[kWarps];
};

struct WeightGradView {
  Table table;
  Units grad, x;
  int height, width;  // the channels of grad and of x
  int tiles_across, tiles, splits;
  int bias_blocks;
  void *out, *dbias;   // (height, taps, width) and (height,), for each split
  int64_t split_size;  // from one split's sums to the next
  bool is_widened;
};

template <typename T, int kSide>
class Square {
  using Sums = SquareSums<T, kSide>;

 public:
  __device__ explicit Square(const WeightGradView& view)
      : view_(view), shared_(aligned_shared<Shared<T, kSide>>()) {}

  // The blocks of a tap take turns at runs of 32 positions, since its pairs lie unevenly.
  __device__ __forceinline__ void add_all() {
    const int runs = ceil_div(view_.table.size, kWarp), stride = kScan / kWarp * view_.splits;
    const int* const neighbors = view_.table.neighbors + int64_t{tap()} * view_.table.size;
    int2 pairs[kEach];
    load_pairs(neighbors, split(), pairs);
    for (int run = split(), count = 0; run < runs; run += stride) {
      count = append(pairs, count);
      load_pairs(neighbors, run + stride, pairs);
      if (count > kListSize - kScan || run + stride >= runs) add_listed(std::exchange(count, 0));
    }
  }

  __device__ __forceinline__ void store() const {
    const int64_t first = split() * view_.split_size + int64_t{tap()} * view_.width;
#pragma unroll
    for (int i = 0; i < Sums::kDown * 2; ++i) {
      const int m = i / 2, row = top() + Sums::top(m) + row_of(i % 2 * 2);
      if (row >= view_.height) continue;
      const auto store_row = [&](auto* out) {
        out += first + int64_t{row} * view_.table.taps * view_.width;
#pragma unroll
        for (int j = 0; j < Sums::kAcross * 2; ++j) {
          const int n = j / 2, e = j % 2 * 4 + i % 2 * 2;
          store_channels(out, left() + Sums::left(n) + column_of(e), view_.width,
                         Pack<Acc<T>, 2>{sums_.at(m, n, e), sums_.at(m, n, e + 1)});
        }
      };
      if (view_.is_widened) {
        store_row(static_cast<Acc<T>*>(view_.out));
      } else {
        store_row(static_cast<T*>(view_.out));
      }
    }
  }

 private:
  __device__ unsigned block() const { return blockIdx.x - view_.bias_blocks; }
  __device__ int top() const { return block() % view_.tiles / view_.tiles_across * kSide; }
  __device__ int left() const { return block() % view_.tiles_across * kSide; }
  __device__ int split() const { return block() / view_.tiles % view_.splits; }

  // Taps near the centre have the most pairs, so they start first.
  __device__ int tap() const {
    const int rank = block() / (view_.tiles * view_.splits);
    return view_.table.taps / 2 + (rank % 2 ? -(rank + 1) / 2 : rank / 2);
  }

  __device__ __forceinline__ void load_pairs(const int* neighbors, int first_run,
                                             int2 (&pairs)[kEach]) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const uint32_t run = first_run + (threadIdx.x / kWarp * kEach + i) * view_.splits;
      const uint32_t p = run * kWarp + threadIdx.x % kWarp;
      pairs[i] = {0, -1};
      if (p < view_.table.size) pairs[i] = {__ldg(view_.table.order + p), __ldg(neighbors + p)};
    }
  }

  // Appends those that are there to a list of `count`, and returns its new length.
  __device__ __forceinline__ int append(const int2 (&pairs)[kEach], int count) {
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    uint32_t lanes[kEach];
    int found = 0;
    bool are_valid = true;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const uint32_t target = pairs[i].x, source = pairs[i].y;
      are_valid &= target < view_.grad.rows && source + 1 <= view_.x.rows;
      lanes[i] = __ballot_sync(kAllLanes, are_valid && pairs[i].y >= 0);
      found += __popc(lanes[i]);
    }
    stop_unless(are_valid);
    if (lane == 0) shared_.found[warp] = found;
    __syncthreads();
    int place = count;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      if (other < warp) place += shared_.found[other];
      count += shared_.found[other];
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int before = __popc(lanes[i] & ((1u << lane) - 1));
      if (lanes[i] >> lane & 1) shared_.pairs[place + before] = pairs[i];
      place += __popc(lanes[i]);
    }
    __syncthreads();
    return count;
  }

  __device__ __forceinline__ void add_listed(int count) {
    using Rows = PairRows<T, kSide>;
    constexpr int kUnits = Rows::kUnits, kAtOnce = kBlockThreads / kUnits;
    constexpr int kRounds = Rows::kPairs / kAtOnce;
    const int own = threadIdx.x / kUnits, unit = threadIdx.x % kUnits;
    const int of_grad = top() / kUnit<T> + unit, of_x = left() / kUnit<T> + unit;
    Units::Column grad = view_.grad.column(of_grad), x = view_.x.column(of_x);
    asm("" : "+l"(grad.first), "+l"(x.first));  // or each stage finds them anew
    const int grad_end = of_grad < view_.grad.count ? count : 0;
    const int x_end = of_x < view_.x.count ? count : 0;

    int next = 0;
    const auto start = [&](SquareStage<T, kSide>& stage) {
      const int first = std::exchange(next, next + Rows::kPairs);
      int2 rows[kRounds];
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        rows[i] = shared_.pairs[(first & (kListSize - 1)) + own + i * kAtOnce];
      }
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const int p = own + i * kAtOnce;
        start_copy(stage.grad.units + Rows::place(p, unit), grad[rows[i].x], first + p < grad_end);
        start_copy(stage.x.units + Rows::place(p, unit), x[rows[i].y], first + p < x_end);
      }
      return first < count;
    };
    run_ring(shared_.ring, start, sums_);
  }

  const WeightGradView& view_;
  Shared<T, kSide>& shared_;
  Sums sums_;
};

// A thread adds one unit of every so-manyth row.
template <typename T, int kSide>
__device__ __forceinline__ void sum_rows(const WeightGradView& view) {
  using Sums = Pack<Acc<T>, kUnit<T>>;
  constexpr int kUnits = kSide / kUnit<T>, kAtOnce = kBlockThreads / kUnits;
  const int split = blockIdx.x % view.splits, first_unit = blockIdx.x / view.splits * kUnits;
  const int unit = first_unit + threadIdx.x % kUnits;
  const Units::Column column = view.grad.column(unit);
  const int64_t rows = unit < view.grad.count ? view.grad.rows : 0;
  Sums sums = {};
#pragma unroll 8
  for (int64_t row = split * kAtOnce + threadIdx.x / kUnits; row < rows;
       row += view.splits * kAtOnce) {
    sums = sums + widen(same_bits<Pack<T, kUnit<T>>>(__ldg(column[row])));
  }
  auto& shared = aligned_shared<std::array<Sums, kBlockThreads>>();
  shared[threadIdx.x] = sums;
  __syncthreads();
  const int channel = first_unit * kUnit<T> + threadIdx.x;
  if (threadIdx.x >= kSide || channel >= view.height) return;
  Acc<T> total = 0;
  for (int i = threadIdx.x / kUnit<T>; i < kBlockThreads; i += kUnits) {
    total += shared[i][threadIdx.x % kUnit<T>];
  }
  Scalars<T> out;
  out.data = view.dbias, out.widened = view.is_widened;
  out.set(split * view.split_size + channel, total);
}

// As many as leave registers for the sums.
template <typename T, int kSide>
constexpr int kBlocksPerSm = kSide * sizeof(T) <= 128             ? 5
                             : kHasWarpgroups<T> || sizeof(T) > 2 ? 3
                                                                  : 2;

template <typename T, int kSide>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerSm<T, kSide>)
    outer_products_kernel(const __grid_constant__ WeightGradView view) {
  if (blockIdx.x < view.bias_blocks) return sum_rows<T, kSide>(view);
  Square<T, kSide> square(view);
  square.add_all();
  square.store();
}

template <typename T, int kSide>
void launch_weight_grad(const Table& table, const Tensor& grad, const Tensor& x, const Tensor& out,
                        const std::optional<Tensor>& dbias) {
  const Launcher launch(x);
  const Aligned left = aligned(launch, grad), right = aligned(launch, x);
  const int height = grad.size(1), width = x.size(1);
  const int across = ceil_div(width, kSide), tiles = ceil_div(height, kSide) * across;
  const auto kernel = outer_products_kernel<T, kSide>;
  const size_t bytes = sizeof(Shared<T, kSide>);

  // Taps differ in their work, so there are more blocks than run at once. Each adds its square
  // to the last kernel's work.
  const int64_t unsplit = int64_t{table.taps} * tiles;
  const int64_t resident = launch.resident_blocks(kernel, kBlockThreads, bytes);
  const int64_t wanted = kSide > 32 ? resident * 3 / 2 : resident * 2;
  const int splits = std::max<int64_t>(std::min<int64_t>(wanted / unsplit, table.size / kScan), 1);
  const int64_t split_size = out.numel() + (dbias ? ceil_div(height, 4) * 4 : 0);  // whole packs
  const Tensor sums = splits > 1 ? empty(x, {splits, split_size}, acc_type(x)) : out;
  const bool is_widened = sums.element_size() != sizeof(T);
  const int bias_blocks = dbias ? ceil_div(height, kSide) * splits : 0;
  void* const of_bias = splits > 1 ? output_data<Acc<T>>(sums) + out.numel()
                        : dbias    ? dbias->mutable_data_ptr()
                                   : nullptr;
  launch(kernel, bias_blocks + unsplit * splits, kBlockThreads, bytes,
         WeightGradView{table, left.units, right.units, height, width, across, tiles, splits,
                        bias_blocks, sums.mutable_data_ptr(), of_bias, split_size, is_widened});
  if (splits > 1) add_parts(launch, sums, std::nullopt, out, dbias);
}

}  // namespace

template <>
void Kernels<Target::cuda>::weight_grad(const Table& table, const Tensor& grad, const Tensor& x,
                                        const Tensor& out, const std::optional<Tensor>& dbias) {
  // A square reads rows in proportion to its side, and multiplies in proportion to its area.
  const auto cost = [&](int64_t side) {
    return ceil_div(grad.size(1), side) * ceil_div(x.size(1), side) * side * (128 + side);
  };
  dispatch_floating(x, [&]<typename T>() {
    if constexpr (sizeof(T) == 2) {
      if (cost(128) < std::min(cost(64), cost(32))) {
        return launch_weight_grad<T, 128>(table, grad, x, out, dbias);
      }
    }
    if constexpr (sizeof(T) <= 4) {
      if (cost(64) < cost(32)) return launch_weight_grad<T, 64>(table, grad, x, out, dbias);
    }
    launch_weight_grad<T, 32>(table, grad, x, out, dbias);
  });
}

}  // namespace pointattn::conv::sparse
