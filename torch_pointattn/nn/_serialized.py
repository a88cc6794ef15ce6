"""Point Transformer v3's attention layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_pointattn._parameters import init_table
from torch_pointattn.nn._base import Attention
from torch_pointattn.nn._edits import is_unedited
from torch_pointattn.nn._fused import fuse
from torch_pointattn.nn._rotary import Jitter, RotaryPositions
from torch_pointattn.nn._voxel_levels import VoxelLevel, cut_into_patches
from torch_pointattn.ops._chain import ATTENTION, Link
from torch_pointattn.ops._ptr import batch_from_ptr, one_cloud
from torch_pointattn.ops._window_attention import window_attention
from torch_pointattn.ops._windows import Patches, positions_in


class PositionBias(nn.Module):
    """The (A * L, H) table, under the name that it has in checkpoints."""

    def __init__(self, rows: int, num_heads: int) -> None:
        super().__init__()
        self.rpe_table = nn.Parameter(torch.empty(3 * rows, num_heads))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_table(self.rpe_table)

    def forward(self) -> Tensor:
        """Return (A, L, H) as a copy, which outlives a parameter that FSDP frees."""
        return torch.unflatten(self.rpe_table, 0, (3, -1)).clone()


class SerializedAttention(Attention):
    """Attention within patches of consecutive points along a space-filling curve.

    A cloud's short last patch borrows the points just before it, as keys only. A cloud smaller than
    a patch is one patch. It loads the state dict of Point Transformer v3's layer.

    Args:
        channels: C, a multiple of ``num_heads``.
        num_heads: H.
        patch_size: P, the points in a patch.
        enable_rpe: whether logits get a learned bias for each axis and difference of voxels, up to
            ``int((4 * P) ** (1 / 3) * 2)``.
        qkv_bias: whether ``qkv`` has a bias.
        shrink_patch: whether in training patches are capped at the batch's smallest cloud that has
            points, as in the original without FlashAttention.
        scale: the factor of the queries; by default ``(C / H) ** -0.5``.

    Examples:
        >>> ptr, layer = torch.tensor([0, 70, 100]), SerializedAttention(32, 2, 16, enable_rpe=True)
        >>> curve = pa.curve_windows(torch.rand(100, 3), 0.05, 16, ptr)
        >>> layer(torch.randn(100, 32), curve.coords, curve.order, ptr).shape
        torch.Size([100, 32])
    """

    def __init__(
        self,
        channels: int,
        num_heads: int,
        patch_size: int,
        *,
        enable_rpe: bool = False,
        qkv_bias: bool = True,
        shrink_patch: bool = False,
        scale: float | None = None,
    ) -> None:
        super().__init__(channels, num_heads, qkv_bias)
        self._require(patch_size >= 1, f"patch_size must be at least 1, got {patch_size}")
        self.patch_size, self.shrink_patch, self.scale = patch_size, shrink_patch, scale
        rows = 2 * int((4 * patch_size) ** (1 / 3) * 2) + 1
        self.rpe = PositionBias(rows, num_heads) if enable_rpe else None

    def forward(
        self, feat: Tensor, grid_coord: Tensor | None, order: Tensor, ptr: Tensor | None
    ) -> Tensor:
        """Map (N, C) features to (N, C), without waiting for the device.

        Args:
            feat: in the points' own order, like the result.
            grid_coord: ``(N, 3)`` integer voxels; only ``enable_rpe`` needs them.
            order: ``(N,)``; the points along the curve, cloud after cloud.
            ptr: ``(B + 1,)``; the boundaries of the clouds, or None for one cloud.
        """
        self._check("feat", feat, ("N", self.channels), feat)
        points = feat.shape[0]
        self._check("order", order, (points,), feat)
        ptr = one_cloud(feat) if ptr is None else ptr
        self._check("ptr", ptr, ("B + 1",), feat)
        cloud = batch_from_ptr(ptr, points)
        self._expect(
            cloud[positions_in(order)] == cloud,
            "order must list the clouds of ptr one after another; pass ptr to curve_windows",
        )
        if self.rpe is not None:
            self._check("grid_coord", grid_coord, (points, 3), feat)
        shrinks = self.shrink_patch and self.training
        bounds, start = cut_into_patches(ptr, points, self.patch_size, ptr if shrinks else None)
        patches = Patches(bounds, order, None if self.rpe is None else grid_coord, key_start=start)
        return fuse(feat, self.qkv, self._attention(patches), self.proj)

    def _attention(self, patches: Patches) -> Any:
        """Return what leads from ``qkv`` to ``proj``."""
        if self.rpe is not None or isinstance(self.scale, Tensor):
            return partial(self._attend, patches)
        args = self.num_heads, patches.ptr, patches.order, patches.key_start, self.scale, False
        return Link(ATTENTION, args)

    def _attend(self, patches: Patches, qkv: Tensor) -> Tensor:
        table = None if self.rpe is None else self.rpe()
        out = window_attention(*self._heads(qkv), patches, table_bias=table, scale=self.scale)
        return out.flatten(1)


class PatchAttention(SerializedAttention):
    """``SerializedAttention`` on a ``VoxelLevel``, whose patches are ready.

    Args:
        channels: C, a multiple of ``num_heads``.
        num_heads: H.
        patch_size: the points in a patch.
        curve: the number of the level's curve that it follows, counted round.
        rope: rotary positions for the queries and the keys.
        jitter: disturbs their positions in training.
        rotates_by_voxels: whether the positions are the level's ``voxels``, or else its ``xyz``.
        options: further arguments of ``SerializedAttention``.
    """

    takes_level = True

    def __init__(
        self,
        channels: int,
        num_heads: int,
        patch_size: int,
        curve: int = 0,
        *,
        rope: RotaryPositions | None = None,
        jitter: Jitter | None = None,
        rotates_by_voxels: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(channels, num_heads, patch_size, **options)
        self.curve, self.rope = curve, rope
        self.jitter, self.rotates_by_voxels = jitter, rotates_by_voxels

    def forward(self, feat: Tensor, level: VoxelLevel) -> Tensor:  # type: ignore[override]
        """Map (N, C) features, in the order of the level's rows, to (N, C)."""
        self._check("feat", feat, (level.voxels.shape[0], self.channels), feat)
        return fuse(feat, *self._parts(level), level=level)

    def _parts(self, level: VoxelLevel) -> list[Any]:
        patches = level.patches(self.patch_size, self.curve, self.shrink_patch and self.training)
        rotation = [] if self.rope is None else [self._rotation(self.rope, level)]
        return [self.qkv, *rotation, self._attention(patches), self.proj]

    def _rotation(self, rope: RotaryPositions, level: VoxelLevel) -> Any:
        positions = level.voxels if self.rotates_by_voxels else level._xyz()
        if self.jitter is not None and self.training:
            positions = self.jitter.apply(positions)
        is_known = is_unedited(rope, (RotaryPositions,))
        link = rope._link(positions, 2 * self.num_heads) if is_known else None
        return partial(self._rotate, rope, positions) if link is None else link

    def _rotate(self, rope: RotaryPositions, positions: Tensor, qkv: Tensor) -> Tensor:
        q, k, v = self._heads(qkv)
        return torch.cat([rope(torch.cat([q, k], 1), positions), v], 1).flatten(1)
