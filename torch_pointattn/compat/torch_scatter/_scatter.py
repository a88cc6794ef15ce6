"""Reductions by an index in any order. Like the originals, these compile with TorchScript."""

import torch
from torch import Tensor

from torch_pointattn.compat.torch_scatter.utils import broadcast


def wide(x: Tensor) -> Tensor:
    """Half types are summed in float32."""
    return x.float() if x.is_floating_point() and x.element_size() < 4 else x


def result_shape(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> list[int]:
    """Without ``out`` and ``dim_size``, this waits for the largest index."""
    shape = list(src.shape)
    if out is not None:
        shape[dim] = out.shape[dim]
    elif dim_size is not None:
        shape[dim] = dim_size
    else:
        shape[dim] = int(index.max()) + 1 if index.numel() > 0 else 0
    return shape


def delivered(result: Tensor, like: Tensor, out: Tensor | None) -> Tensor:
    """Write a result to ``out``, or else return it in the type of ``like``."""
    return result.to(like.dtype) if out is None else out.copy_(result)


def _sums(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None) -> Tensor:
    terms = wide(src)
    sums = (
        terms.new_zeros(result_shape(src, index, dim, None, dim_size))
        if out is None
        else wide(out).clone()
    )
    return sums.scatter_add_(dim, broadcast(index.long(), src, dim), terms)


def counts(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """Return the size of each group, so that it broadcasts to a result."""
    index = broadcast(index.long(), src, dim)
    for axis in range(index.dim()):
        if axis != dim % index.dim() and index.stride(axis) == 0 and index.shape[axis] > 1:
            index = index.narrow(axis, 0, 1)
    return _sums(torch.ones_like(index), index, dim, None, size)


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Add each element of ``src`` to the place along ``dim`` that ``index`` names."""
    return delivered(_sums(src, index, dim, out, dim_size), src, out)


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Multiply likewise. An empty group gives 1."""
    start = (
        src.new_ones(result_shape(src, index, dim, out, dim_size)) if out is None else out.clone()
    )
    return delivered(
        start.scatter_reduce(dim, broadcast(index.long(), src, dim), src, "prod"), src, out
    )


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Divide ``scatter_sum`` by the groups' sizes. Integers round down."""
    sums = _sums(src, index, dim, out, dim_size)
    sizes = counts(src, index, dim, sums.shape[dim]).clamp(min=1)
    means = sums / sizes if src.is_floating_point() else sums.div(sizes, rounding_mode="floor")
    return delivered(means, src, out)


def _extremes(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, kind: str
) -> tuple[Tensor, Tensor]:
    shape, count, values = (
        result_shape(src, index, dim, out, dim_size),
        src.shape[dim],
        src.detach(),
    )
    index = broadcast(index.long(), src, dim)
    best = values.new_zeros(shape).scatter_reduce_(dim, index, values, kind, include_self=False)
    wins = (values == best.gather(dim, index)) | values.isnan()
    places = torch.where(wins, broadcast(torch.arange(count, device=src.device), src, dim), count)
    arg = index.new_full(shape, count).scatter_reduce_(dim, index, places, "amin")
    if out is not None:
        arg = arg.masked_fill(best <= out if kind == "amax" else best >= out, count)
    shape[dim] = 1
    found = torch.cat([src, src.new_zeros(shape)], dim).gather(dim, arg)
    return found if out is None else out.copy_(torch.where(arg < count, found, out)), arg


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each group's maximum and its first place, or 0 and ``src.size(dim)`` for none."""
    return _extremes(src, index, dim, out, dim_size, "amax")


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """As ``scatter_max``."""
    return _extremes(src, index, dim, out, dim_size, "amin")


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce by ``"sum"``, ``"add"``, ``"mul"``, ``"mean"``, ``"min"`` or ``"max"``."""
    if reduce in ["sum", "add"]:
        return scatter_sum(src, index, dim, out, dim_size)
    if reduce == "mul":
        return scatter_mul(src, index, dim, out, dim_size)
    if reduce == "mean":
        return scatter_mean(src, index, dim, out, dim_size)
    if reduce in ["min", "max"]:
        return _extremes(src, index, dim, out, dim_size, "a" + reduce)[0]
    raise ValueError(f"torch_scatter: reduce must be sum, add, mul, mean, min or max, got {reduce}")
