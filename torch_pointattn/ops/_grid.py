"""Relative position terms for attention between dense grids."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_pointattn.ops._autograd import Derivatives
from torch_pointattn.ops._registration import ops, register

_bias = ops.grid_bias.default
_logits = ops._grid_logits.default  # grid_bias of q @ k.mT, in the product's own memory
_backward = ops._grid_bias_backward.default


def grid_bias(
    logits: Tensor,
    rel: Sequence[Tensor],
    q_shape: Sequence[int],
    k_shape: Sequence[int],
    mask: Tensor | None = None,
) -> Tensor:
    """Add a term per axis: ``out[b, i, j] = logits[b, i, j] + sum_a rel[a][b, i, delta_a]``.

    ``delta_a`` is the coordinate of key ``j`` on axis ``a``, less that of query ``i``, plus
    ``q_shape[a] - 1``. Both grids are row-major.

    Args:
        logits: ``(B, Q, K)``, floating point, where Q and K are the sizes of the two grids.
        rel: per axis, ``(B, Q, q_shape[a] + k_shape[a] - 1)``; same dtype and device.
        q_shape: the extents of the query grid, 1 to 3 of them.
        k_shape: those of the key grid.
        mask: bool, broadcast to ``(B, Q, K)``. 10000 is subtracted where it is True, and those
            positions still pass their gradient.

    Returns:
        ``(B, Q, K)``; differentiable in ``logits`` and ``rel``.

    Examples:
        >>> rel = torch.tensor([[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]])
        >>> grid_bias(torch.zeros(1, 2, 2), [rel], [2], [2]).tolist()
        [[[2.0, 3.0], [4.0, 5.0]]]
    """
    return _bias(logits, rel, q_shape, k_shape, mask)


def _grad_of_rel(grad: Tensor, needs: list[bool], *shapes: list[int]) -> list[Any]:
    return _backward(grad, *shapes) if any(needs) else [None] * len(needs)


def _logits_backward(
    grad: Tensor, needs: Sequence[Any], q: Tensor, k: Tensor, *shapes: list[int]
) -> tuple[Any, ...]:
    # The products are taken transposed, since BLAS is faster with long rows in the result.
    return (
        (k.mT @ grad.mT).mT if needs[0] else None,
        (q.mT @ grad).mT if needs[1] else None,
        _grad_of_rel(grad, needs[2], *shapes),
    )


def _logits_jvp(tangents: Sequence[Any], q: Tensor, k: Tensor, *shapes: list[int]) -> Tensor:
    d_q, d_k, d_rel = tangents[:3]
    return _logits(d_q, k, d_rel, *shapes, None) + q @ d_k.mT


def _double_backward(
    grads: Sequence[Tensor], needs: Sequence[Any], q_shape: list[int], k_shape: list[int]
) -> tuple[Tensor]:
    zeros = grads[0].new_zeros(*grads[0].shape[:2], math.prod(k_shape))
    return (_bias(zeros, grads, q_shape, k_shape),)


def _fake_backward(grad: Tensor, q_shape: list[int], k_shape: list[int]) -> list[Tensor]:
    spans = [q + k - 1 for q, k in zip(q_shape, k_shape, strict=True)]
    return [grad.new_empty(*grad.shape[:2], span) for span in spans]


register(
    _bias,
    fake=lambda logits, *_: logits.new_empty(logits.shape),
    derivatives=Derivatives(
        keep=lambda out, logits, rel, q_shape, k_shape, mask=None: (q_shape, k_shape),
        backward=lambda grad, needs, *shapes: (grad, _grad_of_rel(grad, needs[1], *shapes)),
        jvp=lambda tangents, *shapes: _bias(tangents[0], tangents[1], *shapes),
    ),
    features=["logits", "rel"],
)
register(
    _logits,
    fake=lambda q, k, *_: q.new_empty(*q.shape[:2], k.shape[1]),
    derivatives=Derivatives(
        keep=lambda out, q, k, rel, q_shape, k_shape, mask: (q, k, q_shape, k_shape),
        backward=_logits_backward,
        jvp=_logits_jvp,
    ),
    features=["q", "k", "rel"],
)
register(
    _backward,
    fake=_fake_backward,
    derivatives=Derivatives(
        keep=lambda out, grad, *shapes: shapes,
        backward=_double_backward,
        jvp=lambda tangents, *shapes: _backward(tangents[0], *shapes),
    ),
)
