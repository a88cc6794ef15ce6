#include <torch/csrc/stable/ops.h>

#include "core/checks.h"
#include "core/library.h"
#include "image_bias/kernels.h"

namespace pointattn::image_bias {
namespace {

using Extents = std::vector<int64_t>;

const Name kShapes("q_shape", "k_shape");

constexpr int64_t kMaxCells = kMaxRowStride;

void check_extents(const Checks& check, Name name, const Extents& extents) {
  int64_t cells = 1;
  for (const int64_t extent : extents) {
    if (extent < 0 || extent > kMaxCells || (cells *= std::max<int64_t>(extent, 1)) > kMaxCells) {
      check.fail(name, " must hold extents of 0 or more, and at most 2^28 cells, got ",
                 describe(Sizes(extents)));
    }
  }
}

Grids check_grids(const Checks& check, const Extents& q_shape, const Extents& k_shape) {
  if (q_shape.empty() || q_shape.size() > kMaxAxes || k_shape.size() != q_shape.size()) {
    check.fail(kShapes, " must have the same 1 to 3 axes, got ", describe(Sizes(q_shape)), " and ",
               describe(Sizes(k_shape)));
  }
  check_extents(check, "q_shape", q_shape);
  check_extents(check, "k_shape", k_shape);
  Grids grids{static_cast<int>(q_shape.size()), {1, 1, 1}, {1, 1, 1}};
  std::copy(q_shape.begin(), q_shape.end(), grids.q + grids.first_axis());
  std::copy(k_shape.begin(), k_shape.end(), grids.k + grids.first_axis());
  for (int axis = 0; axis < kMaxAxes; ++axis) {
    if (grids.span(axis) < 0) check.fail(kShapes, " must not both be 0 on an axis");
  }
  return grids;
}

Tensor check_logits(const Checks& check, Name name, const Tensor& logits, const Grids& grids) {
  check.shape(name, logits, {"B", grids.queries(), grids.keys()}, kShapes);
  check.floating(name, logits);
  return as_contiguous(logits);
}

// The checked terms that are added to the logits.
class Bias {
 public:
  Bias(const Checks& check, const Grids& grids, int64_t batch, const std::vector<Tensor>& rel,
       const std::optional<Tensor>& mask)
      : grids_(grids) {
    if (std::ssize(rel) != grids.axes) {
      check.fail("rel must hold ", grids.axes, " tensors, one per axis, got ", rel.size());
    }
    for (int i = 0; i < grids.axes; ++i) {
      const char* const names[] = {"rel[0]", "rel[1]", "rel[2]"};
      const Shape shape = {batch, grids.queries(), grids.span(grids.first_axis() + i)};
      rel_.push_back(
          as_contiguous(check.features(names[i], rel[i], shape, "the batch and the grids")));
    }
    if (mask) broadcast_mask(check, *mask, batch);
  }

  void add(const Tensor& logits, const Tensor& out) const {
    if (out.numel() == 0) return;
    on_target([&](auto target) { Kernels<target>::forward(grids_, logits, rel_, view_, out); });
  }

 private:
  void broadcast_mask(const Checks& check, Tensor mask, int64_t batch) {
    if (mask.scalar_type() != ScalarType::Bool) {
      check.fail(Name("mask"), " must be bool, with True for hidden keys, got ",
                 describe(mask.scalar_type()));
    }
    const Extents full = {batch, grids_.queries(), grids_.keys()};
    const Sizes sizes = mask.sizes();
    const auto fits = [](int64_t size, int64_t wanted) { return size == 1 || size == wanted; };
    if (sizes.size() > 3 ||
        !std::equal(sizes.begin(), sizes.end(), full.end() - sizes.size(), fits)) {
      check.fail(Name("mask"), " must broadcast to ", describe(Sizes(full)), ", got ",
                 describe(sizes));
    }
    while (mask.dim() < 3) mask = torch::stable::unsqueeze(mask, 0);
    check.shape("mask", mask, {"B", "Q", "K"});
    if (mask.size(2) != full[2] || mask.stride(2) != 1) {
      Tensor copy = empty(mask, {mask.size(0), mask.size(1), full[2]});
      mask = torch::stable::copy_(copy, mask);
    }
    const auto stride = [&](int d) { return mask.size(d) == 1 ? 0 : mask.stride(d); };
    view_ = {input_data<uint8_t>(mask), stride(0), stride(1)};
    mask_ = mask;
  }

