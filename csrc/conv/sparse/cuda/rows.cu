// The passes before and after the products.
// Thread: a few neighbouring channels of one row.
// Writes: each has one owner, who adds in a fixed order.
#include <numeric>

#include "conv/sparse/cuda/rows.cuh"

namespace pointattn::conv::sparse {
namespace {

// It reads N channels at a time.
template <typename T, int N>
__global__ void copy_rows_kernel(Rows<T> x, int64_t rows, int width, int units, Repeats repeats,
                                 Pack<T, kUnit<T>>* out) {
  if (repeats.spans && !repeats.any()) return;
  for (int64_t i = global_thread(); i < rows * units; i += int64_t{gridDim.x} * blockDim.x) {
    const int64_t row = i / units;
    const int column = (i - row * units) * kUnit<T>;
    Pack<Acc<T>, kUnit<T>> sum = {};
    const auto add = [&](int64_t source) {
#pragma unroll
      for (int first = 0; first < kUnit<T>; first += N) {
        if (column + first >= width) break;
        const Pack<Acc<T>, N> pack = widen(load<N>(x[source] + column + first));
#pragma unroll
        for (int c = 0; c < N; ++c) sum[first + c] += pack[c];
      }
    };
    add(row);
    if (repeats.spans && repeats.has_copies(row)) {
      out[rows * units + i] = convert<T>(sum);
      const int end = repeats.spans[2 * row + 1];
      assert_valid_index(end <= rows);
      for (int p = max(repeats.spans[2 * row], 0); p < end && p < rows; ++p) {
        if (const uint32_t copy = repeats.order[p]; copy < rows) add(copy);
      }
    }
    out[i] = convert<T>(sum);
  }
}

template <typename T, int V>
__global__ void add_split_sums_kernel(const Acc<T>* parts, int count, int64_t stride, int64_t size,
                                      Scalars<T> bias, int width, T* out, int64_t out_size,
                                      T* rest) {
  const int64_t first = global_thread() * V;
  if (first >= size) return;
  Pack<Acc<T>, V> sum = {};
#pragma unroll
  for (int i = 0; i < V && bias; ++i) sum[i] = bias[first % width + i];
#pragma unroll 8
  for (int part = 0; part < count; ++part) sum = sum + load<V>(parts + part * stride + first);
  T* const target = first < out_size ? out + first : rest + (first - out_size);
  *reinterpret_cast<Pack<T, V>*>(target) = convert<T>(sum);
}

template <typename T>
Aligned in_place(const Tensor& x) {
  return {x,
          {input_data<uint4>(x), static_cast<uint32_t>(x.stride(0) * sizeof(T)),
           static_cast<int>(x.size(1) / kUnit<T>), static_cast<int>(x.size(0))}};
}

// A row that must be copied anyway gets whole sectors of L2, which have two units.
template <typename T>
int64_t units_of(int64_t width) {
  if (width <= kUnit<T> || width % kUnit<T> == 0) return ceil_div(width, kUnit<T>);
  return 2 * ceil_div(width, 2 * kUnit<T>);
}

template <typename T>
Aligned copied(const Launcher& launch, const Tensor& x, const Repeats& repeats) {
  const int64_t rows = x.size(0), width = x.size(1), units = units_of<T>(width);
  const Tensor out = empty(x, {(repeats.spans ? 2 : 1) * rows, units * kUnit<T>});
  int64_t blocks = ceil_div(rows * units, kThreads);
  if (repeats.spans) {  // Mostly there are none, and the blocks return at once.
    blocks = std::min<int64_t>(blocks, 8 * launch.attribute(cudaDevAttrMultiProcessorCount));
  }
  const auto run = [&]<int N>() {
    launch(copy_rows_kernel<T, N>, blocks, kThreads, 0, rows_of<T>(x), rows, width, units, repeats,
           output_data<Pack<T, kUnit<T>>>(out));
  };
  if (width % kUnit<T> == 0) {
    dispatch_width<kUnit<T>>(run, width, rows_of<T>(x));
  } else if (width % 4 == 0) {
    dispatch_width<std::min(4, kUnit<T>)>(run, width, rows_of<T>(x));
  } else {
    dispatch_width<2>(run, width, rows_of<T>(x));
  }
  return in_place<T>(out);
}

}  // namespace

Aligned aligned(const Launcher& launch, const Tensor& x) {
  Aligned result;
  dispatch_floating(x, [&]<typename T>() {
    const bool is_ready = x.size(1) % kUnit<T> == 0 && is_aligned<kUnit<T>>(rows_of<T>(x));
    result = is_ready ? in_place<T>(x) : copied<T>(launch, x, {});
  });
  return result;
}

Aligned with_copies_added(const Launcher& launch, const Tensor& x, const Repeats& repeats) {
  Aligned result;
  dispatch_floating(x, [&]<typename T>() { result = copied<T>(launch, x, repeats); });
  return result;
}

void add_parts(const Launcher& launch, const Tensor& parts, const std::optional<Tensor>& bias,
               const Tensor& out, const std::optional<Tensor>& rest) {
  dispatch_floating(out, [&]<typename T>() {
    const int64_t width = out.size(out.dim() - 1), size = out.numel() + (rest ? rest->numel() : 0);
    const auto run = [&]<int V>() {
      launch(add_split_sums_kernel<T, V>, ceil_div(size / V, kThreads / 2), kThreads / 2, 0,
             input_data<Acc<T>>(parts), parts.size(0), parts.stride(0), size, Scalars<T>(bias),
             width, output_data<T>(out), out.numel(), rest ? output_data<T>(*rest) : nullptr);
    };
    dispatch_width<kSumWidth<T>>(run, std::gcd(width, size));
  });
}

}  // namespace pointattn::conv::sparse
