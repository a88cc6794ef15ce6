#pragma once

#include <vector>

#include "core/tensor.h"

namespace pointattn {

// Memory on a tensor's device; what allocate() gives lives as long as this does.
class Arena {
 public:
  explicit Arena(const Tensor& like) : like_(like) {}

  template <typename T>
  T* allocate(int64_t size) {
    held_.push_back(empty(like_, {size * static_cast<int64_t>(sizeof(T))}, ScalarType::Byte));
    return output_data<T>(held_.back());
  }

  Tensor indices(Sizes sizes) const { return empty(like_, sizes, ScalarType::Int); }
  Tensor boundaries(int64_t groups) const { return empty(like_, {groups + 1}, ScalarType::Long); }

 protected:
  Tensor like_;
  std::vector<Tensor> held_;
};

}  // namespace pointattn
