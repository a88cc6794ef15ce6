"""Norms over points: BatchNorm for any number of them, and a norm for each dataset."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn

from torch_pointattn._torch_internals import is_transformed
from torch_pointattn._torch_internals.modules import running_statistics
from torch_pointattn.nn._base import Layer
from torch_pointattn.ops._dense import TYPE_NAMES, linear_norm_op, track_moments
from torch_pointattn.ops._dense_formulas import moments_of


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _SumOverProcesses.apply(grads[0], ctx.group), None


class _Moments(torch.autograd.Function):
    """``moments_of`` by the fused kernels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, valid: Tensor | None) -> Tensor:
        moments = linear_norm_op(x, *[None] * 8, valid, 0.0, "batch")[1]
        ctx.save_for_backward(x, valid, moments)
        return moments

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        x, valid, moments = ctx.saved_tensors
        of_mean, of_variance = grads[0][:2] / moments[2].detach().clamp(min=1)
        line = 2 * of_variance, of_mean, None, moments[0], torch.ones_like(of_mean)
        with torch.autocast(x.device.type, enabled=False):
            return linear_norm_op(x, None, None, *line, None, valid, 0.0, "batch", 0.0)[0], None


def peers_of(norm: Any) -> tuple[bool, Any]:
    """Tell whether our BatchNorm or PyTorch's is synchronised now, and over which process group."""
    is_pytorchs = isinstance(norm, nn.SyncBatchNorm) and distributed.is_initialized()
    is_synchronised = is_pytorchs or norm.__dict__.get("is_synchronised", False)
    return is_synchronised and norm.training, norm.__dict__.get("process_group")


def total(x: Tensor, is_synchronised: bool, group: Any) -> Tensor:
    """Sum over the processes of ``peers_of``."""
    return _SumOverProcesses.apply(x, group) if is_synchronised else x


def takes_batch_statistics(norm: Any) -> bool:
    """Tell whether a BatchNorm measures its input, as opposed to using running statistics."""
    return norm.training or running_statistics(norm)[0] is None


def track(norm: Any, moments: Tensor) -> None:
    """Move a BatchNorm's running statistics toward a batch's mean, variance and count, as due."""
    if not (norm.training and norm.track_running_stats):
        return
    mean, variance, batches = running_statistics(norm)
    if mean is not None:
        track_moments(moments, mean, variance, batches, norm.momentum)
    elif batches is not None:
        batches.add_(1)


def moments_over_processes(moments: Tensor, group: Any) -> Tensor:
    """Return the mean, variance and count over all processes, from those of this one's rows."""
    mean, variance, count = moments[0], moments[1], moments[2].detach()
    sums = total(torch.stack([mean * count, count]), True, group)
    share = count / sums[1].detach().clamp(min=1)
    common = sums[0] / sums[1].detach().clamp(min=1)
    variance = total(share * (variance + (mean - common).square()), True, group)
    return torch.stack([common, variance, sums[1].detach()])


def synchronised_statistics(norm: Any, x: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of the valid rows of all processes."""
    is_composed = not torch.compiler.is_compiling() and is_transformed()
    own = (moments_of if is_composed else _Moments.apply)(x, valid)
    moments = moments_over_processes(own, peers_of(norm)[1])
    track(norm, moments.detach())
    return moments[0], moments[1]


class BatchNorm(nn.BatchNorm1d):
    """``BatchNorm1d`` for any number of points. It compiles into one graph, in training too.

    A batch of one point is normalised to the bias, where PyTorch's layer refuses it. Batches of
    fewer than two points leave the running statistics as they are.

    Examples:
        >>> BatchNorm(1)(torch.tensor([[1.0], [3.0]])).round().tolist()
        [[-1.0], [1.0]]
    """

    def __init__(
        self, channels: int, eps: float = 1e-5, momentum: float | None = 0.1, **options: Any
    ) -> None:
        super().__init__(channels, eps, momentum, **options)
        self.is_synchronised, self.process_group = False, None

    def forward(self, input: Tensor, valid: Tensor | None = None) -> Tensor:
        """Normalise ``(N, C)`` or ``(N, C, L)``.

        With ``(N,)`` bool ``valid``, the other rows are padding. They do not count, and give zeros.
        """
        self._check_input_dim(input)
        if input.dim() == 2:
            return self._normalise(input, valid)
        rows = input.transpose(1, 2)
        valid = None if valid is None else valid.repeat_interleave(rows.shape[1])
        out = self._normalise(rows.flatten(0, 1), valid)
        return out.view(rows.shape).transpose(1, 2).contiguous()

    def _normalise(self, x: Tensor, valid: Tensor | None) -> Tensor:
        given: Any = self.running_mean, self.running_var
        if peers_of(self)[0]:
            given = synchronised_statistics(self, x, valid)
        elif takes_batch_statistics(self):
            given = None, None
        tensors = x, None, None, self.weight, self.bias, None, *given, None, valid
        dtype = TYPE_NAMES.get(x.dtype)
        out, moments = linear_norm_op(*tensors, 0.0, "batch", self.eps, "none", False, dtype)
        if given[0] is None:
            track(self, moments)
        return out


BATCH_NORMS = (BatchNorm, nn.BatchNorm1d, nn.SyncBatchNorm)


def call_with_level(layer: Any, feat: Tensor, level: Any) -> Tensor:
    """Call a layer with as much of the geometry as it takes."""
    if getattr(layer, "takes_level", False):
        return layer(feat, level)
    is_padded = isinstance(layer, BatchNorm) and getattr(level, "valid", None) is not None
    return layer(feat, level.valid) if is_padded else layer(feat)


class PointNorm(Layer):
    """A norm under the key ``norm``, as Point Transformer v2's state dicts have it."""

    takes_level = True

    def __init__(self, channels: int, norm: Callable[[int], nn.Module] = BatchNorm) -> None:
        super().__init__()
        self.norm = norm(channels)

    def _parts(self, level: Any) -> list[Any]:
        return [self.norm]

    def forward(self, feat: Tensor, level: Any = None) -> Tensor:
        """Normalise ``(N, C)`` features at the points of ``level``."""
        return call_with_level(self.norm, feat, level)


class PDNorm(Layer):
    """A norm for each dataset, as in Point Prompt Training. A level's ``condition`` chooses one.

    Args:
        channels: of the features.
        norm: makes one norm from the channels.
        conditions: the names of the datasets.
    """

    takes_level = True

    def __init__(
        self, channels: int, norm: Callable[[int], nn.Module], conditions: Sequence[str]
    ) -> None:
        super().__init__()
        self.conditions = tuple(conditions)
        self.norm = nn.ModuleList(norm(channels) for _ in conditions)

    def _parts(self, level: Any) -> list[Any]:
        if (condition := getattr(level, "condition", None)) not in self.conditions:
            self._refuse(f"condition must be one of {self.conditions}, got {condition!r}")
        return [self.norm[self.conditions.index(condition)]]

    def forward(self, feat: Tensor, level: Any) -> Tensor:
        """Normalise ``(N, C)`` features at the points of ``level``."""
        return call_with_level(self._parts(level)[0], feat, level)


def synchronise_batch_norms(module: nn.Module, process_group: Any = None) -> None:
    """Let each ``BatchNorm`` in a module take its training statistics over all processes' points.

    Unlike PyTorch's ``SyncBatchNorm``, this works on the CPU too.
    """
    for layer in module.modules():
        if isinstance(layer, BatchNorm):
            layer.is_synchronised, layer.process_group = True, process_group
