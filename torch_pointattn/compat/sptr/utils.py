"""Windows and their pairs, and the softmax between the steps."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from torch_pointattn.compat._adapter import adapter
from torch_pointattn.compat.sptr._layout import (
    cell_ids,
    corner,
    lengths,
    per_axis,
    real,
    window_pairs,
)
from torch_pointattn.ops._arguments import check_shape
from torch_pointattn.ops._errors import bad_argument
from torch_pointattn.ops._ptr import read_count, with_row
from torch_pointattn.ops._softmax import edge_softmax


def to_3d_numpy(size: Any) -> Any:
    """Turn a number into a float32 array of three, and a list into an array."""
    import numpy as np  # The rest of the library does without it.

    if isinstance(size, numbers.Number):
        return np.array([size] * 3, dtype=np.float32)
    if isinstance(size, list):
        return np.array(size)
    if isinstance(size, np.ndarray):
        return size
    found = type(size).__name__
    raise ValueError(f"to_3d_numpy: size must be a number, a list or an array, got {found}")


def _largest(counts: Tensor) -> int:
    return read_count(with_row(counts, 0).max())


@adapter()
def grid_sample(
    pos: Tensor,
    batch: Tensor | None,
    size: Any,
    start: Any,
    return_p2v: bool = True,
    return_counts: bool = True,
    return_unique: bool = False,
) -> Any:
    """Number the occupied cells ``floor((pos - start) / size)``, by cloud and then z, y and x.

    ``start=None`` is the minimum over all clouds.

    Returns:
        ``(cluster, p2v_map, counts)``, where ``p2v_map`` lists each cell's points and pads with 0;
        ``return_unique`` appends the cells' raw ids. Without ``return_p2v`` it is
        ``(cluster, largest count, counts)``, or without ``return_counts`` too only ``cluster``.
    """
    check_shape("pos", pos, ("N", "A"), pos)
    pos = real(pos)
    origin = corner(pos) if start is None else per_axis("start", start, pos)
    ids = cell_ids("pos", pos, batch, lengths("size", size, pos), origin)
    unique, cluster, counts = torch.unique(ids, return_inverse=True, return_counts=True)
    if not return_p2v:
        return (cluster, _largest(counts), counts) if return_counts else cluster
    cell, order = cluster.sort(stable=True)
    rank = torch.arange(pos.shape[0], device=pos.device) - (counts.cumsum(0) - counts)[cell]
    p2v_map = cluster.new_zeros(counts.shape[0], _largest(counts)).index_put((cell, rank), order)
    return (cluster, p2v_map, counts, unique) if return_unique else (cluster, p2v_map, counts)


@adapter(keep_types=True)
def get_indices_params(
    xyz: Tensor, batch: Tensor, window_size: Any, shift_win: bool
) -> tuple[Tensor, Tensor, int, Tensor, Tensor, Tensor]:
    """Sort the points by window, and list each window's pairs.

    Returns:
        ``(index_0, index_0_offsets, n_max, index_1, index_1_offsets, sort_idx)``. The edges refer
        to ``xyz[sort_idx]``.
    """
    check_shape("xyz", xyz, ("N", "A"), xyz)
    size, xyz = lengths("window_size", window_size, xyz), real(xyz)
    ids = cell_ids("xyz", xyz + size / 2 if shift_win else xyz, batch, size, corner(xyz))
    ascending, sort_idx = ids.sort(stable=True)
    counts = torch.unique_consecutive(ascending, return_counts=True)[1]
    offsets, key_offsets, index_0, index_1 = window_pairs(counts, xyz.shape[0])
    return index_0, offsets, _largest(counts), index_1, key_offsets, sort_idx


@adapter({"logits": "src", "ptr": "indptr"})
def scatter_softmax_csr(src: Tensor, indptr: Tensor, dim: int = -1) -> Tensor:
    """Take the softmax over each ``src[indptr[i]:indptr[i + 1]]``; ``dim`` is ignored."""
    if src.dim() == 0:
        raise bad_argument("src must have shape (E, ...), got ()")
    logits = src.reshape(src.shape[0], math.prod(src.shape[1:]))
    return edge_softmax(logits, indptr).view(src.shape)
