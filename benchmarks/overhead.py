"""The host's cost of a call on a tiny input, beside ``torch.index_select``."""

import statistics
from functools import partial

import torch

from benchmarks.measure import Call, wall_time
from torch_pointattn._compare import find_operator, place
from torch_pointattn._inputs import OPERATORS, Sizes, draw_arguments

_TINY = Sizes(4, 4, 8, heads=1, batch=1, q_shape=(1, 2, 2), k_shape=(1, 2, 2), mask=None)


def _microseconds(*calls: Call) -> list[float]:
    """Time the calls in turns, so that a slow spell of the machine falls on them all."""
    rounds = [[wall_time(call, repeats=100, seconds=0) for call in calls] for _ in range(25)]
    return [statistics.median(times) * 1e3 for times in zip(*rounds, strict=True)]


def report_overhead(device: str) -> None:
    """Print a table of microseconds per call."""
    x, _, index = place(draw_arguments("index_mul", _TINY), device, torch.float32)
    print("| Overhead, µs | index_select | torch.ops | Ratio | Function | Function, with grad |")
    print("|---|---|---|---|---|---|")
    for name in OPERATORS:
        args = place(draw_arguments(name, _TINY), device, torch.float32)
        function = partial(find_operator(name), *args)
        with torch.inference_mode():
            stock, direct, public = _microseconds(
                partial(torch.index_select, x, 0, index),
                partial(getattr(torch.ops.torch_pointattn, name), *args),
                function,
            )
        figures = (stock, direct, direct / stock, public, *_microseconds(function))
        print(f"| `{name}` | " + " | ".join(f"{figure:.1f}" for figure in figures) + " |")
