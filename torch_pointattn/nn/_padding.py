"""How geometry grows to fixed sizes. The added rows touch no others."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_pointattn.ops._graph import Graph

_DEFERS = ContextVar("defers", default=False)


@dataclass
class Padding:
    """A tensor that is yet to be padded.

    Attributes:
        head: its own rows.
        rows: how many it is to have.
        value: of the added ones. Only with ``last`` may it vary among batches of one capacity.
        last: if given, the value of the last row.
    """

    head: Tensor
    rows: int
    value: int
    last: int | None = None

    @property
    def shape(self) -> torch.Size:
        """That of the result."""
        return torch.Size([self.rows, *self.head.shape[1:]])

    def done(self) -> Tensor:
        """Return the padded tensor."""
        amounts = (0, 0) * (self.head.dim() - 1) + (0, self.rows - len(self.head))
        padded = torch.nn.functional.pad(self.head, amounts, value=self.value)
        if self.last is not None:
            padded[-1:] = self.last
        return padded


def deferred(geometry: Any, sizes: Sequence[int]) -> Any:
    """Return ``geometry.padded(sizes)``, with a ``Padding`` from ``pad_rows`` and ``pad_ptr``."""
    token = _DEFERS.set(True)
    try:
        return geometry.padded(sizes)
    finally:
        _DEFERS.reset(token)


def _now_or_later(padding: Padding) -> Any:
    return padding if _DEFERS.get() else padding.done()


def pad_rows(x: Any, rows: int, value: int = 0) -> Any:
    """Append rows of ``value`` to a tensor, up to so many. None stays None."""
    return None if x is None else _now_or_later(Padding(x, rows, value))


def pad_ptr(ptr: Tensor, groups: int, members: int, padded_members: int) -> Any:
    """Append empty groups, and a last one that holds the added members."""
    return _now_or_later(Padding(ptr, groups + 1, members, padded_members))


def pad_graph(graph: Graph, rows: int, edges: int) -> Graph:
    """Append rows that share the further edges evenly. Those lead to no key."""
    count, begin = rows + 1 - len(graph.ptr), len(graph.index)
    ends = torch.arange(1, count + 1, device=graph.ptr.device) * (edges - begin) // count + begin
    rel = pad_rows(graph.rel, edges)
    return Graph(torch.cat([graph.ptr, ends]), pad_rows(graph.index, edges, -1), rel)


def real_rows(x: Tensor, rows: int) -> Tensor:
    """Tell which rows of ``pad_rows(x, rows)`` are those of ``x``."""
    return torch.arange(rows, device=x.device) < len(x)
