// edge_softmax, forward and backward.
// Group:  a power of two of lanes, sized for the mean degree, takes one head of one row.
// Thread: every group-th edge. Its first kHeld values stay in registers; later ones are read again.
// Block:  afterwards, all threads together take each row that was too long for a group.
// Writes: each element has one owner, so there are no atomics and results repeat bit for bit.
#include "primitives/cuda/pack.cuh"
#include "segment/softmax/kernels.h"

namespace pointattn::segment::softmax {
namespace {

constexpr int kHeld = 4;
constexpr int kMeanPerLane = 8;
constexpr int kMaxPerLane = 128;

struct Group {
  int size;

  __device__ int lane() const { return threadIdx.x & (size - 1); }

  template <typename A, typename F>
  __device__ A reduce(A value, F combine) const {
    return reduce_lanes(value, 1, size, combine);
  }
};

struct Block {
  static constexpr int size = kThreads;

  __device__ int lane() const { return threadIdx.x; }

  template <typename A, typename F>
  __device__ A reduce(A value, F combine) const {
    constexpr int kWarps = kThreads / kWarp;
    __shared__ A warps[kWarps];
    value = reduce_lanes(value, 1, kWarp, combine);
    __syncthreads();
    if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    return reduce_lanes(warps[threadIdx.x % kWarps], 1, kWarps, combine);
  }
};

// The offsets of one thread's elements: first, first + step, ... below end.
struct Elements {
  int64_t first, step, end;

  __device__ int64_t held(int u) const { return first + u * step; }

  template <typename F>
  __device__ __forceinline__ void for_rest(F f) const {
#pragma unroll 1
    for (int64_t i = held(kHeld); i < end; i += kHeld * step) f(Elements{i, step, end});
  }

  template <typename T>
  __device__ __forceinline__ Pack<Acc<T>, kHeld> load(const T* data, Acc<T> absent) const {
    Pack<Acc<T>, kHeld> values;
#pragma unroll
    for (int u = 0; u < kHeld; ++u) values[u] = held(u) < end ? Acc<T>(data[held(u)]) : absent;
    return values;
  }

  template <typename T>
  __device__ __forceinline__ void store(T* data, const Pack<Acc<T>, kHeld>& values) const {
#pragma unroll
    for (int u = 0; u < kHeld; ++u) {
      if (held(u) < end) data[held(u)] = values[u];
    }
  }
};

template <typename T>
struct Forward {
  const T* logits;
  T* out;

  template <typename Lanes>
  __device__ __forceinline__ void operator()(Lanes lanes, Elements elements) const {
    using A = Acc<T>;
    using Values = Pack<A, kHeld>;
    const A hidden = -INFINITY;
    A highest = hidden;
    const auto raise = [&](const Values& values) {
#pragma unroll
      for (int u = 0; u < kHeld; ++u) highest = fmax(highest, values[u]);
    };
    Values held = elements.load(logits, hidden);
    raise(held);
    elements.for_rest([&](Elements rest) { raise(rest.load(logits, hidden)); });
    highest = lanes.reduce(highest, Max{});

    const A shift = highest == hidden ? 0 : highest;
    const auto powers = [&](Values values) {
#pragma unroll
      for (int u = 0; u < kHeld; ++u) values[u] = exp(values[u] - shift);
      return values;
    };
    held = powers(held);
    A sum = sum_lanes(held);
    elements.for_rest([&](Elements rest) { sum += sum_lanes(powers(rest.load(logits, hidden))); });
    sum = lanes.reduce(sum, Plus{});

    const A scale = sum == 0 ? 0 : 1 / sum;
    elements.store(out, held * scale);
    elements.for_rest(
        [&](Elements rest) { rest.store(out, powers(rest.load(logits, hidden)) * scale); });
  }
};

template <typename T>
struct Backward {
  const T *grad, *out;
  T* grad_logits;

