// Launches a pass: in a tuned kernel if its sizes suit one, then in the general kernel unless
// that has done it, and last the sum of the parts' table gradients.
#pragma once

#include "attention/window/cuda/general.cuh"
#include "attention/window/cuda/tuned.cuh"

namespace pointattn::attention::window {

// Bytes that the parts' table gradients should not exceed, nor the spilt histograms.
constexpr int64_t kScratchBudget = 32 << 20;

// Without table gradients a part of the general kernel is cheap, and more even out the work.
constexpr int kWavesWithoutSums = 8;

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
  const int64_t channel = index % pitch, row = line % view.sums.rows, axis = line / view.sums.rows;
  const bool exists = channel < width && row < view.rows && axis < view.axes;

  Acc<T> sum = 0;
#pragma unroll 8
  for (int part = threadIdx.y; part < view.parts && exists; part += kSummedTogether) {
    sum += view.sums_of(part, head)[element];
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
  sums.rows = static_cast<int>(ceil_div(view.rows, kFragment) * kFragment);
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
Teams<Acc<T>> plan_teams(const Launcher& launch, const WindowView<T>& view, int histograms) {
  const int packs = view.channels / kSumWidth<T>, lanes = lanes_for(std::max(packs, view.axes));
  const int64_t table = view.has_vector_tables() ? int64_t{view.table_rows} * view.channels : 0;
  const bool fits = kVectorTables * table * sizeof(Acc<T>) <= launch.most_shared_bytes() / 2;
  return {lanes, static_cast<int>(ceil_div(packs, lanes)), histograms, view.table_rows | 1,
          fits ? static_cast<int>(table) : 0};
}

template <Pass pass, typename T>
void run_pass(const Launcher& launch, const Params& params, WindowView<T> view) {
  const Tensor& like = *params.queries.q;
  using A = Acc<T>;
  view.sums = plan_sums<pass>(view, params.dterms);
  const bool with_sums = view.sums.size > 0;

  Teams<A> teams = plan_teams(launch, view, with_sums + view.sums.wants(kTableV));
  const int64_t histogram_bytes = teams.bins() * sizeof(A),
                per_part = int64_t{view.heads} * teams.slices;
  const int64_t fixed_bytes = teams.before_bins() * sizeof(A);
  const bool spills = fixed_bytes + histogram_bytes > launch.most_shared_bytes();
  const size_t shared_bytes = fixed_bytes + (spills ? 0 : histogram_bytes);
  const auto general = window_general_kernel<T, pass>;

  const Tuned<T> tuned = view.declined ? choose_tuned<pass>(launch, view) : Tuned<T>{};
  int64_t parts = 0;
  if (tuned.kernel) {
    const int blocks = launch.resident_blocks(tuned.kernel, tuned.threads, tuned.shared_bytes);
    parts = std::max(blocks / view.heads, 1) * tuned.parts;
  } else {
    const int blocks = launch.resident_blocks(general, kTeamThreads, shared_bytes);
    parts = (with_sums ? 1 : kWavesWithoutSums) * blocks / per_part;
    view.declined = nullptr;
  }
  if (with_sums) {
    parts = std::min<int64_t>(parts, kScratchBudget / sizeof(A) / view.sums.size / view.heads);
  }
  if (spills) parts = std::min(parts, kScratchBudget / histogram_bytes / per_part);
  const int64_t tiles = ceil_div(view.points, tuned.kernel ? tuned.tile : teams.count());
  view.parts = static_cast<int>(parts = std::min(std::max<int64_t>(parts, 1), tiles));

  const Tensor sums = empty(like, {parts, view.heads, view.sums.size}, acc_type(like));
  const Tensor spill = empty(like, {spills ? parts * per_part : 0, teams.bins()}, acc_type(like));
  view.sums.data = output_data<A>(sums);
  if (spills) teams.spill = output_data<A>(spill);
  if (tuned.kernel) {
    launch(tuned.kernel, ceil_div(parts, tuned.parts) * view.heads, tuned.threads,
           tuned.shared_bytes, view);
  }
  if (is_watched()) {
    note_choice(tuned.kernel && !launch.read(view.declined) ? tuned.name : "window.general");
  }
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
