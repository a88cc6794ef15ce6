"""Point Transformer v3's attention layer."""

import torch
from torch import Tensor, nn

from torch_pointattn._parameters import init_table
from torch_pointattn.nn._base import Attention
from torch_pointattn.ops._pool import group
from torch_pointattn.ops._ptr import batch_from_ptr, ptr_from_batch, ptr_from_offset, with_row
from torch_pointattn.ops._window_attention import window_attention
from torch_pointattn.ops._windows import Windows, positions_in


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

    Example:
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
        qkv, points = self._project(feat), feat.shape[0]
        self._check("order", order, (points,), feat)
        ptr = torch.arange(2, device=feat.device) * points if ptr is None else ptr
        self._check("ptr", ptr, ("B + 1",), feat)
        position, cloud = positions_in(order), batch_from_ptr(ptr, points)
        self._expect(
            cloud[order] == cloud,
            "order must list the clouds of ptr one after another; pass ptr to curve_windows",
        )
        slot, source, patches = self._pad(ptr.long(), cloud)

        point, coords, table = with_row(order, -1)[source], None, None
        if self.rpe is not None:
            self._check("grid_coord", grid_coord, (points, 3), feat)
            assert grid_coord is not None
            coords, table = grid_coord[point], self.rpe()
        windows = Windows(patches, torch.arange(point.shape[0], device=feat.device), coords)
        q, k, v = group(qkv, point).unbind(1)
        out = window_attention(q, k, v, windows, table_bias=table, scale=self.scale)
        return self.proj(group(out, slot[position]).flatten(1))

    def _pad(self, ptr: Tensor, cloud: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Lay the clouds out in slots, with the borrowed points before each last patch's own.

        The number of slots is a bound that the host knows. A spare slot is a patch of its own.

        Returns:
            The slot of each position along the curve, the position in each slot (``points`` in a
            spare one), and the boundaries of the patches, most of them empty.
        """
        points, sizes = cloud.shape[0], ptr.diff()
        patch: Tensor | int = self.patch_size
        if self.shrink_patch:
            patch = with_row(sizes.masked_fill(sizes == 0, patch), self.patch_size).min()
        borrowed = torch.where(sizes > patch, -sizes % patch, 0)
        padded = ptr_from_offset((sizes + borrowed).cumsum(0))
        last_patch = padded[1:] - patch

        slot = torch.arange(points, device=ptr.device) + (padded - ptr)[cloud]
        slot = torch.where(slot >= last_patch[cloud], slot + borrowed[cloud], slot)

        # Fewer are borrowed than a patch per cloud, and than there are points. The harmonic mean
        # is within twice the lesser of the two, and unlike that it puts no guard on a size.
        bound = ptr.shape[0] * self.patch_size
        total = points + 2 * bound * points // (bound + points)
        slots = torch.arange(total, device=ptr.device)
        # Not searchsorted: on CUDA, Inductor 2.11 ignores where a slice of boundaries begins.
        owner = batch_from_ptr(with_row(padded, total), total)
        back = torch.where(slots >= with_row(last_patch, 0)[owner], with_row(borrowed, 0)[owner], 0)
        source = (slots - back - (padded - ptr)[owner]).clamp(max=points)
        first = torch.where(source < points, slots - (slots - padded[owner]) % patch, slots)
        return slot, source, ptr_from_batch(first, total)
