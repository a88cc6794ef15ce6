#include <torch/csrc/stable/ops.h>

#include "attention/graph/cuda/edge_sums.cuh"
#include "attention/graph/cuda/table_sums.cuh"
#include "segment/edge/kernels.h"
#include "segment/ptr/kernels.h"

namespace pointattn::attention::graph {
namespace {

// A tile of a table's row covers the banks once.
constexpr int kTileLanes = kBankBytes / sizeof(Channels<float>), kTileThreads = 768;

// The tables as this sweep sees them: it needs their rows alone.
template <typename T, bool complete = false>
struct TileRows : PackedRows<T, complete> {
  static constexpr int kLanes = kTileLanes;
  static constexpr bool kBiases = false, kAnyWidth = true;
  using PackedRows<T, complete>::PackedRows;
};

template <typename T, bool complete = false>
using TileSums = TableSums<T, TileRows<T, complete>, kTileThreads>;

template <typename T>
GraphView<T> tiled_view(const GraphParams& params) {
  GraphView<T> view(params);
  view.lanes = kTileLanes;
  view.tiles = static_cast<int>(ceil_div(view.channels, kTileLanes * kSumWidth<T>));
  return view;
}

// The layout is that of sweep.cuh, and the sums are those of table_sums.cuh. A tile needs nothing
// from the others, as the factors are known. q and dout are held in cell order.
template <typename T, bool complete>
__global__ void __launch_bounds__(kTileThreads, 1)
    tile_sums_kernel(const __grid_constant__ GraphView<T> view, const __grid_constant__ Sweep sweep,
                     const __grid_constant__ TableTotals<float> totals,
                     const __grid_constant__ SumLayout layout, const float* weights,
                     const float* logit_grads) {
  const Place place(view, sweep, std::type_identity<TileRows<T>>{});
  TileRows<T, complete> tables(view);
  TileSums<T, complete> sums(view, place, totals, layout, dynamic_shared());
  const Column<T, kSumWidth<T>> keys(view.keys.k, place.offset);
  int valid = true;  // The first sweep has asserted it.
  sums.sweep(sweep, [&](const Task& task, bool) {
    const Channels<T> q =
        sums.in_cell_order(widen(place.read(view.queries.q, task.row)) * view.scale);
    const Channels<T> dout = sums.in_cell_order(widen(place.read(view.queries.dout, task.row)));
    prefetch_edges(view, task);
    for (int first = 0; first < task.longest; first += task.team) {
      const int64_t edge = task.begin + first + task.slot, line = edge * view.heads + place.head;
      const bool used = first + task.slot < task.count;
      const float own_weight = used ? __ldg(weights + line) : 0;
      const float own_grad = used ? __ldg(logit_grads + line) : 0;
      const int own_key = load_edge(view, place, tables, view.index, edge, edge, used, valid).point;
      const auto take = [&](int step, int key, Channels<T> k, Channels<T>) {
        const auto rows = tables.of_step(place, step);
        const float weight = place.of_step(own_weight, step), grad = place.of_step(own_grad, step);
        if (key < 0 || !place.active) return;
        if (sums.try_add(tables, rows, {grad, grad, weight}, {q, sums.in_cell_order(k), dout}))
          return;
        sums.add_slowly(
            tables, rows, step,
            {sums.in_cell_order(q) * grad, k * grad, sums.in_cell_order(dout) * weight});
      };
      for_steps<4, false>(place, task, first, own_key, keys, keys, take);
      sums.count(tables, own_key >= 0);
      if (sums.wants(kTableBias)) sums.add_bias(edge, own_key >= 0, own_grad);
    }
  });
}

template <typename T>
void sum_in_tiles(const Launcher& launch, const GraphParams& params, const Segments& segments,
                  const Tensor& weights, const Tensor& logit_grads) {
  using Sums = TileSums<T>;
  const GraphView<T> view = tiled_view<T>(params);
  const SumLayout layout = Sums::plan(view, params.dterms, 0);
  const int bytes = Sums::shared_bytes(layout, kVectorTables);
  const bool complete = StagedTables<T, T>::is_complete(view, params.dterms.given_tables());
  const auto kernel = complete ? tile_sums_kernel<T, true> : tile_sums_kernel<T, false>;
  Arena arena(weights);
  const auto totals = new_table_totals<float>(launch, arena, params, deterministic_algorithms());
  const Sweep sweep(launch, view, segments, kernel, kTileThreads, bytes);
  const auto run = [&](const Sweep& tasks, const SumLayout& sums) {
    launch(kernel, sweep.blocks(), kTileThreads, bytes, view, tasks, totals, sums,
           input_data<float>(weights), input_data<float>(logit_grads));
  };
  Sums::probe_and_run(launch, segments, sweep, totals, layout, run);
  store_table_grads<T>(launch, totals, params.dterms);
}

}  // namespace

bool EdgeSums::has_tiles(const Launcher& launch, const GraphParams& params) {
  using Sums = TileSums<float>;
  if (acc_type(*params.queries.q) != ScalarType::Float) return false;
  const GraphView<float> view = tiled_view<float>(params);
  return view.tiles > 1 && TileRows<float>::fits(view) &&
         Sums::shared_bytes(Sums::plan(view, params.dterms, 0), kVectorTables) <=
             launch.most_shared_bytes();
}

EdgeSums::EdgeSums(const Launcher& launch, const GraphParams& params) {
  const Tensor& q = *params.queries.q;
  // Tiles need only the gradients of the logits and the weights.
  const unsigned needed =
      has_tiles(launch, params) ? 1 << kTableK | 1 << kTableV : params.dterms.given_tables();
  for (int t = 0; t < kTables; ++t) {
    if (needed >> t & 1) factors[t] = empty(q, {params.index.view.size, q.size(1)}, acc_type(q));
  }
}

void EdgeSums::store(const Launcher& launch, const GraphParams& params,
                     const Segments& segments) const {
  const Tensor& q = *params.queries.q;
  if (has_tiles(launch, params)) {
    return dispatch_floating(q, [&]<typename T>() {
      if constexpr (sizeof(T) < 8) {
        sum_in_tiles<T>(launch, params, segments, *factors[kTableV], *factors[kTableK]);
      }
    });
  }
  const Index rows(empty(params.ptr.tensor, {params.index.view.size}), -1, q.size(0));
  segment::ptr::Kernels<Target::cuda>::batch_from_ptr(params.ptr.view, rows.tensor);
  const Tensor vectors[] = {
      q, *params.keys.k, *params.queries.dout,
      torch::stable::fill_(empty(q, {q.size(0), q.size(1), 1}, acc_type(q)), 1)};
  for (int t = 0; t < kTables; ++t) {
    if (!factors[t]) continue;
    Tensor target = *params.dterms.tables[t];
    const Tensor sums = segment::edge::sum_by_table_row<Target::cuda>(
        *factors[t], cast(vectors[t], acc_type(q)), t == kTableK ? params.index : rows, *params.rel,
        params.rows);
    torch::stable::copy_(target, torch::stable::view(sums, target.sizes()));
  }
}

}  // namespace pointattn::attention::graph
