"""Point Transformer v2 for segmentation. Its parts have the names of Pointcept's state dicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_pointattn.models._neighbors import Call, Level, NeighborNetwork, call_part
from torch_pointattn.nn._edge_norm import Neighborhood
from torch_pointattn.nn._norm import Layers, PointNorm
from torch_pointattn.nn._planned import kept_rows
from torch_pointattn.nn._vector import GroupedVectorAttention
from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._partition import voxel_windows
from torch_pointattn.ops._pool import pool
from torch_pointattn.ops._search import knn


@dataclass(frozen=True)
class VectorStage:
    """The blocks of Point Transformer v2's encoder or decoder at one level.

    Attributes:
        channels: of its features.
        depth: the number of blocks.
        groups: the attention weights of an edge.
        neighbors: how many nearest points a point attends to.
    """

    channels: int
    depth: int
    groups: int
    neighbors: int = 16


_ENCODER = (
    VectorStage(48, 1, 6, 8),
    *map(VectorStage, (96, 192, 384, 512), (2, 2, 6, 2), (12, 24, 48, 64)),
)
_DECODER = tuple(VectorStage(channels, 1, channels // 8) for channels in (48, 96, 192, 384))


def _dense(inputs: int, outputs: int, bias: bool = True) -> Layers:
    return Layers(nn.Linear(inputs, outputs, bias), PointNorm(outputs), nn.ReLU())


class _Block(nn.Module):
    def __init__(self, stage: VectorStage, attention: dict[str, bool]) -> None:
        super().__init__()
        self.attn = GroupedVectorAttention(stage.channels, stage.groups, **attention)
        self.fc1, self.fc3 = (nn.Linear(stage.channels, stage.channels, False) for _ in range(2))
        self.norm1, self.norm2, self.norm3 = (PointNorm(stage.channels) for _ in range(3))

    def forward(self, feat: Tensor, xyz: Tensor, near: Neighborhood, kept: Tensor | None) -> Tensor:
        x = self.norm1(self.fc1(feat), near.valid).relu()
        x = self.norm2(self.attn(x, xyz, near), near.valid).relu()
        x = self.norm3(self.fc3(x), near.valid)
        return (feat + (x if kept is None else x * kept.to(x.dtype))).relu()


class _Blocks(nn.Module):
    def __init__(
        self, stage: VectorStage, rates: Sequence[float], attention: dict[str, bool]
    ) -> None:
        super().__init__()
        self.blocks, self.rates = nn.ModuleList(_Block(stage, attention) for _ in rates), (*rates,)

    def forward(
        self, feat: Tensor, level: Level, near: Neighborhood, first: int, call: Call
    ) -> Tensor:
        """The level has had ``first`` blocks before these."""
        for i, block in enumerate(self.blocks):
            kept = (
                None if level.draws is None else kept_rows(self.rates[i], level.draws[:, first + i])
            )
            feat = call(block, feat, level.xyz, near, kept)
        return feat


class _Down(nn.Module):
    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        self.fc, self.norm = nn.Linear(inputs, channels, False), PointNorm(channels)

    def forward(self, feat: Tensor, before: Level, level: Level) -> Tensor:
        assert level.finer is not None
        return pool(self.norm(self.fc(feat), before.valid).relu(), level.finer, "max")


class _Up(nn.Module):
    def __init__(self, inputs: int, skip_channels: int, channels: int) -> None:
        super().__init__()
        self.proj, self.proj_skip = _dense(inputs, channels), _dense(skip_channels, channels)

    def forward(self, feat: Tensor, skip: Tensor, coarse: Level, level: Level) -> Tensor:
        return level.refine(self.proj(feat, coarse.valid)) + self.proj_skip(skip, level.valid)


def _rising(stages: Sequence[VectorStage], last: float) -> list[list[float]]:
    """Return each stage's part of the rates that rise evenly from 0 over all their blocks."""
    depths = [stage.depth for stage in stages]
    step = last / max(sum(depths) - 1, 1)
    return [[step * (sum(depths[:s]) + i) for i in range(depth)] for s, depth in enumerate(depths)]


