"""window_attention on its workloads, beside the compiled formula, SDPA and FlexAttention."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import torch_pointattn as pa
from benchmarks import measure
from benchmarks.measure import passes
from benchmarks.scans import load_scan
from torch_pointattn._compare import find_operator, find_reference
from torch_pointattn._inputs import TERMS
from torch_pointattn.reference._attention import window_pairs

OURS = find_operator("window_attention")
PATCH_POINTS = 131_072
CHECKED_PAIRS = 1_000_000


@dataclass(frozen=True)
class Workload:
    """``peers`` name entries of ``PEERS``; each runs on the devices that it suits."""

    name: str
    windows: Callable[[], pa.Windows]
    heads: int
    terms: Sequence[str]
    rows: int
    peers: Sequence[str]
    dtype: torch.dtype = torch.bfloat16
    channels: int = 16

    def arguments(self) -> tuple[Any, ...]:
        """Return the registered operator's arguments, with separate leaves."""
        windows = self.windows()
        assert windows.coords is not None
        (points, axes), row = windows.coords.shape, (self.heads, self.channels)
        floats = partial(torch.randn, device=windows.ptr.device, dtype=self.dtype)
        shapes = [(axes, self.rows, *row)] * 3 + [(axes, self.rows, self.heads)]
        tables = (
            (floats(shape) / 4).requires_grad_() if term in self.terms else None
            for term, shape in zip(TERMS, shapes, strict=False)
        )
        features = (floats(points, *row).requires_grad_() for _ in range(3))
        return *features, windows.ptr, windows.order, windows.coords, *tables


def _street(data: Path, device: str, size: float) -> pa.Windows:
    xyz, ptr = load_scan(data, "street", device)
    return pa.voxel_windows(xyz, size, ptr, bins=24)


def _patches(data: Path, device: str, size: int, points: int) -> pa.Windows:
    xyz, ptr = load_scan(data, "rooms", device)
    curve = pa.curve_windows(xyz, 0.04, size, ptr)
    assert curve.coords is not None
    order = torch.arange(points + 1, device=device)
    return pa.Windows(order[::size].clone(), order[:-1], curve.coords[curve.order[:points]])


def workloads(data: Path, device: str, grow: int = 1) -> Iterator[Workload]:
    """Yield every workload. The street is read from ``data``, and ``grow`` scales the others."""
    for name, size, heads, peers in (("small", 0.3, 2, ["compiled"]), ("large", 1.2, 4, [])):
        street = partial(
            Workload, windows=partial(_street, data, device, size), heads=heads, rows=47
        )
        yield street(f"street-{name}", terms=TERMS[:3], peers=peers)
        yield street(f"street-{name}, float32", terms=TERMS[:3], peers=peers, dtype=torch.float32)
        yield street(f"street-{name}, no tables", terms=(), peers=["FlashAttention"])
    for size, rows, peers in ((128, 33, ["compiled dense"]), (1024, 65, [])):
        windows = partial(_patches, data, device, size, PATCH_POINTS * grow)
        yield Workload(f"patch-{size}", windows, 4, ["table_bias"], rows, [*peers, "SDPA", "Flex"])
    grid = partial(pa.Windows.grid, 16 * grow, (32, 32), device=device)
    yield Workload("image", grid, 8, ["table_q"], 63, ["SDPA"], channels=32)


_Peer = tuple[Callable[..., Any], Sequence[Any]]


def _compiled(args: Sequence[Any]) -> _Peer:
    """The pairs are listed beforehand, and not timed."""
    graph = window_pairs(pa.Windows(*args[3:6]), args[6].shape[1])
    formula = torch.compile(find_reference("neighbor_attention"), fullgraph=True)
    return formula, (*args[:3], graph.ptr, graph.index, graph.rel, *args[6:])


def _batched(args: Sequence[Any]) -> list[Tensor]:
    """Return q, k and v of equal windows as (W, H, size, D)."""
    split = (x.detach().unflatten(0, (len(args[3]) - 1, -1)) for x in args[:3])
    return [x.transpose(1, 2).contiguous().requires_grad_() for x in split]


