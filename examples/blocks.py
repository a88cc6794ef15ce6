"""Classify a scan of any size, in overlapping squares whose number of points is bounded."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from tqdm import tqdm

import torch_pointattn as pa
from examples.network import FLATTEN, WINDOW

SIDE, MARGIN = 160.0, 32.0  # metres; a square's logits are kept inside its margin
CROWD = 64  # the mean number of points in a point's window, at most

Network = Callable[[Tensor, Tensor], Tensor]


def thin(xyz: Tensor) -> tuple[Tensor, pa.Windows]:
    """Return the first point of each voxel, and the voxels.

    They grow until the network's windows are no longer crowded, which bounds its memory.
    """
    width, height = 0.5, 0.25
    while True:
        voxels = pa.voxel_windows(xyz, (width, width, height), origin=0)
        kept = voxels.order[voxels.ptr[:-1]]
        counts = pa.voxel_windows(xyz[kept], (WINDOW, WINDOW, WINDOW / FLATTEN)).ptr.diff()
        if counts.square().sum() <= CROWD * len(kept):
            return kept, voxels
        width, height = 1.25 * width, 1.1 * height


def _strips(along: Tensor, is_own: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the positions in each strip and its margins, and which of them the strip owns."""
    strip = (along / SIDE).floor_()
    for number in strip[is_own].unique_consecutive().unique():
        low = number * SIDE - MARGIN
        (inside,) = torch.where((along >= low) & (along <= low + SIDE + 2 * MARGIN))
        yield inside, is_own[inside] & (strip[inside] == number)


def blocks(xyz: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each square's points with its margin, and which it owns. Each point has one owner."""
    for column, in_column in _strips(xyz[:, 0], torch.ones(len(xyz), dtype=torch.bool)):
        for inside, is_own in _strips(xyz[column, 1], in_column):
            yield column[inside], is_own


@torch.no_grad()
def predict(network: Network, xyz: Tensor, device: str, title: str) -> Tensor:
    """Return a logit for each of the points, which stay on the CPU."""
    logits = torch.empty(len(xyz))
    with tqdm(desc=title, total=len(xyz), unit=" points", unit_scale=True) as progress:
        for points, is_own in blocks(xyz):
            block = xyz[points].to(device)
            kept, voxels = thin(block)
            found = network(block[kept], torch.tensor([0, len(kept)], device=device))
            logits[points[is_own]] = pa.unpool(found, voxels).cpu()[is_own]
            progress.update(int(is_own.sum()))
    return logits
