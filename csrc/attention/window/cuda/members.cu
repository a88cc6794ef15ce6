// Checks the windows, and lists what the passes read of each position, with a thread for each.
#include "attention/window/cuda/tuned.cuh"
#include "primitives/cuda/scratch.cuh"

namespace pointattn::attention::window {
namespace {

// Windows that share keys form a group, which has the number of its first. Its offsets count from
// one point.
__device__ int64_t group_of(const Layout& layout, int64_t w) {
  while (layout.borrows && w > 0 && layout.start[w] < layout.of_keys.ptr[w]) --w;
  return w;
}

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

__device__ bool is_valid_start(const Layout& layout, int64_t w) {
  if (!layout.borrows || w >= layout.start.size) return true;
  const int64_t start = layout.start[w];
  return start >= (w ? layout.start[w - 1] : 0) && start <= layout.of_keys.ptr[w];
}

// The positions of the others of position i in window w.
__device__ Member find_others(const Layout& layout, bool is_key, int64_t i, int64_t w, int point) {
  if (!is_key) return {point, int(layout.start[w]), int(layout.of_keys.ptr[w + 1]), int(w)};
  const int64_t after =
      layout.borrows ? first_at_least(layout.start, w + 1, layout.start.size, i + 1) : w + 1;
  return {point, int(layout.of_queries.ptr[w]), int(layout.of_queries.ptr[after]), int(w)};
}

// Notes a window's extreme offsets on an axis. `later` lanes after this one are in its window.
__device__ void note_extremes(int2& target, int offset, int64_t later, bool leads) {
  int2 own{offset, offset};
  for (int ahead = 1; ahead < kWarp; ahead *= 2) {
    const int lowest = __shfl_down_sync(kAllLanes, own.x, ahead);
    const int highest = __shfl_down_sync(kAllLanes, own.y, ahead);
    if (ahead <= later) own = {min(own.x, lowest), max(own.y, highest)};
  }
  if (leads && own.x < 0) atomicMin(&target.x, own.x);
  if (leads && own.y > 0) atomicMax(&target.y, own.y);
}

// The blocks take the sides in turns.
__global__ void locate_kernel(const __grid_constant__ Layout layout, int axes, int sides) {
  const bool is_key = blockIdx.x % sides;
  const Positions &queries = layout.of_queries, &side = is_key ? layout.of_keys : queries;
  const int64_t i = int64_t{blockIdx.x / sides} * kThreads + threadIdx.x;
  const bool exists = i < side.order.size;
  bool valid = (i >= side.ptr.size || is_boundary(side.ptr, i)) && is_valid_start(layout, i);
  const int64_t point = exists ? side.order[i] : 0;
  const bool is_new = exists && side.order.allows(point) && atomicAdd(side.listed + point, 1) == 0;
  const int64_t next = find_window(side.ptr, i);
  Member member = {};
  int64_t group = 0, anchor = 0;
  if (exists) {
    valid = valid && is_new && next > 0 && next < side.ptr.size;
    if (valid) member = find_others(layout, is_key, i, next - 1, point);
  }
  const bool has_site = side.sites && member.begin < member.end;
  if (has_site) {
    const int64_t first = queries.ptr[group = group_of(layout, member.window)];
    valid =
        valid && queries.order.allows(first) && queries.order.allows(anchor = queries.order[first]);
  }
  assert_valid_index(valid);
  if (side.sites) {
    const bool has_values = layout.kind == Kind::tables;
    const int far = has_values ? INT16_MAX : kFar;
    int offsets[kMostTableAxes] = {};
#pragma unroll
    for (int a = 0; a < kMostTableAxes; ++a) {
      if (a >= axes || !has_site || !valid) continue;
      const int64_t origin = queries.coords[anchor * axes + a];
      offsets[a] = row_of_pair(side.coords[point * axes + a], origin, 2 * far + 1) - far;
    }
    Site site = {{offsets[0], offsets[1], offsets[2]}, member.point};
    const int64_t later = has_site ? side.ptr[next] - 1 - i : 0;
    const bool leads = has_site && (threadIdx.x % kWarp == 0 || i == side.ptr[next - 1]);
    bool is_near = has_site;
#pragma unroll
    for (int a = 0; a < kMostTableAxes; ++a) {
      is_near &= abs(offsets[a]) < kFar / 2;
      if (!has_values || a >= axes) continue;
      site.set_value(a, offsets[a]);
      note_extremes(layout.extremes[group * axes + a], offsets[a], later, leads);
    }
    if (exists && !is_near) member.window = ~member.window, atomicAdd(layout.left_count, 1);
    if (exists) side.sites[i] = site;
  }
  if (exists) side.members[i] = member;
}

// Counts offsets from their group's lowest, and returns how many values that has on an axis.
__device__ int count_values(const Layout& layout, const Positions& side, int64_t i, int axes,
                            int most) {
  Member& member = side.members[i];
  const Site offsets = side.sites[i];
  Site site = {{}, offsets.point};
  int values = 0;
  if (!member.is_left()) {
    const int2* const extremes = layout.extremes + group_of(layout, member.window) * axes;
#pragma unroll
    for (int a = 0; a < kMostTableAxes; ++a) {
      if (a >= axes) continue;
      values = max(values, extremes[a].y - extremes[a].x + 1);
      site.set_value(a, offsets.value(a) - extremes[a].x);
    }
  }
  if (values > most) {
    member.window = ~member.window, atomicAdd(layout.left_count, 1);
    values = 0, site = {{}, offsets.point};
  }
  side.sites[i] = site;
  return values;
}

// With more pairs left than this, the general kernel takes the few others too.
constexpr int kLeftForEachServed = 7;

// For TableTerms: counts the values of each tile, and cuts the tables for each instance.
template <typename T>
__global__ void prepare_products_kernel(const __grid_constant__ WindowView<T> view, bool is_key,
                                        CutShape shape) {
  const Positions& side = is_key ? view.of_keys : view.of_queries;
  const int64_t i = global_thread();
  if (!is_key && i < view.tiers * shape.words(view.heads)) cut_tables(view, shape, i);
  const int own =
      i < side.order.size ? count_values(view, side, i, view.axes, values_of(view.tiers - 1)) : 0;
  const int most = reduce_lanes(own, 1, kWarp, [](int a, int b) { return max(a, b); });
  if (!is_key && threadIdx.x < kWarp) {  // A sample will do.
    const Span others = i < side.order.size ? side.members[i].others() : Span{};
    const long long own_worth = (own ? kLeftForEachServed : -1ll) * (others.end - others.begin);
    const unsigned long long worth = reduce_lanes(own_worth, 1, kWarp, Plus{});
    if (threadIdx.x == 0) atomicAdd(reinterpret_cast<unsigned long long*>(view.worth), worth);
  }
  if (most == 0 || threadIdx.x % kWarp > 0) return;
  atomicMax(side.tile_values + i / kTensorTile, most);
  if (most > *view.most_values) atomicMax(view.most_values, most);
}

}  // namespace

template <typename T>
void list_members(const Launcher& launch, Arena& arena, bool is_cross, WindowView<T>& view) {
  const bool is_backward = view.queries.dout.data, has_values = view.kind == Kind::tables;
  const bool has_sites = view.kind != Kind::none && view.kind != Kind::plain;
  Positions &queries = view.of_queries, &keys = view.of_keys;
  std::vector<Positions*> sides{&queries, &keys};
  if (!is_cross && !(view.borrows && is_backward)) sides.pop_back();
  Scratch(launch, arena, [&](Scratch& scratch) {
    view.left_count = scratch.take<unsigned long long>(1);
    view.worth = scratch.take<long long>(1);
    view.most_values = scratch.take<int>(1);
    view.extremes = scratch.take<int2>(has_values * queries.ptr.size * view.axes);
    view.claims = scratch.take<Claims>(view.tiers * view.heads);
    queries.left = scratch.take<Left>(int64_t{queries.count} * view.heads);
    keys.left = scratch.take<Left>(int64_t{keys.count} * view.heads * is_backward);
    for (Positions* const side : sides) {
      side->listed = scratch.take<int>(side->count);
      side->tile_values = scratch.take<int>(has_values * ceil_div(side->count, kTensorTile));
    }
    scratch.end_zeros();
    for (Positions* const side : sides) {
      side->members = scratch.take<Member>(side->count);
      if (has_sites) side->sites = scratch.take<Site>(side->count);
    }
    if (is_backward)
      view.summaries = scratch.take<Summary<Acc<T>>>(int64_t{queries.count} * view.heads);
  });
  const Positions& last = *sides.back();
  keys.members = last.members, keys.sites = last.sites, keys.tile_values = last.tile_values;

  const int64_t longest = std::max({queries.order.size, keys.order.size, queries.ptr.size});
  launch(locate_kernel, ceil_div(longest, kThreads) * sides.size(), kThreads, 0, Layout(view),
         view.axes, int(sides.size()));
  if constexpr (sizeof(T) == 2) {
    if (!has_values) return;
    const CutShape shape{tuned_channels(view.channels),
                         view.axes > kTunedAxes ? kMostTableAxes : kTunedAxes};
    const int64_t words = view.tiers * shape.words(view.heads);
    view.fragments = arena.allocate<uint4>(words / 4);
    view.bias_rows =
        arena.allocate<float>(int64_t{view.tiers} * view.heads * shape.axes * kMostLines);
    for (const Positions* const side : sides) {
      launch(prepare_products_kernel<T>, ceil_div(std::max(words, longest), kThreads), kThreads, 0,
             view, side == &keys, shape);
    }
  }
}

template void list_members(const Launcher&, Arena&, bool, WindowView<Half>&);
template void list_members(const Launcher&, Arena&, bool, WindowView<BFloat16>&);
template void list_members(const Launcher&, Arena&, bool, WindowView<float>&);
template void list_members(const Launcher&, Arena&, bool, WindowView<double>&);

}  // namespace pointattn::attention::window
