"""One forward pass and its backward pass as CUDA graphs, for inputs of fixed shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pointattn._torch_internals import map_tensors, may_vary, tree_leaves


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors of nested arguments, in order."""
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


class Recording:
    """Records ``run(feat, plan)``, which must not draw random numbers or wait for the device.

    Args:
        run: gives one tensor.
        inputs: examples of ``feat`` and ``plan``.
        leaves: the parameters that ``run`` reads, if there is to be a backward pass.
        state: the tensors that ``run`` changes in place. Recording leaves them as they are.
        sibling: a recording to share memory with. No pass of one may come between a forward pass
            of the other and its backward pass.
    """

    def __init__(
        self,
        run: Callable[[Tensor, Any], Tensor],
        inputs: tuple[Tensor, Any],
        leaves: Sequence[Tensor],
        state: Sequence[Tensor],
        sibling: "Recording | None",
    ) -> None:
        feat, plan = map_tensors(lambda x: x.detach().clone(), inputs)
        self._inputs = tensors_in((feat, plan))
        for tensor in self._inputs:
            may_vary(tensor, 0)
        if inputs[0].requires_grad:
            leaves = [feat.requires_grad_(), *leaves]
        self._stream: torch.cuda.Stream = sibling._stream if sibling else torch.cuda.Stream()

        def pull_back(out: Tensor) -> Sequence[Tensor | None]:
            with torch.autocast("cuda", enabled=False):
                return torch.autograd.grad(out, leaves, self._grad_out, allow_unused=True)

        # A rehearsal compiles, and lets the libraries set themselves up.
        before = [tensor.clone() for tensor in state]
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            out = run(feat, plan)
            if leaves:
                self._grad_out = torch.zeros_like(out)
                pull_back(out)
        torch.cuda.current_stream().wait_stream(self._stream)
        del out
        for tensor, values in zip(state, before, strict=True):
            tensor.copy_(values)

        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with self._recording(self._forward, sibling._forward.pool() if sibling else None):
            out = run(feat, plan)
        self._out = out.detach()
        if not leaves:
            return
        with self._recording(self._backward, self._forward.pool()):
            grads = pull_back(out)
            self._shapes = [None if grad is None else grad.shape for grad in grads]
            self._flat = self._join([grad.flatten() for grad in grads if grad is not None], sibling)

    def _recording(self, graph: torch.cuda.CUDAGraph, pool: Any) -> Any:
        """Other threads, such as a loader's, may go on using the device."""
        return torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")

    @staticmethod
    def _join(parts: list[Tensor], sibling: "Recording | None") -> Tensor:
        """The first recording is the largest, and its siblings write into its memory."""
        if sibling is None:
            return torch.cat(parts)
        return torch.cat(parts, out=sibling._flat[: sum(map(len, parts))])

    @torch.no_grad()
    def forward(self, feat: Tensor, plan: Any, rows: int) -> Tensor:
        """Return the first rows of the result."""
        for target, source in zip(self._inputs, tensors_in((feat, plan)), strict=True):
            target.copy_(source)
        self._forward.replay()
        return self._out[:rows].clone()

    def backward(self, grad: Tensor) -> list[Tensor | None]:
        """Return the gradient of ``feat`` if it wanted one, and those of the leaves."""
        self._grad_out[: len(grad)] = grad
        self._grad_out[len(grad) :] = 0
        self._backward.replay()
        sizes = [shape.numel() for shape in self._shapes if shape is not None]
        parts = iter(self._flat.clone().split(sizes))
        return [None if shape is None else next(parts).view(shape) for shape in self._shapes]
