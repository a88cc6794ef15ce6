#include "common/checks.h"
#include "common/library.h"
#include "geometry/kernels.h"

namespace pointattn {
namespace {

using OptionalTensor = std::optional<Tensor>;

Points checked_points(const Checks& check, const Tensor& xyz, const OptionalTensor& ptr,
                      const char* name = "xyz", const char* ptr_name = "ptr") {
  Points points{check.coordinates(name, xyz, {"N", 3})};
  if (ptr) points.ptr = check.ptr(ptr_name, *ptr, xyz.size(0));
  return points;
}

Points checked_queries(const Checks& check, const Tensor& xyz, const Tensor& queries,
                       const OptionalTensor& ptr) {
  if (queries.scalar_type() != xyz.scalar_type()) {
    check.fail("queries must be ", describe(xyz.scalar_type()), " like xyz, got ",
               describe(queries.scalar_type()));
  }
  return checked_points(check, queries, ptr, "queries", "query_ptr");
}

// `value` rounded to the type of the coordinates.
double rounded(const Points& points, double value) {
  return dispatch_coordinates(points.xyz, [&]<typename T>() -> double { return T(value); });
}

void check_length(const Checks& check, const Points& points, const char* name, double value) {
  if (!(rounded(points, value) > 0) || !std::isfinite(rounded(points, 2 * value))) {
    check.fail(name, " must be positive and finite in ", describe(points.xyz.scalar_type()),
               ", got ", value);
  }
}

template <typename V>
std::array<V, 3> per_axis(const Checks& check, const char* name, const std::vector<V>& values) {
  if (values.size() == 1) return {values[0], values[0], values[0]};
  if (values.size() != 3) {
    check.fail(name, " must be one number or one for each of 3 axes, got ", values.size());
  }
  return {values[0], values[1], values[2]};
}

int checked_positive(const Checks& check, const char* name, int64_t value) {
  if (value < 1 || value > kMaxCount) check.fail(name, " must be in [1, 2^31), got ", value);
  return static_cast<int>(value);
}

GridSpec checked_grid(const Checks& check, const Points& points, const std::vector<double>& size,
                      double shift, const OptionalTensor& origin) {
  GridSpec grid{per_axis(check, "size", size), shift};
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

BinSpec checked_bins(const Checks& check, double extent, double step, double rows) {
  if (!(rows >= 1 && rows <= kMaxCount)) {
    check.fail("step must give a table of 1 to 2^31 - 1 rows, got ", rows, " from a step of ",
               step);
  }
  return {extent, step, static_cast<int>(rows)};
}

BinSpec checked_stratified_bins(const Checks& check, const Points& points, double size,
                                double step) {
  check_length(check, points, "size", size);
  check_length(check, points, "step", step);
  const double span = 2 * size + 1e-4, half = std::rint((span - std::fmod(span, step)) / step);
  BinSpec bins = checked_bins(check, 2 * size, step, 2 * half);
  bins.stratified = true;
  return bins;
}

// The largest squared distance whose root, as knn reports it, is within `radius`.
template <typename T>
double squared_limit(T radius) {
  T limit = radius * radius;
  while (std::sqrt(limit) > radius) limit = std::nextafter(limit, T{0});
  while (limit < kInfinity<T> && std::sqrt(std::nextafter(limit, kInfinity<T>)) <= radius) {
    limit = std::nextafter(limit, kInfinity<T>);
  }
  return limit;
}

// Checks what all searches take, and has search(target, points, queries, index, distance) fill
// the results.
template <typename F>
std::tuple<Tensor, Tensor> neighbors(const Checks& check, const Tensor& xyz, int64_t k,
                                     const OptionalTensor& ptr, const OptionalTensor& queries,
                                     const OptionalTensor& query_ptr, F search) {
  const Points points = checked_points(check, xyz, ptr);
  check.count("k", k);
  if (query_ptr && !queries) check.fail("query_ptr needs queries, got None");
  std::optional<Points> others;
  if (queries) {
    if (ptr.has_value() != query_ptr.has_value()) {
      check.fail("queries need both ptr and query_ptr or neither, got only ",
                 ptr ? "ptr" : "query_ptr");
    }
    if (ptr) check.shape("query_ptr", *query_ptr, {ptr->size(0)}, "ptr");
    others = checked_queries(check, xyz, *queries, query_ptr);
  }
  const int64_t rows = queries.value_or(xyz).size(0);
  const Tensor index = empty(xyz, {rows, k}, ScalarType::Int);
  const Tensor distance = empty(points.xyz, {rows, k});
  if (k > 0) on_target([&](auto target) { search(target, points, others, index, distance); });
  return {index, distance};
}

std::tuple<Tensor, Tensor> knn(const Tensor& xyz, int64_t k, const OptionalTensor& ptr,
                               const OptionalTensor& queries, const OptionalTensor& query_ptr,
                               std::optional<double> radius) {
  const Checks check("knn", "xyz", xyz);
  if (radius && !(*radius >= 0)) check.fail("radius must be at least 0, got ", *radius);
  const double limit = dispatch_coordinates(xyz, [&]<typename T>() {
    return squared_limit(static_cast<T>(radius.value_or(kInfinity<double>)));
  });
  return neighbors(check, xyz, k, ptr, queries, query_ptr,
                   [&](auto target, const auto& points, const auto& others, const auto&... out) {
                     SearchKernels<target>::knn(points, others, limit, out...);
                   });
}

std::tuple<Tensor, Tensor> ball_query(const Tensor& xyz, int64_t k, const OptionalTensor& ptr,
                                      const OptionalTensor& queries,
                                      const OptionalTensor& query_ptr, double min_radius,
                                      double max_radius, bool by_index) {
  const Checks check("_ball_query", "xyz", xyz);
  if (!(min_radius < max_radius)) {
    check.fail("min_radius must be below max_radius, got ", min_radius, " and ", max_radius);
  }
  const BallSpec ball{min_radius, max_radius, by_index};
  return neighbors(check, xyz, k, ptr, queries, query_ptr,
                   [&](auto target, const auto& points, const auto& others, const auto&... out) {
                     SearchKernels<target>::ball_query(points, others, ball, out...);
                   });
}

std::tuple<Tensor, Tensor> farthest_point_sample(const Tensor& xyz, const OptionalTensor& ptr,
                                                 std::optional<double> ratio,
                                                 std::optional<int64_t> count,
                                                 const OptionalTensor& counts) {
  const Checks check("farthest_point_sample", "xyz", xyz);
  const Points points = checked_points(check, xyz, ptr);
  if (const int given = ratio.has_value() + count.has_value() + counts.has_value(); given != 1) {
    check.fail("exactly one of ratio and count must be given, got ", given);
  }
  if (ratio && !(*ratio >= 0 && *ratio <= 1)) check.fail("ratio must be in [0, 1], got ", *ratio);
  if (count && *count < 0) check.fail("count must be at least 0, got ", *count);
  std::optional<Index> each;
  if (counts) each = check.index("count", *counts, points.num_clouds(), "ptr", 0, kMaxCount);
  const Quota quota{ratio.value_or(-1), count.value_or(-1), each ? each->view : IndexView{}};
  return on_target(
      [&](auto target) { return SearchKernels<target>::farthest_point_sample(points, quota); });
}

Groups voxel_windows(const Tensor& xyz, const std::vector<double>& size, const OptionalTensor& ptr,
                     double shift, const std::optional<std::vector<int64_t>>& bins,
                     const OptionalTensor& origin) {
  const Checks check("voxel_windows", "xyz", xyz);
  const Points points = checked_points(check, xyz, ptr);
  const GridSpec grid = checked_grid(check, points, size, shift, origin);
  std::optional<std::array<int, 3>> rows;
  if (bins) {
    std::ranges::transform(per_axis(check, "bins", *bins), rows.emplace().begin(),
                           [&](int64_t count) { return checked_positive(check, "bins", count); });
  }
  return on_target(
      [&](auto target) { return GridKernels<target>::voxel_windows(points, grid, rows); });
}

Groups curve_windows(Tensor xyz, std::optional<double> voxel, int64_t size,
                     const OptionalTensor& ptr, const std::string& curve,
                     std::optional<int64_t> depth) {
  const Checks check("curve_windows", "xyz", xyz);
  const ScalarType dtype = xyz.scalar_type();
  if ((dtype == ScalarType::Int || dtype == ScalarType::Long) == voxel.has_value()) {
    check.fail("xyz must be floating with a voxel, and int32 or int64 with voxel=None, got ",
               describe(dtype), voxel ? " with a voxel" : " with voxel=None");
  }
  // Every voxel of a curve is exact in float32.
  const Points points = checked_points(check, voxel ? xyz : cast(xyz, ScalarType::Float), ptr);
  if (voxel) check_length(check, points, "voxel", *voxel);
  checked_positive(check, "size", size);
  if (depth && (*depth < 1 || *depth > kMaxDepth)) {
    check.fail("depth must be in [1, ", kMaxDepth, "], got ", *depth);
  }
  const bool hilbert = curve == "hilbert" || curve == "hilbert-trans";
  if (!hilbert && curve != "z" && curve != "z-trans") {
    check.fail("curve must be 'z', 'z-trans', 'hilbert' or 'hilbert-trans', got '", curve, "'");
  }
  const CurveSpec spec{voxel, hilbert, curve.ends_with("-trans"),
                       static_cast<int>(depth.value_or(0))};
  return on_target(
      [&](auto target) { return GridKernels<target>::curve_windows(check, points, spec, size); });
}

Tensor window_of_points(const Tensor& ptr, const Tensor& order) {
  const Checks check("Windows", "order", order);
  const Index points = check.permutation("order", order);
  const Index bounds = check.ptr("ptr", ptr, points.view.size);
  return on_target(
      [&](auto target) { return GridKernels<target>::window_of_points(bounds, points.view); });
}

// Lengths come as float64 on the host, because that is how an array is traced.
std::array<double, 3> host_lengths(const Checks& check, const Points& points, const char* name,
                                   const Tensor& given) {
  if (!given.is_cpu() || given.scalar_type() != ScalarType::Double) {
    check.fail(name, " must be float64 on the CPU, got ", describe(given.scalar_type()));
  }
  const Tensor values = as_contiguous(given);
  const double* const first = input_data<double>(values);
  const auto lengths = per_axis(check, name, std::vector(first, first + values.numel()));
  for (const double length : lengths) check_length(check, points, name, length);
  return lengths;
}

Tensor bins_in_window(const Tensor& xyz, const Tensor& order, const Tensor& window_size,
                      const Tensor& quant_size, double shift) {
  const Checks check("_bins_in_window", "xyz", xyz);
  const Points points = checked_points(check, xyz, std::nullopt);
  const Index members = check.index("order", order, "N", nullptr, 0, xyz.size(0));
  const GridSpec grid{host_lengths(check, points, "window_size", window_size), shift};
  const std::array<double, 3> step = host_lengths(check, points, "quant_size", quant_size);
  return on_target([&](auto target) {
    return GridKernels<target>::bins_in_window(points, members.view, grid, step);
  });
}

Groups stratified_graph(const Tensor& xyz, double size, const Tensor& samples,
                        const OptionalTensor& ptr, double shift, std::optional<double> step,
                        const OptionalTensor& origin) {
  const Checks check("stratified_graph", "xyz", xyz);
  const Points points = checked_points(check, xyz, ptr);
  const GridSpec grid = checked_grid(check, points, {size}, shift, origin);
  const Index far = check.index("samples", samples, "S", nullptr, 0, xyz.size(0));
  check.count("the number of samples", far.view.size);
  std::optional<BinSpec> bins;
  if (step) bins = checked_stratified_bins(check, points, size, *step);
  return on_target([&](auto target) {
    return GridKernels<target>::stratified_graph(points, grid, far.view, bins);
  });
}

Tensor bins_of(const Checks& check, const Points& rows, const Points& keys, const Tensor& ptr,
               const Tensor& index, const BinSpec& bins) {
  const Index cols = check.index("index", index, "E", nullptr, -1, keys.xyz.size(0));
  check.shape("ptr", ptr, {rows.xyz.size(0) + 1}, &rows == &keys ? "xyz" : "queries");
  const Index bounds = check.ptr("ptr", ptr, cols.view.size);
  return on_target([&](auto target) {
    return GridKernels<target>::relative_bins(rows, keys, bounds.view, cols.view, bins);
  });
}

Tensor relative_bins(const Tensor& xyz, const Tensor& ptr, const Tensor& index, double extent,
                     double step, const OptionalTensor& queries) {
  const Checks check("relative_bins", "xyz", xyz);
  const Points keys = checked_points(check, xyz, std::nullopt);
  std::optional<Points> others;
  if (queries) others = checked_queries(check, xyz, *queries, std::nullopt);
  const Points& rows = others ? *others : keys;
  check_length(check, keys, "extent", extent);
  check_length(check, keys, "step", step);
  const BinSpec bins = checked_bins(check, extent, step, std::rint(2 * extent / step));
  return bins_of(check, rows, keys, ptr, index, bins);
}

// The rel that stratified_graph would give these edges.
Tensor stratified_bins(const Tensor& xyz, const Tensor& ptr, const Tensor& index, double size,
                       double step) {
  const Checks check("_stratified_bins", "xyz", xyz);
  const Points points = checked_points(check, xyz, std::nullopt);
  const BinSpec bins = checked_stratified_bins(check, points, size, step);
  return bins_of(check, points, points, ptr, index, bins);
}

const Operator kOperators[] = {
    {"knn(Tensor xyz, SymInt k, Tensor? ptr=None, Tensor? queries=None, Tensor? query_ptr=None,"
     " float? radius=None) -> (Tensor, Tensor)",
     TORCH_BOX(&knn)},
    {"_ball_query(Tensor xyz, SymInt k, Tensor? ptr, Tensor? queries, Tensor? query_ptr,"
     " float min_radius, float max_radius, bool by_index) -> (Tensor, Tensor)",
     TORCH_BOX(&ball_query)},
    {"farthest_point_sample(Tensor xyz, Tensor? ptr=None, float? ratio=None, SymInt? count=None,"
     " Tensor? counts=None) -> (Tensor, Tensor)",
     TORCH_BOX(&farthest_point_sample)},
    {"voxel_windows(Tensor xyz, float[] size, Tensor? ptr=None, float shift=0.0, int[]? bins=None,"
     " Tensor? origin=None) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&voxel_windows)},
    {"curve_windows(Tensor xyz, float? voxel, SymInt size, Tensor? ptr=None, str curve='hilbert',"
     " int? depth=None) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&curve_windows)},
    {"_window_of_points(Tensor ptr, Tensor order) -> Tensor", TORCH_BOX(&window_of_points)},
    {"_bins_in_window(Tensor xyz, Tensor order, Tensor window_size, Tensor quant_size, float shift)"
     " -> Tensor",
     TORCH_BOX(&bins_in_window)},
    {"stratified_graph(Tensor xyz, float size, Tensor samples, Tensor? ptr=None, float shift=0.0,"
     " float? step=None, Tensor? origin=None) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&stratified_graph)},
    {"relative_bins(Tensor xyz, Tensor ptr, Tensor index, float extent, float step,"
     " Tensor? queries=None) -> Tensor",
     TORCH_BOX(&relative_bins)},
    {"_stratified_bins(Tensor xyz, Tensor ptr, Tensor index, float size, float step) -> Tensor",
     TORCH_BOX(&stratified_bins)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn
