"""The geometry of Point Transformer v3: levels of voxels, each half as fine as the last.

Every level keeps its rows along the Z curve. A coarse voxel's members then follow each other, and
one sort serves all levels and all curves.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pointattn.nn._padding import pad_ptr, pad_rows, real_rows
from torch_pointattn.ops._arguments import check_shape, expect, widened
from torch_pointattn.ops._errors import call_as
from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._kernel_map import KernelMap, submanifold_map
from torch_pointattn.ops._levels import level_orders, voxel_levels
from torch_pointattn.ops._pool import pool
from torch_pointattn.ops._ptr import batch_from_ptr, with_row
from torch_pointattn.ops._windows import Patches, cut_patches

CURVES = ("z", "z-trans", "hilbert", "hilbert-trans")
_MOST_VOXELS = 2**21  # along an axis


def voxelize(xyz: Tensor, size: float, ptr: Tensor | None = None) -> Tensor:
    """Return each point's voxel, as ``(N, 3)`` int32 that count from the minimum of its cloud.

    Args:
        xyz: ``(N, 3)``, floating point and finite.
        size: the edge of a voxel.
        ptr: ``(B + 1,)``; the boundaries of the clouds. By default there is one cloud.

    Examples:
        >>> voxelize(torch.tensor([[-1.0, 0, 2], [0, 0, 3]]), 0.5).tolist()
        [[0, 0, 0], [2, 0, 2]]
    """
    check_shape("xyz", xyz, ("N", 3), xyz, "voxelize")
    if not 0 < size < math.inf:
        raise ValueError(f"voxelize: size must be positive, got {size}")
    xyz = widened(xyz.detach())
    expect(xyz.isfinite(), "xyz must be finite", "voxelize")
    if ptr is None:
        lowest = with_row(xyz, torch.inf).amin(0)
    else:
        cloud = call_as("voxelize", {}, batch_from_ptr, ptr, xyz.shape[0])
        lowest = pool(xyz.double(), ptr, "min").to(xyz.dtype)[cloud]  # Autocast leaves float64 be.
    return ((xyz - lowest) / size).clamp(max=2**30).int()


def cut_into_patches(ptr: Tensor, points: int, size: int, smallest_of: Tensor | None) -> Any:
    """Return the ``ptr`` and ``key_start`` of the clouds' patches, and of some empty ones.

    No patch is larger than the smallest cloud of the boundaries ``smallest_of`` that has points.
    """
    if smallest_of is None:
        return cut_patches(ptr, size, points // size + ptr.shape[0])
    sizes = smallest_of.diff()
    return cut_patches(ptr, size, points, with_row(sizes.masked_fill(sizes == 0, size), size).min())


class VoxelLevel(NamedTuple):
    """One level of a ``VoxelPyramid``, with what its blocks share.

    Attributes:
        voxels: ``(N, 3)`` int32.
        ptr: ``(B + 1,)``; the boundaries of the clouds.
        members: for ``pool``, each voxel's rows in the level before; None in the finest.
        cluster: this level's row for each row of the level before; None in the finest.
        valid: which rows are real, if the pyramid is padded. A last cloud then holds the others.
        condition: the dataset, for ``PDNorm``.
        orders: the rows along each curve.
        neighbors: the map of a 3 x 3 x 3 convolution, if it was asked for.
        cuts: the boundaries of the patches, for each size that was asked for.
        known_xyz: ``xyz``, or if that was not asked for, the finest level's.
        merges: the ``members`` of the levels that lead from there to this one.
    """

    voxels: Tensor
    ptr: Tensor
    members: Any
    cluster: Any
    valid: Tensor | None
    condition: str | None
    orders: Sequence[Tensor]
    neighbors: KernelMap | None
    cuts: dict[int, tuple[Tensor, Tensor]]
    known_xyz: Tensor
    merges: Sequence[Graph]

    @property
    def xyz(self) -> Tensor:
        """``(N, 3)``; the points, or the mean over each voxel's members."""
        return self._xyz()

    def _xyz(self) -> Tensor:
        """Dynamo of PyTorch 2.10 does not see that a NamedTuple's property gives a tensor."""
        if len(self.merges) == 0:
            return self.known_xyz
        mean = self.known_xyz.double()
        for members in self.merges:
            mean = pool(mean, members, "mean")
        return mean.to(widened(self.known_xyz).dtype)

    def kernel_map(self, size: Sequence[int], dilation: Sequence[int] = (1, 1, 1)) -> KernelMap:
        """Return the map of a submanifold convolution with these sizes along the three axes."""
        if self.neighbors is not None and [*size, *dilation] == [3, 3, 3, 1, 1, 1]:
            return self.neighbors
        return submanifold_map(self.voxels, size, self.ptr, dilation=dilation)

    def patches(self, size: int, curve: int = 0, shrink: bool = False) -> Patches:
        """Return runs of ``size`` rows along the curve of this number, counted round.

        With ``shrink`` they are no larger than the smallest cloud that has points.
        """
        if len(self.orders) == 0:
            raise RuntimeError("VoxelLevel: patches need a stage with num_heads, got none")
        if size in self.cuts and not shrink:
            bounds, start = self.cuts[size]
        else:
            real = self.ptr if self.valid is None else self.ptr[:-1]
            rows = self.voxels.shape[0]
            bounds, start = cut_into_patches(self.ptr, rows, size, real if shrink else None)
        return Patches(bounds, self.orders[curve % len(self.orders)], self.voxels, key_start=start)


class VoxelPyramid(NamedTuple):
    """The voxels of all levels, the finest first. Each level merges 2 x 2 x 2 of the one before.

    Attributes:
        order: ``(N,)``; the point in each row of the finest level.
        rank: ``(N,)``; each point's row.
        largest: ``(B,)``; each cloud's largest voxel coordinate.
        voxels: of each level.
        ptrs: the boundaries of its clouds.
        runs: for each but the finest, the boundaries of its voxels' members in the level before.
        clusters: for each but the finest, its row for each row of the level before.
        xyz: ``(N, 3)``; the points, in their own order.
        mask: ``(N,)`` bool in that order, or None.
        condition: the dataset, for ``PDNorm``.
        valid: which points are real, if it is padded.
        curve_choices: ``(levels, curves)``, integer; if given, the order in which each level takes
            the curves, in place of a random one.

    Examples:
        >>> xyz = torch.rand(1000, 3)
        >>> pyramid = VoxelPyramid.of(voxelize(xyz, 0.25), xyz, None, 3)
        >>> [len(voxels) for voxels in pyramid.voxels]
        [1000, 8, 1]
    """

    order: Tensor
    rank: Tensor
    largest: Tensor
    voxels: list[Tensor]
    ptrs: list[Tensor]
    runs: list[Tensor]
    clusters: list[Tensor]
    xyz: Tensor
    mask: Tensor | None = None
    condition: str | None = None
    valid: Tensor | None = None
    curve_choices: Tensor | None = None

    @staticmethod
    def of(
        voxels: Tensor,
        xyz: Tensor,
        ptr: Tensor | None,
        count: int,
        *,
        mask: Tensor | None = None,
        condition: str | None = None,
        caller: str = "VoxelPyramid",
    ) -> "VoxelPyramid":
        """Build ``count`` levels, with one wait for the device. Errors name the ``caller``.

        ``voxels`` is ``(N, 3)``, int32 or int64 in ``[0, 2**21)``, and may repeat.
        """
        check_shape("voxels", voxels, (xyz.shape[0], 3), xyz, caller)
        if mask is not None:
            check_shape("mask", mask, (xyz.shape[0],), xyz, caller)
            if mask.dtype != torch.bool:
                raise ValueError(f"{caller}: mask must be bool, got {mask.dtype}")
        order, rank, largest, *rest = call_as(caller, {}, voxel_levels, voxels, ptr, count)
        voxel_lists = [rest[0], *rest[2::4]], [rest[1], *rest[3::4]], rest[4::4], rest[5::4]
        return VoxelPyramid(order, rank, largest, *voxel_lists, xyz, mask, condition)

    def sort(self, x: Tensor) -> Tensor:
        """Bring a row for each point into the order of the finest level."""
        return x.index_select(0, self.order)

    def unsort(self, x: Tensor) -> Tensor:
        """Bring the finest level's rows back into the points' own order."""
        return torch.empty_like(x).index_copy_(0, self.order.long(), x)

    def levels(
        self,
        curves: Sequence[str],
        depths: Tensor,
        patch_sizes: Sequence[Collection[int]],
        convolves: Sequence[bool],
        shuffle: bool = False,
        with_xyz: bool = True,
    ) -> list[VoxelLevel]:
        """Build what the blocks of each level share, without waiting for the device.

        Args:
            curves: names among ``CURVES``.
            depths: ``(levels, B)``; the bits per axis of the Hilbert curves.
            patch_sizes: those of each level. One without any gets no curves.
            convolves: whether each level needs the map of a 3 x 3 x 3 convolution.
            shuffle: whether each level takes the curves in a random order.
            with_xyz: whether to find the levels' ``xyz`` now, or else at each use.
        """
        numbers, device = [CURVES.index(curve) for curve in curves], self.order.device
        choices = self.curve_choices
        if choices is None and shuffle:
            choices = torch.rand(len(self.ptrs), len(curves), device=device).argsort()
        rows = torch.arange(self.order.shape[0], dtype=torch.int32, device=device)
        xyz, levels = self.sort(self.xyz), []
        mean = xyz.double() if with_xyz else xyz  # Autocast leaves float64 alone.
        merges: list[Graph] = []
        for s, (voxels, ptr) in enumerate(zip(self.voxels, self.ptrs, strict=True)):
            count, members, valid = voxels.shape[0], None, None
            if self.valid is not None:
                voxels, valid = _set_apart(voxels, ptr[-2])
            if s > 0:
                members = Graph(self.runs[s - 1], rows.narrow(0, 0, self.voxels[s - 1].shape[0]))
                if with_xyz:
                    mean = pool(mean, members, "mean")
                    xyz = mean.to(widened(xyz).dtype)
                else:
                    merges = [*merges, members]
            orders: Any = ()
            if patch_sizes[s]:
                choice = None if choices is None else choices[s]
                orders = level_orders(voxels, ptr, depths[s], numbers, choice).unbind()
            levels.append(
                VoxelLevel(
                    voxels,
                    ptr,
                    members,
                    self.clusters[s - 1] if s else None,
                    valid,
                    self.condition,
                    orders,
                    submanifold_map(voxels, 3, ptr) if convolves[s] else None,
                    {size: cut_into_patches(ptr, count, size, None) for size in patch_sizes[s]},
                    xyz,
                    merges,
                )
            )
        return levels

    def sizes(self) -> list[int]:
        """Return the rows of each level, and then the number of clouds."""
        return [*map(len, self.voxels), len(self.largest)]

    def padded(self, sizes: Sequence[int]) -> "VoxelPyramid":
        """Return the pyramid with larger ``sizes``. The added rows form a last cloud."""
        (*rows, clouds), counts = sizes, self.sizes()[:-1]
        further = torch.arange(counts[0], rows[0], dtype=torch.int32, device=self.order.device)
        return VoxelPyramid(
            torch.cat([self.order, further]),
            torch.cat([self.rank, further]),
            pad_rows(self.largest, clouds),
            [*map(pad_rows, self.voxels, rows)],
            [pad_ptr(ptr, clouds, counts[s], rows[s]) for s, ptr in enumerate(self.ptrs)],
            [pad_ptr(runs, rows[s + 1], counts[s], rows[s]) for s, runs in enumerate(self.runs)],
            [pad_rows(cluster, rows[s], -1) for s, cluster in enumerate(self.clusters)],
            pad_rows(self.xyz, rows[0]),
            pad_rows(self.mask, rows[0]),
            self.condition,
            real_rows(self.order, rows[0]),
            self.curve_choices,
        )


def _set_apart(voxels: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Put the rows from ``count`` on in a line with gaps, which ascends along the Z curve.

    Then they cost a convolution one tap. Also return which rows are the real ones.
    """
    beyond = torch.arange(voxels.shape[0], dtype=torch.int32, device=voxels.device) - count
    return voxels + (2 * beyond).clamp(0, _MOST_VOXELS - 1)[:, None], beyond < 0
