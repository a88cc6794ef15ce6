// Chooses the tuned kernel of a pass: the tensor cores for half types, look-ups for float32.
#pragma once

#include "attention/window/cuda/lookup.cuh"
#include "attention/window/cuda/tensor.cuh"
#include "core/choices.h"

namespace pointattn::attention::window {

template <typename T>
struct Tuned {
  void (*kernel)(WindowView<T>) = nullptr;
  int threads = 0;
  size_t shared_bytes = 0;
  int tile = 0;  // positions
  const char* name = nullptr;
  int parts = 1;  // of a block
};

template <typename F>
auto dispatch_channels(int channels, F f) {
  channels = tuned_channels(channels);
  return channels == 16   ? f.template operator()<16>()
         : channels == 32 ? f.template operator()<32>()
                          : f.template operator()<64>();
}

// How many warp groups fit into a block of the look-up kernel.
template <typename Traits, Pass pass>
int count_warp_groups(const Launcher& launch, const WindowView<float>& view, bool with_sums) {
  using Kernel = LookupSweep<Traits, pass>;
  const int most = kMostLookupThreads / Kernel::kWarpGroupThreads;
  const int room = launch.most_shared_bytes() / int{sizeof(float)} - Kernel::table_size(view);
  return with_sums ? std::min(most, room / Bins<Traits, pass>::size(view)) : most;
}

template <typename T>
bool suits_tuned_kernels(const Launcher& launch, const WindowView<T>& view) {
  const char* const kind = sizeof(T) > 2              ? "window.lookup"
                           : view.has_vector_tables() ? "window.tables"
                                                      : "window.bias";
  if (!tuned_channels(view.channels) || view.axes > kTunedAxes || !may_choose(kind)) return false;
  if constexpr (std::is_same_v<T, float>) {
    // All passes or none, so that they find the same logits.
    return view.rows <= kLookupRows && dispatch_channels(view.channels, [&]<int kChannels>() {
             return count_warp_groups<Traits<kChannels>, Pass::queries>(launch, view, true) > 0;
           });
  }
  return sizeof(T) == 2 && view.rows <= (view.has_vector_tables() ? kMostTableRows : kMostBiasRows);
}

template <typename Traits, Pass pass>
Tuned<float> lookup_kernel(const Launcher& launch, const WindowView<float>& view) {
  using Kernel = LookupSweep<Traits, pass>;
  const bool with_sums = view.sums.size > 0;
  const int warp_groups = count_warp_groups<Traits, pass>(launch, view, with_sums);
  const int floats =
      Kernel::table_size(view) + with_sums * warp_groups * Bins<Traits, pass>::size(view);
  return {window_lookup_kernel<Traits, pass>,
          warp_groups * Kernel::kWarpGroupThreads,
          floats * sizeof(float),
          kWarpGroupPoints,
          Traits::kIsFixed ? "window.lookup.cubic" : "window.lookup",
          warp_groups};
}

template <typename Traits, Pass pass, template <typename, typename, Pass> class Terms, typename T>
Tuned<T> tensor_kernel(const Launcher& launch, const WindowView<T>& view) {
  using Kernel = TensorSweep<T, Traits, pass, Terms>;
  const size_t bytes =
      sizeof(typename Kernel::Shared) + Kernel::Terms::extra_bytes(view, view.sums.size > 0);
  if (bytes > launch.most_shared_bytes()) return {};
  return {window_tensor_kernel<T, Traits, pass, Terms>, Traits::kThreads, bytes, Traits::kTile,
          Kernel::Terms::kName};
}

// SphereFormer's and Swin3D's tables.
using Cubic = Traits<16, 3, kAllVectorTables, 48>;

// For a view that suits. There may be none, if the GPU has too little shared memory.
template <Pass pass, typename T>
Tuned<T> choose_tuned(const Launcher&, const WindowView<T>&) {
  return {};
}

template <Pass pass>
Tuned<float> choose_tuned(const Launcher& launch, const WindowView<float>& view) {
  if (Cubic::fits(view) && may_choose("window.lookup.cubic")) {
    return lookup_kernel<Cubic, pass>(launch, view);
  }
  return dispatch_channels(view.channels, [&]<int kChannels>() {
    return lookup_kernel<Traits<kChannels>, pass>(launch, view);
  });
}

template <Pass pass, typename T>
  requires(sizeof(T) == 2)
Tuned<T> choose_tuned(const Launcher& launch, const WindowView<T>& view) {
  if (Cubic::fits(view) && view.rows <= Cubic::kRows && may_choose("window.tables.cubic")) {
    return tensor_kernel<Cubic, pass, TableTerms>(launch, view);
  }
  return dispatch_channels(view.channels, [&]<int kChannels>() {
    return view.has_vector_tables()
               ? tensor_kernel<Traits<kChannels>, pass, TableTerms>(launch, view)
               : tensor_kernel<Traits<kChannels>, pass, BiasTerms>(launch, view);
  });
}

}  // namespace pointattn::attention::window
