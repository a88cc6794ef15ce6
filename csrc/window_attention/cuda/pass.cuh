// Launches a pass: on the tensor cores if its sizes suit them, then in the general kernel unless
// they have done it, and last the sum of the parts' table gradients.
#pragma once

#include "window_attention/cuda/general.cuh"
#include "window_attention/cuda/tensor.cuh"

namespace pointattn {

// Bytes that the parts' table gradients should not exceed, nor the spilt histograms.
constexpr int64_t kScratchBudget = 32 << 20;

// Without table gradients a part is cheap, and more of them even out the blocks' work.
constexpr int kWavesWithoutSums = 8;

constexpr int kSummedTogether = kThreads / kWarp;

template <typename T>
struct TableGrads {
  Scalars<T> targets[kTables];
  int64_t starts[kTables + 1] = {}, sizes[kTables] = {};  // within a part's sums
};

// A warp's lanes take 32 elements, and the warps of a block share the parts.
template <typename T>
__global__ void add_parts_kernel(TableGrads<T> grads, const Acc<T>* sums, int parts) {
  __shared__ Acc<T> of_warp[kSummedTogether][kWarp];
  const int64_t element = int64_t{blockIdx.x} * kWarp + threadIdx.x, size = grads.starts[kTables];
  Acc<T> sum = 0;
#pragma unroll 4
  for (int part = threadIdx.y; part < parts; part += kSummedTogether)
    sum += sums[part * size + element];
  of_warp[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0) return;
  for (int warp = 1; warp < kSummedTogether; ++warp) sum += of_warp[warp][threadIdx.x];
#pragma unroll
  for (int t = 0; t < kTables; ++t) {
    const int64_t index = element - grads.starts[t];
    if (index >= 0 && index < grads.sizes[t]) grads.targets[t].set(index, sum);
  }
}

template <typename T>
struct TensorKernel {
  void (*function)(Sweep<T>) = nullptr;
  size_t shared_bytes = 0;
};

template <Pass pass, typename T>
TensorKernel<T> choose_tensor_kernel(const Launcher& launch, const Sweep<T>& s, bool with_sums) {
  if constexpr (sizeof(T) == 2) {
    if (!s.declined) return {};
    const auto with_terms = [&]<int kChannels, template <typename, int, Pass> class Terms>() {
      using Kernel = TensorSweep<T, kChannels, pass, Terms>;
      return TensorKernel<T>{
          window_tensor_kernel<T, kChannels, pass, Terms>,
          sizeof(typename Kernel::Shared) + Kernel::Terms::extra_bytes(s, with_sums)};
    };
    const auto with_channels = [&]<int kChannels>() {
      return s.has_vector_tables() ? with_terms.template operator()<kChannels, TableTerms>()
                                   : with_terms.template operator()<kChannels, BiasTerms>();
    };
    const int channels = tensor_channels(s.channels);
    const TensorKernel<T> kernel = channels == 16   ? with_channels.template operator()<16>()
                                   : channels == 32 ? with_channels.template operator()<32>()
                                                    : with_channels.template operator()<64>();
    if (kernel.shared_bytes <= launch.most_shared_bytes()) return kernel;
  }
  return {};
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
  TableGrads<T> tables;
  for (int t = 0; t < kTables; ++t) {
    if (grads.tables[t] && (t == kTableK) == (pass == Pass::keys)) {
      tables.targets[t] = Scalars<T>(grads.tables[t]);
      tables.sizes[t] = grads.tables[t]->numel();
    }
    tables.starts[t + 1] = tables.starts[t] + ceil_div(tables.sizes[t], kWarp) * kWarp;
  }
  s.sums_per_part = tables.starts[kTables];
  const bool with_sums = s.sums_per_part > 0;

  Teams<A> teams = plan_teams(launch, s, with_sums + (tables.sizes[kTableV] > 0));
  const int64_t histogram_bytes = teams.bins() * sizeof(A),
                per_part = int64_t{s.heads} * teams.slices;
  const int64_t fixed_bytes = teams.before_bins() * sizeof(A);
  const bool spills = fixed_bytes + histogram_bytes > launch.most_shared_bytes();
  const size_t shared_bytes = fixed_bytes + (spills ? 0 : histogram_bytes);
  const auto general = window_general_kernel<T, pass>;

  const TensorKernel<T> tensor = choose_tensor_kernel<pass>(launch, s, with_sums);
  const int64_t resident =
      tensor.function ? launch.resident_blocks(tensor.function, kSweepThreads, tensor.shared_bytes)
                      : launch.resident_blocks(general, kTeamThreads, shared_bytes);
  int64_t parts =
      (with_sums ? 1 : kWavesWithoutSums) * resident / (tensor.function ? s.heads : per_part);
  if (with_sums) parts = std::min<int64_t>(parts, kScratchBudget / sizeof(A) / s.sums_per_part);
  if (spills) parts = std::min(parts, kScratchBudget / histogram_bytes / per_part);
  const int64_t tiles = ceil_div(s.points, tensor.function ? kTile : teams.count());
  s.parts = static_cast<int>(parts = std::min(std::max<int64_t>(parts, 1), tiles));

  const Tensor sums = empty(like, {parts, s.sums_per_part}, acc_type(like));
  const Tensor spill = empty(like, {spills ? parts * per_part : 0, teams.bins()}, acc_type(like));
  if (spills) teams.spill = output_data<A>(spill);
  for (int t = 0; t < kTables; ++t) {
    s.sums[t] = tables.sizes[t] ? output_data<A>(sums) + tables.starts[t] : nullptr;
  }
  if (tensor.function) {
    launch(tensor.function, parts * s.heads, kSweepThreads, tensor.shared_bytes, s);
  } else {
    s.declined = nullptr;
  }
  launch(general, parts * per_part, kTeamThreads, shared_bytes, s, teams);
  launch(add_parts_kernel<T>, s.sums_per_part / kWarp, {kWarp, kSummedTogether}, 0, tables,
         input_data<A>(sums), s.parts);
}

// Each pass has a file of its own, so that they compile side by side.
#define POINTATTN_INSTANTIATE(pass)                                                               \
  template void run_pass<pass>(const Launcher&, const Tensor&, Sweep<Half>, const Operands&);     \
  template void run_pass<pass>(const Launcher&, const Tensor&, Sweep<BFloat16>, const Operands&); \
  template void run_pass<pass>(const Launcher&, const Tensor&, Sweep<float>, const Operands&);    \
  template void run_pass<pass>(const Launcher&, const Tensor&, Sweep<double>, const Operands&);

}  // namespace pointattn
