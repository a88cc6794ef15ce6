"""Attention beside its tuned shapes: each time with its work, so that a cliff stands out."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import torch_pointattn as pa
from benchmarks import measure
from benchmarks.measure import Call, Job, Row, Setup, passes
from benchmarks.scans import room_graph
from benchmarks.window_workloads import Workload, street_windows, workloads
from benchmarks.workloads import attention_arguments
from torch_pointattn.testing.compare import find_operator
from torch_pointattn.testing.inputs import TERMS

Arguments = Callable[[], tuple[Any, ...]]


def _longest_pass(operator: str, arguments: Arguments) -> Call:
    return passes(find_operator(operator), arguments())[1]


def _with_outlier(windows: pa.Windows, by: int) -> pa.Windows:
    assert windows.coords is not None
    windows.coords[len(windows.order) // 2, 0] += by
    return windows


def change_jobs(setup: Setup) -> Iterator[Job]:
    """A row has the time of a changed workload, and that of the workload itself."""
    timer, street = measure.timer(setup.device), partial(street_windows, setup.data, setup.device)
    given = {workload.name: workload for workload in workloads(setup.data, setup.device)}

    def job(name: str, operator: str, before: Arguments, after: Arguments) -> Job:
        def compare() -> Row:
            ours, usual = (timer(_longest_pass(operator, x)) for x in (after, before))
            return {"Changed": ours, "Unchanged": usual, "Ratio": ours / usual}

        return Job(name, compare, partial(_longest_pass, operator, after))

    def changed(base: str, note: str, **changes: Any) -> Job:
        before, after = given[base], replace(given[base], **changes)
        return job(f"{base}, {note}", "window_attention", before.arguments, after.arguments)

    large, small = partial(changed, "street-large"), partial(changed, "street-small")
    yield large("one point 1,000 bins away", windows=lambda: _with_outlier(street(1.2), 1000))
    yield large("32 bins", windows=partial(street, 1.2, 32))
    yield large("L = 65", rows=65)
    yield large("L = 65 and 33 bins", rows=65, windows=partial(street, 1.2, 33))
    yield large("L = 97 and 49 bins", rows=97, windows=partial(street, 1.2, 49))
    yield large("A = 6", axes=6)
    yield large("D = 96", channels=96)
    yield small("L = 159", rows=159)
    fine = partial(street, 0.3, 80)
    yield small("L = 159 and 80 bins", rows=159, windows=fine)
    yield changed("street-small, float32", "L = 159 and 80 bins", rows=159, windows=fine)
    yield changed("patch-128", "L = 129", rows=129)
    yield changed("patch-128", "D = 96", channels=96)

    def on_graph(channels: int) -> tuple[Any, ...]:
        return attention_arguments(
            room_graph(setup.data, setup.device), 3, channels, torch.bfloat16
        )

    yield job(
        "room-1, bfloat16, D = 96", "neighbor_attention", *(partial(on_graph, d) for d in (16, 96))
    )


def _time_and_work(workload: Workload, setup: Setup) -> Row:
    """A pair's work is a product for each channel, and a look-up for each table and axis."""
    args = workload.arguments()
    pairs = int(args[3].diff().square().sum()) * workload.heads
    time = measure.timer(setup.device)(passes(find_operator("window_attention"), args)[1])
    work = pairs * (workload.channels + len(workload.terms) * args[5].shape[1]) / 1e9
    return {"Time": time, "Work, 10⁹": work, "Time for each 10⁹": time / work}


def sweep_jobs(setup: Setup) -> Iterator[Job]:
    """Change one of D, L and A at a time on street-large, for each kind of term and type."""
    street = partial(street_windows, setup.data, setup.device, 1.2)
    for kind, terms in {
        "no tables": (),
        "`table_bias`": TERMS[3:4],
        "three tables": TERMS[:3],
    }.items():
        for dtype in (torch.bfloat16, torch.float32):
            changes = [("D", "channels", size) for size in (16, 18, 32, 64, 96, 128, 256)]
            changes += [("L", "rows", size) for size in (15, 65, 159) if terms]
            changes += [("A", "axes", size) for size in (2, 4, 6, 9) if terms]
            for letter, field, size in changes:
                name = f"{kind}, {str(dtype).removeprefix('torch.')}, {letter} = {size}"
                workload = replace(Workload(name, street, 2, terms, 47, [], dtype), **{field: size})  # type: ignore[arg-type]
                longest = partial(_longest_pass, "window_attention", workload.arguments)
                yield Job(name, partial(_time_and_work, workload, setup), longest)
