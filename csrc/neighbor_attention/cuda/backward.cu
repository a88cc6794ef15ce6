// neighbor_attention backward: one sweep over the queries, in the layout of sweep.cuh, which
// computes each weight again from the row's statistics.
// Writes: the gradients of q and bias have one owner. Those of k and v take atomics (hubs.cuh), or
//         in deterministic mode a sweep of their own. Those of the tables are in table_sums.cuh.
#include "neighbor_attention/cuda/backward.cuh"
#include "neighbor_attention/cuda/hubs.cuh"
#include "neighbor_attention/cuda/table_sums.cuh"

namespace pointattn {
namespace {

template <typename Tables>
constexpr int kBackwardThreads = Tables::kAny ? 512 : 256;

template <typename T>
struct Backward {
  Rows<T> grad, out, rest;
  const Stats<Acc<T>>* stats;
  RowWriter<T> grad_q;
  KeySumsView<Acc<T>> key_sums;
  Scalars<T> grad_bias;
  RowState<Acc<T>>* states;  // for key_backward, or null
  TableTotals<Acc<T>> totals;
};

// `grad` and `out` are the thread's own channels of the row.
template <typename T, typename Tables>
__device__ __forceinline__ RowState<Acc<T>> row_state(const Problem<T>& problem, const Place& place,
                                                      const Backward<T>& pass, int row,
                                                      Stats<Acc<T>> stats, Channels<T> grad,
                                                      Channels<T> out) {
  constexpr int V = kSumWidth<T>;
  Acc<T> mean_grad = place.active ? add_dot(Acc<T>{0}, grad, out) : 0;
  if (Tables::kAnyWidth && problem.tiles > 1) {
    mean_grad = 0;
    for (int column = place.member * V; row >= 0 && column < problem.channels;
         column += kWarp * V) {
      const int offset = place.offset - place.column + column;
      const auto read = [&](Rows<T> rows) { return widen(load<V>(rows[row] + offset)); };
      const Channels<T> exact = kHasRest<T> ? read(pass.out) + read(pass.rest) : read(pass.out);
      mean_grad += add_dot(Acc<T>{0}, read(pass.grad), exact);
    }
  }
  return {stats[0], normaliser(stats[1]), place.sum_group(Pack<Acc<T>, 1>{mean_grad})[0]};
}

template <typename T, typename Tables>
__global__ void __launch_bounds__(kBackwardThreads<Tables>, Tables::kAny ? 1 : 2)
    backward_kernel(const __grid_constant__ Problem<T> problem, const __grid_constant__ Sweep sweep,
                    const __grid_constant__ Backward<T> pass) {
  using A = Acc<T>;
  constexpr int V = kSumWidth<T>;
  const Place place(problem, sweep, std::type_identity<Tables>{});
  Tables tables(problem, place);
  TableSums<T, Tables> sums(problem, place, pass.totals,
                            dynamic_shared() + Tables::shared_bytes(problem, blockDim.x));
  const Column<T, V> keys(problem.k, place.offset), values(problem.v, place.offset);

  const KeyAdder<A, V> key_adder(pass.key_sums, place.offset);
  int valid = true;
  sums.sweep(sweep, [&](const Task& task, bool tables_only) {
    const int row = task.row;
    const int64_t line = add_product(place.head, max(row, 0), problem.heads);
    const Pack<T, V> given[] = {place.read(problem.q, row), place.read(pass.grad, row),
                                place.read(pass.out, row),
                                kHasRest<T> ? place.read(pass.rest, row) : Pack<T, V>{}};
    const Stats<A> stats = load<2>(pass.stats[line].values);
    const auto load_batch = [&](int first) {
      const int64_t edge = task.begin + first + task.slot;
      bool used = first + task.slot < task.count;
      if (!Tables::kStaged && pass.totals.window.first > 0) used = used && sums.concerns(edge);
      return load_edge(problem, place, tables, problem.index, edge, edge, used, valid);
    };
    prefetch_edges(problem, task);
    OwnEdge<A> own = load_batch(0);

    const Channels<T> q = widen(given[0]) * problem.scale, grad = widen(given[1]);
    const Channels<T> cell_q = sums.in_cell_order(q), cell_grad = sums.in_cell_order(grad);
    const RowState<A> state =
        row_state<T, Tables>(problem, place, pass, row, stats, grad,
                             kHasRest<T> ? widen(given[2]) + widen(given[3]) : widen(given[2]));
    const bool leads = task.writes && !tables_only;
    if (pass.states && leads && place.column == 0) pass.states[line] = state;

    Channels<T> grad_q = {};
    for (int first = 0; first < task.longest;) {
      const int count = task.count - first;
      const uint32_t hubs = key_adder.find_hubs(own.point);
      A own_grad = 0;
      const auto take = [&](int step, int key, Channels<T> k, Channels<T> v) {
        const auto rows = tables.of_step(place, step);
        const auto terms =
            edge_terms(problem, place, tables, rows, row, key, {q, grad, k, v}, pass.grad);
        const auto products =
            place.sum_group(Pack<A, 2>{own.with_bias(place, step, terms.logit), terms.weight_grad});
        const EdgeGrad<A> edge(state, products[0], products[1]);
        if (key < 0) return;
        if (place.member == step) own_grad = edge.logit_grad;
        if (!place.active) return;
        grad_q = grad_q + terms.key * edge.logit_grad;
        if (!tables_only) {
          key_adder.add(key, hubs, threadIdx.x % kWarp - place.member + step,
                        terms.query * edge.logit_grad, grad * edge.weight);
        }
        sums.add(tables, rows, {edge.logit_grad, edge.logit_grad, edge.weight},
                 {cell_q, k, cell_grad});
      };
      for_steps<Tables::kComplete ? 4 : 2>(place, task, first, own.point, keys, values, take);

      const int64_t edge = task.begin + first + task.slot;
      if (pass.grad_bias && task.slot < count && place.tile == 0 && !tables_only) {
        pass.grad_bias.set(edge * problem.heads + place.head, own_grad);
      }
      if (sums.wants(kTableBias)) sums.add_bias(edge, own.point >= 0, own_grad);
      first += task.team;
      if (first < task.longest) own = load_batch(first);
    }
    grad_q = add_across_lanes(grad_q, place.lanes, task.team);
    if (leads) pass.grad_q.write(task.target, place.offset, grad_q * problem.scale);
  });
  assert_valid_index(valid);
}

// The shared memory for the table sums, if they are to lie beside staged tables.
int64_t staged_sums_bytes(const Attention& attention, const Operands& grads) {
  const int64_t rows = grads.has_tables() ? attention.table_rows() : 0;
  const int64_t line = std::max<int64_t>(kBankBytes, lanes_for(attention.channels() / 4) * 16);
  return TableSums<float, NoTables<float>>::kFixedBytes + rows * (kVectorTables * line + 4);
}

// The first window of the table sums, in at most `bytes` of shared memory.
template <typename Tables, typename T>
SumWindow first_window(const Problem<T>& problem, const Operands& grads, int bytes) {
  constexpr int V = kSumWidth<T>, kBankSlots = kBankBytes / (V * sizeof(Acc<T>));
  SumWindow window;
  for (int t = 0; t < kTables; ++t) {
    window.position[t] = !grads.tables[t] ? -1 : t == kTableBias ? 0 : window.vectors++;
  }
  if (!grads.has_tables()) return window;
  const auto rows_in = [&](int room) {
    return room / (window.cells_per_row(V) * static_cast<int>(sizeof(Acc<T>)));
  };
  // Repeated slots prevent bank conflicts, but tables that are not staged need room in L1.
  window.slots = std::max(problem.lanes, kBankSlots);
  if (!Tables::kStaged && rows_in(bytes / 2) < problem.table_rows) window.slots = problem.lanes;
  window.rows = std::min(problem.table_rows, rows_in(bytes));
  return window;
}

}  // namespace

template <>
void NeighborKernels<Target::cuda>::backward(const Attention& attention, const Attended& result,
                                             const Tensor& grad, const Operands& grads) {
  const Launcher launch(grad);
  const Segments segments(launch, grad, attention.ptr.view);
  const RowResult grad_q(segments, grads.q);
  const bool ordered = deterministic_algorithms();
  const KeySums key_sums(launch, attention.index.view, ordered ? std::nullopt : grads.k,
                         ordered ? std::nullopt : grads.v);
  std::optional<Tensor> states;
  if (ordered && (grads.k || grads.v)) {
    states = empty(grad, {grad.size(0), grad.size(1), 4}, acc_type(grad));
  }

  const bool fine = std::ranges::any_of(
      grads.tables, [](const auto& table) { return table && table->element_size() > 2; });
  const SumPrecision precision = fine ? kFineSums : kCoarseSums;
  const bool all_wanted = grads.tables[kTableQ] && grads.tables[kTableK] && grads.tables[kTableV];
  const int shared = launch.attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  const int64_t for_tables = shared - staged_sums_bytes(attention, grads);
  dispatch_tables(
      attention, for_tables, all_wanted,
      [&]<typename Tables, typename T>(const Problem<T>& problem) {
        using A = Acc<T>;
        constexpr int threads = kBackwardThreads<Tables>;
        const int fixed =
            Tables::shared_bytes(problem, threads) + TableSums<T, Tables>::kFixedBytes;
        SumWindow window = first_window<Tables>(problem, grads, shared - fixed);
        SumWindow layout = window;
        if (Tables::kStaged) layout.vectors = kVectorTables;
        const int bytes = fixed + window.rows * layout.cells_per_row(kSumWidth<T>) * sizeof(A);
        const auto kernel = backward_kernel<T, Tables>;
        const Sweep sweep(launch, problem, segments, kernel, threads, bytes);
        if (ordered) window.copies = sweep.shares;
        const float block_edges =
            std::min<float>(precision.epoch_edges, attention.index.view.size / sweep.shares);
        do {
          const Tensor sums = empty(
              grad,
              {window.copies, window.rows, problem.heads, window.vectors * problem.channels + 1},
              acc_type(grad));
          launch.zero(sums);
          launch(kernel, sweep.blocks(), threads, bytes, problem, sweep,
                 Backward<T>{rows_of<T>(grad),
                             rows_of<T>(result.out),
                             rows_of<T>(result.rest),
                             input_data<Stats<A>>(result.stats),
                             RowWriter<T>(grad_q),
                             key_sums.view<A>(),
                             Scalars<T>(grads.bias),
                             states ? output_data<RowState<A>>(*states) : nullptr,
                             {window, output_data<A>(sums), precision, block_edges}});
          store_table_grads(launch, attention, window, sums, grads);
          window.first += window.rows;
          window.rows = std::min(window.rows, problem.table_rows - window.first);
        } while (window.rows > 0);
      });
  merge_pieces(launch, segments, grad_q);
  key_sums.finish(launch);
  if (states) key_backward(launch, attention, grad, *states, grads);
}

}  // namespace pointattn
