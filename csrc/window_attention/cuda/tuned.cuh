// Chooses the tuned kernel of a pass: the tensor cores for half types, look-ups for float32.
#pragma once

#include "window_attention/cuda/lookup.cuh"
#include "window_attention/cuda/tensor.cuh"

namespace pointattn {

template <typename T>
struct Tuned {
  void (*kernel)(Sweep<T>) = nullptr;
  int threads = 0;
  size_t shared_bytes = 0;
  int tile = 0;   // positions
  int parts = 1;  // of a block
};

template <typename F>
auto dispatch_channels(int channels, F f) {
  channels = tuned_channels(channels);
  return channels == 16   ? f.template operator()<16>()
         : channels == 32 ? f.template operator()<32>()
                          : f.template operator()<64>();
}

constexpr unsigned kQueryTable = 1 << kTableQ, kAllVectors = (1 << kVectorTables) - 1;

// How many crews fit into a block of the look-up kernel.
template <typename Shape, Pass pass>
int count_crews(const Launcher& launch, const Sweep<float>& s, bool with_sums) {
  using Kernel = LookupSweep<Shape, pass>;
  const int most = kMostLookupThreads / Kernel::kCrewThreads;
  const int room = launch.most_shared_bytes() / int{sizeof(float)} - Kernel::table_size(s);
  return with_sums ? std::min(most, room / Bins<Shape, pass>::size(s)) : most;
}

template <typename T>
bool suits_tuned_kernels(const Launcher& launch, const Sweep<T>& s) {
  if (!tuned_channels(s.channels) || s.axes > kTunedAxes) return false;
  if constexpr (std::is_same_v<T, float>) {
    // All passes or none, so that they find the same logits.
    return s.rows <= kLookupRows && dispatch_channels(s.channels, [&]<int kChannels>() {
             return count_crews<Shape<kChannels>, Pass::queries>(launch, s, true) > 0;
           });
  }
  return sizeof(T) == 2 && s.rows <= (s.has_vector_tables() ? kMostTableRows : kMostBiasRows);
}

template <typename Shape, Pass pass>
Tuned<float> lookup_kernel(const Launcher& launch, const Sweep<float>& s) {
  using Kernel = LookupSweep<Shape, pass>;
  const bool with_sums = s.sums.size > 0;
  const int crews = count_crews<Shape, pass>(launch, s, with_sums);
  const int floats = Kernel::table_size(s) + with_sums * crews * Bins<Shape, pass>::size(s);
  return {window_lookup_kernel<Shape, pass>, crews * Kernel::kCrewThreads, floats * sizeof(float),
          kCrewPoints, crews};
}

template <typename Shape, Pass pass, template <typename, typename, Pass> class Terms, typename T>
Tuned<T> tensor_kernel(const Launcher& launch, const Sweep<T>& s) {
  using Kernel = TensorSweep<T, Shape, pass, Terms>;
  const size_t bytes =
      sizeof(typename Kernel::Shared) + Kernel::Terms::extra_bytes(s, s.sums.size > 0);
  if (bytes > launch.most_shared_bytes()) return {};
  return {window_tensor_kernel<T, Shape, pass, Terms>, Shape::kThreads, bytes, Shape::kTile};
}

// For a sweep that suits. There may be none, if the GPU has too little shared memory.
template <Pass pass, typename T>
Tuned<T> choose_tuned(const Launcher& launch, const Sweep<T>& s) {
  // SphereFormer's and Swin3D's tables.
  using Cubic = Shape<16, 3, kAllVectors, 48>;
  return dispatch_channels(s.channels, [&]<int kChannels>() -> Tuned<T> {
    using Any = Shape<kChannels>;
    if constexpr (std::is_same_v<T, float>) {
      return Cubic::fits(s) ? lookup_kernel<Cubic, pass>(launch, s)
                            : lookup_kernel<Any, pass>(launch, s);
    } else if constexpr (sizeof(T) == 2) {
      if (!s.has_vector_tables()) return tensor_kernel<Any, pass, BiasTerms>(launch, s);
      if (Cubic::fits(s) && s.rows <= Cubic::kRows) {
        return tensor_kernel<Cubic, pass, TableTerms>(launch, s);
      }
      if constexpr (kChannels > 16) {
        // The positions of vision transformers, by row and by column.
        using Image = Shape<kChannels, 2, kQueryTable, 64, kChannels == 32 ? 128 : 64>;
        if (Image::fits(s)) return tensor_kernel<Image, pass, TableTerms>(launch, s);
      }
      return tensor_kernel<Any, pass, TableTerms>(launch, s);
    } else {
      return {};
    }
  });
}

}  // namespace pointattn
