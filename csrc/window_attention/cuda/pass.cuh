// Launches a pass: in a tuned kernel if its sizes suit one, then in the general kernel unless
// that has done it, and last the sum of the parts' table gradients.
#pragma once

#include "window_attention/cuda/general.cuh"
#include "window_attention/cuda/tuned.cuh"

namespace pointattn {

// Bytes that the parts' table gradients should not exceed, nor the spilt histograms.
constexpr int64_t kScratchBudget = 32 << 20;

// Without table gradients a part of the general kernel is cheap, and more even out the work.
constexpr int kWavesWithoutSums = 8;

constexpr int kSummedTogether = 16;

template <typename T>
struct TableGrads {
  Scalars<T> targets[kTables];
};

// A warp's lanes take 32 elements of one head's sums, and the warps of a block share the parts.
template <typename T>
__global__ void add_parts_kernel(const __grid_constant__ Sweep<T> s, TableGrads<T> grads) {
  __shared__ Acc<T> of_warp[kSummedTogether][kWarp];
  const int head = blockIdx.x % s.heads;
  const int64_t element = int64_t{blockIdx.x / s.heads} * kWarp + threadIdx.x;
  int table = 0;
  for (int t = 0; t < kTables; ++t) {
    if (s.sums.wants(t) && element >= s.sums.starts[t]) table = t;
  }
  const int width = table == kTableBias ? 1 : s.channels;
  const int pitch = table == kTableBias ? 1 : s.sums.channels;
  const int64_t index = element - s.sums.starts[table], line = index / pitch;
  const int64_t channel = index % pitch, row = line % s.sums.rows, axis = line / s.sums.rows;
  const bool exists = channel < width && row < s.rows && axis < s.axes;

  Acc<T> sum = 0;
#pragma unroll 8
  for (int part = threadIdx.y; part < s.parts && exists; part += kSummedTogether) {
    sum += s.sums_of(part, head)[element];
  }
  of_warp[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || !exists) return;
  for (int warp = 1; warp < kSummedTogether; ++warp) sum += of_warp[warp][threadIdx.x];
#pragma unroll
  for (int t = 0; t < kTables; ++t) {
    if (t == table) {
      grads.targets[t].set(s.row_of(axis * s.rows + row, head) * width + channel, sum);
    }
  }
}

// Lays out the sums of the table gradients that belong to a pass, but does not allocate them.
template <Pass pass, typename T>
PartSums<Acc<T>> plan_sums(const Sweep<T>& s, const Operands& grads) {
  PartSums<Acc<T>> sums = {};
  sums.rows = static_cast<int>(ceil_div(s.rows, kBlock) * kBlock);
  sums.channels = std::max(tuned_channels(s.channels), s.channels);
  for (int t = 0; t < kTables; ++t) {
    const bool wanted = grads.tables[t] && (t == kTableK) == (pass == Pass::keys);
    const int64_t size = int64_t{s.axes} * sums.rows * (t == kTableBias ? 1 : sums.channels);
    sums.starts[t] = wanted ? sums.size : -1;
    if (wanted) sums.size += ceil_div(size, kWarp) * kWarp;
  }
  return sums;
}

template <typename T>
Teams<Acc<T>> plan_teams(const Launcher& launch, const Sweep<T>& s, int histograms) {
  const int packs = s.channels / kSumWidth<T>, lanes = lanes_for(std::max(packs, s.axes));
  const int64_t table = s.has_vector_tables() ? int64_t{s.slots()} * s.channels : 0;
  const bool fits = kVectorTables * table * sizeof(Acc<T>) <= launch.most_shared_bytes() / 2;
  return {lanes, static_cast<int>(ceil_div(packs, lanes)), histograms, s.slots() | 1,
          fits ? static_cast<int>(table) : 0};
}

template <Pass pass, typename T>
void run_pass(const Launcher& launch, const Tensor& like, Sweep<T> s, const Operands& grads) {
  using A = Acc<T>;
  s.sums = plan_sums<pass>(s, grads);
  const bool with_sums = s.sums.size > 0;

  Teams<A> teams = plan_teams(launch, s, with_sums + s.sums.wants(kTableV));
  const int64_t histogram_bytes = teams.bins() * sizeof(A),
                per_part = int64_t{s.heads} * teams.slices;
  const int64_t fixed_bytes = teams.before_bins() * sizeof(A);
  const bool spills = fixed_bytes + histogram_bytes > launch.most_shared_bytes();
  const size_t shared_bytes = fixed_bytes + (spills ? 0 : histogram_bytes);
  const auto general = window_general_kernel<T, pass>;

  const Tuned<T> tuned = s.declined ? choose_tuned<pass>(launch, s) : Tuned<T>{};
  int64_t parts = 0;
  if (tuned.kernel) {
    const int blocks = launch.resident_blocks(tuned.kernel, tuned.threads, tuned.shared_bytes);
    parts = std::max(blocks / s.heads, 1) * tuned.parts;
  } else {
    const int blocks = launch.resident_blocks(general, kTeamThreads, shared_bytes);
    parts = (with_sums ? 1 : kWavesWithoutSums) * blocks / per_part;
    s.declined = nullptr;
  }
  if (with_sums) {
    parts = std::min<int64_t>(parts, kScratchBudget / sizeof(A) / s.sums.size / s.heads);
  }
  if (spills) parts = std::min(parts, kScratchBudget / histogram_bytes / per_part);
  const int64_t tiles = ceil_div(s.points, tuned.kernel ? tuned.tile : teams.count());
  s.parts = static_cast<int>(parts = std::min(std::max<int64_t>(parts, 1), tiles));

  const Tensor sums = empty(like, {parts, s.heads, s.sums.size}, acc_type(like));
  const Tensor spill = empty(like, {spills ? parts * per_part : 0, teams.bins()}, acc_type(like));
  s.sums.data = output_data<A>(sums);
  if (spills) teams.spill = output_data<A>(spill);
  if (tuned.kernel) {
    launch(tuned.kernel, ceil_div(parts, tuned.parts) * s.heads, tuned.threads, tuned.shared_bytes,
           s);
  }
  launch(general, parts * per_part, kTeamThreads, shared_bytes, s, teams);

  TableGrads<T> targets;
  for (int t = 0; t < kTables; ++t) targets.targets[t] = Scalars<T>(grads.tables[t]);
  launch(add_parts_kernel<T>, s.sums.size / kWarp * s.heads, {kWarp, kSummedTogether}, 0, s,
         targets);
}

// Each pass has a file of its own, so that they compile side by side.
#define POINTATTN_INSTANTIATE(pass)                                                               \
  template void run_pass<pass>(const Launcher&, const Tensor&, Sweep<Half>, const Operands&);     \
  template void run_pass<pass>(const Launcher&, const Tensor&, Sweep<BFloat16>, const Operands&); \
  template void run_pass<pass>(const Launcher&, const Tensor&, Sweep<float>, const Operands&);    \
  template void run_pass<pass>(const Launcher&, const Tensor&, Sweep<double>, const Operands&);

}  // namespace pointattn
