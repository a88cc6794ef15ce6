// neighbor_attention forward. The layout is that of sweep.cuh.
// Group:  an online softmax over its edges; the warp's groups merge at the end of a task.
// Writes: each result has one owner, so there are no atomics and results repeat bit for bit.
#include "attention/graph/cuda/clusters.cuh"
#include "attention/graph/cuda/terms.cuh"

namespace pointattn::attention::graph {
namespace {

template <typename Tables>
constexpr int kForwardThreads = Tables::kStaged ? 1024 : 256;

template <typename Tables>
constexpr int kForwardBlocks = Tables::kStaged ? 1
                               : Tables::kAny  ? 3
                                               : 4;

template <typename T, typename Tables>
__global__ void __launch_bounds__(kForwardThreads<Tables>, kForwardBlocks<Tables>)
    forward_kernel(const __grid_constant__ GraphView<T> view, Sweep sweep, RowWriter<T> out,
                   RowWriter<Acc<T>> stats) {
  using A = Acc<T>;
  constexpr int V = kSumWidth<T>;
  const Place place(view, sweep, std::type_identity<Tables>{});
  Tables tables(view, place);
  const Column<T, V> keys(view.keys.k, place.offset), values(view.keys.v, place.offset);
  int valid = true;
  const auto attend = [&](const Task& task) {
    const Pack<T, V> q = place.read(view.queries.q, task.row);
    prefetch_edges(view, task);
    Softmax<A> softmax;
    for (int first = 0; first < task.longest; first += task.team) {
      const int count = task.count - first;
      const int64_t edge = task.begin + first + task.slot;
      const auto own =
          load_edge(view, place, tables, view.index, edge, edge, task.slot < count, valid);
      const Channels<T> scaled = widen(q) * view.scale;
      const auto take = [&](int step, int key, Channels<T> k, Channels<T> v) {
        const auto terms = edge_terms<false>(view, place, tables, tables.of_step(place, step),
                                             task.row, key, {scaled, {}, k, v});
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
void Kernels<Target::cuda>::forward(const GraphParams& params) {
  const Launcher launch(*params.queries.out);
  // With tables, reading those takes longer than reading the keys.
  std::optional<Tensor> order;
  if (!params.terms.has_tables(kVectorTables) && is_worth_clustering(params)) {
    order = cluster_rows(launch, params);
  }
  const Segments segments(launch, *params.queries.out, params.ptr.view, order);
  RowResult out(segments, *params.queries.out), stats(segments, *params.queries.stats);
  out.rest = params.queries.rest;
  const auto run = [&]<typename Tables, typename T>(const GraphView<T>& view) {
    auto kernel = forward_kernel<T, Tables>;
    const char* name = Tables::kName;
    if constexpr (Tables::kStaged) {
      Tables::specialise(view, view.given, [&]<typename Special>() {
        kernel = forward_kernel<T, Special>;
        name = Special::kName;
      });
    } else if constexpr (!Tables::kAny) {
      if (!view.has_biases && view.channels == 16) kernel = forward_kernel<T, NoTables<T, 4>>;
      if (!view.has_biases && view.channels == 32) kernel = forward_kernel<T, NoTables<T, 8>>;
      if (!view.has_biases && view.channels == 64) {
        kernel = forward_kernel<T, NoTables<T, 16>>;
      }
    }
    note_choice(name);
    const int threads = kForwardThreads<Tables>, bytes = Tables::shared_bytes(view, threads);
    const Sweep sweep(launch, view, segments, kernel, threads, bytes);
    launch(kernel, sweep.blocks(), threads, bytes, view, sweep, RowWriter<T>(out),
           RowWriter<Acc<T>>(stats));
  };
  dispatch_tables(params, launch.most_shared_bytes(), run);
  merge_pieces(launch, segments, out, &stats);
}

}  // namespace pointattn::attention::graph
