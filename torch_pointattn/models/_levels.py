"""The geometry of a pyramid of voxels, in which each level merges 2 x 2 x 2 of the one before.

Every level keeps its rows along the Z curve. A coarse voxel's members then follow each other, and
one sort tells the sizes of all levels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_pointattn._torch_internals import assume
from torch_pointattn.nn._planned import pad_rows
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


class Pyramid(NamedTuple):
    """The points along the Z curve, from which the levels follow without a wait."""

    order: Tensor  # the point in each row
    voxels: Tensor
    ptr: Tensor
    opens: Tensor  # (N, levels - 1): whether a row is the first of its voxel in each coarser level

    @classmethod
    def of(cls, voxels: Tensor, ptr: Tensor, count: int) -> "Pyramid":
        """Sort the points for so many levels."""
        order = curve_orders(voxels, ptr, ptr.new_zeros(()), [0])[0]
        voxels, rows = voxels[order].int(), torch.arange(voxels.shape[0], device=voxels.device)
        changed = (voxels ^ voxels[(rows - 1).clamp(min=0)]).amax(1, keepdim=True)
        opens_cloud = ptr[batch_from_ptr(ptr, voxels.shape[0])] == rows
        opens = changed >> torch.arange(1, count, device=voxels.device) > 0
        return cls(order, voxels, ptr.long(), opens | opens_cloud[:, None])

    def read_sizes(self) -> list[int]:
        """Return the rows of each level. This waits for the device."""
        sizes = self.opens.sum(0).cpu().tolist()
        for size in sizes:
            assume(size >= 0)
        return [self.order.shape[0], *sizes]

    def padded(self, rows: int, boundaries: int) -> "Pyramid":
        """Add a cloud of rows at the origin."""
        count = len(self.order)
        further = torch.arange(count, rows, dtype=self.order.dtype, device=self.ptr.device)
        ptr = with_row(pad_rows(self.ptr, boundaries - 1, count), rows)
        opens = pad_rows(self.opens, rows)
        opens[count] = True
        return Pyramid(torch.cat([self.order, further]), pad_rows(self.voxels, rows), ptr, opens)

    def levels(self, sizes: Sequence[int], is_padded: bool) -> list[Level]:
        """Give the levels so many rows. Those to spare are of the added cloud, and empty."""
        levels = [Level(self.voxels, self.ptr, None)]
        rows = torch.arange(self.order.shape[0], device=self.ptr.device)
        for opens, size in zip(self.opens.unbind(1), sizes[1:], strict=True):
            before = torch.nn.functional.pad(opens.cumsum(0), (1, 0))
            cluster, ptr = before[rows + 1] - 1, before[self.ptr]
            first = ptr_from_batch(cluster, size)[:-1]  # the first member of each voxel
            if is_padded:
                first, ptr = first.clamp(max=rows.shape[0] - 1), with_row(ptr[:-1], size)
            rows = rows[first]
            levels.append(Level(self.voxels[rows] >> len(levels), ptr, cluster))
        return levels


def sort_level(level: Level, curves: Sequence[str], depth: Tensor) -> Tensor:
    """Return a level's rows along each curve, as ``(curves, N)``."""
    others = [CURVES.index(curve) for curve in curves if curve != "z"]
    orders = iter(curve_orders(level.voxels, level.ptr, depth, others).unbind())
    as_they_are = torch.arange(level.voxels.shape[0], dtype=torch.int32, device=depth.device)
    return torch.stack([as_they_are if curve == "z" else next(orders) for curve in curves])
