"""The neighbour graph that ``neighbor_attention`` takes."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_pointattn.ops._arguments import is_checked_on_host
from torch_pointattn.ops._errors import call_as
from torch_pointattn.ops._ptr import ptr_from_batch
from torch_pointattn.ops._structure import Settings, moved, publish


@dataclass(frozen=True, eq=False)
class Graph:
    """Who attends to whom: query ``i`` attends to the keys ``index[ptr[i]:ptr[i + 1]]``.

    The operator that takes a graph checks it, against the features that come with it.

    Attributes:
        ptr: ``(N + 1,)``, int32 or int64; rises from 0 to ``E``.
        index: ``(E,)``, int32 or int64; each edge's key, or -1 for no neighbour.
        rel: ``(E, A)``, uint8, int32 or int64; each edge's table row on each axis. Only tables
            need it.
        settings: the ``extent`` and ``step`` of the bins, if one of our functions made ``rel``.
    """

    ptr: Tensor
    index: Tensor
    rel: Tensor | None = None
    settings: Settings = field(default=None, kw_only=True)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Graph":
        """Return the graph with its tensors on ``device``."""
        return Graph(
            *moved(device, non_blocking, self.ptr, self.index, self.rel), settings=self.settings
        )

    @staticmethod
    def from_neighbors(index: Tensor, *, rel: Tensor | None = None) -> "Graph":
        """Build the graph of ``K`` slots per query, without waiting for the device.

        Args:
            index: ``(N, K)``, int32 or int64; -1 in unused slots, which stay edges.
            rel: ``(N, K, A)``; the table rows of each slot.

        Examples:
            >>> graph = Graph.from_neighbors(torch.tensor([[0, 1], [1, -1]]))
            >>> graph.ptr.tolist(), graph.index.tolist()
            ([0, 2, 4], [0, 1, 1, -1])
        """
        _check_integers("from_neighbors", "index", index, "(N, K)", index.dim() == 2)
        rows, slots = index.shape
        if rel is not None:
            fits = rel.dim() == 3 and rel.shape[:2] == index.shape
            _check_shape("from_neighbors", "rel", rel, "(N, K, A) to match index", fits)
        ptr = torch.arange(rows + 1, device=index.device) * slots
        return Graph(ptr, index.flatten(), None if rel is None else rel.flatten(0, 1))

    @staticmethod
    def from_edges(
        row: Tensor, col: Tensor, num_rows: int, *, rel: Tensor | None = None
    ) -> "Graph":
        """Build the graph of an edge list in any order, by a stable sort on ``row``.

        A ``bias`` must follow the sorted order: ``bias[row.argsort(stable=True)]``.

        Args:
            row: ``(E,)``, int32 or int64; each edge's query, in ``[0, num_rows)``.
            col: ``(E,)``, int32 or int64; each edge's key, or -1.
            num_rows: the number of queries, those without edges included.
            rel: ``(E, A)``; each edge's table rows.

        Examples:
            >>> graph = Graph.from_edges(torch.tensor([2, 0, 2]), torch.tensor([7, 8, 9]), 3)
            >>> graph.ptr.tolist(), graph.index.tolist()
            ([0, 1, 1, 3], [8, 7, 9])
        """
        _check_integers("from_edges", "row", row, "(E,)", row.dim() == 1)
        _check_integers("from_edges", "col", col, "(E,) to match row", col.shape == row.shape)
        if rel is not None:
            fits = rel.dim() == 2 and rel.shape[0] == row.shape[0]
            _check_shape("from_edges", "rel", rel, "(E, A) to match row", fits)
        for name, tensor in (("col", col), ("rel", rel)):
            if tensor is not None and tensor.device != row.device:
                where = f"{row.device} like row, got {tensor.device}"
                raise RuntimeError(f"Graph.from_edges: {name} must be on {where}")
        ascending, order = row.sort(stable=True)
        if is_checked_on_host(row) and len(row) and num_rows >= 0:
            low, high = ascending[0].item(), ascending[-1].item()
            if low < 0 or high >= num_rows:
                found = f"values from {low} to {high}"
                raise RuntimeError(f"Graph.from_edges: row must be in [0, {num_rows}), got {found}")
        names = {"num_clouds": "num_rows"}
        ptr = call_as("Graph.from_edges", names, ptr_from_batch, ascending, num_rows)
        return Graph(ptr, col[order], None if rel is None else rel[order])


def _check_shape(method: str, name: str, tensor: Tensor, expected: str, fits: bool) -> None:
    if not fits:
        shape = tuple(tensor.shape)
        raise RuntimeError(f"Graph.{method}: {name} must have shape {expected}, got {shape}")


def _check_integers(method: str, name: str, tensor: Tensor, expected: str, fits: bool) -> None:
    _check_shape(method, name, tensor, expected, fits)
    if tensor.dtype not in (torch.int32, torch.int64):
        dtype = str(tensor.dtype).removeprefix("torch.")
        raise RuntimeError(f"Graph.{method}: {name} must be int32 or int64, got {dtype}")


publish(Graph)
