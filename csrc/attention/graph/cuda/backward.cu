// neighbor_attention backward: one sweep over the queries, in the layout of sweep.cuh, which
// computes each weight again from the row's statistics.
// Writes: the gradients of q and bias have one owner. Those of k and v take atomics (hubs.cuh and
//         key_lists.cuh), or in deterministic mode a sweep of their own (key_backward.cu). Those of
//         the tables are in table_sums.cuh, or edge_sums.cu.
#include "attention/graph/cuda/backward.cuh"
#include "attention/graph/cuda/clusters.cuh"
#include "attention/graph/cuda/edge_sums.cuh"
#include "attention/graph/cuda/key_lists.cuh"
#include "attention/graph/cuda/table_sums.cuh"

namespace pointattn::attention::graph {
namespace {

template <typename Tables>
constexpr int kBackwardThreads = Tables::kAny ? 512 : 128;

template <typename Tables>
constexpr int kBackwardBlocks = Tables::kAny ? 1 : 5;

template <typename T>
struct Backward {
  RowWriter<T> dq;
  KeySumsView<Acc<T>> key_sums;
  Scalars<T> dbias;
  Acc<T>* factors[kTables];  // for EdgeSums, or null
  RowState<Acc<T>>* states;  // for key_backward, or null
  TableTotals<Acc<T>> totals;
  SumLayout layout;
  bool is_listed;  // whether KeyLists take the shared memory
};

// `dout` and `out` are the thread's own channels of the row.
template <typename T, typename Tables>
__device__ __forceinline__ RowState<Acc<T>> row_state(const GraphView<T>& view, const Place& place,
                                                      int row, Stats<Acc<T>> stats,
                                                      Channels<T> dout, Channels<T> out) {
  constexpr int V = kSumWidth<T>;
  Acc<T> delta = place.active ? add_dot(Acc<T>{0}, dout, out) : 0;
  if (Tables::kAnyWidth && view.tiles > 1) {
    delta = 0;
    for (int column = place.member * V; row >= 0 && column < view.channels; column += kWarp * V) {
      const int offset = place.offset - place.column + column;
      const auto read = [&](Rows<T> rows) { return widen(load<V>(rows[row] + offset)); };
      const Channels<T> exact =
          kHasRest<T> ? read(view.queries.out) + read(view.queries.rest) : read(view.queries.out);
      delta += add_dot(Acc<T>{0}, read(view.queries.dout), exact);
    }
  }
  return {stats[0], normaliser(stats[1]), place.sum_group(Pack<Acc<T>, 1>{delta})[0]};
}

template <typename T, typename Tables>
__global__ void __launch_bounds__(kBackwardThreads<Tables>, kBackwardBlocks<Tables>)
    backward_kernel(const __grid_constant__ GraphView<T> view, const __grid_constant__ Sweep sweep,
                    const __grid_constant__ Backward<T> pass) {
  using A = Acc<T>;
  constexpr int V = kSumWidth<T>;
  const Place place(view, sweep, std::type_identity<Tables>{});
  Tables tables(view, place);
  TableSums<T, Tables, kBackwardThreads<Tables>> sums(
      view, place, pass.totals, pass.layout,
      dynamic_shared() + Tables::shared_bytes(view, blockDim.x));
  const Column<T, V> keys(view.keys.k, place.offset), values(view.keys.v, place.offset);

  const KeyAdder<A, V> key_adder(pass.key_sums, place.offset);
  KeyLists<T> lists(place, key_adder, dynamic_shared());
  const bool listed = !Tables::kAny && pass.is_listed;
  int valid = true;
  sums.sweep(sweep, [&](const Task& task, bool is_probe) {
    const int row = task.row;
    const int64_t line = add_product(place.head, max(row, 0), view.heads);
    const Pack<T, V> given[] = {place.read(view.queries.q, row), place.read(view.queries.dout, row),
                                place.read(view.queries.out, row),
                                kHasRest<T> ? place.read(view.queries.rest, row) : Pack<T, V>{}};
    const Stats<A> stats = load<2>(view.queries.stats[line].values);
    const auto load_batch = [&](int first) {
      const int64_t edge = task.begin + first + task.slot;
      const bool used = first + task.slot < task.count;
      return load_edge(view, place, tables, view.index, edge, edge, used, valid);
    };
    prefetch_edges(view, task);
    OwnEdge<A> own = load_batch(0);

    const Channels<T> q = widen(given[0]) * view.scale, dout = widen(given[1]);
    const Channels<T> cell_q = sums.in_cell_order(q), cell_dout = sums.in_cell_order(dout);
    const RowState<A> state =
        row_state<T, Tables>(view, place, row, stats, dout,
                             kHasRest<T> ? widen(given[2]) + widen(given[3]) : widen(given[2]));
    const bool leads = task.writes && !is_probe;
    if (pass.states && leads && place.column == 0) pass.states[line] = state;

    if (listed && !is_probe) lists.begin_task(task, q, dout);
    Channels<T> dq = {};
    for (int first = 0; first < task.longest;) {
      const int count = task.count - first;
      A own_weight = 0, own_grad = 0;
      unsigned unsummed = 0;  // a bit for each step whose table terms were too large
      const auto take = [&](int step, int key, Channels<T> k, Channels<T> v) {
        const auto rows = tables.of_step(place, step);
        const auto terms = edge_terms<true>(view, place, tables, rows, row, key, {q, dout, k, v});
        const auto products =
            place.sum_group(Pack<A, 2>{own.with_bias(place, step, terms.logit), terms.weight_grad});
        const EdgeGrad<A> edge(state, products[0], products[1]);
        if (key < 0) return;
        if (place.member == step) own_weight = edge.weight, own_grad = edge.logit_grad;
        if (!place.active) return;
        dq = dq + terms.key * edge.logit_grad;
        if (!listed && !is_probe) {
          key_adder.add(key, terms.query * edge.logit_grad, dout * edge.weight);
        }
        if (!sums.try_add(tables, rows, {edge.logit_grad, edge.logit_grad, edge.weight},
                          {cell_q, sums.in_cell_order(k), cell_dout})) {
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
                        {q * logit_grad, widen(keys[key]) * logit_grad, dout * weight});
      }

      const int64_t edge = task.begin + first + task.slot;
      if (pass.dbias && task.slot < count && place.tile == 0 && !is_probe) {
        pass.dbias.set(edge * view.heads + place.head, own_grad);
      }
#pragma unroll
      for (int t = 0; t < kTables && !Tables::kLanes; ++t) {
        if (!pass.factors[t] || task.slot >= count || place.tile > 0) continue;
        pass.factors[t][edge * view.heads + place.head] =
            t == kTableV ? own_weight : own_grad * (t == kTableQ ? view.scale : 1);
      }
      if (listed && !is_probe) lists.add(own.point, own_weight, own_grad);
      if (sums.wants(kTableBias)) sums.add_bias(edge, own.point >= 0, own_grad);
      first += task.team;
      if (first < task.longest) own = load_batch(first);
    }
    dq = add_across_lanes(dq, place.lanes, task.team);
    if (leads) pass.dq.write(task.target, place.offset, dq * view.scale);
  });
  if (listed) lists.flush();
  assert_valid_index(valid);
}

// What one backward call prepares for its kernel.
struct Call {
  const Launcher& launch;
  const GraphParams& params;
  const Segments& segments;
  const RowResult& dq;
  const KeySums& key_sums;
  const std::optional<Tensor>& states;
  bool ordered;  // whether every sum must have a fixed order
  bool clustered;
};

// Probes the sizes of the tables' terms, and then sweeps.
template <typename Tables, typename T>
void launch_backward(const Call& call, const GraphView<T>& view) {
  using A = Acc<T>;
  using Sums = TableSums<T, Tables, kBackwardThreads<Tables>>;
  const Launcher& launch = call.launch;
  constexpr int threads = kBackwardThreads<Tables>;
  note_choice(Tables::kName);
  Arena arena(*call.params.queries.q);
  int bytes = Tables::shared_bytes(view, threads);
  GraphParams in_sweep = call.params;
  const int64_t room = launch.most_shared_bytes() - bytes;
  SumLayout layout = Sums::plan(view, in_sweep.dterms, room);
  std::optional<EdgeSums> edge_sums;
  if (Sums::shared_bytes(layout, std::popcount(in_sweep.dterms.given_tables() & kAllVectorTables)) >
      room) {
    edge_sums.emplace(launch, call.params);
    in_sweep.dterms.tables = {}, layout = {};
  }
  const auto totals = new_table_totals<A>(launch, arena, in_sweep, call.ordered);
  const bool listed = !Tables::kAny && call.clustered && !call.ordered && layout.rows == 0 &&
                      (call.params.keys.dk || call.params.keys.dv);
  bytes += listed ? threads / kWarp * KeyLists<T>::kWarpBytes
                  : Sums::shared_bytes(layout, totals.vectors);

  const auto kernel = backward_kernel<T, Tables>;
  const Sweep sweep(launch, view, call.segments, kernel, threads, bytes,
                    listed ? KeyLists<T>::chained_rows(view) : 1);
  Backward<T> pass = {
      .dq = RowWriter<T>(call.dq),
      .key_sums = call.key_sums.view<A>(),
      .dbias = Scalars<T>(call.params.dterms.bias),
      .states = call.states ? output_data<RowState<A>>(*call.states) : nullptr,
      .totals = totals,
      .is_listed = listed,
  };
  for (int t = 0; t < kTables && edge_sums; ++t)
    pass.factors[t] = data_or_null<A>(edge_sums->factors[t]);
  const auto run = [&](const Sweep& tasks, const SumLayout& sums) {
    pass.layout = sums;
    launch(kernel, sweep.blocks(), threads, bytes, view, tasks, pass);
  };
  Sums::probe_and_run(launch, call.segments, sweep, totals, layout, run);
  store_table_grads<T>(launch, totals, in_sweep.dterms);
  if (edge_sums) edge_sums->store(launch, call.params, call.segments);
}

// The shared memory that staged tables may take, and still leave room for all their sums.
template <typename Tables>
int64_t room_for_tables(const Call& call) {
  using Sums = TableSums<float, Tables, kThreads>;
  const SumLayout whole = Sums::plan(GraphView<float>(call.params), call.params.dterms, INT64_MAX);
  return call.launch.most_shared_bytes() - Sums::shared_bytes(whole, kVectorTables);
}

}  // namespace

template <>
void Kernels<Target::cuda>::backward(const GraphParams& params) {
  const Tensor& q = *params.queries.q;
  const auto& [k, v, dk, dv] = params.keys;
  const Launcher launch(q);
  const bool ordered = deterministic_algorithms();
  // Clusters do not help beside tables of narrow heads, and their order would show in table sums.
  const bool helps = !params.terms.has_tables(kVectorTables) || params.channels() >= 32;
  std::optional<Tensor> order, states;
  if (helps && is_worth_clustering(params) && !(ordered && params.dterms.has_tables())) {
    order = cluster_rows(launch, params);
  }
  if (ordered && (dk || dv)) {
    states = empty(q, {q.size(0), q.size(1), 4}, acc_type(q));
  }
  const Segments segments(launch, q, params.ptr.view, order);
  const RowResult dq(segments, params.queries.dq);
  const KeySums key_sums(launch, params.index.view, ordered ? std::nullopt : dk,
                         ordered ? std::nullopt : dv);

  const Call call = {launch, params, segments, dq, key_sums, states, ordered, order.has_value()};
  const auto choose = [&]<typename Tables, typename T>(const GraphView<T>& view) {
    const unsigned wanted = params.dterms.given_tables();
    if constexpr (Tables::kAnyWidth && sizeof(T) < 8) {
      using Compact = CompactTables<T>;
      if (view.channels == Compact::kLanes * kSumWidth<T> && Compact::is_complete(view, wanted) &&
          Compact::fits(view, room_for_tables<CompactTables<float>>(call))) {
        return launch_backward<Compact>(call, view);
      }
    }
    if constexpr (Tables::kStaged) {
      Tables::specialise(view, wanted,
                         [&]<typename Special>() { launch_backward<Special>(call, view); });
    } else {
      launch_backward<Tables>(call, view);
    }
  };
  // The tables of a wide head come first, as its sums can have a sweep of their own.
  const int64_t room = EdgeSums::has_tiles(launch, params)
                           ? launch.most_shared_bytes()
                           : room_for_tables<StagedTables<float, float>>(call);
  dispatch_tables(params, room, choose);
  merge_pieces(launch, segments, dq);
  key_sums.finish(launch);
  if (states) key_backward(launch, params, *states);
}

}  // namespace pointattn::attention::graph
