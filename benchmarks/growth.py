"""How time and memory grow when a workload is ten times as large."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import measure
from benchmarks.pooling import pooling_cases
from benchmarks.scans import load_scan
from benchmarks.spatial import SCANS, scan_calls
from benchmarks.windows import OURS, workloads
from benchmarks.workloads import cases
from torch_pointattn._compare import find_operator

FACTOR = 10


def _repeat_scans(data: Path, folder: Path) -> None:
    for name in SCANS:
        xyz, ptr = load_scan(data, name)
        offset = ptr.diff().repeat(FACTOR).cumsum(0)
        np.savez(folder / f"{name}.npz", xyz=xyz.repeat(FACTOR, 1).numpy(), offset=offset.numpy())


def _calls(data: Path, device: str, grow: int) -> Iterator[tuple[str, Callable[[], measure.Call]]]:
    """Yield each name with what prepares its longest pass."""

    def prepare(function: Any, arguments: Callable[[], Sequence[Any]]) -> measure.Call:
        return measure.passes(function, arguments())[-1]

    def prepare_geometry(name: str) -> measure.Call:
        return scan_calls(*load_scan(data, "rooms", device))[name]

    for case in (*cases(data, device, grow), *pooling_cases(data, device)):
        if not case.spread and "dense peer" not in case.workload:
            name = f"`{case.operator}`, {case.workload}"
            yield name, partial(prepare, find_operator(case.operator), case.arguments)
    for workload in workloads(data, device, grow):
        yield f"`window_attention`, {workload.name}", partial(prepare, OURS, workload.arguments)
    for name in scan_calls(torch.zeros(0, 3), torch.zeros(1, dtype=torch.int64)):
        yield f"{name}, rooms", partial(prepare_geometry, name)


def report_growth(data: Path, device: str, names: Sequence[str]) -> None:
    """Print the time and peak of the large size, and their ratios to those of the usual one."""

    def cost(name: str, call: measure.Call) -> tuple[float, float]:
        on_gpu = measure.eager_time if name.endswith("rooms") else measure.replay_time
        timer = on_gpu if device == "cuda" else measure.wall_time
        return timer(call), measure.peak_megabytes(call, device)

    print("| Ten times | ms | Ratio | Peak MB | Ratio |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        _repeat_scans(data, Path(folder))
        pairs = zip(_calls(data, device, 1), _calls(Path(folder), device, FACTOR), strict=True)
        for (name, small), (_, large) in pairs:
            if any(part in name for part in names):
                before, (time, peak) = cost(name, small()), cost(name, large())
                cells = measure.format_time(time), f"{time / before[0]:.1f}", f"{peak:.0f}"
                print(f"| {name} | {' | '.join(cells)} | {peak / before[1]:.1f} |", flush=True)
