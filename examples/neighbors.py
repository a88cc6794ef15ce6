"""The demo network's inputs, from a brute-force neighbour search in stock PyTorch.

A point attends to its nearest points on the map, and to the lowest points of nearby cells of three
sizes. Those are mostly ground, so even the middle of a large roof sees how high it is.
"""

import torch
from torch import Tensor

import torch_pointattn as pa

NEAREST = 10
CELLS = (4.0, 12.0, 36.0)  # metres
PER_CELL_SIZE = 6

NUM_FEATURES = 3 * (1 + len(CELLS))
AXES, TABLE_ROWS = 4, 32


def _nearest(xy: Tensor, among: Tensor, count: int) -> Tensor:
    """Return (N, count) of ``among``, whose farthest is repeated if there are too few."""
    found = min(count, len(among))
    chunks = xy.split(max(1, 2**24 // len(among)))
    candidates = xy[among]
    ranks = [torch.cdist(chunk, candidates).topk(found, largest=False).indices for chunk in chunks]
    return among[torch.cat(ranks)][:, torch.arange(count).clamp(max=found - 1)]


def _lowest_per_cell(xyz: Tensor, size: float) -> Tensor:
    cells, cell = (xyz[:, :2] // size).unique(dim=0, return_inverse=True)
    upwards = xyz[:, 2].argsort()
    rank = torch.arange(len(xyz), device=xyz.device)
    first = rank.new_zeros(len(cells)).scatter_reduce(
        0, cell[upwards], rank, "amin", include_self=False
    )
    return upwards[first]


def prepare(xyz: Tensor) -> tuple[Tensor, pa.Graph]:
    """Return features and a graph, made of heights and distances but no bearings."""
    xy, z = xyz[:, :2], xyz[:, 2]
    groups = [_nearest(xy, torch.arange(len(xyz), device=xyz.device), NEAREST)]
    groups += [_nearest(xy, _lowest_per_cell(xyz, size), PER_CELL_SIZE) for size in CELLS]
    heights = [z[:, None] - z[group] for group in groups]
    summaries = [f(height, 1) for height in heights for f in (torch.amin, torch.mean, torch.amax)]

    col = torch.cat(groups, 1)
    height, distance = torch.cat(heights, 1), (xy[:, None] - xy[col]).norm(dim=2)
    middle = TABLE_ROWS / 2
    axes = [
        middle + 3 * (4 * height).asinh(),
        6 * distance.log1p(),
        middle + 5 * (5 * height / (distance + 0.5)).asinh(),
        torch.arange(col.shape[1], device=xyz.device).expand(col.shape),
    ]
    rel = torch.stack(axes, 2).clamp(0, TABLE_ROWS - 1).to(torch.uint8)
    graph = pa.Graph.from_neighbors(col.int(), rel=rel)
    return (2 * torch.stack(summaries, 1)).asinh() / 2, graph
