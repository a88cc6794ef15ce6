#include "neighbor_attention/cuda/table_sums.cuh"

namespace pointattn {
namespace {

template <typename T>
struct TableGrads {
  Scalars<T> tables[kTables];
  int heads, channels;
};

// Thread: one element of the sums.
template <typename T>
__global__ void store_table_grads_kernel(SumWindow window, const Acc<T>* sums, int64_t size,
                                         TableGrads<T> grads) {
  const int64_t i = global_thread();
  if (i >= size) return;
  Acc<T> sum = 0;
#pragma unroll 8
  for (int copy = 0; copy < window.copies; ++copy) sum += sums[copy * size + i];
  const int width = window.vectors * grads.channels + 1, column = i % width;
  const int64_t line = int64_t{window.first} * grads.heads + i / width;  // its row and head
  if (column == width - 1 && grads.tables[kTableBias]) grads.tables[kTableBias].set(line, sum);
#pragma unroll
  for (int t = 0; t < kVectorTables; ++t) {
    if (window.position[t] != column / grads.channels) continue;
    grads.tables[t].set(line * grads.channels + column % grads.channels, sum);
  }
}

}  // namespace

void store_table_grads(const Launcher& launch, const Attention& attention, const SumWindow& window,
                       const Tensor& sums, const Operands& grads) {
  dispatch_floating(*attention.q, [&]<typename T>() {
    TableGrads<T> targets = {{}, attention.heads(), attention.channels()};
    for (int t = 0; t < kTables; ++t) targets.tables[t] = Scalars<T>(grads.tables[t]);
    launch(store_table_grads_kernel<T>, ceil_div(row_size(sums), kThreads), kThreads, 0, window,
           input_data<Acc<T>>(sums), row_size(sums), targets);
  });
}

}  // namespace pointattn
