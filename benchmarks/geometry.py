"""Sampling and graphs in stock PyTorch, for the workloads."""

import torch
from torch import Tensor

import torch_pointattn as pa


def _farthest_points(xyz: Tensor, count: int) -> Tensor:
    columns = xyz.T.contiguous()
    distance = torch.full((len(xyz),), torch.inf)
    picks = [0]
    while len(picks) < count:
        to_last = (columns - columns[:, picks[-1], None]).square_().sum(0)
        picks.append(int(torch.minimum(distance, to_last, out=distance).argmax()))
    return torch.tensor(picks)


def _bounds(ptr: Tensor) -> list[tuple[int, int]]:
    return list(zip(ptr[:-1].tolist(), ptr[1:].tolist(), strict=True))


def farthest_samples(xyz: Tensor, ptr: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return one point in ``stride`` of each cloud, and the boundaries of those."""
    picks = [a + _farthest_points(xyz[a:b], (b - a) // stride + 1) for a, b in _bounds(ptr)]
    return torch.cat(picks), torch.tensor([0, *map(len, picks)]).cumsum(0)


def nearest_neighbors(xyz: Tensor, ptr: Tensor, count: int) -> Tensor:
    """Return int32 (N, count): the nearest points in each point's cloud, itself included."""
    ranks = [
        a + torch.cdist(chunk, xyz[a:b]).topk(count, largest=False).indices
        for a, b in _bounds(ptr)
        for chunk in xyz[a:b].split(512)
    ]
    return torch.cat(ranks).int()


def _windows(xyz: Tensor, cloud: Tensor, size: float) -> Tensor:
    cell = ((xyz - xyz.amin(0)) // size).long()
    base = int(cell.max()) + 1
    return ((cloud * base + cell[:, 2]) * base + cell[:, 1]) * base + cell[:, 0]


def _pairs(window: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Join every point to those of ``keys`` that share its window."""
    ordered, order = window[keys].sort(stable=True)
    first = torch.searchsorted(ordered, window)
    counts = torch.searchsorted(ordered, window, right=True) - first
    row = torch.repeat_interleave(counts)
    rank = torch.arange(len(row)) - (counts.cumsum(0) - counts)[row]
    return row, keys[order[first[row] + rank]]


def stratified_edges(
    xyz: Tensor, ptr: Tensor, size: float, stride: int, step: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return int32 ``(row, col, rel)``, sorted by row and then by col.

    A point attends to its window of edge ``size``, and to the farthest samples, one in ``stride``,
    elsewhere in its window of twice that edge.
    """
    samples, _ = farthest_samples(xyz, ptr, stride)
    cloud = pa.batch_from_ptr(ptr, len(xyz)).long()
    small, large = _windows(xyz, cloud, size), _windows(xyz, cloud, 2 * size)
    near, far = _pairs(small, torch.arange(len(xyz))), _pairs(large, samples)
    elsewhere = small[far[0]] != small[far[1]]
    pairs = torch.cat([near[0] * len(xyz) + near[1], (far[0] * len(xyz) + far[1])[elsewhere]])
    pairs = pairs.sort().values
    row, col = pairs // len(xyz), pairs % len(xyz)
    delta = ((xyz[row] - xyz[col]) * 1e5).round() / 1e5
    rel = ((delta + 2 * size - 1e-4) // step).clamp(0, 2 * int((2 * size + 1e-4) // step) - 1)
    return row.int(), col.int(), rel.int()
