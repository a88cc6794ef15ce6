#include "spatial/points.h"

#include <torch/csrc/stable/ops.h>

namespace pointattn::spatial {

Points checked_points(const Checks& check, const Tensor& xyz, const OptionalTensor& ptr,
                      const char* name, const char* ptr_name) {
  Points points{check.coordinates(name, xyz, {"N", 3})};
  if (ptr) points.ptr = check.ptr(ptr_name, *ptr, xyz.size(0));
  return points;
}

Points checked_vectors(const Checks& check, const Tensor& xyz, const OptionalTensor& ptr,
                       const char* name, const char* ptr_name) {
  const Tensor whole = check.coordinates(name, xyz, {"N", "D"});
  const int axes = check.positive("the number of axes", xyz.size(1));
  Points points{axes == 3 ? whole : as_contiguous(torch::stable::pad(whole, {0, 3 - axes}))};
  if (axes > 3) points.whole = whole;
  if (ptr) points.ptr = check.ptr(ptr_name, *ptr, xyz.size(0));
  return points;
}

Points checked_queries(const Checks& check, const Tensor& xyz, const Tensor& queries,
                       const OptionalTensor& ptr) {
  if (queries.scalar_type() != xyz.scalar_type()) {
    check.fail(Name("queries"), " must be ", describe(xyz.scalar_type()), " like xyz, got ",
               describe(queries.scalar_type()));
  }
  check.shape("queries", queries, {"N", xyz.size(1)});
  return checked_vectors(check, queries, ptr, "queries", "query_ptr");
}

// `value` rounded to the type of the coordinates.
static double rounded(const Points& points, double value) {
  return dispatch_coordinates(points.xyz, [&]<typename T>() -> double { return T(value); });
}

void check_length(const Checks& check, const Points& points, Name name, double value) {
  if (!(rounded(points, value) > 0) || !std::isfinite(rounded(points, 2 * value))) {
    check.fail(name, " must be positive and finite in ", describe(points.xyz.scalar_type()),
               ", got ", value);
  }
}

GridSpec checked_grid(const Checks& check, const Points& points, const std::vector<double>& size,
                      double shift, const OptionalTensor& origin) {
  GridSpec grid{check.per_axis("size", size), shift};
  for (const double edge : grid.size) {
    check_length(check, points, "size", edge);
    if (!std::isfinite(rounded(points, 2 * edge * shift))) {
      check.fail("shift * size must be finite, got a shift of ", shift);
    }
  }
  if (!origin) return grid;
  grid.origin = origin->dim() == 2
                    ? check.coordinates("origin", *origin, {points.num_clouds(), 3}, "ptr")
                    : check.coordinates("origin", *origin, {3});
  return grid;
}

}  // namespace pointattn::spatial
