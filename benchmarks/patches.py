"""Plain attention over equal patches, as Point Transformer v3 runs it, beside SDPA's back ends."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import torch_pointattn as pa
from benchmarks import windows
from benchmarks.measure import Job, Row, Setup, checked_error, passes, wall_time
from benchmarks.window_workloads import PATCH_POINTS, Workload, room_patches

CPU_POINTS = 16_384
HEADS = 4


def _shuffled(patches: pa.Windows) -> pa.Windows:
    return replace(patches, order=patches.order[torch.randperm(len(patches.order))])


def _batched(x: Tensor, ptr: Tensor, order: Tensor) -> Tensor:
    return x[order].unflatten(0, (len(ptr) - 1, -1)).transpose(1, 2).contiguous()


def _formula(q: Tensor, k: Tensor, v: Tensor, ptr: Tensor, order: Tensor, *_: object) -> Tensor:
    """The reference would take tens of gigabytes for the pairs of one patch of wide heads."""
    q, k, v = (_batched(x, ptr, order) for x in (q, k, v))
    out = scaled_dot_product_attention(q, k, v)
    return out.transpose(1, 2).flatten(0, 1)[order.argsort()]


def _measure_on_cpu(workload: Workload, setup: Setup) -> Row:
    args = workload.arguments()
    error = checked_error(setup, windows.OURS, _formula, args)
    row: Row = {"Ours": [*map(wall_time, passes(windows.OURS, args))], "Error": error}
    if setup.with_peers:
        qkv = [_batched(x.detach(), *args[3:5]).requires_grad_() for x in args[:3]]
        row["SDPA"] = [*map(wall_time, passes(scaled_dot_product_attention, qkv))]
    return row


def _cpu_job(size: int, channels: int, setup: Setup) -> Job:
    def patches() -> pa.Windows:
        return _shuffled(room_patches(setup.data, "cpu", size, CPU_POINTS))

    workload = Workload(
        f"{size}, D = {channels}", patches, HEADS, (), 0, [], torch.float32, channels
    )
    return windows.job(workload, setup)._replace(measure=partial(_measure_on_cpu, workload, setup))


def _cpu_jobs(setup: Setup) -> Iterator[Job]:
    yield from (_cpu_job(1024, channels, setup) for channels in (16, 18, 32, 64, 128))
    yield _cpu_job(48, 16, setup)


def _cuda_jobs(setup: Setup) -> Iterator[Job]:
    def job(size: int, channels: int, note: str = "") -> Job:
        def patches() -> pa.Windows:
            points = size if note == ", one window" else PATCH_POINTS
            in_order = room_patches(setup.data, setup.device, size, points)
            return _shuffled(in_order) if note == ", shuffled" else in_order

        peers = ["SDPA, flash", "SDPA, cuDNN"][: 2 - bool(channels % 8)]
        plain = partial(
            Workload, f"{size}, D = {channels}{note}", patches, HEADS, (), 0, channels=channels
        )
        if note == ", float32":
            return windows.job(plain(["SDPA"], torch.float32), setup)
        return windows.job(plain(peers), setup)

    yield from (job(1024, channels) for channels in (16, 18, 32, 64, 128, 256))
    yield from (job(1024, channels, ", shuffled") for channels in (16, 18, 32))
    yield job(1024, 32, ", float32")
    yield job(48, 16)
    yield job(50_000, 64, ", one window")


def jobs(setup: Setup) -> Iterator[Job]:
    return _cpu_jobs(setup) if setup.device == "cpu" else _cuda_jobs(setup)
