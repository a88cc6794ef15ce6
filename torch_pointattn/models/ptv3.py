"""Point Transformer v3. Its parts have the names of Pointcept's.

This file uses public names alone. Copy it to change the model; the copy loads the same weights.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torch_pointattn as pa
from torch_pointattn.nn import (
    CURVES,
    BatchNorm,
    DropPath,
    Fused,
    LayerScale,
    Network,
    PatchAttention,
    RotaryPositions,
    SubmanifoldConv,
    VoxelLevel,
    VoxelPyramid,
    fuse,
    voxelize,
)

Norm = Callable[[int], nn.Module]  # makes a norm from the number of channels
BATCH_NORM = partial(BatchNorm, eps=1e-3, momentum=0.01)


@dataclass(frozen=True)
class Stage:
    """The blocks of the encoder or the decoder at one level.

    Attributes:
        channels: of its features.
        depth: the number of blocks.
        num_heads: of their attention, or 0 for blocks that only convolve.
        patch_size: the points that attend to each other.
        convolves: whether a block begins with a convolution.
        rotary_base: that of ``RotaryPositions``, or None for none.
    """

    channels: int
    depth: int
    num_heads: int
    patch_size: int = 1024
    convolves: bool = True
    rotary_base: float | None = None


def stages_with(
    channels: Sequence[int], depths: Sequence[int], head_channels: int, **options: Any
) -> tuple[Stage, ...]:
    """Return a stage for each width and depth, with heads of equal size."""
    sizes = zip(channels, depths, strict=True)
    return tuple(Stage(width, depth, width // head_channels, **options) for width, depth in sizes)


class Level(NamedTuple):
    """The encoder's result at one level. The finest is in the points' own order.

    Attributes:
        feat: ``(N, channels)``.
        xyz: ``(N, 3)``; the points, or the mean over each voxel's members.
        voxels: ``(N, 3)`` int32.
        ptr: ``(B + 1,)``; the boundaries of the clouds.
        cluster: this level's row for each row of the level before; None in the finest.
    """

    feat: Tensor
    xyz: Tensor
    voxels: Tensor
    ptr: Tensor
    cluster: Tensor | None


class Block(nn.Module):
    """Adds a convolution, attention and a perceptron to the features, one after the other.

    Args:
        stage: its sizes. Without ``convolves`` a norm takes the convolution's place, and without
            ``num_heads`` the block ends after the convolution.
        index: its place in the stage, which chooses its curve.
        norm: makes its norms.
        drop_path: how often a point skips attention, or the perceptron, in training.
        mlp_ratio: the perceptron's hidden channels, as a multiple of the block's.
        layer_scale: if given, those two branches have learned factors that start at this.
        attention: further arguments of ``PatchAttention``.
    """

    conv_name = "cpe"

    def __init__(
        self,
        stage: Stage,
        index: int,
        *,
        norm: Norm = nn.LayerNorm,
        drop_path: float = 0.0,
        mlp_ratio: float = 4.0,
        layer_scale: float | None = None,
        **attention: Any,
    ) -> None:
        super().__init__()
        self.convolves, width = stage.convolves, stage.channels
        if stage.convolves:
            conv = Fused(SubmanifoldConv(width, width), nn.Linear(width, width), norm(width))
            self.add_module(self.conv_name, conv)
        else:
            self.norm0 = Fused(norm(width))
        self.attn = self.make_attention(stage, index, **attention) if stage.num_heads else None
        if self.attn is None:
            return
        self.norm1, self.norm2 = Fused(norm(width)), Fused(norm(width))
        self.ls1, self.ls2 = (
            Fused(nn.Identity() if layer_scale is None else LayerScale(width, layer_scale))
            for _ in range(2)
        )
        hidden = int(width * mlp_ratio)
        layers = dict(fc1=nn.Linear(width, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, width))
        self.mlp = Fused(Fused(OrderedDict(layers)))
        self.drop_path = Fused(DropPath(drop_path))

    def make_attention(self, stage: Stage, index: int, **options: Any) -> nn.Module:
        """Return the attention layer, which is called with the features and their level."""
        if stage.rotary_base and "rope" not in options:
            options["rope"] = RotaryPositions(stage.channels // stage.num_heads, stage.rotary_base)
        return PatchAttention(stage.channels, stage.num_heads, stage.patch_size, index, **options)

    def forward(self, feat: Tensor, level: VoxelLevel, conv_input: Tensor | None = None) -> Any:
        """Map (N, C) to (N, C). The convolution sees ``conv_input``, by default the features."""
        feat = self.add_convolution(feat, level, feat if conv_input is None else conv_input)
        if self.attn is None:
            return feat
        feat = self.add_attention(feat, level)
        return fuse(
            feat, self.norm2, self.mlp, self.ls2, self.drop_path, level=level, residual=feat
        )

    def add_convolution(self, feat: Tensor, level: VoxelLevel, conv_input: Tensor) -> Tensor:
        """The first step, which tells the points of their surroundings."""
        if not self.convolves:
            return fuse(feat, self.norm0, level=level)
        return fuse(conv_input, getattr(self, self.conv_name), level=level, residual=feat)

    def add_attention(self, feat: Tensor, level: VoxelLevel) -> Tensor:
        """The second step."""
        branch = self.norm1, (self.attn, level), self.ls1, self.drop_path
        return fuse(feat, *branch, level=level, residual=feat)


class ReleasedBlock(Block):
    """The block of Pointcept 1.5.1, where the next convolution sees what the perceptron added."""

    def forward(self, feat: Tensor, level: VoxelLevel, conv_input: Tensor | None = None) -> Any:
        """Return the features, and the next block's ``conv_input``."""
        feat = self.add_convolution(feat, level, feat if conv_input is None else conv_input)
        if self.attn is None:
            return feat
        feat = self.add_attention(feat, level)
        added = fuse(feat, self.norm2, self.mlp, self.ls2, self.drop_path, level=level)
        return feat + added, added


