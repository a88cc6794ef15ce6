"""The geometry of a pyramid of voxels, in which each level merges 2 x 2 x 2 of the one before.

Every level keeps its rows along the Z curve. A coarse voxel's members then follow each other, and
one sort tells the sizes of all levels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_pointattn._torch_internals import assume
from torch_pointattn.ops._partition import curve_orders
from torch_pointattn.ops._ptr import batch_from_ptr, ptr_from_batch, with_row

CURVES = ("z", "z-trans", "hilbert", "hilbert-trans")
MOST_BITS = 21


@dataclass(frozen=True)
class Level:
    """The voxels of one level, and the boundaries of their clouds.

    Above the first level, ``cluster`` gives each row of the level before its row in this one, and
    ``members`` holds the boundaries of those runs of rows.
    """

    voxels: Tensor
    ptr: Tensor
    cluster: Tensor | None = None
    members: Tensor | None = None


def bits_of(voxels: Tensor, plus: int) -> Tensor:
    """Return ``(the largest coordinate + plus).bit_length()``, without waiting for the device."""
    largest = with_row(voxels.flatten(), 0).max() + plus
    return (largest >> torch.arange(MOST_BITS, device=voxels.device) > 0).sum()


def build_levels(voxels: Tensor, ptr: Tensor, count: int) -> tuple[Tensor, list[Level]]:
    """Return the point in each row of the first level, and the levels. This waits once."""
    order = curve_orders(voxels, ptr, ptr.new_zeros(()), [0])[0]
    voxels, rows = voxels[order].int(), torch.arange(voxels.shape[0], device=voxels.device)
    changed = (voxels ^ voxels[(rows - 1).clamp(min=0)]).amax(1)
    opens_cloud = ptr[batch_from_ptr(ptr, voxels.shape[0])] == rows
    opens = (changed >> torch.arange(1, count, device=voxels.device)[:, None] > 0) | opens_cloud
    opened = torch.nn.functional.pad(opens.cumsum(1), (1, 0))  # by level, before each point

    levels = [Level(voxels, ptr)]
    for before, size in zip(opened, opened[:, -1].cpu().tolist(), strict=True):
        assume(size >= 0)
        cluster = before[rows + 1] - 1
        members = ptr_from_batch(cluster, size)
        rows = rows[members[:-1]]  # the first point of each voxel
        levels.append(Level(voxels[rows] >> len(levels), before[ptr], cluster, members))
    return order, levels


def sort_level(level: Level, curves: Sequence[str], depth: Tensor) -> Tensor:
    """Return a level's rows along each curve, as ``(curves, N)``."""
    others = [CURVES.index(curve) for curve in curves if curve != "z"]
    orders = iter(curve_orders(level.voxels, level.ptr, depth, others).unbind())
    as_they_are = torch.arange(level.voxels.shape[0], dtype=torch.int32, device=depth.device)
    return torch.stack([as_they_are if curve == "z" else next(orders) for curve in curves])
