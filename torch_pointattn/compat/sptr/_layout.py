"""sptr's tables, sizes, cells and pair lists.

Cells and bins are rounded in sptr's own order of operations, on which its checkpoints depend.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_pointattn.ops._arguments import check, check_shape, expect
from torch_pointattn.ops._errors import bad_argument, call
from torch_pointattn.ops._ptr import batch_from_ptr, ptr_from_offset, with_row
from torch_pointattn.ops._windows import list_pairs


def complaint_about(pe_type: str | None) -> str | None:
    """sptr takes any other word for no positions."""
    if pe_type in (None, "none", "sine", "fourier", "contextual"):
        return None
    return f"pe_type must be 'none', 'sine', 'fourier' or 'contextual', got {pe_type!r}"


def our_table(name: str, table: Any, features: Tensor) -> Tensor:
    """Turn a table of sptr, (L, A, H, D), into one of ours."""
    check(name, table, ("L", "A", *features.shape[1:]), features)
    return table.transpose(0, 1)


def real(xyz: Tensor) -> Tensor:
    """Return coordinates in the type for their arithmetic."""
    is_narrow = xyz.is_floating_point() and xyz.dtype != torch.float64
    return xyz.detach().to(torch.float32 if is_narrow else torch.float64)


def per_axis(name: str, value: Any, like: Tensor, is_length: bool = False) -> Tensor:
    """Round a number, or a list, array or tensor of them, to the type of the coordinates ``like``.

    The result is on their device, and in the type of ``real(like)``.
    """
    if value is None:
        raise bad_argument(f"{name} must be given, got None")
    home = value.device if isinstance(value, Tensor) else "cpu"
    values = real(torch.as_tensor(value, dtype=like.dtype, device=home))
    if values.numel() not in (1, like.shape[1]):
        shape = tuple(values.shape)
        raise bad_argument(f"{name} must be one number or {like.shape[1]}, got shape {shape}")
    if is_length:
        expect((values > 0) & (values < math.inf), f"{name} must be positive in {like.dtype}")
    return values.flatten().to(like.device, non_blocking=like.is_cuda)


def lengths(name: str, value: Any, like: Tensor) -> Tensor:
    """Do ``per_axis`` for sizes."""
    return per_axis(name, value, like, is_length=True)


def corner(xyz: Tensor) -> Tensor:
    """Return the minimum over all clouds."""
    return with_row(xyz, math.inf).amin(0)


def cell_ids(name: str, xyz: Tensor, batch: Tensor | None, size: Tensor, start: Tensor) -> Tensor:
    """Number each point's cell, x fastest and the cloud slowest, from ``start`` to the maximum."""
    cells = ((xyz - start) / size).floor().double()
    if batch is not None:
        check_shape("batch", batch, (xyz.shape[0],), xyz)
        cells = torch.cat([cells, batch[:, None].double()], 1)
    low, high = with_row(cells, 0).aminmax(dim=0)
    extents = high - low + 1
    expect(extents.prod() < 2.0**63, f"{name} must be finite, and span fewer than 2^63 cells")
    strides = torch.cat([extents.new_ones(1), extents[:-1]]).long().cumprod(0)
    return ((cells.long() - low.long()) * strides).sum(1)


def window_pairs(counts: Tensor, num_points: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Do ``precompute_all``, but leave the edges as int64."""
    ptr = call(ptr_from_offset, {"offset": "counts.cumsum(0)"}, counts.cumsum(0))
    window = call(batch_from_ptr, {"ptr": "[0, *counts.cumsum(0)]"}, ptr, num_points)
    offsets, index_0, index_1 = list_pairs(ptr, window)
    first = ptr[window]
    key_offsets = offsets[first] + torch.arange(num_points, device=ptr.device) - first
    return offsets, key_offsets.int(), index_0, index_1


def on_host(name: str, size: Any) -> Tensor:
    """Turn a number, or a list, array or tensor of them, into what ``bins_in_window`` takes."""
    if size is None:
        raise bad_argument(f"{name} must be given, got None")
    return torch.as_tensor(size, dtype=torch.float64, device="cpu")
