// The arguments that the spatial operators share, and their checks.
#pragma once

#include <array>
#include <optional>
#include <tuple>

#include "core/checks.h"
#include "core/runtime.h"
#include "spatial/point.h"

namespace pointattn::spatial {

struct Points {
  Tensor xyz;                   // (N, 3), contiguous, float32 or float64
  std::optional<Index> ptr;     // absent for one cloud
  std::optional<Tensor> whole;  // (N, D) for D > 3, of which `xyz` has the first axes

  int64_t num_clouds() const { return ptr ? ptr->view.size - 1 : 1; }
};

// Cells of `size`, from `origin` less shift * size.
struct GridSpec {
  std::array<double, 3> size;
  double shift;
  std::optional<Tensor> origin;  // (3,) or (B, 3) like the points; else each cloud's minimum
};

// The boundaries (int64), the indices (int32), and an int32 matrix that has no columns unless it
// was asked for: Windows or a Graph.
using Groups = std::tuple<Tensor, Tensor, Tensor>;

using OptionalTensor = std::optional<Tensor>;

Points checked_points(const Checks& check, const Tensor& xyz, const OptionalTensor& ptr,
                      const char* name = "xyz", const char* ptr_name = "ptr");
// Points of any number of axes. Fewer than three are filled with zeros.
Points checked_vectors(const Checks& check, const Tensor& xyz, const OptionalTensor& ptr,
                       const char* name = "xyz", const char* ptr_name = "ptr");
Points checked_queries(const Checks& check, const Tensor& xyz, const Tensor& queries,
                       const OptionalTensor& ptr);
GridSpec checked_grid(const Checks& check, const Points& points, const std::vector<double>& size,
                      double shift, const OptionalTensor& origin);

// Positive, and finite in the type of the coordinates.
void check_length(const Checks& check, const Points& points, Name name, double value);

}  // namespace pointattn::spatial
