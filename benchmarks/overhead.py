"""The host's cost of a call on a tiny input, beside ``torch.index_select``."""

from functools import partial

import torch

from benchmarks.measure import Call, wall_time
from torch_pointattn._compare import find_operator, place
from torch_pointattn._inputs import Sizes, draw_arguments

_TINY = Sizes(4, 4, 8, heads=1, batch=1, q_shape=(1, 2, 2), k_shape=(1, 2, 2), mask=None)
_OPERATORS = (
    "edge_dot",
    "edge_aggregate",
    "edge_table_dot",
    "edge_table_aggregate",
    "edge_softmax",
    "index_mul",
    "grid_bias",
)


def _microseconds(call: Call) -> float:
    return wall_time(call, repeats=200, seconds=0.15) * 1e3


def report_overhead(device: str) -> None:
    """Print a table of microseconds per call."""
    x, _, index = place(draw_arguments("index_mul", _TINY), device, torch.float32)
    print("| Overhead, µs | index_select | torch.ops | Ratio | Function | Function, with grad |")
    print("|---|---|---|---|---|---|")
    for name in _OPERATORS:
        args = place(draw_arguments(name, _TINY), device, torch.float32)
        function = partial(find_operator(name), *args)
        with torch.inference_mode():
            stock = _microseconds(partial(torch.index_select, x, 0, index))
            direct = _microseconds(partial(getattr(torch.ops.torch_pointattn, name), *args))
            public = _microseconds(function)
        figures = (stock, direct, direct / stock, public, _microseconds(function))
        print(f"| `{name}` | " + " | ".join(f"{figure:.1f}" for figure in figures) + " |")
