#include "index_mul/kernels.h"

#include "primitives/cpu/scatter.h"

namespace pointattn::index_mul {

template <Target target>
void Kernels<target>::forward(const IndexMulInputs& in, const Tensor& out) {
  dispatch_floating(out, [&]<typename T>() {
    const int64_t width = row_size(out);
    const IndexView index = in.index.view;
    const Rows<T> x = rows_of<T>(in.x), y = rows_of<T>(in.y);
    T* const product = output_data<T>(out);
    parallel_for(index.size, width, [=](int64_t begin, int64_t end) {
      for (int64_t e = begin; e < end; ++e) {
        if (e + kPrefetchDistance < end) prefetch(x[index[e + kPrefetchDistance]], width);
        const T* gathered = x[index[e]];
        for_vectors<T>(0, width, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
          store<N>(product + e * width + c, load<N>(gathered + c) * load<N>(y[e] + c));
        });
      }
    });
  });
}

template <Target target>
void Kernels<target>::backward(const IndexMulInputs& in, const Tensor& grad, const Tensor& grad_x,
                               const Tensor& grad_y) {
  dispatch_floating(grad, [&]<typename T>() {
    const int64_t width = row_size(grad);
    const Rows<T> x = rows_of<T>(in.x), y = rows_of<T>(in.y), g = rows_of<T>(grad);
    T* const gy = output_data<T>(grad_y);
    const auto look_ahead = [=](int64_t e, int64_t i) POINTATTN_INLINE_LAMBDA {
      for (const T* row : {x[i], y[e], g[e]}) prefetch(row, width);
    };
    const auto add = [=](int64_t e, int64_t i, Acc<T>* gx) POINTATTN_INLINE_LAMBDA {
      for_vectors<T>(0, width, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
        const auto incoming = load<N>(g[e] + c);
        add_to<N>(gx + c, incoming * load<N>(y[e] + c));
        store<N>(gy + e * width + c, incoming * load<N>(x[i] + c));
      });
    };
    scatter_sum<Acc<T>>(in.index.view, grad_x, look_ahead, add);
  });
}

template <Target target>
void Kernels<target>::double_backward(const IndexMulInputs& in, const Tensor& grad,
                                      const Tensor& grad_grad_x, const Tensor& grad_grad_y,
                                      const Tensor& grad_grad, const Tensor& grad_x,
                                      const Tensor& grad_y) {
  dispatch_floating(grad, [&]<typename T>() {
    const int64_t width = row_size(grad);
    const Rows<T> x = rows_of<T>(in.x), y = rows_of<T>(in.y), g = rows_of<T>(grad);
    const Rows<T> ggx = rows_of<T>(grad_grad_x), ggy = rows_of<T>(grad_grad_y);
    T *const gg = output_data<T>(grad_grad), *const gy = output_data<T>(grad_y);
    const auto look_ahead = [=](int64_t e, int64_t i) POINTATTN_INLINE_LAMBDA {
      for (const T* row : {x[i], ggx[i], y[e], ggy[e], g[e]}) prefetch(row, width);
    };
    const auto add = [=](int64_t e, int64_t i, Acc<T>* gx) POINTATTN_INLINE_LAMBDA {
      for_vectors<T>(0, width, [&]<int N>(int64_t c) POINTATTN_INLINE_LAMBDA {
        const auto incoming = load<N>(g[e] + c), dx = load<N>(ggx[i] + c), dy = load<N>(ggy[e] + c);
        add_to<N>(gx + c, incoming * dy);
        store<N>(gy + e * width + c, incoming * dx);
        store<N>(gg + e * width + c, dx * load<N>(y[e] + c) + dy * load<N>(x[i] + c));
      });
    };
    scatter_sum<Acc<T>>(in.index.view, grad_x, look_ahead, add);
  });
}

template struct Kernels<kTarget>;

}  // namespace pointattn::index_mul
