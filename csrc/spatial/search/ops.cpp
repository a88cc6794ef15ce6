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

double checked_limit(const Checks& check, const Tensor& xyz, double radius) {
  if (!(radius >= 0)) check.fail("radius must be at least 0, got ", radius);
  return dispatch_coordinates(xyz,
                              [&]<typename T>() { return squared_limit(static_cast<T>(radius)); });
}

std::optional<Points> optional_queries(const Checks& check, const Tensor& xyz,
                                       const OptionalTensor& ptr, const OptionalTensor& queries,
                                       const OptionalTensor& query_ptr) {
  if (query_ptr && !queries)
    check.fail(Name("query_ptr"), " needs ", Name("queries"), ", got None");
  if (!queries) return std::nullopt;
  if (ptr.has_value() != query_ptr.has_value()) {
    check.fail("queries need both ptr and query_ptr or neither, got only ",
               ptr ? "ptr" : "query_ptr");
  }
  if (ptr) check.shape("query_ptr", *query_ptr, {ptr->size(0)}, "ptr");
  return checked_queries(check, xyz, *queries, query_ptr);
}

// Has search(target, index, distance) fill k slots for each query.
template <typename F>
std::tuple<Tensor, Tensor> neighbors(const Checks& check, const Points& queries, int64_t k,
                                     F search) {
  check.count("k", k);
  const Tensor index = empty(queries.xyz, {queries.xyz.size(0), k}, ScalarType::Int);
  const Tensor distance = empty(queries.xyz, index.sizes());
  if (k > 0) on_target([&](auto target) { search(target, index, distance); });
  return {index, distance};
}

std::tuple<Tensor, Tensor> knn(const Tensor& xyz, int64_t k, const OptionalTensor& ptr,
                               const OptionalTensor& queries, const OptionalTensor& query_ptr,
                               std::optional<double> radius, bool exclude_self) {
  const Checks check("knn", "xyz", xyz);
  const double limit = checked_limit(check, xyz, radius.value_or(kInfinity<double>));
  if (exclude_self && queries)
    check.fail("exclude_self needs points that query themselves, got queries");
  const Points points = checked_vectors(check, xyz, ptr);
  const std::optional<Points> others = optional_queries(check, xyz, ptr, queries, query_ptr);
  return neighbors(check, others.value_or(points), k, [&](auto target, const auto&... out) {
    Kernels<target>::knn(points, others, limit, exclude_self, out...);
  });
}

std::tuple<Tensor, Tensor> radius_graph(const Tensor& xyz, double radius, const OptionalTensor& ptr,
                                        const OptionalTensor& queries,
                                        const OptionalTensor& query_ptr,
                                        std::optional<int64_t> max_neighbors) {
  const Checks check("radius_graph", "xyz", xyz);
  const double limit = checked_limit(check, xyz, radius);
  const int64_t most = std::min(max_neighbors.value_or(kMaxCount), kMaxCount);
  check.count("max_neighbors", most);
  const Points points = checked_vectors(check, xyz, ptr);
  const std::optional<Points> others = optional_queries(check, xyz, ptr, queries, query_ptr);
  return on_target(
      [&](auto target) { return Kernels<target>::radius_graph(points, others, limit, most); });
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
  const Points points = checked_points(check, xyz, ptr);
  const std::optional<Points> others = optional_queries(check, xyz, ptr, queries, query_ptr);
  return neighbors(check, others.value_or(points), k, [&](auto target, const auto&... out) {
    Kernels<target>::ball_query(points, others, ball, out...);
  });
}

const Operator kOperators[] = {
    {"knn(Tensor xyz, SymInt k, Tensor? ptr=None, Tensor? queries=None, Tensor? query_ptr=None,"
     " float? radius=None, bool exclude_self=False) -> (Tensor, Tensor)",
     TORCH_BOX(&knn)},
    {"radius_graph(Tensor xyz, float radius, Tensor? ptr=None, Tensor? queries=None,"
     " Tensor? query_ptr=None, SymInt? max_neighbors=None) -> (Tensor, Tensor)",
     TORCH_BOX(&radius_graph)},
    {"_ball_query(Tensor xyz, SymInt k, Tensor? ptr, Tensor? queries, Tensor? query_ptr,"
     " float min_radius, float max_radius, bool by_index) -> (Tensor, Tensor)",
     TORCH_BOX(&ball_query)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::spatial::search