class Embedding(nn.Module):
    """The stem, after which a learned vector may replace some points."""

    def __init__(self, first: dict[str, Any], channels: int, norm: Norm, mask_token: bool) -> None:
        super().__init__()
        self.stem = Fused(OrderedDict(**first, norm=norm(channels), act=nn.GELU()))
        self.mask_token = nn.Parameter(torch.zeros(1, channels)) if mask_token else None

    def reset_parameters(self) -> None:
        """Draw the stem's parameters anew, and clear the token."""
        self.stem.reset_parameters()
        if self.mask_token is not None:
            nn.init.zeros_(self.mask_token)

    def forward(self, feat: Tensor, level: VoxelLevel, mask: Tensor | None = None) -> Tensor:
        """Map the input's features, in the order of the level's rows."""
        feat = fuse(feat, self.stem, level=level)
        if mask is None or self.mask_token is None:
            return feat
        return torch.where(mask[:, None], self.mask_token.to(feat.dtype), feat)


class Down(nn.Module):
    """Gives each coarse voxel the maximum of its members' projected features."""

    def __init__(self, in_channels: int, channels: int, norm: Norm) -> None:
        super().__init__()
        self.proj = nn.Linear(in_channels, channels)
        self.norm, self.act = Fused(norm(channels)), Fused(nn.GELU())

    def forward(self, feat: Tensor, before: VoxelLevel, level: VoxelLevel) -> Tensor:
        """Lead from the level ``before`` to the next."""
        feat = pa.pool(fuse(feat, self.proj, level=before), level.members, "max")
        return fuse(feat, self.norm, self.act, level=level)


class Up(nn.Module):
    """Adds each coarse voxel's features to those that the encoder had for its members."""

    def __init__(self, in_channels: int, skip_channels: int, channels: int, norm: Norm) -> None:
        super().__init__()
        self.proj = Fused(nn.Linear(in_channels, channels), norm(channels), nn.GELU())
        self.proj_skip = Fused(nn.Linear(skip_channels, channels), norm(channels), nn.GELU())

    def forward(self, feat: Tensor, skip: Tensor, coarse: VoxelLevel, level: VoxelLevel) -> Any:
        """Return the sum, and the encoder's share, which is all that the next convolution sees."""
        skip = fuse(skip, self.proj_skip, level=level)
        return skip + pa.group(fuse(feat, self.proj, level=coarse), coarse.cluster), skip


