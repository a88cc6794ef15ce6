// A thread takes tasks of the sweeps. Every sum has one owner and a fixed order.
#include "attention/vector/cpu/squares.h"
// The squares come first.
#include "attention/vector/generic.h"

namespace pointattn::attention::vector {
namespace {

struct Runner : Device<kTarget> {
  using Device::Device;

  template <typename Sweep>
  void run(const Sweep& sweep, int64_t tasks) const {
    for_each(tasks, sweep, 16 * kArea);
  }

  // Many parts also keep the sums short.
  int64_t teams(const auto&) const { return 256; }

  // A few megabytes for each thread, which stay in its cache.
  int64_t slab(const auto& view) const {
    const int64_t each = (1 << 19) / std::max<int64_t>(view.slots * kSide * view.channels, 1);
    return std::max<int64_t>(each, 1) * torch::stable::get_num_threads();
  }

  void clear(const Tensor& tensor) const {
    char* const bytes = output_data<char>(tensor);
    parallel_for(tensor.numel() * tensor.element_size(), 1,
                 [=](int64_t begin, int64_t end) { std::fill(bytes + begin, bytes + end, 0); });
  }

  template <typename A>
  void add_up(const PartSums<A>& first, const PartSums<A>& second) const {
    for (const PartSums<A>& x : {first, second}) {
      const auto add_row = [&](int64_t row) {
        std::vector<double> sums(x.columns);
        const A* terms = x.terms_of(row * x.columns);
        for (int64_t part = 0; part < x.parts; ++part, terms += x.part_size) {
          for (int c = 0; c < x.columns; ++c) sums[c] += terms[c];
        }
        std::ranges::copy(sums, x.out + row * x.columns);
      };
      if (x.size > 0) for_each(x.size / x.columns, add_row, x.parts * x.columns);
    }
  }

  // Each thread owns every so-manyth run of 16 rows.
  template <typename A>
  void add_rows(const IndexView& index, const Tensor& terms, const Tensor& sums) const {
    const int* const keys = static_cast<const int*>(index.data);
    const int64_t width = sums.size(1), parts = count_parts(index.size * width);
    const A* const source = input_data<A>(terms);
    A* const target = output_data<A>(sums);
    parallel_parts(parts, parts, [=](int64_t part, int64_t, int64_t) {
      std::vector<int64_t> own(index.size + 1);
      int64_t count = 0;
      for (int64_t e = 0; e < index.size; ++e)
        own[count] = e,
        count += keys[e] >= 0 && uint32_t(keys[e] / kSide) % uint32_t(parts) == part;
      for (int64_t i = 0; i < count; ++i) {
        if (i + kPrefetchDistance < count)
          prefetch(target + keys[own[i + kPrefetchDistance]] * width, width);
        for_vectors<A>(0, width, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
          add_to<N>(target + keys[own[i]] * width + c, load<N>(source + own[i] * width + c));
        });
      }
    });
  }
};

}  // namespace

// The checks have widened half types.
template <>
void Kernels<kTarget>::partials(const Params& params) {
  dispatch_coordinates(*params.given[kKey],
                       [&]<typename T>() { find_partials<T, Runner>(params); });
}

template void Kernels<kTarget>::group_matrix(int64_t, int64_t, const Tensor&);

}  // namespace pointattn::attention::vector