  Grids grids_;
  std::vector<Tensor> rel_;
  std::optional<Tensor> mask_;  // owns the data of view_
  MaskView view_;
};

Tensor grid_bias(Tensor logits, const std::vector<Tensor>& rel, const Extents& q_shape,
                 const Extents& k_shape, const std::optional<Tensor>& mask) {
  const Checks check("grid_bias", "logits", logits);
  const Grids grids = check_grids(check, q_shape, k_shape);
  logits = check_logits(check, "logits", logits, grids);
  const Bias bias(check, grids, logits.size(0), rel, mask);
  const Tensor out = empty(logits, logits.sizes());
  bias.add(logits, out);
  return out;
}

// grid_bias of q @ k^T, in the product's own memory.
Tensor grid_logits(const Tensor& q, const Tensor& k, const std::vector<Tensor>& rel,
                   const Extents& q_shape, const Extents& k_shape,
                   const std::optional<Tensor>& mask) {
  const Checks check("_grid_logits", "q", q);
  const Grids grids = check_grids(check, q_shape, k_shape);
  const Tensor queries = check.features("q", q, {"B", grids.queries(), "D"}, "q_shape");
  const Tensor keys =
      check.features("k", k, {q.size(0), grids.keys(), q.size(2)}, {"q", "k_shape"});
  const Bias bias(check, grids, q.size(0), rel, mask);
  const Tensor out = empty(q, {q.size(0), grids.queries(), grids.keys()});
  using torch::stable::detail::from;
  StableIValue stack[] = {from(queries), from(torch::stable::transpose(keys, 1, 2)), from(out)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::bmm", "out", stack, TORCH_ABI_VERSION));
  bias.add(torch::stable::detail::to<Tensor>(stack[0]), out);
  return out;
}

// The gradients of rel. That of the logits is `grad` itself.
std::vector<Tensor> grid_bias_backward(Tensor grad, const Extents& q_shape,
                                       const Extents& k_shape) {
  const Checks check("_grid_bias_backward", "grad", grad);
  const Grids grids = check_grids(check, q_shape, k_shape);
  grad = check_logits(check, "grad", grad, grids);
  std::vector<Tensor> grad_rel;
  for (int axis = grids.first_axis(); axis < kMaxAxes; ++axis) {
    grad_rel.push_back(empty(grad, {grad.size(0), grids.queries(), grids.span(axis)}));
    if (grad.numel() == 0) torch::stable::zero_(grad_rel.back());
  }
  if (grad.numel() > 0) {
    on_target([&](auto target) { Kernels<target>::backward(grids, grad, grad_rel); });
  }
  return grad_rel;
}

const Operator kOperators[] = {
    {"grid_bias(Tensor logits, Tensor[] rel, SymInt[] q_shape, SymInt[] k_shape, Tensor? mask=None)"
     " -> Tensor",
     TORCH_BOX(&grid_bias)},
    {"_grid_logits(Tensor q, Tensor k, Tensor[] rel, SymInt[] q_shape, SymInt[] k_shape,"
     " Tensor? mask) -> Tensor",
     TORCH_BOX(&grid_logits)},
    {"_grid_bias_backward(Tensor grad, SymInt[] q_shape, SymInt[] k_shape) -> Tensor[]",
     TORCH_BOX(&grid_bias_backward)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::image_bias
