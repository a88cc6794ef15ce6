// neighbor_attention forward. The layout is that of sweep.cuh.
// Group:  an online softmax over its edges; the warp's groups merge at the end of a task.
// Writes: each result has one owner, so there are no atomics and results repeat bit for bit.
#include "neighbor_attention/cuda/clusters.cuh"
#include "neighbor_attention/cuda/terms.cuh"

namespace pointattn {
namespace {

template <typename Tables>
constexpr int kForwardThreads = Tables::kStaged ? 1024 : 256;

template <typename Tables>
constexpr int kForwardBlocks = Tables::kStaged ? 1
                               : Tables::kAny  ? 3
                                               : 4;

template <typename T, typename Tables>
__global__ void __launch_bounds__(kForwardThreads<Tables>, kForwardBlocks<Tables>)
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
      for_steps<Tables::kLanes && !Tables::kAny ? 4 : 2, !Tables::kAny>(
          place, task, first, own.point, keys, values, take);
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
  // With tables, reading those takes longer than reading the keys.
  std::optional<Tensor> order;
  if (!attention.has_tables(kVectorTables) && is_worth_clustering(attention)) {
    order = cluster_rows(launch, attention);
  }
  const Segments segments(launch, result.out, attention.ptr.view, order);
  RowResult out(segments, result.out), stats(segments, result.stats);
  out.rest = result.rest;
  const auto run = [&]<typename Tables, typename T>(const Problem<T>& problem) {
    auto kernel = forward_kernel<T, Tables>;
    if constexpr (Tables::kStaged) {
      if (Tables::is_complete(problem)) kernel = forward_kernel<T, typename Tables::Complete>;
    } else if constexpr (!Tables::kAny) {
      if (!problem.has_biases && problem.channels == 16) kernel = forward_kernel<T, NoTables<T, 4>>;
      if (!problem.has_biases && problem.channels == 32) kernel = forward_kernel<T, NoTables<T, 8>>;
      if (!problem.has_biases && problem.channels == 64) {
        kernel = forward_kernel<T, NoTables<T, 16>>;
      }
    }
    const int threads = kForwardThreads<Tables>, bytes = Tables::shared_bytes(problem, threads);
    const Sweep sweep(launch, problem, segments, kernel, threads, bytes);
    launch(kernel, sweep.blocks(), threads, bytes, problem, sweep, RowWriter<T>(out),
           RowWriter<Acc<T>>(stats));
  };
  dispatch_tables(attention, launch.most_shared_bytes(), run);
  merge_pieces(launch, segments, out, &stats);
}

}  // namespace pointattn
