// neighbor_attention forward. The layout is that of sweep.cuh.
// Group:  an online softmax over its edges; the warp's groups merge at the end of a task.
// Writes: each result has one owner, so there are no atomics and results repeat bit for bit.
#include "neighbor_attention/cuda/tables.cuh"

namespace pointattn {
namespace {

template <typename Tables>
constexpr int kForwardThreads = Tables::kStaged ? 1024 : 256;

template <typename T, typename Tables>
__global__ void __launch_bounds__(kForwardThreads<Tables>, Tables::kStaged ? 1
                                                           : Tables::kAny  ? 3
                                                                           : 4)
    forward_kernel(const __grid_constant__ Problem<T> problem, Sweep sweep, RowWriter<T> out,
                   RowWriter<Acc<T>> stats) {
  using A = Acc<T>;
  constexpr int V = kSumWidth<T>;
  const Place place(problem, sweep, std::type_identity<Tables>{});
  Tables tables(problem, place);
  const Column<T, V> keys(problem.k, place.offset), values(problem.v, place.offset);
  int valid = true;
  const auto attend = [&](const Task& task) {
    const Pack<T, V> q = place.read(problem.q, task.row);
    prefetch_edges(problem, task);
    Softmax<A> softmax;
    for (int first = 0; first < task.longest; first += task.team) {
      const int count = task.count - first;
      const int64_t edge = task.begin + first + task.slot;
      const auto own =
          load_edge(problem, place, tables, problem.index, edge, edge, task.slot < count, valid);
      const Channels<T> scaled = widen(q) * problem.scale;
      const auto take = [&](int step, int key, Channels<T> k, Channels<T> v) {
        const auto terms = edge_terms(problem, place, tables, tables.of_step(place, step), task.row,
                                      key, {scaled, {}, k, v});
        const A logit = place.sum_group(Pack<A, 1>{own.with_bias(place, step, terms.logit)})[0];
        // No branch, into which the compiler would move the load of v.
        softmax.add(key >= 0 ? logit : -INFINITY, key >= 0 ? terms.value : Channels<T>{});
      };
      for_steps<2>(place, task, first, own.point, keys, values, take);
    }
    softmax.merge_groups(place.lanes, task.team);
    if (!task.writes) return;
    out.write(task.target, place.offset, softmax.mean());
    if (place.column == 0) stats.write(task.target, 2 * place.head, softmax.stats());
  };
  Cursor(sweep, place).run(sweep, place, Cursor::kNoQuota, attend);
  assert_valid_index(valid);
}

}  // namespace

template <>
void NeighborKernels<Target::cuda>::forward(const Attention& attention, const Attended& result) {
  const Launcher launch(result.out);
  const Segments segments(launch, result.out, attention.ptr.view);
  RowResult out(segments, result.out), stats(segments, result.stats);
  out.rest = result.rest;
  const int shared = launch.attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  dispatch_tables(
      attention, shared, true, [&]<typename Tables, typename T>(const Problem<T>& problem) {
        const auto kernel = forward_kernel<T, Tables>;
        const int threads = kForwardThreads<Tables>, bytes = Tables::shared_bytes(problem, threads);
        const Sweep sweep(launch, problem, segments, kernel, threads, bytes);
        launch(kernel, sweep.blocks(), threads, bytes, problem, sweep, RowWriter<T>(out),
               RowWriter<Acc<T>>(stats));
      });
  merge_pieces(launch, segments, out, &stats);
}

}  // namespace pointattn
