#include "core/library.h"
#include "spatial/sampling/kernels.h"

namespace pointattn::spatial::sampling {
namespace {

std::tuple<Tensor, Tensor> farthest_point_sample(const Tensor& xyz, const OptionalTensor& ptr,
                                                 std::optional<double> ratio,
                                                 std::optional<int64_t> count,
                                                 const OptionalTensor& counts,
                                                 const OptionalTensor& start) {
  const Checks check("farthest_point_sample", "xyz", xyz);
  const Points points = checked_vectors(check, xyz, ptr);
  if (const int given = ratio.has_value() + count.has_value() + counts.has_value(); given != 1) {
    check.fail("exactly one of ratio and count must be given, got ", given);
  }
  if (ratio && !(*ratio >= 0 && *ratio <= 1)) check.fail("ratio must be in [0, 1], got ", *ratio);
  if (count && *count < 0) check.fail("count must be at least 0, got ", *count);
  std::optional<Index> each;
  if (counts) each = check.index("count", *counts, points.num_clouds(), "ptr", 0, kMaxCount);
  const Quota quota{ratio.value_or(-1), count.value_or(-1), each ? each->view : IndexView{}};
  std::optional<Index> first;
  if (start) first = check.members("start", *start, points.ptr, xyz.size(0));
  return on_target([&](auto target) {
    return Kernels<target>::farthest_point_sample(points, quota, first ? first->view : IndexView{});
  });
}

const Operator kOperators[] = {
    {"farthest_point_sample(Tensor xyz, Tensor? ptr=None, float? ratio=None, SymInt? count=None,"
     " Tensor? counts=None, Tensor? start=None) -> (Tensor, Tensor)",
     TORCH_BOX(&farthest_point_sample)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::spatial::sampling
