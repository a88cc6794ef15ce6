#include "core/library.h"
#include "spatial/search/kernels.h"

namespace pointattn::spatial::search {
namespace {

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
  if (query_ptr && !queries)
    check.fail(Name("query_ptr"), " needs ", Name("queries"), ", got None");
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
                     Kernels<target>::knn(points, others, limit, out...);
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
                     Kernels<target>::ball_query(points, others, ball, out...);
                   });
}

const Operator kOperators[] = {
    {"knn(Tensor xyz, SymInt k, Tensor? ptr=None, Tensor? queries=None, Tensor? query_ptr=None,"
     " float? radius=None) -> (Tensor, Tensor)",
     TORCH_BOX(&knn)},
    {"_ball_query(Tensor xyz, SymInt k, Tensor? ptr, Tensor? queries, Tensor? query_ptr,"
     " float min_radius, float max_radius, bool by_index) -> (Tensor, Tensor)",
     TORCH_BOX(&ball_query)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::spatial::search
