#include "core/library.h"
#include "spatial/curves/kernels.h"

namespace pointattn::spatial::curves {
namespace {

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
  check.positive("size", size);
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
      [&](auto target) { return Kernels<target>::curve_windows(check, points, spec, size); });
}

const Operator kOperators[] = {
    {"curve_windows(Tensor xyz, float? voxel, SymInt size, Tensor? ptr=None, str curve='hilbert',"
     " int? depth=None) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&curve_windows)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::spatial::curves
