// neighbor_attention backward: one sweep over the queries, in the layout of sweep.cuh, which
// computes each weight again from the row's statistics.
// Writes: the gradients of q and bias have one owner. Those of k and v take atomics (hubs.cuh and
//         key_lists.cuh), or in deterministic mode a sweep of their own (key_backward.cu). Those of
//         the tables are in table_sums.cuh.
#include "neighbor_attention/cuda/backward.cuh"
#include "neighbor_attention/cuda/clusters.cuh"
#include "neighbor_attention/cuda/key_lists.cuh"
#include "neighbor_attention/cuda/table_sums.cuh"

namespace pointattn {
namespace {

template <typename Tables>
constexpr int kBackwardThreads = Tables::kAny ? 512 : 128;

template <typename Tables>
constexpr int kBackwardBlocks = Tables::kAny ? 1 : 5;

template <typename T>
struct Backward {
  Rows<T> grad, out, rest;
  const Stats<Acc<T>>* stats;
  RowWriter<T> grad_q;
  KeySumsView<Acc<T>> key_sums;
  Scalars<T> grad_bias;
  RowState<Acc<T>>* states;  // for key_backward, or null
  TableTotals<Acc<T>> totals;
  SumWindow window;
  bool is_listed;  // whether KeyLists take the shared memory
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
__global__ void __launch_bounds__(kBackwardThreads<Tables>, kBackwardBlocks<Tables>)
    backward_kernel(const __grid_constant__ Problem<T> problem, const __grid_constant__ Sweep sweep,
                    const __grid_constant__ Backward<T> pass) {
  using A = Acc<T>;
  constexpr int V = kSumWidth<T>;
  const Place place(problem, sweep, std::type_identity<Tables>{});
  Tables tables(problem, place);
  TableSums<T, Tables, kBackwardThreads<Tables>> sums(
      problem, place, pass.totals, pass.window,
      dynamic_shared() + Tables::shared_bytes(problem, blockDim.x));
  const Column<T, V> keys(problem.k, place.offset), values(problem.v, place.offset);

  const KeyAdder<A, V> key_adder(pass.key_sums, place.offset);
  KeyLists<T> lists(place, key_adder, dynamic_shared());
  const bool listed = !Tables::kAny && pass.is_listed;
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
      if (!Tables::kStaged && pass.window.first > 0) used = used && sums.concerns(edge);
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

    if (listed && !tables_only) lists.begin_task(task, q, grad);
    Channels<T> grad_q = {};
    for (int first = 0; first < task.longest;) {
      const int count = task.count - first;
      A own_weight = 0, own_grad = 0;
      unsigned unsummed = 0;  // a bit for each step whose table terms were too large
      const auto take = [&](int step, int key, Channels<T> k, Channels<T> v) {
        const auto rows = tables.of_step(place, step);
        const auto terms =
            edge_terms(problem, place, tables, rows, row, key, {q, grad, k, v}, pass.grad);
        const auto products =
            place.sum_group(Pack<A, 2>{own.with_bias(place, step, terms.logit), terms.weight_grad});
        const EdgeGrad<A> edge(state, products[0], products[1]);
        if (key < 0) return;
        if (place.member == step) own_weight = edge.weight, own_grad = edge.logit_grad;
        if (!place.active) return;
        grad_q = grad_q + terms.key * edge.logit_grad;
        if (!listed && !tables_only) {
          key_adder.add(key, terms.query * edge.logit_grad, grad * edge.weight);
        }
        if (!sums.try_add(tables, rows, {edge.logit_grad, edge.logit_grad, edge.weight},
                          {cell_q, sums.in_cell_order(k), cell_grad})) {
          unsummed |= 1u << step;
        }
      };
      for_steps<Tables::kComplete || !Tables::kAny ? 4 : 2, !Tables::kAny>(
          place, task, first, own.point, keys, values, take);
      sums.count(tables, own.point >= 0);
#pragma unroll 1
      for (int step = 0; Tables::kAny && __any_sync(kAllLanes, unsummed); ++step, unsummed >>= 1) {
        const auto rows = tables.of_step(place, step);
        const int key = place.of_step(own.point, step);
        const A weight = place.of_step(own_weight, step),
                logit_grad = place.of_step(own_grad, step);
        if (unsummed % 2 == 0) continue;
        sums.add_slowly(tables, rows, step,
                        {q * logit_grad, widen(keys[key]) * logit_grad, grad * weight});
      }

      const int64_t edge = task.begin + first + task.slot;
      if (pass.grad_bias && task.slot < count && place.tile == 0 && !tables_only) {
        pass.grad_bias.set(edge * problem.heads + place.head, own_grad);
      }
      if (listed && !tables_only) lists.add(own.point, own_weight, own_grad);
      if (sums.wants(kTableBias)) sums.add_bias(edge, own.point >= 0, own_grad);
      first += task.team;
      if (first < task.longest) own = load_batch(first);
    }
    grad_q = add_across_lanes(grad_q, place.lanes, task.team);
    if (leads) pass.grad_q.write(task.target, place.offset, grad_q * problem.scale);
  });
  if (listed) lists.flush();
  assert_valid_index(valid);
}

// What one backward call prepares for its kernel.
struct Call {
  const Launcher& launch;
  const Attention& attention;
  const Attended& result;
  const Tensor& grad;
  const Operands& grads;
  const Segments& segments;
  const RowResult& grad_q;
  const KeySums& key_sums;
  const std::optional<Tensor>& states;
  bool ordered;  // whether every sum must have a fixed order
  bool clustered;
};

// Probes the sizes of the tables' terms, and then sweeps once for each window of their sums.
template <typename Tables, typename T>
void launch_backward(const Call& call, const Problem<T>& problem) {
  using A = Acc<T>;
  using Sums = TableSums<T, Tables, kBackwardThreads<Tables>>;
  const Launcher& launch = call.launch;
  constexpr int threads = kBackwardThreads<Tables>;
  Arena arena(call.grad);
  const auto totals = new_table_totals<A>(launch, arena, call.attention, call.grads, call.ordered);
  int bytes = Tables::shared_bytes(problem, threads);
  const SumWindow window =
      Sums::first_window(problem, call.grads, launch.most_shared_bytes() - bytes);
  const bool listed = !Tables::kAny && call.clustered && !call.ordered && window.rows == 0 &&
                      (call.grads.k || call.grads.v);
  bytes += listed ? threads / kWarp * KeyLists<T>::kWarpBytes
                  : Sums::shared_bytes(window, totals.vectors);

  const auto kernel = backward_kernel<T, Tables>;
  const Sweep sweep(launch, problem, call.segments, kernel, threads, bytes,
                    listed ? KeyLists<T>::chained_rows(problem) : 1);
  Backward<T> pass = {
      .grad = rows_of<T>(call.grad),
      .out = rows_of<T>(call.result.out),
      .rest = rows_of<T>(call.result.rest),
      .stats = input_data<Stats<A>>(call.result.stats),
      .grad_q = RowWriter<T>(call.grad_q),
      .key_sums = call.key_sums.view<A>(),
      .grad_bias = Scalars<T>(call.grads.bias),
      .states = call.states ? output_data<RowState<A>>(*call.states) : nullptr,
      .totals = totals,
      .window = window,
      .is_listed = listed,
  };
  if (window.rows > 0) {
    pass.window.is_probe = true;
    launch(kernel, sweep.blocks(), threads, bytes, problem, sweep.sample(call.segments), pass);
    choose_scales(launch, totals, Sums::mean_units(window));
    pass.window.is_probe = false;
  }
  do {
    launch(kernel, sweep.blocks(), threads, bytes, problem, sweep, pass);
    pass.window.first += pass.window.rows;
    pass.window.rows = std::min(window.rows, totals.rows - pass.window.first);
  } while (pass.window.rows > 0);
  store_table_grads<T>(launch, totals, call.grads);
}

// The shared memory that staged tables may take, and still leave room for all their sums.
int64_t room_for_tables(const Call& call) {
  using Sums = TableSums<float, StagedTables<float, float>, kThreads>;
  const SumWindow whole = Sums::first_window(Problem<float>(call.attention), call.grads, INT64_MAX);
  return call.launch.most_shared_bytes() - Sums::shared_bytes(whole, kVectorTables);
}

}  // namespace

