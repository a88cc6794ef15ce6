"""Replay a model as CUDA graphs, for batches whose sizes change."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_pointattn._torch_internals import tree_leaves, tree_map
from torch_pointattn._torch_internals.modules import share_parts
from torch_pointattn.models._capacities import Sizes
from torch_pointattn.models._recording import Mode, Recording
from torch_pointattn.models._vouching import Inspection, doubt_about_call
from torch_pointattn.nn import Network
from torch_pointattn.nn._padding import Padding, deferred, pad_rows
from torch_pointattn.ops._autograd import is_backward_recorded

_MOST_MODES = 4

# PyTorch allows no replay in a process while any thread captures.
_TURN = threading.RLock()


def kinds_of(feat: Tensor, geometry: Any) -> Any:
    """Return what a recording depends on in its inputs, or None if the geometry is to learn."""
    learns, given = torch.is_grad_enabled(), tree_leaves(geometry)
    if learns and any(getattr(x, "requires_grad", False) for x in given):
        return None
    return feat.dtype, learns and feat.requires_grad, [getattr(x, "dtype", x) for x in given]


def _padded(feat: Tensor, geometry: Any, capacity: Sizes) -> tuple[Tensor, Any]:
    return pad_rows(feat, capacity[0]), deferred(geometry, capacity)


def _with_each_padding(function: Callable[[Padding], Any], geometry: Any) -> Any:
    return tree_map(lambda x: function(x) if isinstance(x, Padding) else x, geometry)


class _Pass:
    """A replayed forward pass that has yet to go backward, and all that is needed to repeat it."""

    def __init__(
        self, mode: Mode, recording: Recording, geometry: Any, rows: int, random_state: Tensor
    ) -> None:
        self.mode, self.geometry, self.rows, self.random_state = mode, geometry, rows, random_state
        self.recording = weakref.ref(recording)  # A kept output must not keep the graphs' memory.


class _Graphs:
    """The recordings of one model in all its modes. They share their memory, and so take turns."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.modes: list[Mode] = []  # the most recently used last
        self.latest: weakref.ref[_Pass] | None = None  # whose activations lie in the memory
        self._idle, self._pool = torch.cuda.Event(), torch.cuda.graph_pool_handle()
        self._unrecorded: list[Any] = []  # the states that came only once
        self._unused = 0  # how many modes in a row were recorded, and never came again

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Come after all that other threads and streams have done with the memory."""
        with _TURN, torch.cuda.device(self.device):
            self._idle.wait()
            try:
                yield
            finally:
                self._idle.record()

    def find(self, state: Any) -> Mode | None:
        """Return the mode of this state, if there is one."""
        mode = next((mode for mode in reversed(self.modes) if mode.state == state), None)
        if mode is not None:
            mode.state = state  # Identical parts are the quickest to compare.
            self.modes, self._unused = [*(x for x in self.modes if x is not mode), mode], 0
        return mode

    def is_worth_recording(self, state: Any) -> bool:
        """A setting that changes at every call, as a scheduled momentum does, is not."""
        if self._unused < _MOST_MODES or state in self._unrecorded:
            return True
        self._unrecorded = [*self._unrecorded[-_MOST_MODES:], state]
        return False

    def add(self, mode: Mode, feat: Tensor, geometry: Any) -> None:
        """Rehearse a new mode. That takes as much memory as the recordings, which make room."""
        self._forget()
        mode.rehearse(feat, geometry)
        torch.cuda.empty_cache()
        self.modes, self._unused = [*self.modes[1 - _MOST_MODES :], mode], self._unused + 1

    def record(self, mode: Mode, capacity: Sizes, feat: Tensor, geometry: Any) -> None:
        """Record for this capacity. The largest comes first, since it lends its memory."""
        largest = mode.capacities.chosen[0]
        if mode.recordings and largest not in mode.recordings:
            self._forget()  # Their memory is in pieces that are too small.
        for sizes in (largest, capacity):
            if sizes not in mode.recordings:
                inputs = _padded(feat, geometry, sizes)
                mode.recordings[sizes] = Recording(mode, inputs, self._pool, self.stream)

    def replay(
        self, mode: Mode, capacity: Sizes, feat: Tensor, geometry: Any, leaves: list[Tensor]
    ) -> Tensor:
        """Return the model's ``features`` from the recording for this capacity."""
        recording, rows, self.latest = mode.recordings[capacity], len(feat), None
        feat, geometry = _padded(feat, geometry, capacity)
        if not (leaves or feat.requires_grad):
            return recording.forward(feat, geometry, rows)
        random_state = torch.cuda.get_rng_state()
        out = recording.forward(feat, geometry, rows)
        # Some of these are the caller's, who may write to them before the pass is repeated.
        geometry = _with_each_padding(lambda x: replace(x, head=x.head.clone()), geometry)
        own = _Pass(mode, recording, geometry, rows, random_state)
        self.latest = weakref.ref(own)
        return _Replay.apply(self, own, [out], feat, *leaves)

    def _forget(self) -> None:
        torch.cuda.synchronize()
        for mode in self.modes:
            mode.recordings.clear()
        self.latest, self._pool = None, torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, graphs: _Graphs, own: _Pass, out: list[Tensor], *inputs: Tensor
    ) -> Tensor:
        """The GPU is already at work on ``out``, which the list hides from autograd."""
        ctx.graphs, ctx.own = weakref.ref(graphs), own
        ctx.save_for_backward(*inputs)  # so that autograd notices a change in place
        return out.pop()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (feat, *leaves), own, graphs = ctx.saved_tensors, ctx.own, ctx.graphs()
        results: Any = None
        if graphs is not None and not is_backward_recorded():
            with graphs.turn():
                if graphs.latest and graphs.latest() is own:
                    graphs.latest, results = None, own.recording().backward(grads[0])
        if results is None:  # Another pass has taken the memory, or this one is of a higher order.
            wanted, has_graph = [*[feat] * feat.requires_grad, *leaves], torch.is_grad_enabled()
            with _TURN, torch.enable_grad():
                geometry = _with_each_padding(Padding.done, own.geometry)
                out = own.mode.run_again(feat, geometry, own.random_state)[: own.rows]
            results = torch.autograd.grad(
                out, wanted, grads, create_graph=has_graph, allow_unused=True
            )
        return *[None] * (4 - feat.requires_grad), *results


