#include "core/checks.h"
#include "core/library.h"
#include "segment/softmax/kernels.h"

namespace pointattn::segment::softmax {
namespace {

Tensor edge_softmax(Tensor logits, const Tensor& ptr) {
  const Checks check("edge_softmax", "logits", logits);
  logits = as_contiguous(check.features("logits", logits, {"E", "H"}));
  const Index rows = check.ptr("ptr", ptr, logits.size(0));
  const Tensor out = empty(logits, logits.sizes());
  on_target([&](auto target) { Kernels<target>::forward(logits, rows.view, out); });
  return out;
}

Tensor edge_softmax_backward(Tensor grad, Tensor out, const Tensor& ptr) {
  const Checks check("_edge_softmax_backward", "out", out);
  out = as_contiguous(check.features("out", out, {"E", "H"}));
  grad = as_contiguous(check.features("grad", grad, {out.size(0), out.size(1)}, "out"));
  const Index rows = check.ptr("ptr", ptr, out.size(0));
  const Tensor grad_logits = empty(out, out.sizes());
  on_target([&](auto target) { Kernels<target>::backward(grad, out, rows.view, grad_logits); });
  return grad_logits;
}

const Operator kOperators[] = {
    {"edge_softmax(Tensor logits, Tensor ptr) -> Tensor", TORCH_BOX(&edge_softmax)},
    {"_edge_softmax_backward(Tensor grad, Tensor out, Tensor ptr) -> Tensor",
     TORCH_BOX(&edge_softmax_backward)},
};

}  // namespace

POINTATTN_REGISTER(kOperators)

}  // namespace pointattn::segment::softmax
