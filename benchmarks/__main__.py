"""Time the operators beside their peers, after checking their results.

Without an option that names a part, every part runs. A cell reads forward / forward + backward, in
milliseconds. docs/benchmarks.md has the method.
"""

import argparse
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import (
    cliffs,
    conv,
    growth,
    measure,
    models,
    operators,
    overhead,
    patches,
    results,
    spatial,
    step,
    vector,
    windows,
)
from benchmarks.measure import Job, Setup
from benchmarks.spatial import SCANS
from torch_pointattn._torch_internals import forget_tuning

PARTS: dict[str, tuple[Callable[[Setup], Iterator[Job]], str]] = {
    "attention": (operators.attention_jobs, "attention over graphs"),
    "operators": (operators.other_jobs, "the operators on edges and images"),
    "pooling": (operators.pooling_jobs, "the operators between stages"),
    "windows": (windows.jobs, "attention in windows"),
    "patches": (patches.jobs, "plain attention over patches"),
    "cliffs": (cliffs.change_jobs, "attention beside its tuned shapes"),
    "sweep": (cliffs.sweep_jobs, "window attention over D, L, A and type"),
    "conv": (conv.jobs, "sparse convolution"),
    "vector": (vector.layer_jobs, "the layers of vector attention"),
    "search": (vector.search_jobs, "search in features, and radius graphs"),
    "adapters": (operators.adapter_jobs, "compat's adapters"),
    "geometry": (spatial.scan_jobs, "search, sampling and windows"),
    "scaling": (spatial.scaling_jobs, "those on large and odd clouds"),
    "growth": (growth.jobs, "the cases at ten times their size"),
    "overhead": (overhead.jobs, "tiny calls"),
    "step": (step.jobs, "StratifiedUNet"),
    "ptv3": (models.ptv3_jobs, "Point Transformer v3"),
    "models": (models.other_jobs, "the other whole models"),
}
COMPILING = ("conv", "attention", "operators", "pooling", "windows", "vector", "adapters")
FOR_GPUS = ("patches", "cliffs", "sweep", "growth", "ptv3", "models")
WITHOUT_SCANS = ("attention", "operators", "overhead")  # have cases that need none


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("names", nargs="*", help="run the cases whose names contain one of these")
    for part, (_, subject) in PARTS.items():
        parser.add_argument(
            f"--{part}", action="append_const", const=part, dest="parts", help=f"time {subject}"
        )
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("TORCH_POINTATTN_DATA", "data"),
        help="the folder with the scans (default: $TORCH_POINTATTN_DATA, or data)",
    )
    parser.add_argument("--threads", type=int, help="CPU threads (default: PyTorch's)")
    parser.add_argument("--no-peer", action="store_true", help="time our operators alone")
    parser.add_argument("--profile", action="store_true", help="list our kernels' times instead")
    parser.add_argument("--save", type=Path, help="put each finished part into this JSON file")
    options = parser.parse_args()
    if options.save and (options.names or options.no_peer or options.profile):
        parser.error("--save takes whole parts, so leave out names, --no-peer and --profile")
    return options


def _begin(setup: Setup) -> None:
    torch.manual_seed(0)
    if setup.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # CUDA graphs cannot capture the default one.


def _has_scans(setup: Setup) -> bool:
    return all((setup.data / f"{scan}.npz").exists() for scan in SCANS)


def _chosen(part: str, setup: Setup, names: list[str]) -> list[Job]:
    jobs = [job for job in PARTS[part][0](setup) if any(x in job.name for x in names or [""])]
    return jobs if _has_scans(setup) else [job for job in jobs if "room" not in job.name]


def _rehearse(setup: Setup, part: str, name: str) -> None:
    next(job for job in PARTS[part][0](setup) if job.name == name).measure()
    torch.cuda.empty_cache()


def _compile_peers(setup: Setup, parts: list[str], names: list[str]) -> None:
    """Fill the compilers' caches side by side. Inductor tunes its kernels again when alone."""
    tasks = [(part, job.name) for part in parts for job in _chosen(part, setup, names)]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    workers = min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // (8 << 30)) or 1
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _begin_rehearsal, (setup,)) as pool:
        for task in tasks:  # A case that fails here fails again when it is timed.
            pool.submit(_rehearse, setup._replace(checks=False), *task)


def _begin_rehearsal(setup: Setup) -> None:
    _begin(setup)
    torch.set_num_threads(2)
    forget_tuning()


def main() -> None:
    options = _parse_options()
    setup = Setup(options.data, options.device, not (options.no_peer or options.profile))
    parts = options.parts or [
        part for part in PARTS if part not in FOR_GPUS or setup.device == "cuda"
    ]
    if options.threads:
        torch.set_num_threads(options.threads)
    if not _has_scans(setup):
        parts = [part for part in parts if part in WITHOUT_SCANS]
        if options.save or not parts:
            raise SystemExit(f"rooms.npz and street.npz must be in {setup.data}; see --data")
        print(f"Skipping the cases on scans, which are not in {setup.data}; see --data")
    _begin(setup)
    machine = results.describe_machine(setup.device)
    print(", ".join(machine.values()))
    if setup.device == "cuda" and setup.with_peers:
        _compile_peers(setup, [part for part in COMPILING if part in parts], options.names)

    for part in parts:
        rows = {}
        for job in _chosen(part, setup, options.names):
            if not options.profile:
                rows[job.name] = job.measure()
                print(results.line(job.name, rows[job.name]), flush=True)
            elif job.longest_pass:
                measure.print_kernels(job.name, job.longest_pass(), setup.device)
        if options.save:
            results.save(options.save, setup.device, part, machine, rows)


if __name__ == "__main__":
    main()
