"""Softmax over the edges of each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_pointattn.ops._autograd import Derivatives
from torch_pointattn.ops._ptr import batch_from_ptr
from torch_pointattn.ops._registration import ops, register

_backward = ops._edge_softmax_backward.default  # out * (grad - the row's sum of out * grad)


def edge_softmax(logits: Tensor, ptr: Tensor) -> Tensor:
    """Take the softmax over each row's edges, head by head.

    Args:
        logits: ``(E, H)``, floating point. A row whose logits are all -inf gives zeros.
        ptr: ``(N + 1,)`` from 0 to ``E``; row ``i`` owns edges ``ptr[i]:ptr[i + 1]``, if any.

    Returns:
        ``(E, H)``; differentiable in ``logits``.

    Examples:
        >>> edge_softmax(torch.zeros(3, 1), torch.tensor([0, 2, 3])).tolist()
        [[0.5], [0.5], [1.0]]
    """
    return _softmax(logits, ptr)


def _row_sums(values: Tensor, ptr: Tensor) -> Tensor:
    """Give each edge the sum over its row."""
    row = batch_from_ptr(ptr, values.shape[0])
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    sums = wide.new_zeros(ptr.shape[0] - 1, wide.shape[1]).index_add(0, row, wide)
    return sums.index_select(0, row).to(values.dtype)


def _double_backward(
    grad_grad: Tensor, needs: Sequence[bool], grad: Tensor, out: Tensor, ptr: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    grad_out = None
    if needs[1]:
        centred = grad - _row_sums(out * grad, ptr)
        grad_out = grad_grad * centred - grad * _row_sums(out * grad_grad, ptr)
    return _backward(grad_grad, out, ptr) if needs[0] else None, grad_out


def softmax_backward_jvp(
    tangents: Sequence[Tensor], grad: Tensor, out: Tensor, ptr: Tensor
) -> Tensor:
    """Return the change of ``_edge_softmax_backward`` along the tangents of grad and out."""
    d_grad, d_out = tangents[:2]
    centred = grad - _row_sums(out * grad, ptr)
    return _backward(d_grad, out, ptr) + d_out * centred - out * _row_sums(d_out * grad, ptr)


_softmax = register(
    ops.edge_softmax.default,
    fake=lambda logits, ptr: logits.new_empty(logits.shape),
    derivatives=Derivatives(
        keep=lambda out, logits, ptr: (out, ptr),
        backward=lambda grad, needs, out, ptr: (_backward(grad, out, ptr),),
        jvp=lambda tangents, out, ptr: _backward(tangents[0], out, ptr),
    ),
    features=["logits"],
)
register(
    _backward,
    fake=lambda grad, out, ptr: out.new_empty(out.shape),
    derivatives=Derivatives(_double_backward, softmax_backward_jvp),
)
