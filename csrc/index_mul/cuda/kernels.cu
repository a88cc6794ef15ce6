// index_mul and its first two derivatives, in the layout of tile.cuh.
// Each is one pass that reads and writes every per-edge row once, marked so that L2 keeps the
// gathered rows. The backward passes are terms of a scatter_sum that store their other outputs
// on the way.
#include "index_mul/kernels.h"
#include "primitives/cuda/scatter.cuh"

namespace pointattn::index_mul {
namespace {

constexpr int kForwardRun = 2;  // more loads in flight push x out of L2

template <typename T, int V>
using OfPoints = Column<T, V, Reuse::kept>;
template <typename T, int V>
using OfEdges = Column<T, V, Reuse::once>;

template <typename T, int V>
__global__ void __launch_bounds__(kTileThreads)
    index_mul_kernel(Tiling tiling, Rows<T> x, Rows<T> y, IndexView index, T* out, int width) {
  const Tile tile(tiling);
  if (tile.pack >= width / V) return;
  const int column = tile.pack * V;
  const int64_t first = tile.base + tile.first;
  const OfPoints<T, V> xs(x, column);
  const OfEdges<T, V> ys(y, column, first);
  int slots[kForwardRun];
  int64_t rows[kForwardRun];
  Pack<T, V> factors[kForwardRun], gathered[kForwardRun];
#pragma unroll
  for (int u = 0; u < kForwardRun; ++u) {
    // Spare teams repeat the last edge, and store nothing.
    slots[u] = min(u * blockDim.y + threadIdx.y, tile.used - 1);
    factors[u] = ys[slots[u]];
  }
  index.visit([&](auto* values) {
#pragma unroll
    for (int u = 0; u < kForwardRun; ++u) rows[u] = __ldcs(values + first + slots[u]);
  });
  bool valid = true;
#pragma unroll
  for (int u = 0; u < kForwardRun; ++u) valid &= index.allows(rows[u]);
  if (!valid) return assert_valid_index(false);
#pragma unroll
  for (int u = 0; u < kForwardRun; ++u) gathered[u] = xs[rows[u]];
#pragma unroll
  for (int u = 0; u < kForwardRun; ++u) {
    if (slots[u] == u * blockDim.y + threadIdx.y) {
      store(out + (first + slots[u]) * width + column, widen(gathered[u]) * widen(factors[u]));
    }
  }
}

template <typename T, int V>
struct BackwardTerm : StreamTerm {
  Rows<T> x, y, grad;
  T* grad_y;
  int width;

  __device__ __forceinline__ auto at(const Tile& tile, int column) const {
    const OfPoints<T, V> xs(x, column);
    const OfEdges<T, V> ys(y, column, tile.base), grads(grad, column, tile.base);
    const int64_t origin = tile.base * width + column;
    return [=, this](int, Batch rows, Batch edges, Pack<Acc<T>, V>* terms) {
      Pack<T, V> x[kBatch], y[kBatch], grad[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        x[u] = xs.or_zeros(rows[u]);
        y[u] = ys.or_zeros(edges[u]);
        grad[u] = grads.or_zeros(edges[u]);
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const int64_t offset = origin + int64_t{edges[u]} * width;
        if (edges[u] >= 0) store(grad_y + offset, widen(grad[u]) * widen(x[u]));
        terms[u] = widen(grad[u]) * widen(y[u]);
      }
    };
  }
};

template <typename T, int V>
struct DoubleBackwardTerm : StreamTerm {
  Rows<T> x, y, grad, grad_grad_x, grad_grad_y;
  T *grad_grad, *grad_y;
  int width;

  __device__ __forceinline__ auto at(const Tile& tile, int column) const {
    const OfPoints<T, V> xs(x, column), dxs(grad_grad_x, column);
    const OfEdges<T, V> ys(y, column, tile.base), dys(grad_grad_y, column, tile.base);
    const OfEdges<T, V> grads(grad, column, tile.base);
    const int64_t origin = tile.base * width + column;
    // Five rows per edge are enough loads in flight, so the edges of a batch go one by one.
    return [=, this](int, Batch rows, Batch edges, Pack<Acc<T>, V>* terms) {
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const Pack<T, V> x = xs.or_zeros(rows[u]), dx = dxs.or_zeros(rows[u]);
        const Pack<T, V> y = ys.or_zeros(edges[u]), dy = dys.or_zeros(edges[u]);
        const Pack<T, V> grad = grads.or_zeros(edges[u]);
        if (edges[u] >= 0) {
          const int64_t offset = origin + int64_t{edges[u]} * width;
          store(grad_grad + offset, widen(dx) * widen(y) + widen(dy) * widen(x));
          store(grad_y + offset, widen(grad) * widen(dx));
        }
        terms[u] = widen(grad) * widen(dy);
      }
    };
  }
};

}  // namespace

template <>
void Kernels<Target::cuda>::forward(const IndexMulInputs& in, const Tensor& out) {
  const Launcher launch(out);
  const int width = static_cast<int>(row_size(out));
  if (width == 0) return;
  dispatch_floating(out, [&]<typename T>() {
    const Rows<T> x = rows_of<T>(in.x), y = rows_of<T>(in.y);
    const auto run = [&]<int V>() {
      for_slabs(in.index.view.size, [&](int64_t base, int count) {
        Tiling(base, count, width / V, 1, kTileThreads, kForwardRun, 0)
            .launch(launch, index_mul_kernel<T, V>, x, y, in.index.view, output_data<T>(out),
                    width);
      });
    };
    dispatch_width<kLoadWidth<T>>(run, width, x, y);
  });
}

template <>
void Kernels<Target::cuda>::backward(const IndexMulInputs& in, const Tensor& grad,
                                     const Tensor& grad_x, const Tensor& grad_y) {
  const int width = static_cast<int>(row_size(grad));
  dispatch_floating(grad, [&]<typename T>() {
    const Rows<T> x = rows_of<T>(in.x), y = rows_of<T>(in.y), g = rows_of<T>(grad);
    const auto run = [&]<int V>() {
      const BackwardTerm<T, V> term{{}, x, y, g, output_data<T>(grad_y), width};
      scatter_sum<Acc<T>, V>(in.index.view, term, grad_x, deterministic_algorithms());
    };
    dispatch_width<kSumWidth<T>>(run, width, x, y, g);
  });
}

template <>
void Kernels<Target::cuda>::double_backward(const IndexMulInputs& in, const Tensor& grad,
                                            const Tensor& grad_grad_x, const Tensor& grad_grad_y,
                                            const Tensor& grad_grad, const Tensor& grad_x,
                                            const Tensor& grad_y) {
  const int width = static_cast<int>(row_size(grad));
  dispatch_floating(grad, [&]<typename T>() {
    const Rows<T> x = rows_of<T>(in.x), y = rows_of<T>(in.y), g = rows_of<T>(grad);
    const Rows<T> ggx = rows_of<T>(grad_grad_x), ggy = rows_of<T>(grad_grad_y);
    T *const gg = output_data<T>(grad_grad), *const gy = output_data<T>(grad_y);
    const auto run = [&]<int V>() {
      const DoubleBackwardTerm<T, V> term{{}, x, y, g, ggx, ggy, gg, gy, width};
      scatter_sum<Acc<T>, V>(in.index.view, term, grad_x, deterministic_algorithms());
    };
    dispatch_width<kSumWidth<T>>(run, width, x, y, g, ggx, ggy);
  });
}

}  // namespace pointattn::index_mul
