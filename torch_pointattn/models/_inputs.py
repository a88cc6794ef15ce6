"""The memory from which a recording reads its features and geometry."""

from typing import Any

import torch
from torch import Tensor

from torch_pointattn._torch_internals import tree_leaves, tree_map
from torch_pointattn._torch_internals.modules import copy_all
from torch_pointattn.nn._padding import Padding

_KINDS = (Tensor, Padding)


class Inputs:
    """A place for each tensor of nested arguments, and for each that is yet to be padded.

    The device is idle while the host loads them. So the host only copies, and the recording pads.

    Args:
        example: such arguments.
        lender: the places of larger ones, whose memory these share.
    """

    def __init__(self, example: Any, lender: "Inputs | None") -> None:
        self._places: list[Tensor] = []
        for i, x in enumerate(x for x in tree_leaves(example) if isinstance(x, _KINDS)):
            like, shape = x.head if isinstance(x, Padding) else x, x.shape
            memory = lender._places[i].view(-1) if lender else like.new_empty(shape.numel())
            self._places.append(memory[: shape.numel()].view(shape))
        self._ends = self._places[0].new_empty(len(self._places), 2, dtype=torch.int64)

    def load(self, given: Any) -> None:
        """Take arguments like the example, but with any number of rows before the padding."""
        sources, targets = [], []
        ends: list[int] = []
        leaves = (x for x in tree_leaves(given) if isinstance(x, _KINDS))
        for x, place in zip(leaves, self._places, strict=True):
            if isinstance(x, Padding):
                ends += x.head.shape[0], x.value
                x, place = x.head, place[: ends[-2]]
            else:
                ends += 0, 0
            sources.append(x)
            targets.append(place)
        copy_all(targets, sources)
        self._ends.view(-1).copy_(torch.tensor(ends, device="cpu"), non_blocking=True)

    def padded(self, example: Any) -> Any:
        """Return what has been loaded, without asking the host for its sizes."""
        longest = max(len(place) for place in self._places if place.dim())
        rows = torch.arange(longest, device=self._ends.device)
        places = zip(self._places, self._ends, strict=True)

        def read(x: Any) -> Any:
            if not isinstance(x, _KINDS):
                return x
            place, (count, value) = next(places)
            if isinstance(x, Tensor):
                return place.detach()
            is_added = (rows[: x.rows] >= count).view(-1, *[1] * (place.dim() - 1))
            if x.last is None:
                return place.masked_fill_(is_added, x.value).detach()
            ptr = value.where(is_added, place)
            ptr[-1:].fill_(x.last)
            return ptr

        return tree_map(read, example)
