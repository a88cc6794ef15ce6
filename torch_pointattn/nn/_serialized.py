"""Point Transformer v3's attention layer."""

import torch
from torch import Tensor, nn

from torch_pointattn._parameters import init_table
from torch_pointattn.nn._base import Attention
from torch_pointattn.ops._ptr import batch_from_ptr, one_cloud, with_row
from torch_pointattn.ops._window_attention import window_attention
from torch_pointattn.ops._windows import Patches, cut_patches, positions_in


class _PositionBias(nn.Module):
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
        shrink_patch: whether patches are capped at the batch's smallest cloud that has points, as
            in the original without FlashAttention.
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
        self.rpe = _PositionBias(rows, num_heads) if enable_rpe else None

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
        (q, k, v), points = self._project(feat).unbind(1), feat.shape[0]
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
        bounds, start = self._cut(ptr.long(), points)
        coords = None if self.rpe is None else grid_coord
        return self._attend(q, k, v, Patches(bounds, order, coords, key_start=start))

    def _cut(self, ptr: Tensor, points: int, is_padded: bool = False) -> tuple[Tensor, Tensor]:
        """Return the ``ptr`` and ``key_start`` of the clouds' patches, and of some empty ones.

        If ``is_padded``, the last cloud is not a real one.
        """
        if not self.shrink_patch:
            return cut_patches(ptr, self.patch_size, points // self.patch_size + ptr.shape[0])
        sizes = (ptr[:-1] if is_padded else ptr).diff()
        smallest = with_row(sizes.masked_fill(sizes == 0, self.patch_size), self.patch_size).min()
        return cut_patches(ptr, smallest, points)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, patches: Patches) -> Tensor:
        table = None if self.rpe is None else self.rpe()
        out = window_attention(q, k, v, patches, table_bias=table, scale=self.scale)
        return self.proj(out.flatten(1))
