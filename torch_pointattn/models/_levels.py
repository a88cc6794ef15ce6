"""The geometry of a pyramid of voxels, in which each level merges 2 x 2 x 2 of the one before.

Every level keeps its rows along the Z curve. A coarse voxel's members then follow each other, and
one sort tells the sizes of all levels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pointattn._torch_internals import assume
from torch_pointattn.nn._planned import pad_evenly, pad_rows
from torch_pointattn.ops._kernel_map import KernelMap, submanifold_map
from torch_pointattn.ops._partition import curve_orders
from torch_pointattn.ops._ptr import batch_from_ptr, ptr_from_batch, with_row

CURVES = ("z", "z-trans", "hilbert", "hilbert-trans")
MOST_BITS = 21


class Level(NamedTuple):
    """The voxels of one level. If it is padded, a last cloud holds the rows that were added."""

    voxels: Tensor
    ptr: Tensor
    cluster: Tensor | None  # this level's row for each row of the level before

    def members(self) -> Tensor:
        """Return the boundaries of each voxel's run of rows in the level before."""
        assert self.cluster is not None
        return ptr_from_batch(self.cluster, self.voxels.shape[0])

    def valid(self) -> Tensor:
        """Tell which rows of a padded level are real."""
        return torch.arange(self.voxels.shape[0], device=self.ptr.device) < self.ptr[-2]

    def padded(self, rows: int, finer_rows: int, boundaries: int) -> "Level":
        """Add rows at the origin, among which those added to the level before are shared out."""
        count = len(self.voxels)
        ptr = with_row(pad_rows(self.ptr, boundaries - 1, count), rows)
        cluster = (
            None if self.cluster is None else pad_evenly(self.cluster, finer_rows, count, rows)
        )
        return Level(pad_rows(self.voxels, rows), ptr, cluster)

    def kernel_map(self, size: int, valid: Tensor | None) -> KernelMap:
        """Map a submanifold convolution. Added rows are set apart, so that they cost one tap."""
        voxels = self.voxels
        if valid is not None:
            apart = size * torch.arange(voxels.shape[0], dtype=voxels.dtype, device=voxels.device)
            voxels = voxels.where(valid[:, None], apart[:, None])
        return submanifold_map(voxels, size, self.ptr)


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

    levels = [Level(voxels, ptr.long(), None)]
    for before, size in zip(opened, opened[:, -1].cpu().tolist(), strict=True):
        assume(size >= 0)
        cluster = before[rows + 1] - 1
        rows = rows[ptr_from_batch(cluster, size)[:-1]]  # the first point of each voxel
        levels.append(Level(voxels[rows] >> len(levels), before[ptr], cluster))
    return order, levels


def sort_level(level: Level, curves: Sequence[str], depth: Tensor) -> Tensor:
    """Return a level's rows along each curve, as ``(curves, N)``."""
    others = [CURVES.index(curve) for curve in curves if curve != "z"]
    orders = iter(curve_orders(level.voxels, level.ptr, depth, others).unbind())
    as_they_are = torch.arange(level.voxels.shape[0], dtype=torch.int32, device=depth.device)
    return torch.stack([as_they_are if curve == "z" else next(orders) for curve in curves])
