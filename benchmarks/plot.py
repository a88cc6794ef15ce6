"""The README's picture: forward + backward of a few workloads, beside a peer."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.operators import case_columns
from benchmarks.windows import workload_columns, workloads
from benchmarks.workloads import cases

COMPILED = "compiled formula"
WINDOWS = {
    "street-small": ("LiDAR windows, three tables, bfloat16", "compiled"),
    "street-large, no tables": ("large LiDAR windows, no tables, bfloat16", "FlashAttention"),
    "patch-1024": ("patches of 1,024, bias table, bfloat16", "Flex"),
}
CASES = {
    "neighbor_attention, room-1": "3.4 million edges, three tables",
    "neighbor_attention, room-1, bfloat16": "3.4 million edges, three tables, bfloat16",
    "neighbor_attention, room-knn, D = 16, dense peer": "16 nearest neighbours",
    "dot_prod_with_idx_v3, room-1": "3.4 million edges",
    "edge_softmax, room-1": "3.4 million edges",
    "index_mul_2d, float32": "2 million rows",
    "relative_positioning_2d, grid-2d": "grids of 32 by 32",
}
PEER_NAMES = {"compiled": COMPILED, "Flex": "FlexAttention"}


class Result(NamedTuple):
    label: str
    ours: float
    theirs: float
    peer: str


def _with_backward(cell: str) -> float:
    return float(cell.split(" / ")[1])


def _results(data: Path, device: str) -> Iterator[Result]:
    for case in cases(data, device):
        if case.name in CASES:
            row = case_columns(case, device, with_peer=True)
            ours, theirs = _with_backward(row["Ours"]), _with_backward(row["Compiled"])
            yield Result(f"{case.operator}\n{CASES[case.name]}", ours, theirs, COMPILED)
    for workload in workloads(data, device):
        if workload.name in WINDOWS:
            label, peer = WINDOWS[workload.name]
            row = workload_columns(workload, device, [peer])
            if row["Peers"]:
                ours, theirs = _with_backward(row["Ours"]), _with_backward(row["Peers"])
                yield Result(f"window_attention\n{label}", ours, theirs, PEER_NAMES.get(peer, peer))


def draw(results: list[Result], hardware: str, path: Path) -> None:
    """Draw each speed as a multiple of the peer's, and write both times beside it."""
    from matplotlib.figure import Figure

    results = sorted(results, key=lambda result: result.theirs / result.ours)
    figure = Figure(figsize=(9, 0.9 + 0.48 * len(results)), layout="constrained")
    axes, ratios = figure.subplots(), [result.theirs / result.ours for result in results]
    bars = axes.barh([r.label for r in results], [x - 1 for x in ratios], 0.6, left=1)
    notes = [f"{r.ours:g} ms against {r.theirs:g}, {r.peer}" for r in results]
    axes.bar_label(bars, notes, padding=4, fontsize=9)
    axes.set(xscale="log", xlim=(min(1, *ratios), 30 * max(ratios)))
    ticks = [x for x in (1, 2, 5, 10, 20, 50, 100) if x < 2 * max(ratios)]
    axes.set_xticks(ticks, [f"{x}\N{MULTIPLICATION SIGN}" for x in ticks])
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Speed over the peer's, forward + backward, on {hardware}", loc="left")
    figure.savefig(path, dpi=100)


def report_plot(data: Path, device: str, hardware: str, path: Path) -> None:
    """Time the cases, print them, and write the picture."""
    results = list(_results(data, device))
    print(*results, sep="\n")
    draw(results, hardware, path)
