#include "primitives/cpu/device.h"
#include "segment/ptr/generic.h"

namespace pointattn::segment::ptr {

template <Target target>
void Kernels<target>::ptr_from_offset(const IndexView& offset, const Tensor& out) {
  dispatch_index(out, [&]<typename I>() {
    I* const ptr = output_data<I>(out);
    ptr[0] = 0;
    std::copy_n(static_cast<const I*>(offset.data), offset.size, ptr + 1);
  });
}

template <Target target>
void Kernels<target>::ptr_from_batch(const IndexView& batch, const Tensor& out) {
  dispatch_index(out, [&]<typename I>() {
    const I* const clouds = static_cast<const I*>(batch.data);
    I* const ptr = output_data<I>(out);
    parallel_for(out.numel(), 64, [&](int64_t begin, int64_t end) {
      for (int64_t cloud = begin; cloud < end; ++cloud) {
        ptr[cloud] = static_cast<I>(first_at_least(clouds, 0, batch.size, cloud));
      }
    });
  });
}

template <Target target>
void Kernels<target>::batch_from_ptr(const IndexView& ptr, const Tensor& out) {
  dispatch_index(out, [&]<typename I>() {
    const I* const ends = static_cast<const I*>(ptr.data) + 1;
    I* const batch = output_data<I>(out);
    parallel_for(out.numel(), 1, [&](int64_t point, int64_t end) {
      for (int64_t cloud = first_at_least(ends, 0, ptr.size - 1, point + 1); point < end; ++cloud) {
        const int64_t stop = std::min<int64_t>(ends[cloud], end);
        std::fill(batch + point, batch + stop, static_cast<I>(cloud));
        point = stop;
      }
    });
  });
}

template struct Kernels<kTarget>;

}  // namespace pointattn::segment::ptr
