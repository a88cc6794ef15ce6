"""A partition of the points into windows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._ptr import batch_from_ptr, ptr_from_offset
from torch_pointattn.ops._registration import ops, register
from torch_pointattn.ops._structure import moved, publish

window_of_points = ops._window_of_points.default


@dataclass(frozen=True, eq=False)
class Windows:
    """Groups without overlap: window ``w`` holds the points ``order[ptr[w]:ptr[w + 1]]``.

    Attributes:
        ptr: ``(W + 1,)``, int32 or int64; rises from 0 to ``N``.
        order: ``(N,)``, int32 or int64; a permutation of the points.
        coords: ``(N, A)``, integer; each point's place on each axis, in the points' own order.
    """

    ptr: Tensor
    order: Tensor
    coords: Tensor | None = None

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Windows":
        """Return the windows with their tensors on ``device``."""
        return Windows(*moved(device, non_blocking, self.ptr, self.order, self.coords))

    def to_graph(self) -> Graph:
        """List the pairs: each point attends to its whole window. This waits for the device once.

        Returns:
            A graph without ``rel``, whose rows are the points and whose keys ascend in each row.

        Example:
            >>> graph = Windows(torch.tensor([0, 2, 3]), torch.tensor([2, 0, 1])).to_graph()
            >>> graph.ptr.tolist(), graph.index.tolist()
            ([0, 2, 3, 5], [0, 2, 1, 0, 2])
        """
        window = window_of_points(self.ptr, self.order)
        members = window.argsort(stable=True).int()
        first, last = self.ptr[window].long(), self.ptr[window + 1].long()
        ptr = ptr_from_offset((last - first).cumsum(0))
        num_edges: int = ptr[-1].tolist()  # type: ignore[assignment]
        torch._check(num_edges >= 0)
        edges = torch.arange(num_edges, device=ptr.device)
        return Graph(ptr, members[(first - ptr[:-1])[batch_from_ptr(ptr, num_edges)] + edges])


publish(Windows)
register(window_of_points, fake=lambda ptr, order: order.new_empty(order.shape, dtype=torch.int32))
