"""Rotary positions in three dimensions."""

import torch
from torch import Tensor

from torch_pointattn.nn._base import Layer


class RotaryPositions(Layer):
    """Turn queries or keys by their points' positions, so that logits depend on the offsets.

    Each axis has a third of the channels. With Q = D / 6, its channels j and j + Q form a plane,
    which turns by the angle ``position * base ** (-j / Q)``. Utonia and LitePT do this.

    Args:
        head_channels: D, a multiple of 6.
        base: the slowest plane turns about so many times slower than the fastest.
        persistent: whether the frequencies are in the state dict, as ``inv_freq``.

    Examples:
        >>> x, positions = torch.ones(1, 1, 6), torch.tensor([[torch.pi, 0, 0]])
        >>> RotaryPositions(6, 10)(x, positions).round().tolist()
        [[[-1.0, -1.0, 1.0, 1.0, 1.0, 1.0]]]
    """

    inv_freq: Tensor

    def __init__(self, head_channels: int, base: float, *, persistent: bool = True) -> None:
        super().__init__()
        self._require_positive(head_channels=head_channels, base=base)
        fits = head_channels % 6 == 0
        self._require(fits, f"head_channels must be a multiple of 6, got {head_channels}")
        self.head_channels, self.base = head_channels, base
        self.register_buffer("inv_freq", torch.empty(head_channels // 6), persistent=persistent)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the frequencies."""
        planes = len(self.inv_freq)
        self.inv_freq.copy_(self.base ** -(torch.arange(planes).to(self.inv_freq) / planes))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """Turn ``(N, H, D)`` by ``(N, 3)`` floating or integer positions, in float32 at least."""
        self._check("x", x, ("N", "H", self.head_channels), x)
        self._check("positions", positions, (x.shape[0], 3), x)
        wide = torch.promote_types(torch.promote_types(x.dtype, positions.dtype), torch.float32)
        angle = positions[:, None, :, None, None].to(wide) * self.inv_freq
        planes = torch.unflatten(x, 2, (3, 2, self.head_channels // 6))
        sign = torch.arange(-1, 2, 2, device=x.device)[:, None]
        return (planes * angle.cos() + planes.flip(3) * (sign * angle.sin())).flatten(2).to(x.dtype)
