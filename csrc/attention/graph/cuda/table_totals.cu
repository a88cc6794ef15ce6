#include "attention/cuda/view.cuh"
#include "attention/graph/cuda/table_totals.cuh"

namespace pointattn::attention::graph {
namespace {

// A row that the probe has met only a few times may have many more terms than that suggests.
constexpr int kUnseenTerms = 4;

// Warp: one row and head. Thread: one table and copy of the notes.
template <typename A>
__global__ void choose_scales_kernel(TableTotals<A> totals, A mean_units) {
  using Layout = TableTotals<A>;
  static_assert(Layout::kCopies * kTables == kWarp);
  const int64_t line = global_thread() / kWarp;
  if (line >= int64_t{totals.rows} * totals.heads) return;
  const int table = threadIdx.x % kTables, copy = threadIdx.x % kWarp / kTables;
  const int64_t notes = totals.notes(line % totals.rows, line / totals.rows, copy);
  const bool is_bias = table == kTableBias;
  const Pack<A, 2> own{totals.sums[notes + (is_bias ? Layout::kBiasNotes : table)],
                       totals.sums[notes + (is_bias ? Layout::kBiasNotes + 1 : Layout::kCount)]};
  const auto [size, count] = add_across_lanes(own, kTables, kWarp).values;
  const auto scale = static_cast<float>(mean_units * (count + kUnseenTerms) / size);
  // Zeros still fit at float's finest scale. In double that would round small terms away.
  constexpr float kFinest = sizeof(A) == sizeof(float) ? 0x1p126f : INFINITY;
  const bool is_usable = scale >= std::numeric_limits<float>::min();
  if (copy == 0) totals.scales[line][table] = is_usable ? fmin(scale, kFinest) : kFinest;
}

// Thread: one element of the sums.
template <typename T>
__global__ void store_table_grads_kernel(TableTotals<Acc<T>> totals, TableGrads<T> grads) {
  const int64_t i = global_thread(), line = i / totals.width();
  if (line >= int64_t{totals.rows} * totals.heads) return;
  const int position = i % totals.width() / totals.channels;
  const int channel = i % totals.width() % totals.channels;
  if (position == totals.vectors && channel == 0 && grads.tables[kTableBias]) {
    grads.tables[kTableBias].set(line, totals.sums[i]);
  }
#pragma unroll
  for (int t = 0; t < kVectorTables; ++t) {
    if (totals.position[t] != position) continue;
    grads.tables[t].set(line * totals.channels + channel, totals.sums[i]);
  }
}

}  // namespace

template <typename A>
void choose_scales(const Launcher& launch, const TableTotals<A>& totals, A mean_units) {
  const int64_t threads = int64_t{totals.rows} * totals.heads * kWarp;
  launch(choose_scales_kernel<A>, ceil_div(threads, kThreads), kThreads, 0, totals, mean_units);
}

template <typename T>
void store_table_grads(const Launcher& launch, const TableTotals<Acc<T>>& totals,
                       const TermTensors& dterms) {
  const int64_t size = int64_t{totals.rows} * totals.heads * totals.width();
  launch(store_table_grads_kernel<T>, ceil_div(size, kThreads), kThreads, 0, totals,
         TableGrads<T>(dterms));
}

template void choose_scales(const Launcher&, const TableTotals<float>&, float);
template void choose_scales(const Launcher&, const TableTotals<double>&, double);
template void store_table_grads<Half>(const Launcher&, const TableTotals<float>&,
                                      const TermTensors&);
template void store_table_grads<BFloat16>(const Launcher&, const TableTotals<float>&,
                                          const TermTensors&);
template void store_table_grads<float>(const Launcher&, const TableTotals<float>&,
                                       const TermTensors&);
template void store_table_grads<double>(const Launcher&, const TableTotals<double>&,
                                        const TermTensors&);

}  // namespace pointattn::attention::graph
