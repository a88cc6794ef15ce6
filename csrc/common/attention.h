// What the attention operators share: their operands, and what forward leaves for backward.
#pragma once

#include <array>
#include <optional>

#include "common/runtime.h"
#include "common/tensor.h"

namespace pointattn {

constexpr int kMaxAttentionAxes = 9;

// Longer rows are cut into pieces of about this many keys, which keeps their sums accurate and lets
// threads share them.
constexpr int kPiece = 256;

// CUDA kernels get features whose channels are padded and aligned to a multiple of this.
constexpr int kChannelPack = 4;

// The tables that hold a vector per row and head come first.
enum Table { kTableQ, kTableK, kTableV, kTableBias };
constexpr int kVectorTables = 3, kTables = 4;

// The floating arguments, or their gradients. Tables and bias are contiguous, and each has the
// dtype of the features or the accumulation type.
struct Operands {
  std::optional<Tensor> q, k, v;
  std::array<std::optional<Tensor>, kTables> tables;
  std::optional<Tensor> bias;

  // A bit per table that is there.
  unsigned given_tables() const {
    unsigned bits = 0;
    for (int t = 0; t < kTables; ++t) bits |= tables[t].has_value() << t;
    return bits;
  }

  bool has_tables(int count = kTables) const { return given_tables() % (1 << count); }
};

// What the forward pass leaves.
struct Attended {
  Tensor out;

  // (N, H, 2) in the accumulation type: the largest logit, and the sum of exp(logit - largest).
  // Apart, they lose no precision however large the logits are.
  Tensor stats;

  // What rounding `out` to a half type took from it; without channels for the other types. The
  // gradient of a logit is a difference from grad . out, in which that error would stand out.
  Tensor rest;
};

template <typename T>
constexpr bool kHasRest = sizeof(T) == 2;

// The elements of an optional tensor of T or of Acc<T>. Which one is a run-time property, so that
// it does not multiply the number of compiled kernels.
template <typename T>
struct Scalars {
  void* data = nullptr;
  bool widened = false;

  Scalars() = default;
  explicit Scalars(const std::optional<Tensor>& tensor)
      : data(tensor ? const_cast<void*>(tensor->const_data_ptr()) : nullptr),
        widened(tensor && tensor->element_size() != sizeof(T)) {}

  POINTATTN_HOST_DEVICE explicit operator bool() const { return data; }

  POINTATTN_HOST_DEVICE Acc<T> operator[](int64_t i) const {
    if (sizeof(T) == 2 && !widened) return static_cast<const T*>(data)[i];
    return static_cast<const Acc<T>*>(data)[i];
  }

  POINTATTN_HOST_DEVICE void set(int64_t i, Acc<T> value) const {
    if (sizeof(T) == 2 && !widened) {
      static_cast<T*>(data)[i] = static_cast<T>(value);
    } else {
      static_cast<Acc<T>*>(data)[i] = value;
    }
  }
};

// The gradient of a logit. `mean_grad` is grad . out, the weighted mean of the row's `weight_grad`.
template <typename V, typename A>
POINTATTN_HOST_DEVICE V softmax_grad(V weight, V weight_grad, A mean_grad) {
  // With all the weight on one edge, the difference is only the rounding of `out`.
  return (weight == 1 ? 0 : weight) * (weight_grad - mean_grad);
}

}  // namespace pointattn
