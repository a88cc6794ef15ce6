// A line holds a number for each key of a window. Queries with the same coordinate on an axis meet
// every key at the same row of table_bias, so they share one line of biases, and one of gradients.
#pragma once

#include "primitives/cpu/simd.h"

namespace pointattn::attention::window {
inline namespace POINTATTN_TARGET {

// A direct-mapped cache. Its user gives enter(axis, member, line), which sets a line up for a
// member's coordinate, and leave(axis, member, line), which takes it back.
template <typename A>
class Lines {
 public:
  explicit Lines(int axes) : owners_(axes * kPerAxis) {}

  // The stride stays the same until the next clear().
  template <typename Enter, typename Leave>
  POINTATTN_INLINE A* find(int axis, int64_t member, int64_t coordinate, int64_t stride,
                           Enter enter, Leave leave) {
    const int place = axis * kPerAxis + (coordinate & (kPerAxis - 1));
    Owner& owner = owners_[place];
    if (owner.member >= 0 && owner.coordinate == coordinate) return &values_[owner.start];
    if (owner.member >= 0) {
      leave(axis, owner.member, &values_[owner.start]);
    } else {
      owner.start = std::ssize(used_) * stride;
      used_.push_back(place);
      if (std::ssize(values_) < owner.start + stride) values_.resize(owner.start + stride);
    }
    owner = {member, coordinate, owner.start};
    enter(axis, member, &values_[owner.start]);
    return &values_[owner.start];
  }

  template <typename Leave>
  void clear(Leave leave) {
    for (const int place : used_) {
      Owner& owner = owners_[place];
      leave(place / kPerAxis, std::exchange(owner.member, -1), &values_[owner.start]);
    }
    used_.clear();
  }

 private:
  static constexpr int kPerAxis = 32;

  struct Owner {
    int64_t member = -1, coordinate = 0, start = 0;
  };

  std::vector<Owner> owners_;
  std::vector<int> used_;
  Buffer<A> values_;
};

}  // namespace POINTATTN_TARGET
}  // namespace pointattn::attention::window
