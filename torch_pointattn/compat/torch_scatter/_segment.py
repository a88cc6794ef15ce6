"""Reductions of runs along the last axis of a sorted ``index``, or of its boundaries ``indptr``."""

import torch
from torch import Tensor

from torch_pointattn.compat._adapter import adapter
from torch_pointattn.compat.torch_scatter._scatter import (
    delivered,
    scatter,
    scatter_max,
    scatter_min,
)
from torch_pointattn.compat.torch_scatter.utils import broadcast
from torch_pointattn.ops._pool import pool


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Do ``scatter`` along the last axis of ``index``."""
    return scatter(src, index, index.dim() - 1, out, dim_size, reduce)


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return segment_coo(src, index, out, dim_size, "sum")


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return segment_coo(src, index, out, dim_size, "mean")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scatter_min(src, index, index.dim() - 1, out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scatter_max(src, index, index.dim() - 1, out, dim_size)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Hand each run's row to its members."""
    dim, shape = index.dim() - 1, list(src.shape)
    shape[dim] = index.shape[dim]
    return delivered(
        src.gather(dim, broadcast(index.long(), src.new_empty([1]).expand(shape), dim)), src, out
    )


def _runs(indptr: Tensor, count: int) -> Tensor:
    """Number the runs from 1. What lies before and after them makes two more."""
    places = torch.arange(count, device=indptr.device).repeat(list(indptr.shape[:-1]) + [1])  # noqa: RUF005
    return torch.searchsorted(indptr.contiguous(), places, right=True)


def _inner(padded: Tensor, indptr: Tensor) -> Tensor:
    return padded.narrow(indptr.dim() - 1, 1, max(indptr.shape[-1] - 1, 0)).contiguous()


@adapter({"groups": "indptr", "x": "src"}, keep_types=True, name="segment_csr")
def _pool(src: Tensor, indptr: Tensor, reduce: str) -> Tensor:
    whole = torch.cat([indptr.new_zeros(1), indptr, indptr.new_full((1,), src.shape[0])])
    return pool(src, whole, "sum" if reduce == "add" else reduce)[1:-1].clone()


@torch.jit.unused
def _pool_unscripted(src: Tensor, indptr: Tensor, reduce: str) -> Tensor:
    return _pool(src, indptr, reduce)


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce ``src[indptr[i]:indptr[i + 1]]``. An empty run gives 0, and ``out`` is overwritten."""
    if not torch.jit.is_scripting() and indptr.dim() == 1 and src.is_floating_point():
        return delivered(_pool_unscripted(src, indptr, reduce), src, out)
    runs = _runs(indptr, src.shape[indptr.dim() - 1])
    return delivered(
        _inner(segment_coo(src, runs, None, indptr.shape[-1] + 1, reduce), indptr), src, out
    )


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    values, arg = segment_min_coo(
        src, _runs(indptr, src.shape[indptr.dim() - 1]), None, indptr.shape[-1] + 1
    )
    return delivered(_inner(values, indptr), src, out), _inner(arg, indptr)


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    values, arg = segment_max_coo(
        src, _runs(indptr, src.shape[indptr.dim() - 1]), None, indptr.shape[-1] + 1
    )
    return delivered(_inner(values, indptr), src, out), _inner(arg, indptr)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """As ``gather_coo``. Rows of no run keep their values in ``out``, or else are zeros."""
    dim, shape = indptr.dim() - 1, list(src.shape)
    if out is not None:
        shape[dim] = out.shape[dim]
    else:
        shape[dim] = int(indptr.max()) if indptr.numel() > 0 else 0
    runs, others = _runs(indptr, shape[dim]), src.new_zeros(shape) if out is None else out
    inside = broadcast((runs > 0) & (runs < indptr.shape[-1]), others, dim)
    rows = gather_coo(src, (runs - 1).clamp(0, max(src.shape[dim] - 1, 0)))
    return delivered(torch.where(inside, rows, others), src, out)
