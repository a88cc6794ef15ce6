// Launches the plain kernel, and those before and after its backward pass.
#pragma once

#include "attention/window/cuda/choice.cuh"
#include "attention/window/cuda/plain_sweep.cuh"

namespace pointattn::attention::window {

// A team of `lanes` threads takes a query and head, and also clears its sums of dq.
template <typename T, int V>
__global__ void summarise_kernel(const __grid_constant__ PlainCall<T> call, int lanes) {
  const WindowView<T>& view = call.view;
  const int64_t rows = int64_t{view.of_queries.count} * view.heads;
  const int64_t team = global_thread() >> __popc(lanes - 1), own = min(team, rows - 1);
  const int lane = threadIdx.x & (lanes - 1), position = own / view.heads,
            head = own - int64_t{position} * view.heads;
  const int point = view.of_queries.members[position].point;
  Summary<float> summary = view.template summarise<V>(point, head, lane, lanes);
  summary.lse = lse_of<T>(summary);
  if (team >= rows) return;
  const int64_t row = add_product(position, head, view.of_queries.count);
  if (lane == 0) view.summaries[row] = summary;
  for (int unit = lane; unit < call.dq.units; unit += lanes)
    call.dq.data[row * call.dq.units + unit] = {};
}

// A thread takes a unit of the sums, and a block's threads take all heads of a few queries.
template <typename T>
__global__ void write_dq_kernel(const __grid_constant__ PlainCall<T> call) {
  const WindowView<T>& view = call.view;
  const int64_t own = global_thread() / call.dq.units, position = own / view.heads;
  const int unit = global_thread() - own * call.dq.units, head = own - position * view.heads;
  if (position >= view.of_queries.count) return;
  const int64_t row = add_product(position, head, view.of_queries.count);
  const Pack<float, 4> dq = load<4>(call.dq.data[row * call.dq.units + unit].values) * view.scale;
  T* const target = view.dq + view.result_at(view.of_queries.members[position].point, head);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int channel = DqSums::channel_of(unit) + 8 * half;
    if (channel < view.channels) {
      *reinterpret_cast<uint32_t*>(target + channel) = rounded<T>(dq[2 * half], dq[2 * half + 1]);
    }
  }
  if (!isfinite(sum_lanes(dq))) view.leave(Pass::queries, head, position, Left::result);
}

template <typename T, int kChannels = kFragment, typename F>
auto dispatch_plain(int channels, F f) {
  if constexpr (kChannels < kMostPlainChannels) {
    constexpr int kNext = sizeof(T) == 2 && kChannels < 32 ? kChannels + 8 : 2 * kChannels;
    if (channels > kChannels) return dispatch_plain<T, kNext>(channels, f);
  }
  return f.template operator()<kChannels>();
}

template <int kChannels, Pass pass, bool kAddsDq = false, typename T>
void launch_plain(const Launcher& launch, PlainCall<T> call) {
  const auto launch_as = [&]<Form form>() {
    using Kernel = PlainSweep<T, kChannels, pass, kAddsDq, form>;
    constexpr size_t kBytes = sizeof(typename Kernel::Shared);
    static_assert(kBytes <= (Kernel::kIsFed                           ? 227
                             : form == Form::turing && sizeof(T) == 2 ? 64
                                                                      : 99)
                                << 10);
    // The large tiles of feeders are halved while processors would stay idle.
    const unsigned most = Kernel::kIsFed ? launch.attribute(cudaDevAttrMultiProcessorCount) : ~0u;
    const int64_t count = call.view.own(pass).count, ways = call.view.heads * Kernel::kShape.slices;
    for (call.tile = Kernel::kShape.tile();; call.tile /= 2) {
      call.items = ceil_div(count, call.tile) * ways;
      if (!Kernel::kIsFed || call.tile <= 128 || call.items > most / 2) break;
    }
    if (Kernel::kIsFed) note_choice("window.plain.fed");
    launch(window_plain_kernel<T, kChannels, pass, kAddsDq, Kernel::kIsFed>,
           std::min(call.items, most), Kernel::kShape.threads(), kBytes, call);
  };
  note_choice(kAddsDq ? "window.plain.one_pass" : "window.plain");
  if (launch.architecture() < 80) return launch_as.template operator()<Form::turing>();
  constexpr int kFedTile = plain_shape<T>(kChannels, pass, kAddsDq, Form::fed).tile();
  takes_feeders(launch, call.view, kFedTile) ? launch_as.template operator()<Form::fed>()
                                             : launch_as.template operator()<Form::usual>();
}

template <typename T>
void summarise(const Launcher& launch, const PlainCall<T>& call) {
  const int lanes = lanes_for(ceil_div(call.view.channels, kLoadWidth<T>));
  const int64_t threads = int64_t{call.view.of_queries.count} * call.view.heads * lanes;
  launch(call.has_wide_packs ? summarise_kernel<T, kLoadWidth<T>> : summarise_kernel<T, kPlainPack>,
         ceil_div(threads, kThreads), kThreads, 0, call, lanes);
}

template <typename T>
void run_plain(const Launcher& launch, Arena& arena, const WindowView<T>& view, bool adds_dq) {
  PlainCall<T> call{
      view, {.count = view.of_queries.count}, view.template has_packs<kLoadWidth<T>>()};
  dispatch_plain<T>(view.channels, [&]<int kChannels>() {
    if (!view.summaries) return launch_plain<kChannels, Pass::forward>(launch, call);
    if constexpr (sizeof(T) == 2 && kChannels <= kMostOnePassChannels) {
      if (adds_dq) {
        call.dq.units = DqSums::units_for(view.channels);
        const int64_t units = int64_t{view.of_queries.count} * view.heads * call.dq.units;
        call.dq.data = arena.allocate<Pack<float, 4>>(units);
        summarise(launch, call);
        launch_plain<kChannels, Pass::keys, true>(launch, call);
        return launch(write_dq_kernel<T>, ceil_div(units, kThreads), kThreads, 0, call);
      }
    }
    summarise(launch, call);
    launch_plain<kChannels, Pass::queries>(launch, call);
    launch_plain<kChannels, Pass::keys>(launch, call);
  });
}

// Each type has a file of its own, so that they compile side by side.
#define POINTATTN_INSTANTIATE_PLAIN(T) \
  template void run_plain(const Launcher&, Arena&, const WindowView<T>&, bool);

}  // namespace pointattn::attention::window
