"""Replay first, and look for changes to the model while the GPU works."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_pointattn.models._replayed import Replayed, kinds_of
from torch_pointattn.models._vouching import Inspection, doubt_about_call, state_of_pytorch


class MissedError(Exception):
    """No replay could stand for the call, and none has left a trace."""


def _switches() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), *state_of_pytorch()


class ReplayedAhead(Replayed):
    """For a caller who has just waited for the GPU, and leaves it idle until the replay begins.

    That caller looks after the model's parts, and builds another model if any has changed.

    Attributes:
        is_steady: whether the last two calls found the model in the same state.
    """

    is_steady = False
    _found: Any = None  # what the latest inspection returned
    _switches: tuple[Any, ...] = ()  # and PyTorch's switches at that time

    def _is_current(self, inspection: Inspection) -> bool:
        return inspection.has_same_code()

    def _inspect(self, feat: Tensor, options: dict[str, Any]) -> Any:
        found = super()._inspect(feat, options)
        self.is_steady = bool(found and self._found and found[0] == self._found[0])
        if not self.is_steady:  # Otherwise the mode has this very object, which compares at once.
            self._found = found
        self._switches = _switches()
        return self._found

    def ahead(self, is_unchanged: Callable[[], bool], feat: Tensor, geometry: Any) -> Tensor:
        """Return ``features`` in the state of the last call, or raise ``MissedError``.

        Until ``is_unchanged`` and the inspection have agreed, none of the model's Python runs.
        """
        graphs, kinds = self._graphs, kinds_of(feat, geometry)
        is_alike = self.is_steady and self._switches == _switches() and kinds is not None
        if not is_alike or graphs is None or graphs.device != feat.device:
            raise MissedError
        state, leaves = self._found
        with graphs.turn():
            if doubt_about_call(feat, {}) or (mode := graphs.find((state, kinds))) is None:
                raise MissedError
            capacity = mode.capacities.choose(tuple(geometry.sizes()))
            if not mode.has_recorded(capacity):
                raise MissedError
            random_state, self.is_steady = torch.cuda.get_rng_state(), False
            out = graphs.replay(mode, capacity, feat, geometry, leaves)
            if is_unchanged() and self._inspect(feat, {}) and self.is_steady:
                return out
            mode.restore_buffers()
            torch.cuda.set_rng_state(random_state)
            raise MissedError
