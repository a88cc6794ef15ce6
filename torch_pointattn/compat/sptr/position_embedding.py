"""Sine and Fourier embeddings of coordinates."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torch_pointattn.ops._arguments import widened


def shift_scale_points(
    pred_xyz: Tensor, src_range: Sequence[Tensor], dst_range: Sequence[Tensor] | None = None
) -> Tensor:
    """Map (B, n, 3) points between two [low, high] pairs of (B, 3), by default into [0, 1].

    An axis without extent goes to the low end.
    """
    low, high = (end[:, None] for end in src_range)
    is_flat = high == low
    shares = ((pred_xyz - low) / (high - low).masked_fill(is_flat, 1)).masked_fill(is_flat, 0)
    if dst_range is None:
        return shares
    low, high = (end[:, None] for end in dst_range)
    return shares * (high - low) + low


class PositionEmbeddingCoordsSine(nn.Module):
    """Embed (B, n, 3) points as (B, d_pos, n), without a gradient.

    ``"fourier"`` gives all sines, then all cosines, of ``2 pi u @ gauss_B``. ``"sine"`` gives each
    axis c channels, of which 2t and 2t + 1 are the sine and cosine of
    ``u * scale / temperature ** (2t / c)``. With ``normalize``, u is mapped from ``input_range``
    into [0, 1].
    """

    gauss_B: Tensor

    def __init__(
        self,
        temperature: float = 10000,
        normalize: bool = False,
        scale: float | None = None,
        pos_type: str = "fourier",
        d_pos: int | None = None,
        d_in: int = 3,
        gauss_scale: float = 1.0,
    ) -> None:
        super().__init__()
        _require(scale is None or normalize, f"scale needs normalize, got {scale} without it")
        _require(
            pos_type in ("sine", "fourier"), f"pos_type must be sine or fourier, got {pos_type}"
        )
        self.temperature, self.normalize, self.pos_type = temperature, normalize, pos_type
        self.scale, self.d_pos = 2 * math.pi if scale is None else scale, d_pos
        self.gauss_scale = gauss_scale
        if pos_type == "fourier":
            self.register_buffer("gauss_B", torch.empty(d_in, self._pairs()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the Fourier frequencies anew."""
        if self.pos_type == "fourier":
            self.gauss_B.normal_().mul_(self.gauss_scale)

    def _pairs(self) -> int:
        is_even = self.d_pos is not None and self.d_pos % 2 == 0
        _require(is_even, f"d_pos must be even, got {self.d_pos}")
        return (self.d_pos or 0) // 2

    @torch.no_grad()
    def forward(
        self,
        xyz: Tensor,
        num_channels: int | None = None,
        input_range: Sequence[Tensor] | None = None,
    ) -> Tensor:
        """Embed the points. ``num_channels`` keeps the first Fourier frequencies alone."""
        _require(xyz.dim() == 3, f"xyz must have shape (B, n, 3), got {xyz.dim()} dimensions")
        u = widened(xyz)
        if self.normalize:
            _require(input_range is not None, "normalize needs input_range, got None")
            u = shift_scale_points(u, input_range or ())
        return (self._sine(u) if self.pos_type == "sine" else self._fourier(u, num_channels)).mT

    def _fourier(self, u: Tensor, num_channels: int | None) -> Tensor:
        most = 2 * self._pairs()
        channels = most if num_channels is None else num_channels
        fits = 0 < channels <= most and channels % 2 == 0
        _require(fits, f"num_channels must be even and in [2, {most}], got {channels}")
        with torch.autocast(u.device.type, enabled=False):
            angles = (2 * math.pi * u) @ self.gauss_B[:, : channels // 2].to(u.dtype)
        return torch.cat([angles.sin(), angles.cos()], 2)

    def _sine(self, u: Tensor) -> Tensor:
        each, spare = divmod(self._pairs(), u.shape[2])
        angles = []
        for axis in range(u.shape[2]):
            pairs = each + (axis < spare)
            powers = torch.arange(pairs, dtype=u.dtype, device=u.device) / max(pairs, 1)
            angles.append(u[:, :, axis, None] * self.scale / self.temperature**powers)
        joined = torch.cat(angles, 2)
        return torch.stack([joined.sin(), joined.cos()], 3).flatten(2)


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise ValueError(f"PositionEmbeddingCoordsSine: {complaint}")
