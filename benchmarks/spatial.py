"""The operators on coordinates: on the scans beside their peers, and as the clouds grow."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import torch_pointattn as pa
from benchmarks import measure
from benchmarks.measure import Call
from benchmarks.scans import load_scan, one_in
from benchmarks.shapes import SHAPES, draw_shape

SCANS = ("rooms", "street")
SHAPE_SIZE = 180_000

OPERATIONS: dict[str, Callable[[Tensor, Tensor], object]] = {
    "`knn`, k = 16": lambda xyz, ptr: pa.knn(xyz, 16, ptr),
    "`knn`, 32 within 0.1": lambda xyz, ptr: pa.knn(xyz, 32, ptr, radius=0.1),
    "`farthest_point_sample`, 1 in 4": lambda xyz, ptr: pa.farthest_point_sample(
        xyz, ptr, ratio=0.25
    ),
    "`voxel_windows`, 0.3 with bins": lambda xyz, ptr: pa.voxel_windows(xyz, 0.3, ptr, bins=24),
}


def _time(call: Call, device: str) -> float:
    """On a GPU, Python's time and the waits for sizes count too."""
    return measure.eager_time(call) if device == "cuda" else measure.wall_time(call, seconds=1)


def _peers(xyz: Tensor, ptr: Tensor) -> dict[str, list[Call]]:
    """Return each operation's peer, in several settings of which the fastest counts."""
    try:
        spatial, fpsample = map(importlib.import_module, ("scipy.spatial", "fpsample"))
    except ImportError as error:
        raise SystemExit(f"{error}: install the extra [bench], or pass --no-peer") from None
    clouds = [cloud.numpy() for cloud in xyz.split(ptr.diff().tolist())]

    def query(k: int, radius: float, balanced: bool) -> object:
        options = dict(distance_upper_bound=radius, workers=torch.get_num_threads())
        return [spatial.cKDTree(c, balanced_tree=balanced).query(c, k, **options) for c in clouds]

    def sample(height: int) -> object:
        return [fpsample.bucket_fps_kdline_sampling(c, len(c) // 4, height, 0) for c in clouds]

    settings: list[list[Call]] = [
        [partial(query, 16, torch.inf, balanced) for balanced in (True, False)],
        [partial(query, 32, 0.1, balanced) for balanced in (True, False)],
        [partial(sample, height) for height in (5, 6, 7, 8)],
    ]
    return dict(zip(OPERATIONS, settings, strict=False))


def scan_calls(xyz: Tensor, ptr: Tensor) -> dict[str, Call]:
    """Return a call of each operation on these clouds."""
    samples, _ = one_in(8, xyz, ptr)
    return {name: partial(call, xyz, ptr) for name, call in OPERATIONS.items()} | {
        "`curve_windows`, 0.04": partial(pa.curve_windows, xyz, 0.04, 128, ptr),
        "`stratified_graph`, 0.16 with `rel`": partial(
            pa.stratified_graph, xyz, 0.16, samples, ptr, step=0.01
        ),
    }


def report_scans(data: Path, device: str, with_peer: bool, profile: bool) -> None:
    """Print the time of each operation on each scan, or with ``profile`` that of its kernels."""
    if not profile:
        print("| Operator | Scan | Ours | Peer | Ratio |\n" + "|---" * 5 + "|")
    for scan in SCANS:
        xyz, ptr = load_scan(data, scan, device)
        peers = _peers(xyz, ptr) if with_peer and device == "cpu" and not profile else {}
        for name, call in scan_calls(xyz, ptr).items():
            if profile:
                measure.print_kernels(f"{name}, {scan}", call, device)
                continue
            ours, theirs = _time(call, device), " | "
            if name in peers:
                best = min(_time(peer, device) for peer in peers[name])
                theirs = f"{best:.3g} | {best / ours:.1f}"
            replays = device == "cuda" and "knn" in name  # The others wait for a size.
            replayed = f" ({measure.replay_time(call):.3g} replayed)" if replays else ""
            print(f"| {name} | {scan} | {ours:.3g}{replayed} | {theirs} |", flush=True)


def _small_and_large(data: Path) -> Iterator[tuple[str, Tensor, Tensor]]:
    for scan in SCANS:
        xyz, ptr = load_scan(data, scan)
        step = (xyz.amax(0) - xyz.amin(0)) * torch.tensor([1, 0, 0])
        xyz = xyz + pa.batch_from_ptr(ptr, len(xyz))[:, None] * step  # The clouds go side by side.
        yield scan, xyz, torch.cat([xyz + copy * (len(ptr) - 1) * step for copy in range(10)])
    for shape in SHAPES:
        yield shape, draw_shape(shape, SHAPE_SIZE), draw_shape(shape, 10 * SHAPE_SIZE)


def report_scaling(data: Path, device: str) -> None:
    """Print the times for one cloud / ten times its points / those as 1,000 clouds."""
    print("| Points | " + " | ".join(OPERATIONS) + " |\n" + "|---" * (1 + len(OPERATIONS)) + "|")
    for name, small, large in _small_and_large(data):
        batches = [
            (xyz.to(device), torch.arange(clouds + 1, device=device) * len(xyz) // clouds)
            for xyz, clouds in ((small, 1), (large, 1), (large, 1000))
        ]
        times = (
            [_time(partial(f, *batch), device) for batch in batches] for f in OPERATIONS.values()
        )
        cells = (" / ".join(map(measure.format_time, cell)) for cell in times)
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)