def run_blocks(stage: nn.ModuleDict, result: Any, level: VoxelLevel) -> Tensor:
    """Run a stage's blocks. A result is features, or those and the next block's ``conv_input``."""
    for name, block in stage.items():
        if name not in ("down", "up"):
            feat, *conv_input = result if isinstance(result, tuple) else (result,)
            result = block(feat, level, *conv_input)
    return result[0] if isinstance(result, tuple) else result


class EncoderStage(nn.ModuleDict):
    """``down``, except at the finest level, and then ``block0`` and so on."""

    def forward(self, feat: Tensor, before: VoxelLevel | None, level: VoxelLevel) -> Tensor:
        """Lead from the level ``before`` to the features of this one."""
        return run_blocks(
            self, feat if before is None else self["down"](feat, before, level), level
        )


class DecoderStage(nn.ModuleDict):
    """``up``, and then ``block0`` and so on."""

    def forward(self, feat: Tensor, skip: Tensor, coarse: VoxelLevel, level: VoxelLevel) -> Tensor:
        """Lead from the ``coarse`` level to the features of this one."""
        return run_blocks(self, self["up"](feat, skip, coarse, level), level)


class Encoder(nn.ModuleDict):
    """The stages ``enc0`` and so on, the finest first."""

    def forward(self, feat: Tensor, levels: Sequence[VoxelLevel]) -> list[Tensor]:
        """Return the features of every level."""
        results = []
        for s, stage in enumerate(self.values()):
            feat = stage(feat, levels[s - 1] if s else None, levels[s])
            results.append(feat)
        return results


class Decoder(nn.ModuleDict):
    """The stages down to ``dec0``, the coarsest first."""

    def forward(self, skips: Sequence[Tensor], levels: Sequence[VoxelLevel]) -> Tensor:
        """Return the finest level's features. Without stages, they join those of all levels."""
        feat = skips[-1]
        for s in reversed(range(len(levels) - 1)):
            if len(self) == 0:
                feat = torch.cat([skips[s], pa.group(feat, levels[s + 1].cluster)], 1)
            else:
                feat = self[f"dec{s}"](feat, skips[s], levels[s + 1], levels[s])
        return feat


def bit_length(x: Tensor) -> Tensor:
    """Do ``int.bit_length`` for each element, up to the 21 bits of a curve."""
    return (x[..., None] >= 1 << torch.arange(21, device=x.device)).sum(-1)


