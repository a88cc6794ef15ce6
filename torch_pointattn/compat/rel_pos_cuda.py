"""Relative positions on dense grids: the extension, and its wrapper ``cuda_implementation``.

Only ``relative_positioning_2d`` and ``relative_positioning_3d`` record a gradient.
"""

import sys

import torch
from torch import Tensor

from torch_pointattn.compat._adapter import adapter, with_apply
from torch_pointattn.ops._registration import ops

rel_cuda = sys.modules[__name__]


@adapter()
def relative_positioning_2d(
    logits: Tensor,
    r_h: Tensor,
    r_w: Tensor,
    h_q: int,
    w_q: int,
    h_k: int,
    w_k: int,
    mask: Tensor | None = None,
) -> Tensor:
    """Do ``grid_bias`` with two axes."""
    return ops.relative_positioning_2d(logits, r_h, r_w, h_q, w_q, h_k, w_k, mask)


@adapter()
def relative_positioning_3d(
    logits: Tensor,
    r_t: Tensor,
    r_h: Tensor,
    r_w: Tensor,
    t_q: int,
    h_q: int,
    w_q: int,
    t_k: int,
    h_k: int,
    w_k: int,
    mask: Tensor | None = None,
) -> Tensor:
    """Do ``grid_bias`` with three axes."""
    return ops.relative_positioning_3d(logits, r_t, r_h, r_w, t_q, h_q, w_q, t_k, h_k, w_k, mask)


@adapter()
@torch.no_grad()
def forward_2d(
    logits: Tensor,
    r_h: Tensor,
    r_w: Tensor,
    mask: Tensor | None,
    h_q: int,
    w_q: int,
    h_k: int,
    w_k: int,
    use_mask: bool,
) -> Tensor:
    """Do ``relative_positioning_2d``; ``mask`` counts only with ``use_mask``."""
    return relative_positioning_2d(logits, r_h, r_w, h_q, w_q, h_k, w_k, mask if use_mask else None)


@adapter()
@torch.no_grad()
def forward_3d(
    logits: Tensor,
    r_t: Tensor,
    r_h: Tensor,
    r_w: Tensor,
    mask: Tensor | None,
    t_q: int,
    h_q: int,
    w_q: int,
    t_k: int,
    h_k: int,
    w_k: int,
    use_mask: bool,
) -> Tensor:
    """Do ``relative_positioning_3d``; ``mask`` counts only with ``use_mask``."""
    extents = t_q, h_q, w_q, t_k, h_k, w_k
    return relative_positioning_3d(logits, r_t, r_h, r_w, *extents, mask if use_mask else None)


def _gradients(grad_out: Tensor, q_shape: list[int], k_shape: list[int]) -> list[Tensor]:
    of_terms = ops._grid_bias_backward(grad_out.detach(), q_shape, k_shape)
    return [grad_out.detach().clone(memory_format=torch.contiguous_format), *of_terms]


@adapter({"grad": "grad_out", "q_shape": "(h_q, w_q)", "k_shape": "(h_k, w_k)"})
def backward_2d(grad_out: Tensor, h_q: int, w_q: int, h_k: int, w_k: int) -> list[Tensor]:
    """Return the gradients of ``logits``, ``r_h`` and ``r_w``."""
    return _gradients(grad_out, [h_q, w_q], [h_k, w_k])


@adapter({"grad": "grad_out", "q_shape": "(t_q, h_q, w_q)", "k_shape": "(t_k, h_k, w_k)"})
def backward_3d(
    grad_out: Tensor, t_q: int, h_q: int, w_q: int, t_k: int, h_k: int, w_k: int
) -> list[Tensor]:
    """Return the gradients of ``logits``, ``r_t``, ``r_h`` and ``r_w``."""
    return _gradients(grad_out, [t_q, h_q, w_q], [t_k, h_k, w_k])


@adapter()
@torch.no_grad()
def fuse_all_2d(
    q: Tensor,
    k: Tensor,
    rh: Tensor,
    rw: Tensor,
    uk: Tensor,
    uh: Tensor,
    uw: Tensor,
    m: Tensor | None,
    h_q: int,
    w_q: int,
    h_k: int,
    w_k: int,
    num_heads: int,
) -> Tensor:
    """Return the logits of the operator ``fuse_all_2d``, which also has a gradient."""
    return ops.fuse_all_2d(q, k, rh, rw, uk, uh, uw, m, h_q, w_q, h_k, w_k, num_heads)


RelativePositioning2d = with_apply("RelativePositioning2d", relative_positioning_2d)
RelativePositioning3d = with_apply("RelativePositioning3d", relative_positioning_3d)