def _dense(args: Sequence[Any]) -> _Peer:
    def attend(q: Tensor, k: Tensor, v: Tensor, coords: Tensor, table: Tensor) -> Tensor:
        rows = table.shape[1]
        rel = (coords[:, :, None] - coords[:, None] + (rows - 1) // 2).clamp(0, rows - 1)
        bias = table[0][rel[..., 0]] + table[1][rel[..., 1]] + table[2][rel[..., 2]]
        return (q @ k.mT * q.shape[3] ** -0.5 + bias.permute(0, 3, 1, 2)).softmax(3) @ v

    coords = args[5].view(len(args[3]) - 1, -1, 3)
    return torch.compile(attend, fullgraph=True), (*_batched(args), coords, args[9])


def _flex(args: Sequence[Any]) -> _Peer:
    def attend(q: Tensor, k: Tensor, v: Tensor, coords: Tensor, *tables: Tensor) -> Any:
        def add_bias(logit: Tensor, w: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            for axis, table in enumerate(tables):
                rel = coords[w, i, axis] - coords[w, j, axis] + (len(table) - 1) // 2
                logit = logit + table[rel.clamp(0, len(table) - 1), h]
            return logit

        return flex_attention(q, k, v, add_bias)

    tables = (table.clone().requires_grad_() for table in args[9].detach())
    coords = args[5].view(len(args[3]) - 1, -1, 3)
    return torch.compile(attend, fullgraph=True), (*_batched(args), coords, *tables)


def _flash(args: Sequence[Any]) -> _Peer:
    """It is spared the gathers: the points are taken as if they were in order."""
    from torch.nn.attention.varlen import varlen_attn

    ptr, longest = args[3].int(), int(args[3].diff().max())
    return varlen_attn, (*args[:3], ptr, ptr, longest, longest)


PEERS: dict[str, tuple[Callable[[Sequence[Any]], _Peer], Sequence[str]]] = {
    "compiled": (_compiled, ["cpu", "cuda"]),
    "compiled dense": (_dense, ["cpu"]),
    "SDPA": (lambda args: (scaled_dot_product_attention, _batched(args)), ["cuda"]),
    "Flex": (_flex, ["cuda"]),
    "FlashAttention": (_flash, ["cuda"]),
}


def _some_windows(args: Sequence[Any]) -> tuple[Any, ...]:
    """Keep every n-th window, so that the formula's list of pairs fits in memory."""
    ptr, order, coords = args[3:6]
    sizes = ptr.diff()
    step = math.ceil(int(sizes.square().sum()) / CHECKED_PAIRS)
    points = order[pa.batch_from_ptr(ptr, len(order)) % step == 0]
    features = (x.detach()[points].requires_grad_() for x in args[:3])
    windows = pa.ptr_from_offset(sizes[::step].cumsum(0)), torch.arange(len(points)).to(order)
    return *features, *windows, coords[points], *args[6:]


def workload_columns(workload: Workload, device: str, peers: Sequence[str]) -> dict[str, str]:
    """Return the workload's row of the table, with those of ``peers`` that suit the device."""
    peers = [name for name in peers if device in PEERS[name][1]]
    args = workload.arguments()
    error = measure.checked_error(OURS, find_reference("window_attention"), _some_windows(args))
    calls = passes(OURS, args)
    timer = measure.replay_time if device == "cuda" else measure.wall_time
    columns = {"Workload": workload.name, "Ours": measure.times(timer, calls)}
    if device == "cuda":
        columns["Ours, eager"] = measure.times(measure.eager_time, calls)
    columns["Peak MB"] = f"{measure.peak_megabytes(calls[1], device):.0f}"
    torch.compiler.reset()
    theirs = (f"{name} {measure.times(timer, passes(*PEERS[name][0](args)))}" for name in peers)
    return columns | {"Error": f"{error:.0e}", "Peers": "; ".join(theirs)}


def report_windows(
    data: Path, device: str, names: Sequence[str], with_peers: bool, profile: bool
) -> None:
    """Print the times of the workloads whose names contain one of ``names``, or their kernels'."""
    chosen = [w for w in workloads(data, device) if any(name in w.name for name in names)]
    for workload in chosen:
        if profile:
            measure.print_kernels(workload.name, passes(OURS, workload.arguments())[1], device)
            continue
        columns = workload_columns(workload, device, workload.peers if with_peers else [])
        measure.print_row(columns, with_header=workload is chosen[0])
