"""Batch normalisation over points, for any number of them."""

from typing import Any

import torch
from torch import Tensor, distributed, nn


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _SumOverProcesses.apply(grads[0], ctx.group), None


def peers_of(norm: Any) -> tuple[bool, Any]:
    """Tell whether our BatchNorm or PyTorch's is synchronised, and over which process group."""
    if isinstance(norm, nn.SyncBatchNorm):
        return distributed.is_initialized(), norm.process_group
    return getattr(norm, "is_synchronised", False), getattr(norm, "process_group", None)


def total(x: Tensor, is_synchronised: bool, group: Any) -> Tensor:
    """Sum over the processes of ``peers_of``."""
    return _SumOverProcesses.apply(x, group) if is_synchronised else x


def track(norm: Any, count: Tensor, mean: Tensor, squares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the batch's count, mean and variance, and move the running statistics toward them.

    The arguments are of this process's rows, and ``squares`` sums their squared deviations.
    """
    if (peers := peers_of(norm))[0]:
        sums = total(torch.cat([mean * count, count[None]]), *peers)
        common = sums[:-1] / sums[-1].detach().clamp(min=1)
        squares = total(squares + count * (mean - common).square(), *peers)
        count, mean = sums[-1].detach(), common
    with torch.no_grad():
        rate = 1 / (norm.num_batches_tracked + 1) if norm.momentum is None else norm.momentum
        share = (count > 1).to(mean.dtype) * rate
        variance = squares.detach() / (count - 1).clamp(min=1)
        # `+=` would register each buffer again, which PyTorch 2.10 cannot trace after an export.
        norm.running_mean.add_(share * (mean.detach() - norm.running_mean))
        norm.running_var.add_(share * (variance - norm.running_var))
        norm.num_batches_tracked.add_(count > 1)
    return count, mean, squares / count.clamp(min=1) + (count == 0)  # lest padding be magnified


class BatchNorm(nn.BatchNorm1d):
    """``BatchNorm1d`` for ``(N, C)`` that compiles into one graph for every N, in training too.

    A batch of one point is normalised to the bias, where PyTorch's layer refuses it. Batches of
    fewer than two points leave the running statistics as they are.

    Examples:
        >>> BatchNorm(1)(torch.tensor([[1.0], [3.0]])).round().tolist()
        [[-1.0], [1.0]]
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(channels, eps, momentum)
        self.is_synchronised, self.process_group = False, None

    def forward(self, input: Tensor, valid: Tensor | None = None) -> Tensor:
        """Normalise each channel. With ``(N,)`` bool ``valid``, other rows are padding."""
        is_special = self.training and (self.is_synchronised or valid is not None)
        if not (torch.compiler.is_compiling() or is_special) and len(input) > 1:
            return super().forward(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance = (
            self._measure(x, valid) if self.training else (self.running_mean, self.running_var)
        )
        x = x - mean if valid is None else (x - mean).where(valid[:, None], 0)
        return (x * ((variance + self.eps).rsqrt() * self.weight) + self.bias).to(input.dtype)

    def _measure(self, x: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor]:
        def add_up(terms: Tensor) -> Tensor:
            return (terms if valid is None else terms.where(valid[:, None], 0)).sum(0)

        count = add_up(x.new_ones(x.shape[0], 1))[0]
        # About a constant centre, no sum of the backward pass has to wait for another.
        centre = add_up(x.detach()) / count.clamp(min=1)
        deviations = x - centre
        rest = add_up(deviations) / count.clamp(min=1)
        squares = add_up(deviations.square()) - count * rest.square()
        return track(self, count, centre + rest, squares.clamp(min=0))[1:]


class PointNorm(nn.Module):
    """A ``BatchNorm`` under the key that Point Transformer v2's state dicts give it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = BatchNorm(channels)

    def forward(self, feat: Tensor, valid: Tensor | None) -> Tensor:
        return apply_to_valid(self.norm, feat, valid)


class Layers(nn.Sequential):
    """Layers among which a ``BatchNorm`` learns which rows are real."""

    def forward(self, feat: Tensor, valid: Tensor | None) -> Tensor:  # type: ignore[override]
        for layer in self:
            feat = apply_to_valid(layer, feat, valid)
        return feat


def apply_to_valid(layer: nn.Module, feat: Tensor, valid: Tensor | None) -> Tensor:
    """Call a layer, with ``valid`` if it takes that."""
    return layer(feat, valid) if isinstance(layer, (BatchNorm, PointNorm)) else layer(feat)


def synchronise_batch_norms(module: nn.Module, process_group: Any = None) -> None:
    """Let each ``BatchNorm`` in a module take its training statistics over all processes' points.

    Unlike PyTorch's ``SyncBatchNorm``, this works on the CPU too.
    """
    for layer in module.modules():
        if isinstance(layer, BatchNorm):
            layer.is_synchronised, layer.process_group = True, process_group