  template <typename Lanes>
  __device__ __forceinline__ void operator()(Lanes lanes, Elements elements) const {
    using Values = Pack<Acc<T>, kHeld>;
    const Values grads = elements.load(grad, 0), weights = elements.load(out, 0);
    Acc<T> mean = sum_lanes(grads * weights);
    elements.for_rest(
        [&](Elements rest) { mean += sum_lanes(rest.load(grad, 0) * rest.load(out, 0)); });
    mean = lanes.reduce(mean, Plus{});

    const auto result = [&](Values values, const Values& factors) {
#pragma unroll
      for (int u = 0; u < kHeld; ++u) values[u] -= mean;
      return values * factors;
    };
    elements.store(grad_logits, result(grads, weights));
    elements.for_rest([&](Elements rest) {
      rest.store(grad_logits, result(rest.load(grad, 0), rest.load(out, 0)));
    });
  }
};

struct Segment {
  int64_t first = 0, degree = 0;  // the offset of its first element, and how many it has

  template <typename Lanes>
  __device__ Elements share(Lanes lanes, int64_t heads) const {
    return {first + lanes.lane() * heads, lanes.size * heads, first + degree * heads};
  }
};

__device__ Segment find_segment(const IndexView& ptr, int heads, int64_t item) {
  const int64_t row = item >> 32 ? item / heads : static_cast<uint32_t>(item) / heads;
  if (row >= ptr.size - 1) return {};
  const int64_t begin = ptr[row], end = ptr[row + 1], total = ptr.limit - 1;
  const bool valid = 0 <= begin && begin <= end && end <= total && (row > 0 || begin == 0) &&
                     (row < ptr.size - 2 || end == total);
  assert_valid_index(valid);
  return {begin * heads + (item - row * heads), valid ? end - begin : 0};
}

template <typename Pass>
__global__ void __launch_bounds__(kThreads)
    softmax_kernel(Pass pass, IndexView ptr, int heads, int group_bits) {
  const Group group{1 << group_bits};
  const int64_t longest = kMaxPerLane * group.size;
  const Segment own = find_segment(ptr, heads, global_thread() >> group_bits);
  pass(group, (own.degree > longest ? Segment{} : own).share(group, heads));
  if (!__syncthreads_or(own.degree > longest)) return;

  __shared__ int64_t firsts[kThreads], degrees[kThreads];
  firsts[threadIdx.x] = own.first;
  degrees[threadIdx.x] = own.degree;
  __syncthreads();
  for (int i = 0; i < kThreads; i += group.size) {
    if (degrees[i] > longest) pass(Block{}, Segment{firsts[i], degrees[i]}.share(Block{}, heads));
  }
}

template <typename Pass>
void launch_rows(const Tensor& out, const IndexView& ptr, Pass pass) {
  const int64_t num_rows = ptr.size - 1, heads = out.size(1);
  const unsigned group =
      lanes_for(ceil_div(out.size(0), kMeanPerLane * std::max<int64_t>(num_rows, 1)));
  const Launcher launch(out);
  launch(softmax_kernel<Pass>, ceil_div(num_rows * heads * group, kThreads), kThreads, 0, pass, ptr,
         static_cast<int>(heads), std::countr_zero(group));
}

}  // namespace

template <>
void Kernels<Target::cuda>::forward(const Tensor& logits, const IndexView& ptr, const Tensor& out) {
  dispatch_floating(out, [&]<typename T>() {
    launch_rows(out, ptr, Forward<T>{input_data<T>(logits), output_data<T>(out)});
  });
}

template <>
void Kernels<Target::cuda>::backward(const Tensor& grad, const Tensor& out, const IndexView& ptr,
                                     const Tensor& grad_logits) {
  dispatch_floating(out, [&]<typename T>() {
    launch_rows(out, ptr,
                Backward<T>{input_data<T>(grad), input_data<T>(out), output_data<T>(grad_logits)});
  });
}

}  // namespace pointattn::segment::softmax
