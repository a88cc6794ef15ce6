// window_attention on CUDA: checks the windows, prepares what the passes read, and runs them.
// The kernels here have a thread for each position, or for each word that they write.
#include "window_attention/cuda/tensor.cuh"

namespace pointattn {
namespace {

// `lowest` is cleared; its last column counts how often each point is listed.
__global__ void locate_kernel(IndexView ptr, IndexView order, IndexView coords, int axes,
                              Member* members, Offsets* offsets, Offsets* lowest) {
  const int64_t i = global_thread();
  bool valid = i >= ptr.size || is_boundary(ptr, i);
  int64_t begin = 0, end = 0, point = 0, anchor = 0;
  if (i < order.size) {
    const int64_t next = first_at_least(ptr, 1, ptr.size - 1, i + 1);
    begin = ptr[next - 1], end = ptr[next], point = order[i];
    valid = valid && begin >= 0 && begin <= i && order.allows(point) &&
            order.allows(anchor = order[begin]) && atomicAdd(&lowest[point][3], 1) == 0;
  }
  assert_valid_index(valid);
  const bool is_member = valid && i < order.size;
  if (is_member)
    members[i] = {static_cast<int>(point), static_cast<int>(begin), static_cast<int>(end)};
  if (axes == 0) return;

  const int lane = threadIdx.x % kWarp;
  Offsets own = {};
#pragma unroll
  for (int a = 0; a < kTensorAxes; ++a) {
    if (is_member && a < axes) {
      own[a] =
          row_of_pair(coords[point * axes + a], coords[anchor * axes + a], 2 * kFar + 1) - kFar;
    }
    int least = own[a];
    for (int ahead = 1; ahead < kWarp; ahead *= 2) {
      const int other = __shfl_down_sync(kAllLanes, least, ahead);
      if (i + ahead < end) least = min(least, other);
    }
    if (is_member && least < 0 && (lane == 0 || i == begin)) atomicMin(&lowest[begin][a], least);
  }
  if (is_member) offsets[i] = own;
}

// Rounds the vector tables to T, and cuts them into blocks. What they lack becomes zeros.
template <typename T>
__global__ void cut_tables_kernel(Sweep<T> s, int channels, uint32_t* blocks, float* bias_rows) {
  const int64_t i = global_thread();
  const int word = i % 4, lane = i / 4 % kWarp, depth = channels / kBlock;
  const int channel = i / (4 * kWarp) % depth * kBlock + word / 2 * 8 + lane % 4 * 2;
  const int64_t lines = i / (4 * kWarp * depth) * kBlock + word % 2 * 8 + lane / 4;
  const int line = lines % kMostTableRows, axis = lines / kMostTableRows % kTensorAxes;
  const int table = lines / (kMostTableRows * kTensorAxes) % kVectorTables;
  const int head = lines / (kMostTableRows * kTensorAxes * kVectorTables);
  const bool exists = axis < s.axes && line < s.rows;
  const int64_t row = s.row_of(axis * s.rows + row_at_line(table, line, s.rows), head);
  const Scalars<T> source = s.tables[table];
  const int64_t element = row * s.channels + channel;
  blocks[i] = exists && source && channel < s.channels
                  ? rounded<T>(source[element], source[element + 1])
                  : 0;
  if (table != kTableQ || channel > 0) return;
  const float bias = exists && s.tables[kTableBias] ? s.tables[kTableBias][row] : 0;
  bias_rows[(int64_t{head} * kTensorAxes + axis) * kMostTableRows + line] = bias;
}

// A thread for each position and head.
template <typename T>
__global__ void summarise_kernel(Sweep<T> s, Rows<T> out, Rows<T> rest, const Acc<T>* stats,
                                 Summary<Acc<T>>* summaries) {
  constexpr int V = kSumWidth<T>;
  const int64_t position = global_thread() / s.heads, head = global_thread() % s.heads;
  if (position >= s.points) return;
  const int point = s.members[position].point;
  Acc<T> mean_grad = 0;
#pragma unroll 4
  for (int c = 0; c < s.channels; c += V) {
    const int64_t column = head * s.channels + c;
    Channels<T> result = widen(load<V>(out[point] + column));
    if constexpr (kHasRest<T>) result = result + widen(load<V>(rest[point] + column));
    mean_grad = add_dot(mean_grad, widen(load<V>(s.grad[point] + column)), result);
  }
  stats += 2 * s.row_of(point, head);
  summaries[head * s.points + position] = {stats[0], normaliser(stats[1]), mean_grad};
}

// A Sweep with its memory, but without outputs.
template <typename T>
class Call {
 public:
  const Launcher launch;
  Sweep<T> sweep = {};

