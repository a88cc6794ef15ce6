// Points, boxes and distances.
#pragma once

#ifndef POINTATTN_EXACT_ROUNDING
#error \
    "Every device must round distances alike: give this folder the EXACT flags in build_libraries.py"
#endif

#include <cmath>
#include <limits>

#include "core/views.h"

namespace pointattn::spatial {

template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

// Above the index of every point.
constexpr int kNobody = INT32_MAX;

template <typename T>
struct alignas(16) Point {
  T xyz[3];
  int index;
};

// Padding is spelled out, here and in Box, or wide loads would read bytes that were never written.
template <>
struct alignas(16) Point<double> {
  double xyz[3];
  int index;
  int filler = 0;
};

template <typename V>
POINTATTN_HOST_DEVICE V squared_norm(V x, V y, V z) {
  return (x * x + y * y) + z * z;
}

template <typename T>
POINTATTN_HOST_DEVICE T squared_distance(const Point<T>& a, const Point<T>& b) {
  return squared_norm(a.xyz[0] - b.xyz[0], a.xyz[1] - b.xyz[1], a.xyz[2] - b.xyz[2]);
}

// Points of more than three axes. Trees hold the first three, and a squared distance goes on adding
// the others in their order. No term is negative, so a gap in three axes is still a bound.
template <typename T>
struct Rest {
  const T* rows = nullptr;  // all axes of each point
  int64_t axes = 0;

  POINTATTN_HOST_DEVICE explicit operator bool() const { return axes > 3; }
  POINTATTN_HOST_DEVICE const T* operator[](int64_t point) const { return rows + point * axes; }

  // Completes the squared distance between one of these points and a row of as many axes.
  POINTATTN_HOST_DEVICE T complete(T squared, int point, const T* other) const {
    for (int64_t a = 3; a < axes; ++a) {
      const T apart = (*this)[point][a] - other[a];
      squared += apart * apart;
    }
    return squared;
  }
};

// These two also take vectors.
template <typename V>
POINTATTN_HOST_DEVICE V lesser(V a, V b) {
  return a < b ? a : b;
}

template <typename V>
POINTATTN_HOST_DEVICE V greater(V a, V b) {
  return a > b ? a : b;
}

// The gap between two intervals. Rounding is monotonic, so it never exceeds the computed distance
// of two of their values, and pruning by it is exact.
template <typename V>
POINTATTN_HOST_DEVICE V gap(V low, V high, V other_low, V other_high) {
  return greater(greater(low - other_high, other_low - high), V{});
}

template <typename T>
struct alignas(16) Box {
  T low[3] = {kInfinity<T>, kInfinity<T>, kInfinity<T>};
  T high[3] = {-kInfinity<T>, -kInfinity<T>, -kInfinity<T>};
  int lowest = kNobody;  // of the indices inside, which settles ties without opening the box
  int filler[sizeof(T) / 2 - 1] = {};

  POINTATTN_HOST_DEVICE static Box of(const Point<T>& p) {
    return {{p.xyz[0], p.xyz[1], p.xyz[2]}, {p.xyz[0], p.xyz[1], p.xyz[2]}, p.index};
  }

  POINTATTN_HOST_DEVICE void include(const Box& other) {
    for (int a = 0; a < 3; ++a) {
      low[a] = lesser(low[a], other.low[a]);
      high[a] = greater(high[a], other.high[a]);
    }
    lowest = lesser(lowest, other.lowest);
  }

  POINTATTN_HOST_DEVICE T squared_gap(const Box& other) const {
    const auto along = [&](int a) { return gap(low[a], high[a], other.low[a], other.high[a]); };
    return squared_norm(along(0), along(1), along(2));
  }
};

// A point, or a bound on a box's points, with its squared distance from somewhere.
template <typename T>
struct Candidate {
  T distance;
  int index;

  // In both orders, ties go to the lowest index.
  POINTATTN_HOST_DEVICE bool nearer_than(const Candidate& other) const {
    return (distance < other.distance) | ((distance == other.distance) & (index < other.index));
  }

  POINTATTN_HOST_DEVICE bool farther_than(const Candidate& other) const {
    return (distance > other.distance) | ((distance == other.distance) & (index < other.index));
  }

  // As a slot of knn's result.
  POINTATTN_HOST_DEVICE void report(int& index_out, T& distance_out) const {
    index_out = index == kNobody ? -1 : index;
    distance_out = index == kNobody ? kInfinity<T> : std::sqrt(distance);
  }
};

}  // namespace pointattn::spatial
