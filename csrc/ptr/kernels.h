#pragma once

#include "common/runtime.h"
#include "common/tensor.h"

namespace pointattn {

// Calls f<I>() for an int32 or int64 tensor.
template <typename F>
void dispatch_index(const Tensor& tensor, F f) {
  if (tensor.scalar_type() == ScalarType::Int) {
    f.template operator()<int32_t>();
  } else {
    f.template operator()<int64_t>();
  }
}

// Each overwrites `out`, which has the dtype of the input.
template <Target>
struct PtrKernels {
  static void ptr_from_offset(const IndexView& offset, const Tensor& out);
  static void ptr_from_batch(const IndexView& batch, const Tensor& out);
  static void batch_from_ptr(const IndexView& ptr, const Tensor& out);
};

}  // namespace pointattn