  explicit Call(const WindowAttention& x) : launch(*x.q), like_(*x.q) {
    sweep = {x.points(),       x.heads(),        x.channels(),
             x.axes,           x.rows,           static_cast<Acc<T>>(x.scale),
             rows_of<T>(*x.q), rows_of<T>(*x.k), rows_of<T>(*x.v)};
    for (int t = 0; t < kTables; ++t) sweep.tables[t] = Scalars<T>(x.tables[t]);
    if (x.coords) sweep.coords = x.coords->view;

    const bool suits = suits_tensor_cores(sweep);
    const int64_t points = x.points(), axes = suits ? x.axes : 0;
    Member* const members = allocate<Member>(points);
    Offsets* const offsets = allocate<Offsets>(axes ? points : 0);
    Offsets* const lowest = allocate<Offsets>(points + 1);
    launch.zero(held_.back());
    launch(locate_kernel, ceil_div(std::max(points, x.ptr.view.size), kThreads), kThreads, 0,
           x.ptr.view, x.order.view, sweep.coords, axes, members, offsets, lowest);
    sweep.members = members;
    sweep.offsets = offsets;
    sweep.lowest = lowest;
    if (suits) sweep.declined = lowest[points].values;
    if constexpr (sizeof(T) == 2) {
      if (suits && sweep.has_vector_tables()) cut_tables();
    }
  }

  template <typename V>
  V* allocate(int64_t size) {
    held_.push_back(empty(like_, {size * static_cast<int64_t>(sizeof(V))}, ScalarType::Byte));
    return output_data<V>(held_.back());
  }

 private:
  void cut_tables() {
    const int channels = tensor_channels(sweep.channels);
    const int64_t words = block_index(sweep.heads, 0, 0, 0, 0, channels) * 4 * kWarp;
    uint32_t* const blocks = allocate<uint32_t>(words);
    float* const bias_rows = allocate<float>(int64_t{sweep.heads} * kTensorAxes * kMostTableRows);
    launch(cut_tables_kernel<T>, words / kThreads, kThreads, 0, sweep, channels, blocks, bias_rows);
    sweep.table_blocks = reinterpret_cast<const uint4*>(blocks);
    sweep.bias_rows = bias_rows;
  }

  Tensor like_;
  std::vector<Tensor> held_;
};

}  // namespace

template <>
void WindowKernels<Target::cuda>::forward(const WindowAttention& x, const Attended& result) {
  dispatch_floating(*x.q, [&]<typename T>() {
    Call<T> call(x);
    call.sweep.first = output_data<T>(result.out);
    call.sweep.second = output_data<T>(result.rest);
    call.sweep.stats = output_data<Stats<Acc<T>>>(result.stats);
    run_pass<Pass::forward>(call.launch, *x.q, call.sweep, {});
  });
}

template <>
void WindowKernels<Target::cuda>::backward(const WindowAttention& x, const Attended& result,
                                           const Tensor& grad, const Operands& grads) {
  dispatch_floating(*x.q, [&]<typename T>() {
    Call<T> call(x);
    Sweep<T>& sweep = call.sweep;
    const int64_t rows = int64_t{x.points()} * x.heads();
    auto* const summaries = call.template allocate<Summary<Acc<T>>>(rows);
    sweep.grad = rows_of<T>(grad);
    sweep.summaries = summaries;
    call.launch(summarise_kernel<T>, ceil_div(rows, kThreads), kThreads, 0, sweep,
                rows_of<T>(result.out), kHasRest<T> ? rows_of<T>(result.rest) : Rows<T>{},
                input_data<Acc<T>>(result.stats), summaries);
    sweep.first = output_data<T>(*grads.q);
    run_pass<Pass::queries>(call.launch, *x.q, sweep, grads);
    sweep.first = output_data<T>(*grads.k);
    sweep.second = output_data<T>(*grads.v);
    run_pass<Pass::keys>(call.launch, *x.q, sweep, grads);
  });
}

}  // namespace pointattn
