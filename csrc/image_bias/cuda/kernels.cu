// grid_bias. A row is the K logits of one query; a line is a stretch of it along the last axis.
// Team:   a power of two of lanes, at most a warp, takes one row.
// Thread: packs of keys within a line, kInFlight loads at a time.
// Writes: each element has one owner, so there are no atomics and results repeat bit for bit.
#include "image_bias/kernels.h"
#include "primitives/cuda/pack.cuh"

namespace pointattn::image_bias {
namespace {

constexpr int kInFlight = 4;
constexpr int kMinPeelTeam = 8;  // lanes that fill a sector together

// Division of numbers below 2^31 by a multiplication and a shift.
class Divisor {
 public:
  explicit Divisor(uint32_t value)
      : shift_(std::bit_width(value - 1)),
        factor_(static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1)) {}

  __device__ friend int operator/(int n, const Divisor& d) {
    return (__umulhi(n, d.factor_) + n) >> d.shift_;
  }

 private:
  uint32_t shift_, factor_;
};

template <typename T, int V>
__global__ void __launch_bounds__(kThreads)
    grid_bias_kernel(Grids grids, Divisor by_width, Divisor by_height, const T* logits,
                     AxisData<const T> rel, MaskView mask, T* out, int64_t rows, int team_bits) {
  using A = Acc<T>;
  const int64_t row = global_thread() >> team_bits;
  if (row >= rows) return;
  const int keys = grids.keys(), step = V << team_bits;
  const int64_t batch =
      row >> 32 ? row / grids.queries() : static_cast<uint32_t>(row) / grids.queries();
  const int query = static_cast<int>(row - batch * grids.queries());
  const T* windows[kMaxAxes];
#pragma unroll
  for (int axis = 0; axis < kMaxAxes; ++axis) {
    windows[axis] = rel.data[axis] + row * grids.span(axis) + grids.origin(axis, query);
  }
  const uint8_t* const hidden = mask.row(batch, query);

  for (int first = threadIdx.x * V % step; first < keys; first += kInFlight * step) {
    Pack<T, V> values[kInFlight];
    Pack<uint8_t, V> masked[kInFlight] = {};
    Pack<A, V> bias[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const int key = min(first + u * step, keys - V);
      const int line = key / by_width, plane = line / by_height;
      values[u] = load<V, Reuse::once>(logits + row * keys + key);
      if (mask.data) masked[u] = load<V>(hidden + key);
      A shared = 0;
      if (grids.axes > 2) shared += A(load<1>(windows[0] + plane)[0]);
      if (grids.axes > 1) shared += A(load<1>(windows[1] + line - plane * grids.k[1])[0]);
      const T* const columns = windows[2] + key - line * grids.k[2];
#pragma unroll
      for (int i = 0; i < V; ++i) bias[u][i] = shared + A(load<1>(columns + i)[0]);
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      Pack<A, V> sum = widen(values[u]) + bias[u];
#pragma unroll
      for (int i = 0; i < V; ++i) sum[i] -= masked[u][i] ? kMaskPenalty : 0;
      if (first + u * step < keys) store(out + row * keys + first + u * step, sum);
    }
  }
}

// Backward peels the axes off from the last, one launch each. `values` is (rows, lines, width).
// Its sums down the columns are this axis's gradient; those along the lines feed the next launch.
// A team is `across` lanes along a line, for each of `down` lines.
template <typename In, typename T, int V>
__global__ void __launch_bounds__(kThreads)
    peel_axis_kernel(const In* values, T* grad_rel, Acc<T>* line_sums, int64_t rows, int lines,
                     int width, int extent, int query_stride, int across_bits, int team_bits) {
  using A = Acc<T>;
  const int across = 1 << across_bits, team = 1 << team_bits, down = team >> across_bits;
  const int lane = threadIdx.x & (team - 1), own_line = lane >> across_bits;
  const int own_column = (lane & (across - 1)) * V;
  const int64_t row = global_thread() >> team_bits;
  const bool active = row < rows;  // the others stay for the shuffles
  const int coordinate =
      row >> 32 ? row / query_stride % extent : static_cast<uint32_t>(row) / query_stride % extent;
  const int span = extent + width - 1, origin = extent - 1 - coordinate;
  grad_rel += row * span;
  values += row * lines * width;

  for (int first_column = 0; first_column < width; first_column += across * V) {
    const int column = first_column + own_column;
    const bool inside = active && column < width;
    const Column<In, V, Reuse::once> source({values, width}, column);
    Pack<A, V> column_sum = {};
    for (int first_line = 0; first_line < lines; first_line += kInFlight * down) {
      Pack<In, V> packs[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const int line = first_line + u * down + own_line;
        packs[u] = source.or_zeros(inside && line < lines ? line : -1);
      }
      Pack<A, kInFlight> line_sum;
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        column_sum = column_sum + widen(packs[u]);
        line_sum[u] = sum_lanes(widen(packs[u]));
      }
      if (!line_sums) continue;
      line_sum = add_across_lanes(line_sum, 1, across);
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const int line = first_line + u * down + own_line;
        if (active && own_column == 0 && line < lines) {
          A& total = line_sums[row * lines + line];
          total = first_column == 0 ? line_sum[u] : total + line_sum[u];
        }
      }
    }
    column_sum = add_across_lanes(column_sum, across, team);
    if (inside && own_line == 0) {
#pragma unroll
      for (int i = 0; i < V; ++i) grad_rel[origin + column + i] = column_sum[i];
    }
  }
  // The differences that no key reaches from this query.
  for (int i = lane; active && i < extent - 1; i += team)
    grad_rel[i < origin ? i : i + width] = A{0};
}

