"""Conversions between ``ptr``, the boundaries with a leading zero, and the other conventions."""

import torch
from torch import Tensor

from torch_pointattn._torch_internals import assume
from torch_pointattn.ops._registration import ops, register

_from_offset = ops.ptr_from_offset.default
_from_batch = ops.ptr_from_batch.default
_to_batch = ops.batch_from_ptr.default


def ptr_from_offset(offset: Tensor) -> Tensor:
    """Put the leading zero before the ends of the clouds.

    Args:
        offset: ``(B,)``, int32 or int64; the end of each cloud, as in Pointcept.

    Returns:
        ``(B + 1,)`` in the dtype of ``offset``.

    Examples:
        >>> ptr_from_offset(torch.tensor([2, 5])).tolist()
        [0, 2, 5]
    """
    return _from_offset(offset)


def ptr_from_batch(batch: Tensor, num_clouds: int) -> Tensor:
    """Find the boundaries of the clouds from each point's cloud.

    Args:
        batch: ``(N,)``, int32 or int64; ascending and in ``[0, num_clouds)``, as in PyG.
        num_clouds: how many there are, empty ones included.

    Returns:
        ``(num_clouds + 1,)`` in the dtype of ``batch``.

    Examples:
        >>> ptr_from_batch(torch.tensor([0, 0, 2]), 3).tolist()
        [0, 2, 2, 3]
    """
    return _from_batch(batch, num_clouds)


def batch_from_ptr(ptr: Tensor, num_points: int) -> Tensor:
    """Give each point its cloud, or each edge its row.

    Args:
        ptr: ``(B + 1,)``, int32 or int64; rises from 0 to ``num_points``.
        num_points: the last value of ``ptr``, given so that the host need not read it.

    Returns:
        ``(num_points,)`` in the dtype of ``ptr``.

    Examples:
        >>> batch_from_ptr(torch.tensor([0, 2, 2, 3]), 3).tolist()
        [0, 0, 2]
    """
    return _to_batch(ptr, num_points)


def one_cloud(x: Tensor) -> Tensor:
    """Return the ``ptr`` of one cloud that holds all rows of ``x``."""
    return torch.arange(2, device=x.device) * x.shape[0]


def with_row(x: Tensor, value: float) -> Tensor:
    """Append a row of ``value``, so that a minimum or maximum exists even if ``x`` is empty."""
    return torch.cat([x, x.new_full((1, *x.shape[1:]), value)])


def read_count(value: Tensor) -> int:
    """Wait for a size that depends on the data. While tracing it is symbolic."""
    count: int = value.tolist()  # type: ignore[assignment]
    if torch.compiler.is_compiling():
        assume(count >= 0)
    return count


def leading_rows(counts: Tensor, ptr: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first ``counts`` rows of each cloud, and their boundaries. This waits."""
    new_ptr = ptr_from_offset(counts.cumsum(0))
    total = read_count(new_ptr[-1])
    rows = torch.arange(total, device=ptr.device) + (ptr - new_ptr)[batch_from_ptr(new_ptr, total)]
    return rows, new_ptr


register(_from_offset, fake=lambda offset: offset.new_empty(offset.shape[0] + 1))
register(_from_batch, fake=lambda batch, num_clouds: batch.new_empty(num_clouds + 1))
register(_to_batch, fake=lambda ptr, num_points: ptr.new_empty(num_points))
