#pragma once

#include <optional>

#include "core/tensor.h"

namespace pointattn {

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

}  // namespace pointattn