class Replayed(nn.Module):
    """Runs a model's forward and backward pass as CUDA graphs, so that Python does not hold it up.

    Call it as the model. It builds the geometry as usual, pads that to a capacity with rows that
    belong to no cloud, and replays what it recorded for that capacity and the present settings.
    Where it cannot vouch for a replay it calls the model, and says why once. It has the model's
    parts and state dict, and can be copied and pickled.

    Args:
        model: one of this package, or a ``StratifiedUNet``.
        compiled: whether to record the layers of vector attention under ``torch.compile``. That
            takes a minute once, and saves some small kernels. No other layer gains from it.
    """

    model: Network

    def __init__(self, model: Network, *, compiled: bool = False) -> None:
        super().__init__()
        if not isinstance(model, Network):
            raise TypeError(
                "Replayed: model must be one of pa.models or a StratifiedUNet, got "
                f"{type(model).__name__}; wrap that part of it"
            )
        vars(self)["model"] = model  # As a child it would put its name before every key.
        share_parts(self, model)
        self.training, self.compiled = model.training, compiled
        self._graphs: _Graphs | None = None
        self._inspection: Inspection | None = None
        self._doubts: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_graphs": None, "_inspection": None}

    def train(self, mode: bool = True) -> "Replayed":
        """Set the model's mode."""
        self.training = self.model.train(mode).training
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the model's."""
        return self.model.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any) -> None:
        self.model._load_from_state_dict(*args)

    def forward(self, feat: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Return the model's result."""
        # The model is inspected before the geometry waits for the device.
        if (inspection := self._inspect(feat, kwargs)) is None:
            return self.model(feat, *args, **kwargs)
        kwargs.pop("return_levels", None)
        return self._features(feat, self.model.geometry(feat, *args, **kwargs), *inspection)

    def features(self, feat: Tensor, geometry: Any) -> Tensor:
        """Return the model's ``features``, for a geometry that you have built."""
        if (inspection := self._inspect(feat, {})) is None:
            return self.model.features(feat, geometry)
        return self._features(feat, geometry, *inspection)

    def _inspect(self, feat: Tensor, options: dict[str, Any]) -> tuple[Any, list[Tensor]] | None:
        """Return the state that a recording depends on and the leaves, if there can be one."""
        if torch.compiler.is_compiling() or not (isinstance(feat, Tensor) and feat.is_cuda):
            return None
        inspection = self._inspection
        if inspection is None or not self._is_current(inspection):
            inspection = self._inspection = Inspection(self.model)
        if doubt := doubt_about_call(feat, options) or inspection.doubt():
            self._say(doubt)
            return None
        leaves = inspection.leaves()
        return (inspection.state(), [*map(id, leaves)]), leaves

    def _is_current(self, inspection: Inspection) -> bool:
        return inspection.is_of(self.model)

    def _features(self, feat: Tensor, geometry: Any, state: Any, leaves: list[Tensor]) -> Tensor:
        if (kinds := kinds_of(feat, geometry)) is None:
            self._say("the coordinates require a gradient")
            return self.model.features(feat, geometry)
        with _TURN:
            if self._graphs is None or self._graphs.device != feat.device:
                self._graphs = _Graphs(feat.device)
            graphs = self._graphs
        with graphs.turn():
            return self._replay(graphs, (state, kinds), feat, geometry, leaves)

    def _replay(
        self, graphs: _Graphs, state: Any, feat: Tensor, geometry: Any, leaves: list[Tensor]
    ) -> Tensor:
        mode = graphs.find(state)
        if mode is None and not graphs.is_worth_recording(state):
            self._say("its settings change at every call")
            return self.model.features(feat, geometry)
        mode = mode or Mode(self.model, leaves, state, self.compiled)
        capacity = mode.capacities.choose(tuple(geometry.sizes()))
        if mode not in graphs.modes:
            graphs.add(mode, pad_rows(feat, capacity[0]), geometry.padded(capacity))
        if not mode.has_recorded(capacity):
            graphs.record(mode, capacity, feat, geometry)
        return graphs.replay(mode, capacity, feat, geometry, leaves)

    def _say(self, doubt: str) -> None:
        if doubt not in self._doubts:
            self._doubts.add(doubt)
            warnings.warn(f"Replayed: runs the plain model, since {doubt}", stacklevel=6)
