// Launches a pass: the call's kernels with tables, the general kernel for what is left, and last
// the sum of the parts' table gradients.
#pragma once

#include "attention/window/cuda/general.cuh"
#include "attention/window/cuda/tuned.cuh"
#include "core/choices.h"

namespace pointattn::attention::window {

// Bytes that the parts' table gradients should not exceed, nor the spilt histograms.
constexpr int64_t kScratchBudget = 32 << 20;

// Without table gradients a part of the general kernel is cheap, and more even out the work.
constexpr int kWavesWithoutSums = 8;

// A pair's atomics cost as much as this many rows of a point's histogram.
constexpr int kRowsPerAtomic = 8;

constexpr int kSummedTogether = 16;

// A warp's lanes take 32 elements of one head's sums, and the warps of a block share the parts.
template <typename T>
__global__ void add_parts_kernel(const __grid_constant__ WindowView<T> view, TableGrads<T> grads) {
  __shared__ Acc<T> of_warp[kSummedTogether][kWarp];
  const int head = blockIdx.x % view.heads;
  const int64_t element = int64_t{blockIdx.x / view.heads} * kWarp + threadIdx.x;
  int table = 0;
  for (int t = 0; t < kTables; ++t) {
    if (view.sums.wants(t) && element >= view.sums.starts[t]) table = t;
  }
  const int width = table == kTableBias ? 1 : view.channels;
  const int pitch = table == kTableBias ? 1 : view.sums.channels;
  const int64_t index = element - view.sums.starts[table], line = index / pitch;
  const int64_t channel = index % pitch, axis = line / view.sums.rows;
  const int row = line % view.sums.rows - view.sums.margin;
  const bool exists = channel < width && row >= 0 && row < view.rows && axis < view.axes;

  // The first and the last row also take the clamped ones beyond them.
  const int reach = view.kind == Kind::tables ? *view.most_values - 1 : 0,
            middle = (view.rows - 1) / 2;
  const int before = row == 0 ? max(reach - middle, 0) : 0;
  const int lines = before + 1 + (row + 1 == view.rows ? max(middle + reach - row, 0) : 0);
  Acc<T> sum = 0;
#pragma unroll 8
  for (int i = threadIdx.y; i < view.parts * lines && exists; i += kSummedTogether) {
    sum += view.sums_of(i / lines, head)[element + (i % lines - before) * pitch];
  }
  of_warp[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || !exists) return;
  for (int warp = 1; warp < kSummedTogether; ++warp) sum += of_warp[warp][threadIdx.x];
#pragma unroll
  for (int t = 0; t < kTables; ++t) {
    if (t == table) {
      grads.tables[t].set(view.row_of(axis * view.rows + row, head) * width + channel, sum);
    }
  }
}

// Lays out the sums of the table gradients that belong to a pass, but does not allocate them.
template <Pass pass, typename T>
PartSums<Acc<T>> plan_sums(const WindowView<T>& view, const TermTensors& dterms) {
  PartSums<Acc<T>> sums = {};
  int rows = view.rows;
  if (const int middle = (rows - 1) / 2; view.kind == Kind::tables) {
    sums.margin = std::max(values_of(view.tiers - 1) - 1 - middle, 0);
    rows = sums.margin + std::max(rows, middle + values_of(view.tiers - 1));
  }
  sums.rows = static_cast<int>(ceil_div(rows, kFragment) * kFragment);
  sums.channels = std::max(tuned_channels(view.channels), view.channels);
  for (int t = 0; t < kTables; ++t) {
    const bool wanted = dterms.tables[t] && (t == kTableK) == (pass == Pass::keys);
    const int64_t size = int64_t{view.axes} * sums.rows * (t == kTableBias ? 1 : sums.channels);
    sums.starts[t] = wanted ? sums.size : -1;
    if (wanted) sums.size += ceil_div(size, kWarp) * kWarp;
  }
  return sums;
}

template <typename T>
Teams<Acc<T>> plan_teams(const Launcher& launch, Arena& arena, const WindowView<T>& view,
                         int histograms) {
  if (!view.is_deterministic && view.mean_size() * kRowsPerAtomic < view.rows) histograms = 0;
  const int packs = static_cast<int>(ceil_div(view.channels, kSumWidth<T>));
  const int lanes = lanes_for(std::max(packs, view.axes));
  const int64_t table = view.has_vector_tables() * (view.table_rows + int64_t{1}) * view.channels;
  Teams<Acc<T>> teams{lanes, static_cast<int>(ceil_div(packs, lanes)), histograms,
                      view.table_rows | 1, table};
  if (table &&
      (kVectorTables * table + teams.bins()) * sizeof(Acc<T>) > launch.most_shared_bytes() / 2)
    teams.copies = arena.allocate<Acc<T>>(kVectorTables * table * view.heads);
  return teams;
}

template <Pass pass, typename T>
void run_pass(const Launcher& launch, const Params& params, WindowView<T> view) {
  Arena arena(*params.queries.q);
  using A = Acc<T>;
  view.sums = plan_sums<pass>(view, params.dterms);
  const bool with_sums = view.sums.size > 0;

  Teams<A> teams = plan_teams(launch, arena, view, with_sums + view.sums.wants(kTableV));
  const bool spills = (teams.before_bins() + teams.bins()) * sizeof(A) > launch.most_shared_bytes();
  const int64_t histogram_bytes = teams.bins() * sizeof(A),
                per_part = int64_t{view.heads} * teams.slices;
  const size_t shared_bytes = teams.before_bins() * sizeof(A) + (spills ? 0 : histogram_bytes);
  const auto general = window_general_kernel<T, pass>;

  const std::vector<Tuned<T>> kernels = tuned_kernels<pass>(launch, view);
  int64_t parts = 0, tile = teams.count();
  if (kernels.empty()) {
    const int waves =
        with_sums || teams.staged() || view.kind == Kind::plain ? 1 : kWavesWithoutSums;
    parts = waves * launch.resident_blocks(general, kTeamThreads, shared_bytes) / per_part;
  } else {
    const Tuned<T>& tuned = kernels[0];
    const int blocks = launch.resident_blocks(tuned.kernel, tuned.threads, tuned.shared_bytes);
    parts = std::max(blocks / view.heads, 1) * tuned.parts, tile = tuned.tile;
  }
  if (with_sums) {
    parts = std::min<int64_t>(parts, kScratchBudget / sizeof(A) / view.sums.size / view.heads);
  }
  if (spills) parts = std::min(parts, kScratchBudget / histogram_bytes / per_part);
  parts = std::min(std::max<int64_t>(parts, 1), ceil_div(view.own(pass).count, tile));
  view.parts = static_cast<int>(parts);

  if (with_sums) {
    const int64_t size = parts * view.heads * view.sums.size;
    launch.zero(view.sums.data = arena.allocate<A>(size), size * sizeof(A));
  }
  if (spills) teams.spill = arena.allocate<A>(parts * per_part * teams.bins());
  for (const Tuned<T>& tuned : kernels) {
    note_choice(tuned.name);
    launch(tuned.kernel, ceil_div(parts, tuned.parts) * view.heads, tuned.threads,
           tuned.shared_bytes, view);
    view.served_values = tuned.values;
    view.claims += view.heads;
  }
  if (teams.copies)
    launch(copy_tables_kernel<T>, view.heads * ceil_div(teams.table, kTeamThreads), kTeamThreads, 0,
           view, teams);
  launch(general, parts * per_part, kTeamThreads, shared_bytes, view, teams);
  launch(add_parts_kernel<T>, view.sums.size / kWarp * view.heads, {kWarp, kSummedTogether}, 0,
         view, TableGrads<T>(params.dterms));
}

// Each pass has a file of its own, so that they compile side by side.
#define POINTATTN_INSTANTIATE(pass)                                                   \
  template void run_pass<pass>(const Launcher&, const Params&, WindowView<Half>);     \
  template void run_pass<pass>(const Launcher&, const Params&, WindowView<BFloat16>); \
  template void run_pass<pass>(const Launcher&, const Params&, WindowView<float>);    \
  template void run_pass<pass>(const Launcher&, const Params&, WindowView<double>);

}  // namespace pointattn::attention::window
