"""A small point transformer built on ``neighbor_attention``."""

import torch
from torch import Tensor, nn

import torch_pointattn as pa
from examples.neighbors import AXES, NUM_FEATURES, TABLE_ROWS

HEADS, CHANNELS = 2, 16
WIDTH = HEADS * CHANNELS


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.table_q = nn.Parameter(0.1 * torch.randn(AXES, TABLE_ROWS, HEADS, CHANNELS))
        self.table_v = nn.Parameter(0.1 * torch.randn(AXES, TABLE_ROWS, HEADS, CHANNELS))
        self.mix = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, graph: pa.Graph) -> Tensor:
        q, k, v = self.qkv(x).view(-1, 3, HEADS, CHANNELS).unbind(1)
        out = pa.neighbor_attention(q, k, v, graph, table_q=self.table_q, table_v=self.table_v)
        return x + self.mix(x + out.flatten(1))


class GroundNet(nn.Module):
    """Maps the result of ``neighbors.prepare`` to a logit per point, positive for ground."""

    def __init__(self, depth: int = 2) -> None:
        super().__init__()
        self.embed = nn.Linear(NUM_FEATURES, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1))

    def forward(self, features: Tensor, graph: pa.Graph) -> Tensor:
        x = self.embed(features)
        for block in self.blocks:
            x = block(x, graph)
        return self.head(x).squeeze(1)
