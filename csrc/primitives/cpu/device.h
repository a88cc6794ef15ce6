#pragma once

#include <numeric>

#include "primitives/cpu/parallel.h"
#include "primitives/cpu/simd.h"
#include "primitives/device.h"

namespace pointattn {

template <>
class Device<kTarget> : public Arena {
 public:
  static constexpr int64_t kRun = 1024, kTeam = 1;

  using Arena::Arena;

  static void expect(bool) {}

  template <typename V>
  static V swap_in_team(const V& value, int) {
    return value;
  }

  int64_t read(const int64_t* value) const { return *value; }

  void running_sum(int64_t* values, int64_t size) const {
    std::partial_sum(values, values + size, values);
  }

  template <typename F>
  void for_each(int64_t size, const F& f, int64_t cost = 8) const {
    parallel_for(size, cost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) f(i);
    });
  }

  // Medians halve the keys until each thread has a part to sort.
  template <typename T>
  void sort(SortKey<T>* keys, int64_t size) const {
    const int64_t parts = std::bit_ceil<uint64_t>(count_parts(8 * size));
    for (int64_t done = 1; done < parts; done *= 2) {
      parallel_parts(done, size, [&](int64_t part, int64_t begin, int64_t end) {
        std::nth_element(keys + begin, keys + size * (2 * part + 1) / (2 * done), keys + end);
      });
    }
    parallel_parts(parts, size, [&](int64_t, int64_t begin, int64_t end) {
      std::sort(keys + begin, keys + end);
    });
  }
};

}  // namespace pointattn
