// The Terms of a call with vector tables, all as matrix products; docs/window_attention.md derives
// them. table_products.cuh serves the pairs, and table_histograms.cuh the sums over them.
#pragma once

#include "attention/window/cuda/table_histograms.cuh"
#include "attention/window/cuda/table_products.cuh"

namespace pointattn::attention::window {

template <typename T, typename Traits, Pass pass>
class TableTerms : public NoTerms<Traits> {
 public:
  static constexpr int kBlocksPerSm =
      Traits::kChannels == 16 && !Traits::kIsLarge && pass != Pass::queries ? 3 : 2;
  static constexpr bool kHasValues = true;
  static constexpr const char* kName = Traits::kIsFixed ? "window.tables.cubic" : "window.tables";

  using Context = TableContext<T, Traits>;
  using Products = TableProducts<T, Traits, pass, (kBlocksPerSm > 2)>;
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
      : context_{
            view, own, others, int(blockIdx.x % view.heads), {view, int(blockIdx.x % view.heads)}},
        shared_(shared),
        products_(context_, shared.products),
        histograms_(context_) {
    for (int i = threadIdx.x; i < sizeof(Shared) / sizeof(uint4); i += Traits::kThreads) {
      reinterpret_cast<uint4*>(&shared)[i] = {};
    }
  }

  __device__ __forceinline__ uint16_t coordinate(int axis, const Site& site, bool) const {
    return axis < context_.axes() ? OneHot<Traits>::kZero + site.value(axis) : 0;
  }

  __device__ __forceinline__ void begin_tile() {
    products_.project_own();
    histograms_.reset();
  }

  __device__ __forceinline__ void begin_others(int count) { products_.project_others(count); }

  __device__ __forceinline__ void add_before_scale(StepValues& logits, StepValues& dweights,
                                                   int row) const {
    products_.add_of_queries(logits, dweights, row);
  }

  __device__ __forceinline__ bool has_after_scale() const { return products_.has(kTableK); }

  __device__ __forceinline__ void add_after_scale(StepValues& logits, int row) const {
    products_.add_of_keys(logits, row);
  }

  __device__ __forceinline__ void accumulate(const Fragment& weights, const Fragment& dlogits,
                                             const Accumulator&, int row) {
    histograms_.count(weights, dlogits, row);
  }

  __device__ __forceinline__ void rescale(float upper, float lower) {
    histograms_.rescale(upper, lower);
  }

  __device__ __forceinline__ void end_tile(typename NoTerms<Traits>::Result& result) {
    if constexpr (pass == Pass::forward) {
      histograms_.add_values(result, shared_.products.own);
    } else {
      histograms_.add_gradients(result, shared_.histograms);
    }
  }

  __device__ __forceinline__ bool has_dropped(int r) const { return histograms_.has_dropped(r); }

  __device__ __forceinline__ bool needs_recentring() const { return histograms_.counts_weights(); }

  __device__ __forceinline__ void recentre(float upper, float lower) {
    histograms_.recentre(upper, lower);
  }

 private:
  const Context context_;
  Shared& shared_;
  Products products_;
  Histograms histograms_;
};

}  // namespace pointattn::attention::window
