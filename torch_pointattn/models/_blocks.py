"""The parts of Point Transformer v3 and its family.

Their names are those of the originals' state dicts. That is also why a lone layer often sits in a
``Sequential``.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torch_pointattn.models._levels import Level
from torch_pointattn.nn._base import Layer
from torch_pointattn.nn._conv import SubmanifoldConv
from torch_pointattn.nn._norm import Layers, apply_to_valid
from torch_pointattn.nn._planned import drop_rows
from torch_pointattn.nn._rotary import RotaryPositions
from torch_pointattn.nn._serialized import SerializedAttention
from torch_pointattn.ops._kernel_map import KernelMap
from torch_pointattn.ops._pool import group, pool
from torch_pointattn.ops._windows import Patches

MakeNorm = Callable[[int], nn.Module]
JITTER_DRAWS = 7


@dataclass(frozen=True)
class Jitter:
    """How each block of Utonia disturbs the rotary positions in training.

    Attributes:
        shift: each axis moves by up to so much.
        stretch: each axis is scaled by a log-uniform factor, up to this or down to its inverse.
        scale: likewise for all axes together.
    """

    shift: float = 0.0
    stretch: float = 1.0
    scale: float = 1.0

    def apply(self, positions: Tensor, draws: Tensor) -> Tensor:
        """Disturb the positions by ``JITTER_DRAWS`` uniform numbers."""
        draws = 2 * draws - 1
        factor = (draws[3:6] * math.log(self.stretch) + draws[6] * math.log(self.scale)).exp()
        return (positions + self.shift * draws[:3]) * factor


class Setting(NamedTuple):
    """What a block needs beside the features."""

    kernel_map: KernelMap | None
    patches: Patches | None
    positions: Tensor
    draws: Tensor | None  # (N, 2), for the drop paths
    is_replayed: bool


class PatchAttention(SerializedAttention):
    """``SerializedAttention`` over patches that are ready, perhaps with rotary positions."""

    def __init__(self, *sizes: int, rope: RotaryPositions | None, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.rope = rope

    def forward(self, feat: Tensor, patches: Patches, positions: Tensor) -> Tensor:  # type: ignore[override]
        qkv = self._project(feat)
        q, k, v = qkv.unbind(1)
        if self.rope is not None:
            q, k = self.rope(qkv[:, :2].flatten(1, 2), positions).chunk(2, 1)
        return self._attend(q, k, v, patches)


class _Scale(nn.Module):
    def __init__(self, channels: int, start: float) -> None:
        super().__init__()
        self.gamma, self.start = nn.Parameter(torch.empty(channels)), start
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.gamma, self.start)

    def forward(self, feat: Tensor) -> Tensor:
        return feat * self.gamma


class _Mixer(nn.Sequential):
    def __init__(self, channels: int) -> None:
        conv, linear = SubmanifoldConv(channels, channels), nn.Linear(channels, channels)
        super().__init__(conv, linear, nn.LayerNorm(channels))

    def forward(self, feat: Tensor, kernel_map: KernelMap) -> Tensor:  # type: ignore[override]
        conv, linear, norm = self
        return norm(linear(conv(feat, kernel_map)))


class Block(Layer):
    """Adds a convolution, attention and a perceptron to the features, one after the other.

    Without a ``conv_name`` it normalises the features instead of the first step. Without
    ``attention`` it ends after that step.
    """

    def __init__(
        self,
        channels: int,
        conv_name: str | None,
        attention: PatchAttention | None,
        *,
        mlp_ratio: float,
        layer_scale: float | None,
        drop_path: float,
    ) -> None:
        super().__init__()
        self.conv_name, self.drop_path = conv_name, drop_path
        if conv_name is None:
            self.norm0 = nn.Sequential(nn.LayerNorm(channels))
        else:
            self.add_module(conv_name, _Mixer(channels))
        self.attn = attention
        if attention is None:
            return
        self.norm1, self.norm2 = (nn.Sequential(nn.LayerNorm(channels)) for _ in range(2))
        self.ls1, self.ls2 = (
            nn.Sequential(nn.Identity() if layer_scale is None else _Scale(channels, layer_scale))
            for _ in range(2)
        )
        hidden = int(channels * mlp_ratio)
        layers = dict(
            fc1=nn.Linear(channels, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, channels)
        )
        self.mlp = nn.Sequential(nn.Sequential(OrderedDict(layers)))

    def forward(self, feat: Tensor, conv_input: Tensor, setting: Setting) -> tuple[Tensor, Tensor]:
        """Return the features, and what the perceptron added to them."""
        if self.conv_name is None:
            feat = self.norm0(feat)
        else:
            feat = feat + getattr(self, self.conv_name)(conv_input, setting.kernel_map)
        if self.attn is None:
            return feat, feat
        first, second = (None, None) if setting.draws is None else setting.draws.unbind(1)
        attended = self.attn(self.norm1(feat), setting.patches, setting.positions)
        feat = feat + drop_rows(self.ls1(attended), self.drop_path, first)
        if setting.is_replayed and torch.compiler.is_compiling() and torch.is_grad_enabled():
            # The hidden features are nearly half of what a block keeps, and cheap to find again.
            mixed = checkpoint(self._perceive, feat, use_reentrant=False)
        else:
            mixed = self._perceive(feat)
        added = drop_rows(self.ls2(mixed), self.drop_path, second)
        return feat + added, added

    def _perceive(self, feat: Tensor) -> Tensor:
        return self.mlp(self.norm2(feat))


class Embedding(Layer):
    """The stem: a convolution of 5 x 5 x 5, or a linear layer."""

    def __init__(
        self, in_channels: int, channels: int, norm: MakeNorm, convolves: bool, mask_token: bool
    ) -> None:
        super().__init__()
        self.stem = nn.ModuleDict()
        if convolves:
            self.stem["conv"] = SubmanifoldConv(in_channels, channels, 5, bias=False)
        else:
            self.stem["linear"] = nn.Linear(in_channels, channels)
        self.stem["norm"] = norm(channels)
        self.mask_token = nn.Parameter(torch.zeros(1, channels)) if mask_token else None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.mask_token is not None:
            nn.init.zeros_(self.mask_token)

    def forward(
        self, feat: Tensor, level: Level, valid: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        first, norm = self.stem.values()
        maps = [level.kernel_map(5, valid)] if isinstance(first, SubmanifoldConv) else []
        feat = nn.functional.gelu(apply_to_valid(norm, first(feat, *maps), valid))
        if mask is None or self.mask_token is None:
            return feat
        return torch.where(mask[:, None], self.mask_token.to(feat.dtype), feat)


class Down(Layer):
    """Gives each coarse voxel the maximum of its members' projected features."""

    def __init__(self, in_channels: int, channels: int, norm: MakeNorm) -> None:
        super().__init__()
        self.proj = nn.Linear(in_channels, channels)
        self.norm = Layers(norm(channels), nn.GELU())

    def forward(self, feat: Tensor, members: Tensor, valid: Tensor | None) -> Tensor:
        return self.norm(pool(self.proj(feat), members, "max"), valid)


class Up(Layer):
    """Adds each coarse voxel's features to those that the encoder had for its members."""

    def __init__(self, in_channels: int, skip_channels: int, channels: int, norm: MakeNorm) -> None:
        super().__init__()
        self.proj, self.proj_skip = (
            Layers(nn.Linear(given, channels), norm(channels), nn.GELU())
            for given in (in_channels, skip_channels)
        )

    def forward(
        self,
        feat: Tensor,
        skip: Tensor,
        cluster: Tensor,
        valid: Tensor | None,
        skip_valid: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the sum, and the encoder's share of it."""
        skip = self.proj_skip(skip, skip_valid)
        return skip + group(self.proj(feat, valid), cluster), skip
