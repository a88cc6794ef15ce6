// The Terms of a call with vector tables, all as matrix products; docs/window_attention.md derives
// them. table_products.cuh serves the pairs, and table_histograms.cuh the sums over them.
#pragma once

#include "attention/window/cuda/table_histograms.cuh"
#include "attention/window/cuda/table_products.cuh"

namespace pointattn::attention::window {

template <typename T, typename Traits, Pass pass>
class TableTerms : public TableProducts<T, Traits, pass>, public TableHistograms<T, Traits, pass> {
 public:
  static constexpr bool kHasValues = true;
  static constexpr const char* kName = Traits::kIsFixed ? "window.tables.cubic" : "window.tables";

  using Context = TableContext<T, Traits>;
  using Products = TableProducts<T, Traits, pass>;
  using Histograms = TableHistograms<T, Traits, pass>;
  using Own = typename Context::Own;
  using Others = typename Context::Others;

  union Shared {
    typename Products::Shared products;      // during a sweep
    typename Histograms::Shared histograms;  // after it
  };

  static size_t extra_bytes(const WindowView<T>&, bool) { return 0; }

  // Columns that are never written must still be finite.
  __device__ TableTerms(const WindowView<T>& view, Shared& shared, float*, const Own& own,
                        const Others& others)
      : Products({view, own, others}, shared.products),
        Histograms({view, own, others}),
        shared_(shared) {
    for (int i = threadIdx.x; i < sizeof(Shared) / sizeof(uint4); i += Traits::kThreads) {
      reinterpret_cast<uint4*>(&shared)[i] = {};
    }
  }

  __device__ __forceinline__ void begin_tile() { Products::project_own(), Histograms::reset(); }

  __device__ __forceinline__ void end_tile(typename Histograms::Result& result) {
    if constexpr (pass == Pass::forward) {
      Histograms::add_values(result, shared_.products.own);
    } else {
      Histograms::add_gradients(result, shared_.histograms);
    }
  }

  __device__ void finish() const {}

 private:
  Shared& shared_;
};

}  // namespace pointattn::attention::window
