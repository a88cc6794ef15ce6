// Gathers into rows that each have one owner.
// Block:  consecutive output rows along y, and their packs of columns along x.
// Thread: one pack of one row; it has kInFlight gathers under way at a time.
#pragma once

#include <numeric>

#include "primitives/cuda/pack.cuh"

namespace pointattn {

constexpr int kInFlight = 4;

// The rows of x that an index lists.
template <typename T, int V>
struct Listed {
  Rows<T> x;
  IndexView index;
  int width;

  // Checks kInFlight keys from `first` on. Those beyond `count` are -1.
  __device__ __forceinline__ Pack<int, kInFlight> keys_from(int64_t first, int count) const {
    Pack<int, kInFlight> keys;
    bool valid = true;
    index.visit([&](const auto* values) {
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const auto value = values[first + min(u, count - 1)];
        valid &= index.allows(value);
        keys[u] = u < count && valid ? static_cast<int>(value) : -1;
      }
    });
    assert_valid_index(valid);
    return keys;
  }

  // Calls f(e, key, pack) for each edge in order. The key -1 comes with zeros.
  template <typename F>
  __device__ __forceinline__ void gather(int64_t begin, int64_t end, int column, F f) const {
    const Column<T, V> rows(x, column);
    for (int64_t first = begin; first < end; first += kInFlight) {
      const int count = static_cast<int>(min(end - first, int64_t{kInFlight}));
      const Pack<int, kInFlight> keys = keys_from(first, count);
      Pack<T, V> packs[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) packs[u] = rows.or_zeros(width > 0 ? keys[u] : -1);
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        if (u < count) f(first + u, keys[u], packs[u]);
      }
    }
  }

  // Calls f(row, column) for this thread's share of `rows`. Rows without columns still get a call,
  // for what is written per row.
  template <typename F>
  __device__ __forceinline__ void for_own_packs(int64_t rows, F f) const {
    const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    if (row >= rows) return;
    for (int column = threadIdx.x * V; column < max(width, 1); column += blockDim.x * V) {
      f(row, column);
    }
  }

  __host__ __device__ int packs() const { return width > 0 ? width / V : 1; }
};

// Calls f(rows, run), where run(kernel, count, arguments...) launches a kernel over `count` rows.
// A copy moves more elements at a time than a sum does. The packs also divide `period`, and suit
// the rows of `others`, which have the type of x.
template <bool kCopy, typename F, typename... Tensors>
void dispatch_listed(const Tensor& x, const IndexView& index, F f, int period = 0,
                     const Tensors&... others) {
  const Launcher launch(x);
  const int width = static_cast<int>(row_size(x));
  dispatch_floating(x, [&]<typename T>() {
    const auto with_width = [&]<int V>() {
      const Listed<T, V> rows{rows_of<T>(x), index, width};
      const int across = std::min(rows.packs(), kThreads);
      const dim3 threads(across, kThreads / across);
      f(rows, [&](auto kernel, int64_t count, auto... arguments) {
        launch(kernel, ceil_div(count, threads.y), threads, 0, rows, arguments...);
      });
    };
    dispatch_width<kCopy ? kLoadWidth<T> : kSumWidth<T>>(with_width, std::gcd(width, period),
                                                         rows_of<T>(x), rows_of<T>(others)...);
  });
}

}  // namespace pointattn