// Returns the sums along the lines, unless this is the last axis to peel.
template <typename In, typename T>
Tensor peel_axis(const Launcher& launch, const Grids& grids, int axis, const Tensor& values,
                 T* grad_rel) {
  const int64_t rows = values.size(0) * values.size(1);
  const int width = grids.k[axis], lines = static_cast<int>(values.size(2) / width);
  const bool last = axis == grids.first_axis();
  const Tensor sums =
      empty(values, {values.size(0), values.size(1), last ? 0 : lines}, acc_type(values));
  const auto run = [&]<int V>() {
    const unsigned across = lanes_for(width / V);
    const unsigned team =
        lanes_for(std::max<int64_t>(across * ceil_div(lines, kInFlight), kMinPeelTeam));
    launch(peel_axis_kernel<In, T, V>, ceil_div(rows * team, kThreads), kThreads, 0,
           input_data<In>(values), grad_rel, last ? nullptr : output_data<Acc<T>>(sums), rows,
           lines, width, grids.q[axis], grids.query_stride(axis), std::countr_zero(across),
           std::countr_zero(team));
  };
  dispatch_width<kLoadWidth<In>>(run, width, Rows<In>{input_data<In>(values), width});
  return sums;
}

}  // namespace

template <>
void Kernels<Target::cuda>::forward(const Grids& grids, const Tensor& logits,
                                    const std::vector<Tensor>& rel, const MaskView& mask,
                                    const Tensor& out) {
  const Launcher launch(out);
  const int64_t rows = out.size(0) * out.size(1);
  dispatch_floating(out, [&]<typename T>() {
    const auto run = [&]<int V>() {
      const unsigned team = lanes_for(ceil_div(grids.keys(), V * kInFlight));
      launch(grid_bias_kernel<T, V>, ceil_div(rows * team, kThreads), kThreads, 0, grids,
             Divisor(grids.k[2]), Divisor(grids.k[1]), input_data<T>(logits),
             AxisData<const T>(grids, rel), mask, output_data<T>(out), rows,
             std::countr_zero(team));
    };
    dispatch_width<kLoadWidth<T>>(run, grids.k[2], Rows<T>{input_data<T>(logits), grids.keys()},
                                  Rows<uint8_t>{mask.data, mask.batch_stride},
                                  Rows<uint8_t>{mask.data, mask.query_stride});
  });
}

template <>
void Kernels<Target::cuda>::backward(const Grids& grids, const Tensor& grad,
                                     const std::vector<Tensor>& grad_rel) {
  const Launcher launch(grad);
  dispatch_floating(grad, [&]<typename T>() {
    const AxisData<T> outputs(grids, grad_rel);
    Tensor sums = peel_axis<T>(launch, grids, 2, grad, outputs.data[2]);
    for (int axis = 1; axis >= grids.first_axis(); --axis) {
      sums = peel_axis<Acc<T>>(launch, grids, axis, sums, outputs.data[axis]);
    }
  });
}

}  // namespace pointattn::image_bias
