// What kernels see of a tensor: pointers and sizes, on the host and on the device.
#pragma once

#include <algorithm>
#include <cstdint>

#ifdef __CUDACC__
#define POINTATTN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define POINTATTN_HOST_DEVICE inline
#endif

namespace pointattn {

POINTATTN_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

// Elements from one row to the next, at most. In bytes that fits 32 bits, so that a GPU finds a
// gathered row with one instruction.
constexpr int64_t kMaxRowStride = 1 << 28;

// Rows of contiguous elements, `stride` elements apart.
template <typename T>
struct Rows {
  const T* data;
  int64_t stride;

  POINTATTN_HOST_DEVICE const T* operator[](int64_t row) const { return data + row * stride; }
};

// Contiguous uint8, int32 or int64 values that belong in [lowest, limit). Their type is a
// run-time property, so that index types do not multiply the number of compiled kernels.
struct IndexView {
  const void* data;
  int width;  // bytes per value
  int64_t size;
  int64_t lowest;
  int64_t limit;

  POINTATTN_HOST_DEVICE int64_t operator[](int64_t i) const {
    if (width == 4) return static_cast<const int32_t*>(data)[i];
    if (width == 8) return static_cast<const int64_t*>(data)[i];
    return static_cast<const uint8_t*>(data)[i];
  }

  POINTATTN_HOST_DEVICE bool allows(int64_t value) const {
    return static_cast<uint64_t>(value) - lowest < static_cast<uint64_t>(limit - lowest);
  }

  // Calls f with a typed pointer, which lifts the choice of type out of a loop.
  template <typename F>
  POINTATTN_HOST_DEVICE void visit(F f) const {
    if (width == 4) {
      f(static_cast<const int32_t*>(data));
    } else if (width == 8) {
      f(static_cast<const int64_t*>(data));
    } else {
      f(static_cast<const uint8_t*>(data));
    }
  }
};

// Whether position i is as it should be in boundaries that rise from 0 to ptr.limit - 1.
POINTATTN_HOST_DEVICE bool is_boundary(const IndexView& ptr, int64_t i) {
  const int64_t value = ptr[i];
  return ptr.allows(value) && (i == 0 ? value == 0 : ptr[i - 1] <= value) &&
         (i + 1 < ptr.size || value + 1 == ptr.limit);
}

// The first position in [begin, end) from which on reached(position) holds, or end.
template <typename F>
POINTATTN_HOST_DEVICE int64_t first_where(int64_t begin, int64_t end, F reached) {
  while (begin < end) {
    const int64_t middle = (begin + end) / 2;
    if (reached(middle)) {
      end = middle;
    } else {
      begin = middle + 1;
    }
  }
  return begin;
}

// The first position in [begin, end) whose value is at least `value`, or end.
template <typename Values>
POINTATTN_HOST_DEVICE int64_t first_at_least(const Values& values, int64_t begin, int64_t end,
                                             int64_t value) {
  return first_where(begin, end, [&](int64_t i) { return values[i] >= value; });
}

}  // namespace pointattn
