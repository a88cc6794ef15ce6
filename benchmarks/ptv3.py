"""Point Transformer v3 at its ScanNet sizes, on batches whose sizes change at every step."""

import functools
import itertools
import time
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import torch_pointattn as pa
from benchmarks import measure
from benchmarks.measure import Call, Job, Row, Setup
from torch_pointattn.testing.scans import scan_voxels

CLASSES = 20
SHARES = (1.0, 0.85, 1.1, 0.95, 1.15, 0.9, 1.05)  # of a workload's size, in turn
WORKLOADS = {
    "rooms": ("rooms", 0.04, 1),
    "rooms three times": ("rooms", 0.04, 3),
    "street": ("street", 0.05, 1),
}


def _batches(workload: str, setup: Setup) -> list[tuple[Tensor, ...]]:
    """Each takes the scan's clouds in turn, and cuts the last off along x."""
    scan, edge, times = WORKLOADS[workload]
    voxels, ptr = scan_voxels(setup.data, scan, edge, setup.device)
    batches: list[tuple[Tensor, ...]] = []
    for share in SHARES:
        clouds, missing = [], round(share * times * len(voxels))
        for cloud in itertools.cycle(voxels.split(ptr.diff().tolist())):
            clouds.append(cloud[cloud[:, 0].argsort()[:missing].sort().values])
            if (missing := missing - len(clouds[-1])) == 0:
                break
        cells, ends = torch.cat(clouds), ptr.new_tensor([0, *map(len, clouds)]).cumsum(0)
        labels = torch.randint(CLASSES, (len(cells),), device=setup.device)
        batches.append(
            (torch.randn(len(cells), 6, device=setup.device), cells * edge, ends, cells, labels)
        )
    return batches


@functools.cache
def _model(device: str) -> torch.nn.Module:
    return pa.models.Segmentor(pa.models.PointTransformerV3(6), CLASSES).to(device)


def prepare(workload: str, way: str, trains: bool, setup: Setup) -> Call:
    """Return a call that takes the next batch. A GPU runs under bfloat16 autocast."""
    model: pa.models.Segmentor = _model(setup.device).train(trains)  # type: ignore[assignment]
    network = model if way == "eager" else pa.models.Replayed(model, compiled=way == "replayed")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches = itertools.cycle(_batches(workload, setup))

    @torch.set_grad_enabled(trains)
    def call() -> None:
        feat, xyz, ptr, voxels, labels = next(batches)
        with torch.autocast(setup.device, torch.bfloat16, setup.device == "cuda"):
            logits = network(feat, xyz, ptr, voxels=voxels)
        if trains:
            torch.nn.functional.cross_entropy(logits.float(), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

    return call


def _measure(workload: str, way: str, trains: bool, setup: Setup) -> Row:
    def take_all() -> None:
        for _ in SHARES:
            call()
        torch.cuda.synchronize()

    torch.cuda.empty_cache()
    call, start = prepare(workload, way, trains, setup), time.perf_counter()
    held = torch.cuda.memory_allocated() + trains * 8 * sum(
        x.numel() for x in _model(setup.device).parameters()
    )
    torch.cuda.reset_peak_memory_stats()
    take_all()
    build = time.perf_counter() - start
    mean = measure.wall_time(take_all) / len(SHARES)
    peak = (torch.cuda.max_memory_allocated() - held) / 1e6
    return {"Time, ms": mean, "Peak, MB": peak, "First steps, s": build}


def jobs(setup: Setup) -> Iterator[Job]:
    ways = ("eager", "replayed without compiling", "replayed")
    cases = [("rooms", way, trains) for trains in (True, False) for way in ways]
    for case in (*cases, *((workload, "replayed", True) for workload in [*WORKLOADS][1:])):
        name = f"{'Step' if case[2] else 'Inference'}, {case[0]}, {case[1]}"
        yield Job(name, partial(_measure, *case, setup), partial(prepare, *case, setup))
