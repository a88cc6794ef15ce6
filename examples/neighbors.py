"""The demo network's inputs, from a neighbour search on the map.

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


def _nearest(on_map: Tensor, among: Tensor, count: int) -> Tensor:
    """Return (N, count) of ``among``, whose farthest is repeated if there are too few."""
    index, _ = pa.knn(on_map[among], count, queries=on_map)
    return among[index[:, torch.arange(count).clamp(max=len(among) - 1)]]


def _lowest_per_cell(on_map: Tensor, z: Tensor, size: float) -> Tensor:
    upwards = z.argsort()
    cells = pa.voxel_windows(on_map[upwards], size, origin=0)
    return upwards[cells.order[cells.ptr[:-1]]]  # A cell's members keep their order.


def prepare(xyz: Tensor) -> tuple[Tensor, pa.Graph]:
    """Return features and a graph, made of heights and distances but no bearings."""
    on_map, z = xyz * xyz.new_tensor([1, 1, 0]), xyz[:, 2]
    groups = [_nearest(on_map, torch.arange(len(xyz), device=xyz.device), NEAREST)]
    groups += [_nearest(on_map, _lowest_per_cell(on_map, z, s), PER_CELL_SIZE) for s in CELLS]
    heights = [z[:, None] - z[group] for group in groups]
    summaries = [f(height, 1) for height in heights for f in (torch.amin, torch.mean, torch.amax)]

    col = torch.cat(groups, 1)
    height, distance = torch.cat(heights, 1), (on_map[:, None] - on_map[col]).norm(dim=2)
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
