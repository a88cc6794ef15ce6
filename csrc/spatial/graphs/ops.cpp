#include "core/library.h"
#include "spatial/graphs/kernels.h"

namespace pointattn::spatial::graphs {
namespace {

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
  return on_target(
      [&](auto target) { return Kernels<target>::stratified_graph(points, grid, far.view, bins); });
}

Tensor bins_of(const Checks& check, const Points& rows, const Points& keys, const Tensor& ptr,
               const Tensor& index, const BinSpec& bins) {
  const Index cols = check.index("index", index, "E", nullptr, -1, keys.xyz.size(0));
  check.shape("ptr", ptr, {rows.xyz.size(0) + 1}, &rows == &keys ? "xyz" : "queries");
  const Index bounds = check.ptr("ptr", ptr, cols.view.size);
  return on_target([&](auto target) {
    return Kernels<target>::relative_bins(rows, keys, bounds.view, cols.view, bins);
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

}  // namespace pointattn::spatial::graphs
