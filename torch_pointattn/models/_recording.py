"""A model in one mode, with its forward and backward pass as CUDA graphs for several capacities."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, reduce
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from torch_pointattn._torch_internals.modules import (
    compile_for_all_sizes,
    copy_all,
    may_vary,
    own_cublas_workspace,
    twin_of,
    views_like,
)
from torch_pointattn.models._capacities import Capacities, Sizes
from torch_pointattn.models._inputs import Inputs
from torch_pointattn.nn import Neighborhood, Network
from torch_pointattn.nn._vector import VectorAttention


@cache
def _compiled_attention() -> Any:
    """Layers of equal sizes share one compilation."""
    return compile_for_all_sizes(VectorAttention.forward)


def _attend_compiled(layer: nn.Module, feat: Tensor, xyz: Tensor, near: Neighborhood) -> Tensor:
    for tensor, axis in ((feat, 0), (near.keys, 1), (near.offsets, 1), (near.valid, 0)):
        may_vary(tensor, axis)  # type: ignore[arg-type]
    return _compiled_attention()(layer, feat, None, near)


class Mode:
    """A model with the settings of one moment, and what has been recorded of it.

    It runs a twin of the model, which shares its tensors' memory. So other threads may go on using
    the model, and autograd does not tie the real parameters to the stream of a recording.

    Attributes:
        state: what the recordings depend on, in the model and in PyTorch.
        leaves: the model's parameters that get a gradient.
        capacities: those that suit its batches.
        recordings: by capacity. The first is the largest.
    """

    def __init__(self, model: Network, leaves: list[Tensor], state: Any, compiles: bool) -> None:
        self.state, self.leaves, self.compiles = state, leaves, compiles
        self.capacities = Capacities()
        self.recordings: dict[Sizes, Recording] = {}
        self._casts = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        learned = set(leaves)

        @cache
        def detach(x: Tensor) -> Tensor:
            return nn.Parameter(x.detach(), x in learned) if isinstance(x, nn.Parameter) else x

        with torch.inference_mode(False):
            self._twin: Network = twin_of(model, detach)
        self._twin_leaves = [*map(detach, leaves)]
        # These keep the memory that the recordings write to, whatever becomes of the model.
        self._buffers = [x.data for x in self._twin.buffers()]
        self._earlier = [*map(torch.clone, self._buffers)]
        self._recorded: Network = twin_of(self._twin, lambda x: x)
        for layer in self._recorded.modules():
            if compiles and isinstance(layer, VectorAttention):
                layer.forward = partial(_attend_compiled, layer)  # type: ignore[method-assign]

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast("cuda", self._casts[1], self._casts[0], cache_enabled=False)

    def run(self, feat: Tensor, geometry: Any) -> Tensor:
        """Do the forward pass, and keep the buffers' values from before it."""
        copy_all(self._earlier, self._buffers)
        with self._autocast():
            return self._recorded.features(feat, geometry)

    def restore_buffers(self) -> None:
        """Undo what the last forward pass did to them."""
        copy_all(self._buffers, self._earlier)

    def has_recorded(self, capacity: Sizes) -> bool:
        """Tell whether there is a recording for this capacity, and one for the largest."""
        return capacity in self.recordings and self.capacities.chosen[0] in self.recordings

    def pull_back(self, out: Tensor, grad: Tensor, feat: Tensor) -> Sequence[Tensor | None]:
        """Do its backward pass in this thread, for ``feat`` if it wants that, and the leaves."""
        wanted = [*[feat] * feat.requires_grad, *self._twin_leaves]
        with (
            torch.autocast("cuda", enabled=False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            return torch.autograd.grad(out, wanted, grad, allow_unused=True)

    def rehearse(self, feat: Tensor, geometry: Any) -> None:
        """Run once, so that compilers and libraries set themselves up. It leaves no trace."""
        feat = feat.detach().requires_grad_(feat.requires_grad)
        try:
            with torch.random.fork_rng([feat.device]):
                out = self.run(feat, geometry)
                if out.requires_grad:
                    self.pull_back(out, torch.zeros_like(out), feat)
        finally:
            self.restore_buffers()

    def run_again(self, feat: Tensor, geometry: Any, random_state: Tensor) -> Tensor:
        """Repeat a replayed forward pass for autograd, on the model's own parameters."""
        own = dict(zip(self._twin_leaves, self.leaves, strict=True))
        model = twin_of(
            self._twin, lambda x: own.get(x, x) if isinstance(x, nn.Parameter) else x.clone()
        )
        with torch.random.fork_rng([feat.device]), torch.enable_grad(), self._autocast():
            torch.cuda.set_rng_state(random_state, feat.device)
            return model.features(feat, geometry)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any, stream: torch.cuda.Stream) -> Iterator[None]:
    """Other threads, such as a loader's, may go on using the device.

    The collector must rest, since a graph that it freed would break the capture. Unlike
    ``torch.cuda.graph``, this keeps the cached and the pinned memory, which are slow to get again.
    """
    collects = gc.isenabled()
    torch.cuda.synchronize()
    torch.cuda.current_blas_handle()  # A capture cannot create one for a thread that has none.
    gc.disable()
    try:
        with own_cublas_workspace(), torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()
    finally:
        if collects:
            gc.enable()


class Recording:
    """One forward pass and its backward pass, for inputs of fixed shapes.

    Args:
        mode: what to record. Its first recording is the largest, and lends the others the memory of
            its inputs and results.
        inputs: examples of the padded features, and of the geometry with its padding deferred.
        pool: the memory of all recordings. No pass of one may come between a forward pass of
            another and its backward pass.
        stream: to capture on.
    """

    def __init__(
        self, mode: Mode, inputs: tuple[Tensor, Any], pool: Any, stream: torch.cuda.Stream
    ) -> None:
        largest = next(iter(mode.recordings.values()), None)
        self._inputs: Inputs = Inputs(inputs, None if largest is None else largest._inputs)
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with _capturing(self._forward, pool, stream):
            feat, geometry = self._inputs.padded(inputs)
            out = mode.run(feat.requires_grad_(inputs[0].requires_grad), geometry)
            self._out: Tensor = out.detach()
            if largest is not None:
                self._out = largest._out[: len(out)].copy_(out.detach())
        if not out.requires_grad:
            return

        self._grad_out: Tensor = (
            torch.empty_like(out) if largest is None else largest._grad_out[: len(out)]
        )
        with _capturing(self._backward, pool, stream):
            grads = mode.pull_back(out, self._grad_out, feat)
            self._is_used = [grad is not None for grad in grads]
            self._used = [*compress([*[feat] * feat.requires_grad, *mode.leaves], self._is_used)]
            size = sum(x.numel() for x in self._used)
            dtype = reduce(torch.promote_types, {x.dtype for x in self._used})
            self._flat: Tensor = (
                out.new_empty(size, dtype=dtype) if largest is None else largest._flat[:size]
            )
            copy_all(views_like(self._flat, self._used), [x for x in grads if x is not None])

    @torch.no_grad()
    def forward(self, feat: Tensor, geometry: Any, rows: int) -> Tensor:
        """Return the first rows of the result."""
        self._inputs.load((feat, geometry))
        self._forward.replay()
        return self._out[:rows].clone()

    def backward(self, grad: Tensor) -> list[Tensor | None]:
        """Return the gradient of the padded features if they want one, and those of the leaves."""
        self._grad_out[: len(grad)] = grad
        self._grad_out[len(grad) :] = 0
        self._backward.replay()
        parts = iter(views_like(self._flat.clone(), self._used))
        return [next(parts) if is_used else None for is_used in self._is_used]
