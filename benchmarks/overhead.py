"""The host's cost of a call on a tiny input, beside ``torch.index_select``."""

import statistics
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.measure import Call, Job, Row, Setup, wall_time
from torch_pointattn.testing.compare import find_operator, place
from torch_pointattn.testing.inputs import OPERATORS, Sizes, draw_arguments

_TINY = Sizes(4, 4, 8, heads=1, batch=1, q_shape=(1, 2, 2), k_shape=(1, 2, 2), mask=None)


def _microseconds(*calls: Call) -> list[float]:
    """Time the calls in turns, so that a slow spell of the machine falls on them all."""
    rounds = [[wall_time(call, repeats=50, seconds=0) for call in calls] for _ in range(11)]
    return [statistics.median(times) * 1e3 for times in zip(*rounds, strict=True)]


def _measure(name: str, device: str) -> Row:
    x, _, index = place(draw_arguments("index_mul", _TINY), device, torch.float32)
    args = place(draw_arguments(name, _TINY), device, torch.float32)
    function = partial(find_operator(name), *args)
    with torch.inference_mode():
        stock, direct, public = _microseconds(
            partial(torch.index_select, x, 0, index),
            partial(getattr(torch.ops.torch_pointattn, name), *args),
            function,
        )
    row: Row = {"`torch.ops`, µs": direct, "Ratio": direct / stock, "Function, µs": public}
    return row | {"With grad, µs": _microseconds(function)[0]}


def jobs(setup: Setup) -> Iterator[Job]:
    return (Job(f"`{name}`", partial(_measure, name, setup.device)) for name in OPERATORS)
