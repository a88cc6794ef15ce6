"""Relative positions between dense grids."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def _coordinates(shape: Sequence[int], axis: int, device: torch.device) -> Tensor:
    cells = torch.arange(math.prod(shape), device=device)
    return cells // max(math.prod(shape[axis + 1 :]), 1) % max(shape[axis], 1)


def grid_bias(
    logits: Tensor,
    rel: Sequence[Tensor],
    q_shape: Sequence[int],
    k_shape: Sequence[int],
    mask: Tensor | None = None,
) -> Tensor:
    """(B, Q, K), [(B, Q, q_shape[a] + k_shape[a] - 1), ...] -> (B, Q, K)."""
    for axis, terms in enumerate(rel):
        queries = _coordinates(q_shape, axis, logits.device)
        keys = _coordinates(k_shape, axis, logits.device)
        delta = keys - queries[:, None] + q_shape[axis] - 1
        logits = logits + terms.gather(2, delta.expand(logits.shape))
    return logits if mask is None else logits - 10000 * mask.to(logits.dtype)
