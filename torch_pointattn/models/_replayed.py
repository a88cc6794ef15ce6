"""Replay a model as CUDA graphs, for batches whose sizes change."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from torch_pointattn._torch_internals import has_hooks
from torch_pointattn.models._recording import Recording, tensors_in
from torch_pointattn.nn._planned import Planned, pad_rows

_Sizes = tuple[int, ...]

_SPARE = 0.06  # of each size, when a capacity is chosen
_MOST_WASTE = 0.15  # beyond which a smaller recording is made, while there is room for one
_MOST_RECORDINGS = 8  # in each mode


def choose_capacity(sizes: _Sizes, recorded: list[_Sizes]) -> _Sizes:
    """Return the capacity for these sizes. The first of those recorded holds all the others."""

    def holds(capacity: _Sizes, needed: _Sizes) -> bool:
        return all(room > size for room, size in zip(capacity, needed, strict=True))

    fresh = tuple(size + 2 + int(_SPARE * size) for size in sizes)
    if not recorded or not holds(recorded[0], sizes):
        return tuple(map(max, fresh, recorded[0])) if recorded else fresh
    best = min((capacity for capacity in recorded if holds(capacity, sizes)), key=sum)
    if len(recorded) == _MOST_RECORDINGS or sum(best) <= max(
        sum(fresh), (1 + _MOST_WASTE) * sum(sizes)
    ):
        return best
    return tuple(map(min, fresh, recorded[0]))


class _Loan:
    """Lives while a forward pass keeps its activations in the recordings' memory."""


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        recording: Recording,
        loan: _Loan,
        plan: Any,
        rows: int,
        feat: Tensor,
        *leaves: Tensor,
    ) -> Tensor:
        ctx.recording, ctx.loan = recording, loan
        ctx.save_for_backward(*leaves)  # so that autograd notices a change in place
        return recording.forward(feat, plan, rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.loan is None:
            raise RuntimeError(
                "Replayed: a forward pass serves one backward pass, got a second; add the losses "
                "up, or call the plain model"
            )
        count, ctx.loan = len(ctx.saved_tensors), None
        results = ctx.recording.backward(grads[0])
        return *[None] * (5 + count - len(results)), *results


class _Runner(nn.Module):
    def __init__(self, model: Planned, run: Callable[[Tensor, Any], Tensor]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, feat: Tensor, plan: Any) -> Tensor:
        return self.run(feat, plan)


class Replayed(nn.Module):
    """Runs a model's forward and backward pass as CUDA graphs, so that Python does not hold it up.

    Call it as the model. It builds the geometry as usual, pads that to a capacity with rows that
    belong to no cloud, and replays what it recorded for that capacity. Results are the model's, for
    the same seed. On the CPU, and while any part has a hook, it calls the model.

    Args:
        model: one of this package, or a ``StratifiedUNet``. Save and load its state dict, which it
            shares with the result.
        compiled: whether to record it under ``torch.compile``, which takes minutes once.
    """

    def __init__(self, model: Planned, *, compiled: bool = True) -> None:
        super().__init__()
        if not isinstance(model, Planned):
            raise TypeError(
                "Replayed: model must be one of pa.models or a StratifiedUNet, got "
                f"{type(model).__name__}; wrap that part of it"
            )
        for kind in (type(part) for part in model.modules() if isinstance(part, Planned)):
            if "_run" not in next(vars(base) for base in kind.__mro__ if "forward" in vars(base)):
                raise TypeError(
                    f"Replayed: {kind.__name__} must keep the forward of our model, since a replay "
                    "would not call its own; wrap our model in a module of yours"
                )
        self.model = model
        self._run = torch.compile(model._run, fullgraph=True) if compiled else model._run
        self._addresses: list[int] = []
        self._modes: dict[Any, dict[_Sizes, Recording]] = {}
        self._loan: Callable[[], _Loan | None] = lambda: None

    def forward(self, feat: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Return the model's result."""
        if not feat.is_cuda or any(map(has_hooks, self.model.modules())):
            return self.model(feat, *args, **kwargs)
        parameters = dict(self.model.named_parameters())
        learns = torch.is_grad_enabled()
        leaves = {name: x for name, x in parameters.items() if learns and x.requires_grad}
        mode = self._mode(feat, parameters, leaves)  # before the plan waits for the device
        plan = self.model._plan(feat, *args, **kwargs)
        tensors = tensors_in(plan)
        if learns and (self._loan() or any(x.requires_grad for x in tensors)):
            return self.model._run(feat, plan)

        recordings = self._modes.setdefault((mode, *(x.dtype for x in tensors)), {})
        capacity = choose_capacity(tuple(self.model._sizes(plan)), [*recordings])
        padded, plan = pad_rows(feat, capacity[0]), self.model._pad(plan, capacity)
        with torch.cuda.device(feat.device):
            if capacity not in recordings:
                self._record(recordings, capacity, (padded, plan), leaves)
            loan = _Loan()
            if learns:
                self._loan = weakref.ref(loan)
            return _Replay.apply(
                recordings[capacity], loan, plan, len(feat), padded, *leaves.values()
            )

    def _mode(
        self, feat: Tensor, parameters: dict[str, nn.Parameter], leaves: dict[str, Any]
    ) -> Any:
        """Return all else that a recording depends on. Forget the recordings if a tensor moved."""
        addresses = [x.data_ptr() for x in (*parameters.values(), *self.model.buffers())]
        if addresses != self._addresses:
            self._addresses, self._modes = addresses, {}
        return (
            *(layer.training for layer in self.model.modules()),
            *leaves,
            feat.dtype,
            feat.requires_grad and torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cuda.matmul.fp32_precision,
        )

    def _record(
        self,
        recordings: dict[_Sizes, Recording],
        capacity: _Sizes,
        inputs: tuple[Tensor, Any],
        leaves: dict[str, nn.Parameter],
    ) -> None:
        for layer in self.model.modules():
            if layer.training and (
                isinstance(layer, nn.SyncBatchNorm) or getattr(layer, "is_synchronised", False)
            ):
                raise RuntimeError(
                    "Replayed: BatchNorm must not be synchronised, since processes record at "
                    "different steps; use torch.compile for such a model"
                )
        if recordings and any(map(int.__gt__, capacity, next(iter(recordings)))):
            recordings.clear()  # Their memory is in pieces that are too small.

        # Autograd ties a parameter to the stream of its first use, so the recording has its own.
        twins: dict[str, Tensor] = {
            f"model.{name}": nn.Parameter(x.detach()) for name, x in leaves.items()
        }
        runner, dtype = _Runner(self.model, self._run), torch.get_autocast_dtype("cuda")

        def run(*args: Any) -> Tensor:
            with torch.autocast(
                "cuda", dtype, torch.is_autocast_enabled("cuda"), cache_enabled=False
            ):
                return torch.func.functional_call(runner, twins, args)

        largest = next(iter(recordings.values()), None)
        state = [*self.model.buffers()]
        recordings[capacity] = Recording(run, inputs, [*twins.values()], state, largest)
