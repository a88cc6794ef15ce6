"""Point Transformer v3. Its parts have the names of Pointcept's state dicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from torch_pointattn.models._blocks import (
    JITTER_DRAWS,
    Block,
    Down,
    Embedding,
    Jitter,
    PatchAttention,
    Setting,
    Up,
)
from torch_pointattn.models._levels import CURVES, Level, Pyramid, bits_of, sort_level
from torch_pointattn.nn._norm import BatchNorm
from torch_pointattn.nn._planned import Planned, pad_rows
from torch_pointattn.nn._rotary import RotaryPositions
from torch_pointattn.ops._errors import call_as
from torch_pointattn.ops._kernel_map import KernelMap
from torch_pointattn.ops._pool import group, pool
from torch_pointattn.ops._ptr import one_cloud, with_row
from torch_pointattn.ops._windows import Patches, positions_in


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


class _Plan(NamedTuple):
    pyramid: Pyramid
    xyz: Tensor
    mask: Tensor | None
    draws: list[Tensor]  # by level: (its rows, its blocks or else 0 without drop paths, 2)
    dice: list[Tensor] | None  # by level: a number for each curve, and those of each block's jitter
    is_padded: bool = False


class _Survey(NamedTuple):
    """What the blocks of a level share."""

    level: Level
    valid: Tensor | None
    kernel_map: KernelMap | None
    orders: Tensor | None  # a row for each curve
    positions: Tensor


class PointTransformerV3(Planned):
    """A U-Net over voxels, whose blocks convolve, and attend in patches along space-filling curves.

    The defaults are the sizes for ScanNet. As in the original, the Hilbert curves have the size of
    the batch's largest coordinate, so a cloud's result can depend on the other clouds.

    Args:
        in_channels: of the features.
        encoder: its stages, the finest first. Each further one has voxels of twice the edge.
        decoder: one stage fewer, the finest first. With ``()`` the result joins the features of all
            the encoder's stages, the finest first.
        curves: block i of a stage takes curve i, counted round.
        shuffle_curves: whether each level takes the curves in a random order in training.
        drop_path: how often the deepest block skips a branch for a point in training.
        mlp_ratio: the hidden channels of a block, as a multiple of its own.
        layer_scale: if given, a block's branches have learned factors that start at this.
        grid_size: the edge of a voxel, for calls without ``voxels``.
        mask_token: whether ``forward`` can replace points by a learned vector.
        jitter: disturbs the rotary positions in training.
        as_released: compute as Pointcept 1.5.1 did, which trained the released weights. There a
            block convolves what the perceptron before it added, and the curves may be smaller.
        attention: further arguments of ``SerializedAttention``.

    Examples:
        >>> model = PointTransformerV3(6, [Stage(16, 1, 1), Stage(32, 2, 2)], [Stage(24, 1, 2)])
        >>> xyz = torch.rand(100, 3)
        >>> model(torch.randn(100, 6), xyz, voxels=(xyz / 0.05).int()).shape
        torch.Size([100, 24])
    """

    _ENCODER: ClassVar = stages_with((32, 64, 128, 256, 512), (2, 2, 2, 6, 2), 16)
    _DECODER: ClassVar = stages_with((64, 64, 128, 256), (2, 2, 2, 2), 16)

    # How the variants differ.
    _has_linear_stem = False  # and LayerNorm in place of BatchNorm
    _sizes_curves_by_level = False  # or else a level halves the curves of the one before
    _first_convolves_skip = True  # whether a decoder stage's first convolution sees only the skip
    _turns_by_voxels = False  # or else rotary positions are the points' means
    _conv_name = "cpe"
    _wrappers = (*Planned._wrappers, "backbone.")

    def __init__(
        self,
        in_channels: int,
        encoder: Sequence[Stage] | None = None,
        decoder: Sequence[Stage] | None = None,
        *,
        curves: Sequence[str] = CURVES,
        shuffle_curves: bool = True,
        drop_path: float = 0.3,
        mlp_ratio: float = 4.0,
        layer_scale: float | None = None,
        grid_size: float | None = None,
        mask_token: bool = False,
        jitter: Jitter | None = None,
        as_released: bool = False,
        **attention: Any,
    ) -> None:
        super().__init__()
        self.encoder = encoder = tuple(self._ENCODER if encoder is None else encoder)
        self.decoder = decoder = tuple(self._DECODER if decoder is None else decoder)
        self.curves, self.shuffle_curves = tuple(curves), shuffle_curves
        self.in_channels, self.grid_size, self.as_released = in_channels, grid_size, as_released
        self.drop_path, self.jitter = drop_path, jitter
        self._check_settings(drop_path, mlp_ratio)
        self.out_channels = decoder[0].channels if decoder else sum(x.channels for x in encoder)

        def blocks(stages: Sequence[Stage], s: int, reverse: bool) -> dict[str, nn.Module]:
            before, total = (sum(x.depth for x in some) for some in (stages[:s], stages))
            stage, made = stages[s], {}
            for i in range(stage.depth):
                rank = before + (stage.depth - 1 - i if reverse else i)
                made[f"block{i}"] = Block(
                    stage.channels,
                    self._conv_name if stage.convolves else None,
                    self._attention(stage, attention),
                    mlp_ratio=mlp_ratio,
                    layer_scale=layer_scale,
                    drop_path=drop_path * rank / max(total - 1, 1),
                )
            return {**made}

        widths, norm = [stage.channels for stage in encoder], self._norm
        self.embedding = Embedding(
            in_channels, widths[0], norm, not self._has_linear_stem, mask_token
        )
        self.enc, self.dec = nn.ModuleDict(), nn.ModuleDict()
        for s, width in enumerate(widths):
            down = {"down": Down(widths[s - 1], width, norm)} if s else {}
            self.enc[f"enc{s}"] = nn.ModuleDict(down | blocks(encoder, s, False))
        for s in reversed(range(len(decoder))):
            coarse = (*decoder, encoder[-1])[s + 1].channels
            up = {"up": Up(coarse, widths[s], decoder[s].channels, norm)}
            self.dec[f"dec{s}"] = nn.ModuleDict(up | blocks(decoder, s, True))
        self._draw_weights()

    def _check_settings(self, drop_path: float, mlp_ratio: float) -> None:
        counts = len(self.encoder), len(self.decoder)
        fits = counts[0] > 0 and counts[1] in (0, counts[0] - 1)
        self._require(
            fits, f"decoder must have one stage fewer than encoder, or none, got {counts}"
        )
        known = 0 < len(self.curves) <= 16 and set(self.curves) <= set(CURVES)
        self._require(known, f"curves must list 1 to 16 of {CURVES}, got {self.curves}")
        self._require(0 <= drop_path < 1, f"drop_path must be in [0, 1), got {drop_path}")
        self._require_positive(in_channels=self.in_channels, mlp_ratio=mlp_ratio)
        if self.grid_size is not None:
            self._require_positive(grid_size=self.grid_size)
        for stage in self.encoder + self.decoder:
            fits = stage.channels > 0 and min(stage.depth, stage.num_heads) >= 0
            self._require(fits, f"a stage must have channels and no negative count, got {stage}")

    def _norm(self, channels: int) -> nn.Module:
        return nn.LayerNorm(channels) if self._has_linear_stem else BatchNorm(channels, 1e-3, 0.01)

    def _attention(self, stage: Stage, options: dict[str, Any]) -> PatchAttention | None:
        if stage.num_heads == 0:
            return None
        rope, width = None, stage.channels // stage.num_heads
        if stage.rotary_base:
            rope = RotaryPositions(width, stage.rotary_base, persistent=not self._turns_by_voxels)
        sizes = stage.channels, stage.num_heads, stage.patch_size
        return PatchAttention(*sizes, rope=rope, **options)

    def _draw_weights(self) -> None:
        """A variant may replace what its layers have drawn."""

    def reset_parameters(self) -> None:
        """Draw all parameters anew, as the original does."""
        super().reset_parameters()
        self._draw_weights()

    def forward(
        self,
        feat: Tensor,
        xyz: Tensor,
        ptr: Tensor | None = None,
        *,
        voxels: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Return ``(N, out_channels)`` in the points' own order. This waits for the device once.

        Args:
            feat: ``(N, in_channels)``.
            xyz: ``(N, 3)``.
            ptr: ``(B + 1,)``; the boundaries of the clouds. By default there is one cloud.
            voxels: ``(N, 3)``; int32 or int64 in ``[0, 2**21)``, which may repeat. By default they
                count in steps of ``grid_size`` from the batch's minimum.
            mask: ``(N,)`` bool; the points that get the mask token.
        """
        return self._run(feat, self._plan(feat, xyz, ptr, voxels=voxels, mask=mask))

    def _plan(
        self,
        feat: Tensor,
        xyz: Tensor,
        ptr: Tensor | None = None,
        *,
        voxels: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> _Plan:
        voxels = self._checked_voxels(feat, xyz, voxels, mask)
        ptr = one_cloud(feat) if ptr is None else ptr
        self._check("ptr", ptr, ("B + 1",), feat)
        pyramid = call_as(type(self).__name__, {}, Pyramid.of, voxels, ptr, len(self.encoder))
        blocks = [sum(x.depth for x in self._stages_of(s)) for s in range(len(self.encoder))]
        dice, rand = None, partial(torch.rand, device=ptr.device)
        if self.training and (self.shuffle_curves or self.jitter):
            dice = [rand(len(self.curves) + JITTER_DRAWS * n) for n in blocks]
        drops = self.training and self.drop_path > 0
        draws = [
            rand(rows, n, 2) if drops else feat.new_empty(rows, 0, 2)
            for rows, n in zip(pyramid.read_sizes(), blocks, strict=True)
        ]
        return _Plan(pyramid, xyz, mask, draws, dice)

    def _sizes(self, plan: _Plan) -> list[int]:
        return [*map(len, plan.draws), len(plan.pyramid.ptr)]

    def _pad(self, plan: _Plan, sizes: Sequence[int]) -> _Plan:
        *rows, boundaries = sizes
        return _Plan(
            plan.pyramid.padded(rows[0], boundaries),
            pad_rows(plan.xyz, rows[0]),
            None if plan.mask is None else pad_rows(plan.mask, rows[0]),
            [*map(pad_rows, plan.draws, rows)],
            plan.dice,
            is_padded=True,
        )

    def _run(self, feat: Tensor, plan: _Plan) -> Tensor:
        levels = plan.pyramid.levels([x.shape[0] for x in plan.draws], plan.is_padded)
        order, surveys, skips = plan.pyramid.order, self._survey(plan, levels), []
        mask = None if plan.mask is None else plan.mask[order]
        feat = self.embedding(group(feat, order), levels[0], surveys[0].valid, mask)
        for s, level in enumerate(levels):
            stage: Any = self.enc[f"enc{s}"]
            feat = stage["down"](feat, level.members(), surveys[s].valid) if s else feat
            feat = self._run_blocks(stage, feat, feat, plan, surveys[s], s, 0)
            skips.append(feat)
        for s in reversed(range(len(levels) - 1)):
            cluster: Any = levels[s + 1].cluster
            if not self.decoder:
                feat = torch.cat([skips[s], group(feat, cluster)], 1)
                continue
            stage = self.dec[f"dec{s}"]
            feat, skip = stage["up"](
                feat, skips[s], cluster, surveys[s + 1].valid, surveys[s].valid
            )
            first = skip if self._first_convolves_skip else feat
            feat = self._run_blocks(stage, feat, first, plan, surveys[s], s, self.encoder[s].depth)
        return feat.index_select(0, positions_in(order))

    def _checked_voxels(
        self, feat: Tensor, xyz: Tensor, voxels: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        self._check("feat", feat, ("N", self.in_channels), feat)
        self._check("xyz", xyz, (feat.shape[0], 3), feat)
        if mask is not None:
            self._require(self.embedding.mask_token is not None, "mask needs mask_token=True")
            self._check("mask", mask, (feat.shape[0],), feat)
        if voxels is not None:
            self._check("voxels", voxels, (feat.shape[0], 3), feat)
            return voxels
        if self.grid_size is None:
            self._refuse("voxels must be given, unless the model has a grid_size")
        xyz = xyz.detach().to(torch.promote_types(xyz.dtype, torch.float32))
        self._expect(xyz.isfinite(), "xyz must be finite")
        steps = (xyz - with_row(xyz, torch.inf).amin(0)) / self.grid_size
        return steps.clamp(max=2**30).int()

    def _stages_of(self, s: int) -> list[Stage]:
        return [stage for stage in (self.encoder[s], *self.decoder[s : s + 1]) if stage.depth]

    def _survey(self, plan: _Plan, levels: list[Level]) -> list[_Survey]:
        """Build each level's kernel map, curves and positions, as far as its blocks need them."""
        turns = any(stage.rotary_base for stage in self.encoder + self.decoder)
        depth = bits_of(levels[0].voxels, 0 if self.as_released else 1)
        xyz, surveys = plan.xyz[plan.pyramid.order], []
        for s, level in enumerate(levels):
            stages, valid = self._stages_of(s), level.valid() if plan.is_padded else None
            if s > 0:
                by_level = self._sizes_curves_by_level
                depth = bits_of(level.voxels, 1) if by_level else (depth - 1).clamp(min=0)
                if turns and not self._turns_by_voxels:  # Autocast leaves float64 alone.
                    xyz = pool(xyz.double(), level.members(), "mean").to(xyz.dtype)
            convolves = any(stage.convolves for stage in stages)
            kernel_map, orders = level.kernel_map(3, valid) if convolves else None, None
            if used := max([stage.depth for stage in stages if stage.num_heads], default=0):
                if plan.dice and self.shuffle_curves:
                    chosen = plan.dice[s][: len(self.curves)].argsort()[:used]
                    orders = sort_level(level, self.curves, depth)[chosen]
                else:
                    orders = sort_level(level, self.curves[:used], depth)
            positions = level.voxels if self._turns_by_voxels else xyz
            surveys.append(_Survey(level, valid, kernel_map, orders, positions))
        return surveys

    def _run_blocks(
        self,
        stage: Any,
        feat: Tensor,
        conv_input: Tensor,
        plan: _Plan,
        survey: _Survey,
        s: int,
        first: int,
    ) -> Tensor:
        """The stage is at level ``s``, after ``first`` other blocks there."""
        blocks = [block for name, block in stage.items() if name.startswith("block")]
        level, orders, patches = survey.level, survey.orders, None
        if attends := len(blocks) > 0 and blocks[0].attn is not None:
            bounds, start = blocks[0].attn._cut(level.ptr, level.voxels.shape[0], plan.is_padded)
        for i, block in enumerate(blocks):
            if attends and orders is not None:
                patches = Patches(bounds, orders[i % len(orders)], level.voxels, key_start=start)
            positions = survey.positions
            if plan.dice and self.jitter:
                begin = len(self.curves) + (first + i) * JITTER_DRAWS
                positions = self.jitter.apply(positions, plan.dice[s][begin : begin + JITTER_DRAWS])
            draws = plan.draws[s][:, first + i] if plan.draws[s].shape[1] else None
            feat, added = block(
                feat,
                conv_input,
                Setting(survey.kernel_map, patches, positions, draws, plan.is_padded),
            )
            conv_input = added if self.as_released else feat
        return feat
