#pragma once

#include <optional>

#include "core/runtime.h"
#include "core/tensor.h"

namespace pointattn::image_bias {

constexpr int kMaxAxes = 3;
constexpr float kMaskPenalty = 10000;

// The query and key grids, padded in front to three axes with extents of 1.
struct Grids {
  int axes;  // before padding
  int q[kMaxAxes], k[kMaxAxes];

  POINTATTN_HOST_DEVICE int first_axis() const { return kMaxAxes - axes; }
  POINTATTN_HOST_DEVICE int queries() const { return q[0] * q[1] * q[2]; }
  POINTATTN_HOST_DEVICE int keys() const { return k[0] * k[1] * k[2]; }

  // How many differences of coordinates an axis has.
  POINTATTN_HOST_DEVICE int span(int axis) const { return q[axis] + k[axis] - 1; }

  // Queries from one coordinate of an axis to the next.
  POINTATTN_HOST_DEVICE int query_stride(int axis) const {
    return axis == 0 ? q[1] * q[2] : axis == 1 ? q[2] : 1;
  }

  // Where key coordinate 0 falls in the span, seen from a query.
  POINTATTN_HOST_DEVICE int origin(int axis, int query) const {
    return q[axis] - 1 - query / query_stride(axis) % q[axis];
  }
};

// A (B, Q, K) mask whose keys are contiguous; a broadcast dimension has stride 0.
struct MaskView {
  const uint8_t* data = nullptr;
  int64_t batch_stride = 0, query_stride = 0;

  POINTATTN_HOST_DEVICE const uint8_t* row(int64_t batch, int64_t query) const {
    return data + batch * batch_stride + query * query_stride;
  }
};

// The data of one contiguous (B, Q, span) tensor per axis, null for the padded axes.
template <typename T>
struct AxisData {
  T* data[kMaxAxes] = {};

  AxisData(const Grids& grids, const std::vector<Tensor>& tensors) {
    for (int i = 0; i < grids.axes; ++i) {
      if constexpr (std::is_const_v<T>) {
        data[grids.first_axis() + i] = input_data<T>(tensors[i]);
      } else {
        data[grids.first_axis() + i] = output_data<T>(tensors[i]);
      }
    }
  }
};

// All tensors are contiguous, and the outputs, which come last, are overwritten.
template <Target>
struct Kernels {
  // `out` may be `logits` itself.
  static void forward(const Grids& grids, const Tensor& logits, const std::vector<Tensor>& rel,
                      const MaskView& mask, const Tensor& out);

  static void backward(const Grids& grids, const Tensor& grad, const std::vector<Tensor>& grad_rel);
};

}  // namespace pointattn::image_bias
