"""window_attention on its workloads, beside the compiled formula, SDPA and FlexAttention."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import torch_pointattn as pa
from benchmarks import measure
from benchmarks.measure import Job, Row, Setup, passes
from benchmarks.window_workloads import Workload, workloads
from torch_pointattn.reference._attention import window_pairs
from torch_pointattn.testing.compare import find_operator, find_reference

OURS = find_operator("window_attention")
CHECKED_PAIRS = 1_000_000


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


def _sdpa(backend: SDPBackend, args: Sequence[Any]) -> _Peer:
    return sdpa_kernel(backend)(scaled_dot_product_attention), _batched(args)


def _flash(args: Sequence[Any]) -> _Peer:
    """It is spared the gathers: the points are taken as if they were in order."""
    from torch.nn.attention.varlen import varlen_attn

    ptr, longest = args[3].int(), int(args[3].diff().max())
    return varlen_attn, (*args[:3], ptr, ptr, longest, longest)


PEERS: dict[str, tuple[Callable[[Sequence[Any]], _Peer], Sequence[str]]] = {
    "Compiled": (_compiled, ["cpu", "cuda"]),
    "Dense": (_dense, ["cpu"]),
    "SDPA": (lambda args: (scaled_dot_product_attention, _batched(args)), ["cuda"]),
    "SDPA, flash": (partial(_sdpa, SDPBackend.FLASH_ATTENTION), ["cuda"]),
    "SDPA, cuDNN": (partial(_sdpa, SDPBackend.CUDNN_ATTENTION), ["cuda"]),
    "FlexAttention": (_flex, ["cuda"]),
    "FlashAttention": (_flash, ["cuda"]),
}


def _some_windows(args: Sequence[Any]) -> tuple[Any, ...]:
    """Keep every n-th window, so that the formula's list of pairs fits in memory."""
    ptr, order, coords = args[3:6]
    if len(ptr) == 2:  # Of a lone window, keep the beginning.
        ptr = ptr.clamp(max=math.isqrt(CHECKED_PAIRS))
        order = order[: int(ptr[1])]
    sizes = ptr.diff()
    step = math.ceil(int(sizes.square().sum()) / CHECKED_PAIRS)
    points = order[pa.batch_from_ptr(ptr, len(order)) % step == 0]
    features = (x.detach()[points].requires_grad_() for x in args[:3])
    windows = pa.ptr_from_offset(sizes[::step].cumsum(0)), torch.arange(len(points)).to(order)
    return *features, *windows, coords[points], *args[6:]


def _measure(workload: Workload, setup: Setup) -> Row:
    args, timer = workload.arguments(), measure.timer(setup.device)
    error = measure.checked_error(
        setup, OURS, find_reference("window_attention"), _some_windows(args)
    )
    calls = passes(OURS, args)
    row: Row = {"Ours": [*map(timer, calls)]}
    if setup.device == "cuda":
        row["Ours, eager"] = [*map(measure.eager_time, calls)]
    row |= {"Our peak, MB": measure.peak_megabytes(calls[1], setup.device), "Error": error}
    torch.compiler.reset()
    for name in workload.peers if setup.with_peers else []:
        prepare, devices = PEERS[name]
        if setup.device in devices:
            row[name] = [*map(timer, passes(*prepare(args)))]
    return row


def _longest_pass(workload: Workload) -> measure.Call:
    return passes(OURS, workload.arguments())[1]


def job(workload: Workload, setup: Setup) -> Job:
    name = f"`window_attention`, {workload.name}"
    return Job(name, partial(_measure, workload, setup), partial(_longest_pass, workload))


def jobs(setup: Setup) -> Iterator[Job]:
    return (job(workload, setup) for workload in workloads(setup.data, setup.device, setup.grow))
