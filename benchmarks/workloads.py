"""The benchmark's cases. Arguments are drawn on the device, as separate leaves."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torch_pointattn as pa
from benchmarks.geometry import stratified_edges

HEADS, CHANNELS, TABLE_ROWS = 3, 16, 64


@dataclass(frozen=True)
class Case:
    """An operator on a workload; ``arguments`` allocates only when it is called."""

    operator: str
    workload: str
    arguments: Callable[[], tuple[Any, ...]]
    second_derivative: bool = False

    @property
    def name(self) -> str:
        return f"{self.operator}, {self.workload}"


@functools.cache
def _room_graph(data: Path, device: str) -> tuple[Tensor, ...]:
    """Return room-1 as (ptr, row, col, rel)."""
    scan = np.load(data / "rooms.npz")
    xyz, clouds = torch.from_numpy(scan["xyz"]), pa.ptr_from_offset(torch.tensor(scan["offset"]))
    row, col, rel = stratified_edges(xyz, clouds, size=0.16, stride=8, step=0.01)
    print(f"room-1: {len(xyz):,} points, {len(row):,} edges")
    return tuple(part.to(device) for part in (pa.ptr_from_batch(row, len(xyz)), row, col, rel))


def _floats(device: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def _room_arguments(operator: str, data: Path, device: str) -> tuple[Any, ...]:
    ptr, row, col, rel = _room_graph(data, device)
    q, k = (_floats(device, len(ptr) - 1, HEADS, CHANNELS) for _ in range(2))
    tables = [_floats(device, TABLE_ROWS, HEADS, CHANNELS, 3) for _ in range(2)]
    weight = _floats(device, len(row), HEADS)
    return {
        "dot_prod_with_idx_v3": (q, ptr, 0, k, col, *tables, rel),
        "attention_step2_with_rel_pos_value_v2": (weight, k, ptr, 0, col, tables[0], rel),
        "attention_relation_step": (q, k, _floats(device, CHANNELS), row, col),
        "attention_fusion_step": (weight, k, row, col),
        "edge_softmax": (weight, ptr),
    }[operator]


def _index_mul_arguments(dtype: torch.dtype, device: str) -> tuple[Any, ...]:
    points, edges = 100_000, 2_000_000
    x, y = (_floats(device, rows, 64, dtype=dtype) for rows in (points, edges))
    return x, y, torch.randint(points, (edges,), device=device)


def _shared_mask(cells: int, device: str) -> Tensor:
    return torch.rand(cells, cells, device=device) < 0.25


def _grid_arguments(shape: tuple[int, ...], device: str) -> tuple[Any, ...]:
    batch, cells = 128, math.prod(shape)
    rel = [_floats(device, batch, cells, 2 * extent - 1) for extent in shape]
    return _floats(device, batch, cells, cells), *rel, *shape, *shape, _shared_mask(cells, device)


def _fuse_all_arguments(device: str) -> tuple[Any, ...]:
    batch, side, heads, channels = 128, 32, 8, 32
    q, k = (_floats(device, batch, side**2, channels) for _ in range(2))
    tables = [_floats(device, heads, 2 * side - 1, channels) for _ in range(2)]
    vectors = [_floats(device, heads, channels) for _ in range(3)]
    mask = _shared_mask(side**2, device).repeat(batch, 1, 1)  # the legacy call takes a full mask
    return q, k, *tables, *vectors, mask, side, side, side, side, heads


def cases(data: Path, device: str) -> Iterator[Case]:
    """Yield every case; those on room-1 read ``rooms.npz`` from the folder ``data``."""
    bind = functools.partial
    for operator in (
        "dot_prod_with_idx_v3",
        "attention_step2_with_rel_pos_value_v2",
        "attention_relation_step",
        "attention_fusion_step",
        "edge_softmax",
    ):
        yield Case(operator, "room-1", bind(_room_arguments, operator, data, device))
    for workload, dtype in (("float32", torch.float32), ("float16", torch.float16)):
        yield Case("index_mul_2d", workload, bind(_index_mul_arguments, dtype, device), True)
    yield Case("relative_positioning_2d", "grid-2d", bind(_grid_arguments, (32, 32), device))
    yield Case("relative_positioning_3d", "grid-3d", bind(_grid_arguments, (4, 16, 16), device))
    yield Case("fuse_all_2d", "grid-2d", bind(_fuse_all_arguments, device))
