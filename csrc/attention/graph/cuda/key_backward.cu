// The gradients of k and v in deterministic mode: the edges are sorted by key, and a sweep in the
// layout of sweep.cuh takes each key's queries.
// Writes: each result has one owner, so there are no atomics and results repeat bit for bit.
#include "attention/graph/cuda/backward.cuh"
#include "primitives/cuda/sort.cuh"
#include "segment/ptr/kernels.h"

namespace pointattn::attention::graph {
namespace {

// Thread: one boundary and one sorted edge. Absent edges sort last, and go to the last key.
__global__ void transpose_kernel(const uint32_t* keys, const int* order, IndexView rows,
                                 int64_t num_keys, int* ptr, int* queries) {
  const int64_t i = global_thread(), edges = rows.size;
  if (i < edges) queries[i] = keys[i] == UINT32_MAX ? -1 : static_cast<int>(rows[order[i]]);
  if (i <= num_keys) ptr[i] = i == num_keys ? edges : first_at_least(keys, 0, edges, i);
}

struct Transposed {
  Index ptr, queries;
  Tensor order;  // where each edge stands in the graph
};

Transposed transpose_graph(const Launcher& launch, const GraphParams& params) {
  const Tensor& like = params.ptr.tensor;
  const int64_t edges = params.index.view.size, num_keys = params.keys.k->size(0);
  const SortedIndex sorted = sort_index(launch, like, params.index.view, 0, edges);
  const Index rows(empty(like, {edges}), 0, params.queries.q->size(0));
  segment::ptr::Kernels<Target::cuda>::batch_from_ptr(params.ptr.view, rows.tensor);
  const Index ptr(empty(like, {num_keys + 1}, ScalarType::Int), 0, edges + 1);
  const Index queries(empty(like, {edges}, ScalarType::Int), -1, rows.view.limit);
  launch(transpose_kernel, ceil_div(std::max(edges, num_keys + 1), kThreads), kThreads, 0,
         input_data<uint32_t>(sorted.values), input_data<int>(sorted.order), rows.view, num_keys,
         output_data<int>(ptr.tensor), output_data<int>(queries.tensor));
  return {ptr, queries, sorted.order};
}

template <typename Tables>
constexpr int kKeyThreads = Tables::kStaged ? 768 : 256;

template <typename Tables>
constexpr int kKeyBlocks = Tables::kStaged ? 1
                           : Tables::kAny  ? 2
                                           : 3;

template <typename T>
struct KeyPass {
  IndexView queries;
  const int* order;
  const RowState<Acc<T>>* states;
  RowWriter<Acc<T>> dk, dv;
};

template <typename T, typename Tables>
__global__ void __launch_bounds__(kKeyThreads<Tables>, kKeyBlocks<Tables>)
    key_backward_kernel(const __grid_constant__ GraphView<T> view, Sweep sweep, KeyPass<T> pass) {
  using A = Acc<T>;
  constexpr int V = kSumWidth<T>;
  const Place place(view, sweep, std::type_identity<Tables>{});
  Tables tables(view, place);
  const Column<T, V> queries(view.queries.q, place.offset), douts(view.queries.dout, place.offset);
  int valid = true;  // The sweep over the queries has asserted it.
  const auto gather = [&](const Task& task) {
    const Pack<T, V> k = place.read(view.keys.k, task.row), v = place.read(view.keys.v, task.row);
    Channels<T> dk = {}, dv = {};
    for (int first = 0; first < task.longest; first += task.team) {
      const int count = task.count - first;
      const int64_t sorted = task.begin + first + task.slot;
      const bool used = task.slot < count;
      const int64_t edge = used && (view.axes || view.bias) ? pass.order[sorted] : 0;
      const auto own = load_edge(view, place, tables, pass.queries, sorted, edge, used, valid);
      RowState<A> own_state = {};
      if (own.point >= 0) own_state = pass.states[int64_t{own.point} * view.heads + place.head];
      const auto take = [&](int step, int query, Channels<T> q, Channels<T> dout) {
        const Ends<T> ends = {q * view.scale, dout, widen(k), widen(v)};
        const auto terms = edge_terms<true>(view, place, tables, tables.of_step(place, step), query,
                                            task.row, ends);
        const RowState<A> state = {place.of_step(own_state.highest, step),
                                   place.of_step(own_state.normaliser, step),
                                   place.of_step(own_state.delta, step)};
        const auto products =
            place.sum_group(Pack<A, 2>{own.with_bias(place, step, terms.logit), terms.weight_grad});
        const EdgeGrad<A> edge(state, products[0], products[1]);
        if (query < 0) return;
        dk = dk + terms.query * edge.logit_grad;
        dv = dv + dout * edge.weight;
      };
      for_steps<Tables::kAny ? 2 : 4, !Tables::kAny>(place, task, first, own.point, queries, douts,
                                                     take);
    }
    dk = add_across_lanes(dk, place.lanes, task.team);
    dv = add_across_lanes(dv, place.lanes, task.team);
    if (!task.writes) return;
    pass.dk.write(task.target, place.offset, dk);
    pass.dv.write(task.target, place.offset, dv);
  };
  Cursor(sweep, place).run(sweep, place, Cursor::kNoQuota, gather);
}

}  // namespace

void key_backward(const Launcher& launch, const GraphParams& params, const Tensor& states) {
  if (params.keys.k->size(0) == 0) return;
  const Transposed graph = transpose_graph(launch, params);
  const Segments segments(launch, states, graph.ptr.view);
  const RowResult dk(segments, params.keys.dk), dv(segments, params.keys.dv);
  const auto run = [&]<typename Tables, typename T>(const GraphView<T>& view) {
    using A = Acc<T>;
    auto kernel = key_backward_kernel<T, Tables>;
    if constexpr (Tables::kStaged) {
      Tables::specialise(view, view.given,
                         [&]<typename Special>() { kernel = key_backward_kernel<T, Special>; });
    }
    const int threads = kKeyThreads<Tables>, bytes = Tables::shared_bytes(view, threads);
    const Sweep sweep(launch, view, segments, kernel, threads, bytes);
    launch(kernel, sweep.blocks(), threads, bytes, view, sweep,
           KeyPass<T>{graph.queries.view, input_data<int>(graph.order),
                      input_data<RowState<A>>(states), RowWriter<A>(dk), RowWriter<A>(dv)});
  };
  dispatch_tables(params, launch.most_shared_bytes(), run);
  merge_pieces(launch, segments, dk);
  merge_pieces(launch, segments, dv);
}

}  // namespace pointattn::attention::graph
