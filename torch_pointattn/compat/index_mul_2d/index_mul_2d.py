"""``in1[idx1] * in2`` for matrices, and its gradients."""

from torch import Tensor

from torch_pointattn.compat._adapter import adapter, with_apply
from torch_pointattn.ops._arguments import check
from torch_pointattn.ops._registration import ops


@adapter(keep_types=True)
def index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    """Return ``in1[idx1] * in2``; nothing is broadcast."""
    return ops.index_mul_2d(in1, in2, idx1)


@adapter({"x": "in1", "y": "in2", "index": "idx1", "grad": "grad_out"}, keep_types=True)
def index_mul_2d_backward(
    in1: Tensor, in2: Tensor, idx1: Tensor, grad_out: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of ``in1`` and ``in2``."""
    check("in1", in1, ("N", "C"), in1)
    return ops._index_mul_backward(grad_out, in1, in2, idx1)


IndexMul2d_ = with_apply("IndexMul2d_", index_mul_2d)
IndexMul2dBackward_ = with_apply("IndexMul2dBackward_", index_mul_2d_backward)
