// The gradients of k and v in deterministic mode: the edges are sorted by key, and a sweep in the
// layout of sweep.cuh takes each key's queries.
// Writes: each result has one owner, so there are no atomics and results repeat bit for bit.
#include "common/cuda/sort.cuh"
#include "neighbor_attention/cuda/backward.cuh"
#include "ptr/kernels.h"

namespace pointattn {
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

Transposed transpose_graph(const Launcher& launch, const Attention& attention) {
  const Tensor& like = attention.ptr.tensor;
  const int64_t edges = attention.index.view.size, num_keys = attention.k->size(0);
  const SortedIndex sorted = sort_index(launch, like, attention.index.view, 0, edges);
  const Index rows(empty(like, {edges}), 0, attention.q->size(0));
  PtrKernels<Target::cuda>::batch_from_ptr(attention.ptr.view, rows.tensor);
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
  Rows<T> grad;
  const RowState<Acc<T>>* states;
  RowWriter<Acc<T>> grad_k, grad_v;
};

template <typename T, typename Tables>
__global__ void __launch_bounds__(kKeyThreads<Tables>, kKeyBlocks<Tables>)
    key_backward_kernel(const __grid_constant__ Problem<T> problem, Sweep sweep, KeyPass<T> pass) {
  using A = Acc<T>;
  constexpr int V = kSumWidth<T>;
  const Place place(problem, sweep, std::type_identity<Tables>{});
  Tables tables(problem, place);
  const Column<T, V> queries(problem.q, place.offset), grads(pass.grad, place.offset);
  int valid = true;  // The sweep over the queries has asserted it.
  const auto gather = [&](const Task& task) {
    const Pack<T, V> k = place.read(problem.k, task.row), v = place.read(problem.v, task.row);
    Channels<T> grad_k = {}, grad_v = {};
    for (int first = 0; first < task.longest; first += task.team) {
      const int count = task.count - first;
      const int64_t sorted = task.begin + first + task.slot;
      const bool used = task.slot < count;
      const int64_t edge = used && (problem.axes || problem.bias) ? pass.order[sorted] : 0;
      const auto own = load_edge(problem, place, tables, pass.queries, sorted, edge, used, valid);
      RowState<A> own_state = {};
      if (own.point >= 0) own_state = pass.states[int64_t{own.point} * problem.heads + place.head];
      const auto take = [&](int step, int query, Channels<T> q, Channels<T> grad) {
        const Ends<T> ends = {q * problem.scale, grad, widen(k), widen(v)};
        const auto terms = edge_terms(problem, place, tables, tables.of_step(place, step), query,
                                      task.row, ends, pass.grad);
        const RowState<A> state = {place.of_step(own_state.highest, step),
                                   place.of_step(own_state.normaliser, step),
                                   place.of_step(own_state.mean_grad, step)};
        const auto products =
            place.sum_group(Pack<A, 2>{own.with_bias(place, step, terms.logit), terms.weight_grad});
        const EdgeGrad<A> edge(state, products[0], products[1]);
        if (query < 0) return;
        grad_k = grad_k + terms.query * edge.logit_grad;
        grad_v = grad_v + grad * edge.weight;
      };
      for_steps<Tables::kAny ? 2 : 4, !Tables::kAny>(place, task, first, own.point, queries, grads,
                                                     take);
    }
    grad_k = add_across_lanes(grad_k, place.lanes, task.team);
    grad_v = add_across_lanes(grad_v, place.lanes, task.team);
    if (!task.writes) return;
    pass.grad_k.write(task.target, place.offset, grad_k);
    pass.grad_v.write(task.target, place.offset, grad_v);
  };
  Cursor(sweep, place).run(sweep, place, Cursor::kNoQuota, gather);
}

}  // namespace

void key_backward(const Launcher& launch, const Attention& attention, const Tensor& grad,
                  const Tensor& states, const Operands& grads) {
  if (attention.k->size(0) == 0) return;
  const Transposed graph = transpose_graph(launch, attention);
  const Segments segments(launch, grad, graph.ptr.view);
  const RowResult grad_k(segments, grads.k), grad_v(segments, grads.v);
  const auto run = [&]<typename Tables, typename T>(const Problem<T>& problem) {
    using A = Acc<T>;
    auto kernel = key_backward_kernel<T, Tables>;
    if constexpr (Tables::kStaged) {
      if (Tables::is_complete(problem)) kernel = key_backward_kernel<T, typename Tables::Complete>;
    }
    const int threads = kKeyThreads<Tables>, bytes = Tables::shared_bytes(problem, threads);
    const Sweep sweep(launch, problem, segments, kernel, threads, bytes);
    launch(kernel, sweep.blocks(), threads, bytes, problem, sweep,
           KeyPass<T>{graph.queries.view, input_data<int>(graph.order), rows_of<T>(grad),
                      input_data<RowState<A>>(states), RowWriter<A>(grad_k), RowWriter<A>(grad_v)});
  };
  dispatch_tables(attention, launch.most_shared_bytes(), run);
  merge_pieces(launch, segments, grad_k);
  merge_pieces(launch, segments, grad_v);
}

}  // namespace pointattn