template <>
void NeighborKernels<Target::cuda>::backward(const Attention& attention, const Attended& result,
                                             const Tensor& grad, const Operands& grads) {
  const Launcher launch(grad);
  const bool ordered = deterministic_algorithms();
  // Clusters do not help beside tables of narrow heads, and their order would show in table sums.
  const bool helps = !attention.has_tables(kVectorTables) || attention.channels() >= 32;
  std::optional<Tensor> order, states;
  if (helps && is_worth_clustering(attention) && !(ordered && grads.has_tables())) {
    order = cluster_rows(launch, attention);
  }
  if (ordered && (grads.k || grads.v)) {
    states = empty(result.stats, {grad.size(0), grad.size(1), 4});
  }
  const Segments segments(launch, grad, attention.ptr.view, order);
  const RowResult grad_q(segments, grads.q);
  const KeySums key_sums(launch, attention.index.view, ordered ? std::nullopt : grads.k,
                         ordered ? std::nullopt : grads.v);

  const Call call = {launch, attention, result,           grad, grads, segments, grad_q, key_sums,
                     states, ordered,   order.has_value()};
  const auto choose = [&]<typename Tables, typename T>(const Problem<T>& problem) {
    if constexpr (Tables::kStaged) {
      const bool all_wanted =
          grads.tables[kTableQ] && grads.tables[kTableK] && grads.tables[kTableV];
      if (all_wanted && Tables::is_complete(problem)) {
        return launch_backward<typename Tables::Complete>(call, problem);
      }
    }
    launch_backward<Tables>(call, problem);
  };
  dispatch_tables(attention, room_for_tables(call), choose);
  merge_pieces(launch, segments, grad_q);
  key_sums.finish(launch);
  if (states) key_backward(launch, attention, grad, *states, grads);
}

}  // namespace pointattn