class PointTransformerV2(NeighborNetwork):
    """Maps points to logits by grouped vector attention. The defaults are those of PT-v2m2.

    Args:
        in_channels: of the features.
        num_classes: the logits of a point. With 0 the result is the decoder's features.
        encoder: its stages. The first works on the points themselves.
        decoder: one stage fewer, the finest first.
        grid_sizes: each further level has a point for each occupied cell of this edge.
        interpolates: whether the decoder takes features from the 3 nearest coarse points, or else
            from a point's own cell.
        drop_path: how often the deepest block is skipped for a point in training.
        attention: further arguments of ``GroupedVectorAttention``.

    Examples:
        >>> encoder, decoder = [VectorStage(8, 1, 2), VectorStage(16, 1, 4)], [VectorStage(8, 1, 2)]
        >>> model = PointTransformerV2(6, 20, encoder, decoder, grid_sizes=[0.3])
        >>> model(torch.randn(100, 6), torch.rand(100, 3)).shape
        torch.Size([100, 20])
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        encoder: Sequence[VectorStage] = _ENCODER,
        decoder: Sequence[VectorStage] = _DECODER,
        *,
        grid_sizes: Sequence[float] = (0.06, 0.12, 0.24, 0.48),
        interpolates: bool = False,
        drop_path: float = 0.0,
        **attention: bool,
    ) -> None:
        super().__init__()
        self.encoder, self.decoder, self.grid_sizes = (*encoder,), (*decoder,), (*grid_sizes,)
        self.in_channels, self.interpolates, self.drop_path = in_channels, interpolates, drop_path
        self._check_settings(num_classes)
        stem = encoder[0]
        self.patch_embed = nn.ModuleDict(
            dict(
                proj=_dense(in_channels, stem.channels, False),
                blocks=_Blocks(stem, [0] * stem.depth, attention),
            )
        )
        self.enc_stages, self.dec_stages = nn.ModuleList(), nn.ModuleList()
        for s, rates in enumerate(_rising(encoder[1:], drop_path)):
            down = _Down(encoder[s].channels, encoder[s + 1].channels)
            self.enc_stages.append(
                nn.ModuleDict(dict(down=down, blocks=_Blocks(encoder[s + 1], rates, attention)))
            )
        for s, rates in enumerate(_rising(decoder, drop_path)):
            up = _Up(
                (*decoder, encoder[-1])[s + 1].channels, encoder[s].channels, decoder[s].channels
            )
            self.dec_stages.append(
                nn.ModuleDict(dict(up=up, blocks=_Blocks(decoder[s], rates, attention)))
            )
        width = (*decoder, stem)[0].channels
        head = (*_dense(width, width), nn.Linear(width, num_classes)) if num_classes else ()
        self.seg_head, self.out_channels = Layers(*head), num_classes or width

    def _check_settings(self, num_classes: int) -> None:
        counts = len(self.encoder), len(self.decoder), len(self.grid_sizes)
        fits = counts[0] - 1 == counts[1] == counts[2]
        self._require(
            fits, f"decoder and grid_sizes must be one shorter than encoder, got {counts}"
        )
        self._require(0 <= self.drop_path < 1, f"drop_path must be in [0, 1), got {self.drop_path}")
        self._require(num_classes >= 0, f"num_classes must not be negative, got {num_classes}")
        self._require_positive(
            in_channels=self.in_channels, grid_sizes=min(self.grid_sizes, default=1)
        )
        for stage in self.encoder + self.decoder:
            fits = min(stage.channels, stage.neighbors) > 0 and stage.depth >= 0
            self._require(
                fits, f"a stage must have channels, neighbors and no negative depth, got {stage}"
            )

    def _stages_of(self, s: int) -> tuple[VectorStage, ...]:
        return self.encoder[s], *self.decoder[s : s + 1]

    def _levels(self, xyz: Tensor, ptr: Tensor) -> list[Level]:
        levels, finer = [], None
        for s in range(len(self.encoder)):
            near, draws = knn(xyz, max([x.neighbors for x in self._stages_of(s)]), ptr)[0], None
            if self.training and self.drop_path > 0:
                draws = torch.rand(
                    xyz.shape[0], sum([x.depth for x in self._stages_of(s)]), device=xyz.device
                )
            if s == len(self.grid_sizes):
                break
            cells = voxel_windows(xyz, self.grid_sizes[s], ptr)
            members = Graph(cells.ptr, cells.order)
            new_xyz, new_ptr = pool(xyz, members, "mean"), torch.searchsorted(cells.ptr, ptr.long())
            if self.interpolates:
                coarser, distance = knn(new_xyz, 3, new_ptr, queries=xyz, query_ptr=ptr)
                levels.append(Level(xyz, ptr, near, finer, coarser, distance, draws))
            else:
                levels.append(Level(xyz, ptr, near, finer, cells.cluster(), None, draws))
            xyz, ptr, finer = new_xyz, new_ptr, members
        return [*levels, Level(xyz, ptr, near, finer, None, None, draws)]

    def _run(self, feat: Tensor, plan: list[Level], call: Call = call_part) -> Tensor:
        nears: list[dict[int, Neighborhood]] = [{} for _ in plan]
        for s, level in enumerate(plan):
            for stage in self._stages_of(s):
                if stage.neighbors not in nears[s]:
                    nears[s][stage.neighbors] = level.neighborhood(stage.neighbors)
        skips = []
        for s, level in enumerate(plan):
            parts: Any = self.enc_stages[s - 1] if s else self.patch_embed
            feat = (
                call(parts["down"], feat, plan[s - 1], level)
                if s
                else call(parts["proj"], feat, level.valid)
            )
            feat = parts["blocks"](feat, level, nears[s][self.encoder[s].neighbors], 0, call)
            skips.append(feat)
        for s in reversed(range(len(self.decoder))):
            parts = self.dec_stages[s]
            feat = call(parts["up"], feat, skips[s], plan[s + 1], plan[s])
            feat = parts["blocks"](
                feat, plan[s], nears[s][self.decoder[s].neighbors], self.encoder[s].depth, call
            )
        return call(self.seg_head, feat, plan[0].valid)
