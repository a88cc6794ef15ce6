// The instances of the kernels with tables, and the shared memory that each takes.
#pragma once

#include "attention/window/cuda/lookup.cuh"
#include "attention/window/cuda/tensor.cuh"

namespace pointattn::attention::window {

template <typename T>
struct Tuned {
  void (*kernel)(WindowView<T>) = nullptr;
  int threads = 0;
  size_t shared_bytes = 0;
  int tile = 0;  // positions
  const char* name = nullptr;
  int parts = 1;  // of a block
  int values = 0;
};

// SphereFormer's and Swin3D's tables, with their usual bins and with up to twice as many.
using Cubic = Traits<16, 3, kAllVectorTables, 1>;
using FineCubic = Traits<16, 3, kAllVectorTables, 2>;

constexpr int kMostLookupChannels = 64;

template <int kMost = 128, typename F>
auto dispatch_channels(int channels, F f) {
  if (channels <= 16) return f.template operator()<16>();
  if (channels <= 32) return f.template operator()<32>();
  if constexpr (kMost > 64) {
    if (channels > 96) return f.template operator()<128>();
    if (channels > 64) return f.template operator()<96>();
  }
  return f.template operator()<64>();
}

// Calls f<Traits, Terms>() for the tensor-core kernel that serves any sizes of this kind.
template <typename T, typename F>
auto dispatch_terms(const WindowView<T>& view, Kind kind, F f) {
  if (view.axes > kTunedAxes)
    return f.template operator()<Traits<16, kMostTableAxes>, TableTerms>();
  return dispatch_channels(view.channels, [&]<int kChannels>() {
    return kind == Kind::tables ? f.template operator()<Traits<kChannels>, TableTerms>()
                                : f.template operator()<Traits<kChannels>, BiasTerms>();
  });
}

template <typename Traits, Pass pass, template <typename, typename, Pass> class Terms, typename T>
size_t tensor_bytes(const WindowView<T>& view, bool with_sums) {
  using Kernel = TensorSweep<T, Traits, pass, Terms>;
  return sizeof(typename Kernel::Shared) + Kernel::Terms::extra_bytes(view, with_sums);
}

// How many warp groups fit into a block of the look-up kernel.
template <typename Traits, Pass pass>
int count_warp_groups(const Launcher& launch, const WindowView<float>& view, bool with_sums) {
  using Kernel = LookupSweep<Traits, pass>;
  const int most = kMostLookupThreads / Kernel::kWarpGroupThreads;
  const int room = launch.most_shared_bytes() / int{sizeof(float)} - Kernel::table_size(view);
  return with_sums ? std::min(most, room / Bins<Traits, pass>::size(view)) : most;
}

// Whether all passes of a kernel of this kind fit into shared memory.
template <typename T>
bool fits_shared(const Launcher& launch, const WindowView<T>& view, Kind kind) {
  if constexpr (sizeof(T) == 2) {
    const auto most_bytes =
        [&]<typename Traits, template <typename, typename, Pass> class Terms>() {
          return std::max({tensor_bytes<Traits, Pass::forward, Terms>(view, false),
                           tensor_bytes<Traits, Pass::queries, Terms>(view, true),
                           tensor_bytes<Traits, Pass::keys, Terms>(view, false)});
        };
    return dispatch_terms(view, kind, most_bytes) <= launch.most_shared_bytes();
  } else if constexpr (sizeof(T) == 4) {
    return dispatch_channels<kMostLookupChannels>(view.channels, [&]<int kChannels>() {
      return count_warp_groups<Traits<kChannels>, Pass::queries>(launch, view, true) > 0;
    });
  }
  return false;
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

// The kernels with tables that share the tiles of a pass, in their order.
template <Pass pass, typename T>
std::vector<Tuned<T>> tuned_kernels(const Launcher& launch, const WindowView<T>& view) {
  const bool is_cubic = view.tiers > 1;
  std::vector<Tuned<T>> kernels;
  if (view.kind == Kind::none || view.kind == Kind::plain) return kernels;
  if constexpr (std::is_same_v<T, float>) {
    if (is_cubic) return {lookup_kernel<Cubic, pass>(launch, view)};
    return {dispatch_channels<kMostLookupChannels>(view.channels, [&]<int kChannels>() {
      return lookup_kernel<Traits<kChannels>, pass>(launch, view);
    })};
  } else if constexpr (sizeof(T) == 2) {
    const auto add = [&]<typename Traits, template <typename, typename, Pass> class Terms>() {
      kernels.push_back({window_tensor_kernel<T, Traits, pass, Terms>, Traits::kThreads,
                         tensor_bytes<Traits, pass, Terms>(view, view.sums.size > 0), Traits::kTile,
                         Terms<T, Traits, pass>::kName, 1, Traits::kValues});
    };
    static_assert(sizeof(typename TensorSweep<T, FineCubic, pass, TableTerms>::Shared) <= 99 << 10);
    if (is_cubic) add.template operator()<Cubic, TableTerms>();
    dispatch_terms(view, view.kind, add);
    if (is_cubic) add.template operator()<FineCubic, TableTerms>();
  }
  return kernels;
}

}  // namespace pointattn::attention::window
