"""Pointcept's own trainer with our plug-in, and without it on the real spconv."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.measure import Job, Row, Setup
from benchmarks.pointcept_scenes import write_rooms, write_sweeps


def _measure(config: str, way: str, scenes: str, options: Sequence[str], setup: Setup) -> Row:
    """Each way has a process of its own, since the aliases last."""
    if way == "spconv" and find_spec("spconv") is None:
        raise SystemExit("the peer needs spconv for CUDA: install it, or pass --no-peer")
    arguments = "benchmarks.pointcept_run", str(setup.pointcept), way, config, scenes, *options
    output = subprocess.check_output([sys.executable, "-m", *arguments], text=True)
    return json.loads(output.splitlines()[-1])


def _both_ways(
    name: str, config: str, write: Callable[[Path, Path], None], setup: Setup, *options: str
) -> Iterator[Job]:
    """The plug-in is quick enough to train from a second seed, which shows the noise in mIoU."""
    scenes = tempfile.TemporaryDirectory()  # The jobs keep it alive.
    write_once = cache(partial(write, setup.data, Path(scenes.name)))

    def measure(way: str) -> Row:
        write_once()
        seeds = f"--seeds={2 if way == 'plug-in' else 1}"
        return _measure(config, way, scenes.name, [*options, seeds], setup)

    for way in ("plug-in", "spconv") if setup.with_peers else ("plug-in",):
        yield Job(f"{name}, {way}", partial(measure, way))


def scannet_jobs(setup: Setup) -> Iterator[Job]:
    return _both_ways("PT-v3m1 on ScanNet", "scannet/semseg-pt-v3m1-0-base", write_rooms, setup)


def other_jobs(setup: Setup) -> Iterator[Job]:
    for case in (
        ("PT-v3m1 on nuScenes", "nuscenes/semseg-pt-v3m1-0-base", write_sweeps),
        ("Sonata on ScanNet", "sonata/semseg-sonata-v1m1-0c-scannet-ft", write_rooms),
    ):
        yield from _both_ways(*case, setup, "--steps=60", "--only-train")