class PointTransformerV3(Network):
    """A U-Net over voxels, whose blocks convolve, and attend in patches along space-filling curves.

    The defaults are the sizes for ScanNet. In training, as in the original, the Hilbert curves have
    the size of the batch's largest coordinate. In evaluation, each cloud's result is its own.

    Args:
        in_channels: of the features.
        encoder: its stages, the finest first. Each further one has voxels of twice the edge.
        decoder: one stage fewer, the finest first. With ``()`` the result joins the features of all
            the encoder's stages, the finest first.
        block: makes a block, from the arguments of ``Block``.
        norm: makes the blocks' norms.
        joint_norm: makes those of the stem and between the stages.
        curves: block i of a stage takes curve i, counted round.
        shuffle_curves: whether each level takes the curves in a random order in training.
        drop_path: how often the deepest block skips a branch for a point in training.
        grid_size: the edge of a voxel, for calls without ``voxels``.
        mask_token: whether ``forward`` can replace points by a learned vector.
        as_released: compute as Pointcept 1.5.1 did, which trained the released weights. Its blocks
            are ``ReleasedBlock``, and its curves may be smaller.
        options: further arguments of the blocks, such as ``mlp_ratio``, ``layer_scale``, ``jitter``
            and those of ``SerializedAttention``.

    Examples:
        >>> encoder, decoder = [Stage(16, 1, 1), Stage(32, 2, 2)], [Stage(24, 1, 2)]
        >>> model = PointTransformerV3(6, encoder, decoder, grid_size=0.05)
        >>> model(torch.randn(100, 6), torch.rand(100, 3)).shape
        torch.Size([100, 24])
    """

    ENCODER = stages_with((32, 64, 128, 256, 512), (2, 2, 2, 6, 2), 16)
    DECODER = stages_with((64, 64, 128, 256), (2, 2, 2, 2), 16)

    def __init__(
        self,
        in_channels: int,
        encoder: Sequence[Stage] | None = None,
        decoder: Sequence[Stage] | None = None,
        *,
        block: Callable[..., nn.Module] | None = None,
        norm: Norm = nn.LayerNorm,
        joint_norm: Norm = BATCH_NORM,
        curves: Sequence[str] = CURVES,
        shuffle_curves: bool = True,
        drop_path: float = 0.3,
        grid_size: float | None = None,
        mask_token: bool = False,
        as_released: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.encoder = encoder = tuple(self.ENCODER if encoder is None else encoder)
        self.decoder = decoder = tuple(self.DECODER if decoder is None else decoder)
        self.curves, self.shuffle_curves = tuple(curves), shuffle_curves
        self.in_channels, self.grid_size, self.as_released = in_channels, grid_size, as_released
        self.check_settings(drop_path, options.get("mlp_ratio", 1))
        self.out_channels = decoder[0].channels if decoder else sum(x.channels for x in encoder)
        block = block or (ReleasedBlock if as_released else Block)
        make_block: Any = partial(block, norm=norm, **options)

        def blocks(stages: Sequence[Stage], s: int, step: int) -> dict[str, nn.Module]:
            """The rate of drop path rises evenly over all stages, and falls inside a decoder's."""
            before, total = (sum(x.depth for x in some) for some in (stages[:s], stages))
            ranks = range(before, before + stages[s].depth)[::step]
            return {
                f"block{i}": make_block(
                    stages[s], i, drop_path=drop_path * rank / max(total - 1, 1)
                )
                for i, rank in enumerate(ranks)
            }

        widths = [stage.channels for stage in encoder]
        self.embedding = Embedding(self.make_stem(widths[0]), widths[0], joint_norm, mask_token)
        self.enc, self.dec = Encoder(), Decoder()
        for s, width in enumerate(widths):
            down = {"down": Down(widths[s - 1], width, joint_norm)} if s else {}
            self.enc[f"enc{s}"] = EncoderStage(down | blocks(encoder, s, 1))
        for s in reversed(range(len(decoder))):
            coarse = (*decoder, encoder[-1])[s + 1].channels
            up = {"up": self.make_up(coarse, widths[s], decoder[s].channels, joint_norm)}
            self.dec[f"dec{s}"] = DecoderStage(up | blocks(decoder, s, -1))
        for part in self.modules() if as_released else ():
            fits = isinstance(part, ReleasedBlock) or not isinstance(part, Block)
            self.require(fits, f"as_released needs a ReleasedBlock, got {type(part).__name__}")

    def make_stem(self, channels: int) -> dict[str, nn.Module]:
        """Return the first layer, under its name."""
        return {"conv": SubmanifoldConv(self.in_channels, channels, 5, bias=False)}

    def make_up(self, *args: Any) -> nn.Module:
        """Return what joins two levels in the decoder, from the arguments of ``Up``."""
        return Up(*args)

    def curve_depths(self, largest: Tensor, level: Tensor) -> Tensor:
        """Return the bits per axis of each level's curves, from the finest's largest coordinate."""
        return (bit_length(largest if self.as_released else largest + 1) - level).clamp(min=0)

    def forward(
        self,
        feat: Tensor,
        xyz: Tensor,
        ptr: Tensor | None = None,
        *,
        voxels: Tensor | None = None,
        mask: Tensor | None = None,
        condition: str | None = None,
        return_levels: bool = False,
    ) -> Any:
        """Return ``(N, out_channels)`` in the points' own order. This waits for the device once.

        Args:
            feat: ``(N, in_channels)``.
            xyz: ``(N, 3)``.
            ptr: ``(B + 1,)``; the boundaries of the clouds. By default there is one cloud.
            voxels: ``(N, 3)``; int32 or int64 in ``[0, 2**21)``, which may repeat. By default they
                count in steps of ``grid_size``, in training from the batch's minimum and in
                evaluation from each cloud's.
            mask: ``(N,)`` bool; the points that get the mask token.
            condition: the name of the dataset, which chooses among the norms of ``PDNorm``.
            return_levels: return what ``levels`` does, as a wrapper such as DDP needs it.
        """
        pyramid = self.geometry(feat, xyz, ptr, voxels=voxels, mask=mask, condition=condition)
        if not return_levels:
            return self.features(feat, pyramid)
        feats, levels = self.encode(feat, pyramid)
        voxels = pyramid.unsort(levels[0].voxels)
        results = [Level(pyramid.unsort(feats[0]), xyz, voxels, levels[0].ptr, None)]
        for s, level in enumerate(levels[1:], 1):
            cluster = pyramid.unsort(level.cluster) if s == 1 else level.cluster
            results.append(Level(feats[s], level.xyz, level.voxels, level.ptr, cluster))
        return results

    def levels(self, feat: Tensor, xyz: Tensor, ptr: Tensor | None = None, **options: Any) -> Any:
        """Run the encoder alone, and return a ``Level`` for each stage, the finest first."""
        return self(feat, xyz, ptr, return_levels=True, **options)

    def geometry(
        self,
        feat: Tensor,
        xyz: Tensor,
        ptr: Tensor | None = None,
        *,
        voxels: Tensor | None = None,
        mask: Tensor | None = None,
        condition: str | None = None,
    ) -> VoxelPyramid:
        """Check the arguments of ``forward``, and merge the voxels level by level."""
        ptr = self.check_points(feat, xyz, ptr)
        if mask is not None:
            self.require(self.embedding.mask_token is not None, "mask needs mask_token=True")
        if condition is not None:
            is_used = any(hasattr(part, "conditions") for part in self.modules())
            self.require(is_used, f"condition needs PDNorm among the norms, got {condition!r}")
        if voxels is None:
            self.require(bool(self.grid_size), "voxels must be given, unless there is a grid_size")
            voxels = voxelize(xyz, self.grid_size or 0, None if self.training else ptr)
        options: dict[str, Any] = dict(mask=mask, condition=condition, caller=type(self).__name__)
        return VoxelPyramid.of(voxels, xyz, ptr, len(self.encoder), **options)

    def features(self, feat: Tensor, geometry: VoxelPyramid) -> Tensor:
        """Run the encoder and the decoder."""
        rotates = any(stage.rotary_base for stage in self.encoder + self.decoder)
        return geometry.unsort(self.dec(*self.encode(feat, geometry, with_xyz=rotates)))

    def encode(
        self, feat: Tensor, pyramid: VoxelPyramid, with_xyz: bool = True
    ) -> tuple[list[Tensor], list[VoxelLevel]]:
        """Return the encoder's features and the geometry of each level, in the rows' own order."""
        largest = pyramid.largest
        if self.training:
            largest = nn.functional.pad(largest, (0, 1)).max().expand_as(largest)
        numbers = torch.arange(len(self.encoder), device=feat.device)[:, None]
        stages = [
            [stage for stage in (own, *self.decoder[s : s + 1]) if stage.depth]
            for s, own in enumerate(self.encoder)
        ]
        levels = pyramid.levels(
            self.curves,
            self.curve_depths(largest, numbers),
            [{stage.patch_size for stage in some if stage.num_heads} for some in stages],
            [any(stage.convolves for stage in some) for some in stages],
            shuffle=self.training and self.shuffle_curves,
            with_xyz=with_xyz,
        )
        mask = None if pyramid.mask is None else pyramid.sort(pyramid.mask)
        return self.enc(self.embedding(pyramid.sort(feat), levels[0], mask), levels), levels

    def check_settings(self, drop_path: float, mlp_ratio: float) -> None:
        """Refuse what cannot be built."""
        counts = len(self.encoder), len(self.decoder)
        fits = counts[0] > 0 and counts[1] in (0, counts[0] - 1)
        self.require(fits, f"decoder must have one stage fewer than encoder, or none, got {counts}")
        known = 0 < len(self.curves) <= 16 and set(self.curves) <= set(CURVES)
        self.require(known, f"curves must list 1 to 16 of {CURVES}, got {self.curves}")
        self.require(0 <= drop_path < 1, f"drop_path must be in [0, 1), got {drop_path}")
        self.require_positive(in_channels=self.in_channels, mlp_ratio=mlp_ratio)
        if self.grid_size is not None:
            self.require_positive(grid_size=self.grid_size)
        for stage in self.encoder + self.decoder:
            fits = stage.channels > 0 and min(stage.depth, stage.num_heads) >= 0
            self.require(fits, f"a stage must have channels and no negative count, got {stage}")
