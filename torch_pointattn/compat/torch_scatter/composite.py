"""What torch_scatter composes of its reductions."""

import torch
from torch import Tensor

from torch_pointattn.compat.torch_scatter._scatter import (
    counts,
    delivered,
    result_shape,
    scatter_mean,
    scatter_sum,
    wide,
)
from torch_pointattn.compat.torch_scatter.utils import broadcast


def _peaks(src: Tensor, index: Tensor, dim: int, shape: list[int]) -> Tensor:
    """Return each group's maximum as a constant, or 0 where that is not finite."""
    if not src.is_floating_point():
        raise ValueError("torch_scatter: a softmax or logsumexp needs a floating point src")
    peaks = (
        wide(src)
        .new_zeros(shape)
        .scatter_reduce_(dim, index, wide(src.detach()), "amax", include_self=False)
    )
    return peaks.nan_to_num(0.0, 0.0, 0.0)


def _shifted(src: Tensor, index: Tensor, dim: int, dim_size: int | None) -> tuple[Tensor, Tensor]:
    """Return each element less its group's maximum, and the sum of that group's exponentials."""
    shape, index = result_shape(src, index, dim, None, dim_size), broadcast(index.long(), src, dim)
    shifted = src - _peaks(src, index, dim, shape).gather(dim, index)
    return shifted, scatter_sum(shifted.exp(), index, dim, None, shape[dim]).gather(dim, index)


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """Take the softmax within each group."""
    shifted, sums = _shifted(src, index, dim, dim_size)
    return (shifted.exp() / sums).to(src.dtype)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """Take its logarithm."""
    shifted, sums = _shifted(src, index, dim, dim_size)
    return (shifted - (sums + eps).log()).to(src.dtype)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """Values in ``out`` join their groups. Without it an empty group gives 0."""
    shape, index = result_shape(src, index, dim, out, dim_size), broadcast(index.long(), src, dim)
    peaks = _peaks(src, index, dim, shape)
    sums = scatter_sum((src - peaks.gather(dim, index)).exp(), index, dim, None, shape[dim])
    totals = peaks + (sums + eps).log()
    if out is None:
        return totals.masked_fill(sums == 0, 0).to(src.dtype)
    return out.copy_(torch.where(sums == 0, out, torch.logaddexp(wide(out).clone(), totals)))


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Values in ``out`` join the summed squares, and the result is a new tensor."""
    size = result_shape(src, index, dim, out, dim_size)[dim]
    means = scatter_mean(wide(src), index, dim, None, size).gather(
        dim, broadcast(index.long(), src, dim)
    )
    squares = scatter_sum((src - means).square(), index, dim, out, size)
    freedom = (counts(src, index, dim, size) - int(unbiased)).clamp(min=1)
    return delivered((squares / (freedom + 1e-6)).sqrt(), src, None)
