// window_attention on CUDA: checks the windows, prepares what the passes read, and runs them.
// The kernels here have a thread for each position, or for each word that they write.
#include "attention/window/cuda/tuned.cuh"
#include "core/arena.h"

namespace pointattn::attention::window {
namespace {

// By position, and cleared before use.
struct alignas(16) Notes {
  int lowest[kTunedAxes];  // of a window's offsets, at its first position
  int listed;              // how often the point of this number is in `order`
};

// The boundary at which the window of position i ends. The lanes, whose positions follow each
// other, first narrow the search together, which takes a fifth of the dependent loads.
__device__ int64_t find_window(const IndexView& ptr, int64_t i) {
  const int lane = threadIdx.x % kWarp;
  const int64_t last = ptr.size - 1;
  int64_t low = 1;
  for (int64_t range = last; range > 1;) {
    range = (range + kWarp - 1) / kWarp;
    const int64_t probe = low + (lane + 1) * range - 1;
    low += range * __popc(__ballot_sync(kAllLanes, probe < last && ptr[probe] <= i - lane));
  }
  low = min(low, last);
  const int64_t near = min(low + kWarp, last);
  return first_at_least(ptr, low, ptr[near] > i ? near : last, i + 1);
}

// `sites` and `declined` are null where no tuned kernel runs.
__global__ void locate_kernel(IndexView ptr, IndexView order, IndexView coords, int axes,
                              Member* members, Site* sites, Notes* notes, int* declined,
                              bool with_lowest) {
  const int64_t i = global_thread();
  const int lane = threadIdx.x % kWarp;
  bool valid = i >= ptr.size || is_boundary(ptr, i);
  int64_t begin = 0, end = 0, anchor = 0;
  const int64_t point = i < order.size ? order[i] : 0;
  const bool is_new =
      i < order.size && order.allows(point) && atomicAdd(&notes[point].listed, 1) == 0;
  const int64_t next = find_window(ptr, i);
  if (i < order.size) {
    begin = ptr[next - 1], end = ptr[next];
    valid = valid && is_new && begin >= 0 && begin <= i && order.allows(anchor = order[begin]);
  }
  assert_valid_index(valid);
  const bool is_member = valid && i < order.size;
  if (is_member) {
    members[i] = {static_cast<int>(point), static_cast<int>(begin), static_cast<int>(end)};
  }
  if (!sites) return;

  Site site = {{}, static_cast<int>(point)};
#pragma unroll
  for (int a = 0; a < kTunedAxes; ++a) {
    if (is_member && a < axes) {
      site.offsets[a] =
          row_of_pair(coords[point * axes + a], coords[anchor * axes + a], 2 * kFar + 1) - kFar;
    }
    if (abs(site.offsets[a]) >= kFar) *declined = 1;
    if (!with_lowest) continue;
    int least = site.offsets[a];
    for (int ahead = 1; ahead < kWarp; ahead *= 2) {
      const int other = __shfl_down_sync(kAllLanes, least, ahead);
      if (i + ahead < end) least = min(least, other);
    }
    if (is_member && least < 0 && (lane == 0 || i == begin)) {
      atomicMin(&notes[begin].lowest[a], least);
    }
  }
  if (is_member) sites[i] = site;
}

// For TableTerms: cuts the tables, and counts offsets from their window's lowest.
template <typename T>
__global__ void prepare_products_kernel(WindowView<T> view, int channels, uint32_t* fragments,
                                        float* bias_rows, Site* sites, const Notes* notes) {
  const int64_t i = global_thread();
  cut_tables(view, channels, i, fragments, bias_rows);
  if (i >= view.points) return;
  const Notes window = notes[view.members[i].begin];
  Site site = sites[i];
#pragma unroll
  for (int a = 0; a < kTunedAxes; ++a) {
    site.offsets[a] -= window.lowest[a];
    if (site.offsets[a] > (view.rows - 1) / 2) *view.declined = 1;
  }
  sites[i] = site;
}

// A WindowView with its scratch memory.
template <typename T>
class Call : public Arena {
 public:
  const Launcher launch;
  WindowView<T> view;

  explicit Call(const WindowParams& x) : Arena(*x.queries.q), launch(*x.queries.q), view(x) {
    const bool suits = suits_tuned_kernels(launch, view);
    const bool multiplies = suits && sizeof(T) == 2 && view.has_vector_tables();
    const int64_t points = x.points();
    Member* const members = allocate<Member>(points);
    Site* const sites = suits ? allocate<Site>(points) : nullptr;
    static_assert(sizeof(Claims) == sizeof(Notes));  // They share one cleared tensor.
    Notes* const notes = allocate<Notes>(points + 1 + x.heads());
    launch.zero(held_.back());
    view.claims = reinterpret_cast<Claims*>(notes + points + 1);
    view.is_ordered = deterministic_algorithms();
    view.members = members;
    view.sites = sites;
    if (suits) view.declined = &notes[points].listed;
    launch(locate_kernel, ceil_div(std::max(points, x.ptr.view.size), kThreads), kThreads, 0,
           x.ptr.view, x.order.view, view.coords, x.axes, members, sites, notes, view.declined,
           multiplies);
    if constexpr (sizeof(T) == 2) {
      if (multiplies) prepare_products(sites, notes);
    }
  }

 private:
  void prepare_products(Site* sites, const Notes* notes) {
    const int channels = tuned_channels(view.channels);
    const int64_t words = int64_t{view.heads} * fragments_of_head(channels) * 4 * kWarp;
    uint32_t* const fragments = allocate<uint32_t>(words);
    float* const bias_rows = allocate<float>(int64_t{view.heads} * kTunedAxes * kMostTableRows);
    launch(prepare_products_kernel<T>, ceil_div(std::max<int64_t>(words, view.points), kThreads),
           kThreads, 0, view, channels, fragments, bias_rows, sites, notes);
    view.table_fragments = reinterpret_cast<const uint4*>(fragments);
    view.bias_rows = bias_rows;
  }
};

}  // namespace

template <>
void Kernels<Target::cuda>::forward(const WindowParams& params) {
  dispatch_floating(*params.queries.q, [&]<typename T>() {
    const Call<T> call(params);
    run_pass<Pass::forward>(call.launch, params, call.view);
  });
}

template <>
void Kernels<Target::cuda>::backward(const WindowParams& params) {
  dispatch_floating(*params.queries.q, [&]<typename T>() {
    Call<T> call(params);
    const int64_t rows = int64_t{params.points()} * params.heads();
    call.view.summaries = call.template allocate<Summary<Acc<T>>>(rows);
    run_pass<Pass::queries>(call.launch, params, call.view);
    run_pass<Pass::keys>(call.launch, params, call.view);
  });
}

}  // namespace pointattn::attention::window
