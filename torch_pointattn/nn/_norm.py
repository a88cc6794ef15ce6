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


class BatchNorm(nn.BatchNorm1d):
    """``BatchNorm1d`` for ``(N, C)`` that compiles into one graph for every N, in training too.

    A batch of one point is normalised to the bias, where PyTorch's layer refuses it. Batches of
    fewer than two points leave the running statistics as they are.

    Example:
        >>> BatchNorm(1)(torch.tensor([[1.0], [3.0]])).round().tolist()
        [[-1.0], [1.0]]
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(channels, eps, momentum)
        self.is_synchronised, self.process_group = False, None

    def forward(self, input: Tensor, valid: Tensor | None = None) -> Tensor:
        """Normalise each channel. With ``(N,)`` bool ``valid``, only those rows are measured."""
        is_special = self.training and (self.is_synchronised or valid is not None)
        if not (torch.compiler.is_compiling() or is_special) and len(input) > 1:
            return super().forward(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance = (
            self._measure(x, valid) if self.training else (self.running_mean, self.running_var)
        )
        return ((x - mean) * ((variance + self.eps).rsqrt() * self.weight) + self.bias).to(
            input.dtype
        )

    def _total(self, x: Tensor) -> Tensor:
        if not self.is_synchronised:
            return x
        return _SumOverProcesses.apply(x, self.process_group)

    def _measure(self, x: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor]:
        def add_up(terms: Tensor) -> Tensor:
            return (terms if valid is None else terms.where(valid[:, None], 0)).sum(0)

        sums = self._total(torch.cat([add_up(x), add_up(x.new_ones(x.shape[0], 1))]))
        count = sums[-1].detach()
        mean = sums[:-1] / count.clamp(min=1)
        squares = self._total(add_up((x - mean).square()))
        with torch.no_grad():
            share = (count > 1) * self.momentum
            self.running_mean += share * (mean - self.running_mean)
            self.running_var += share * (squares / (count - 1).clamp(min=1) - self.running_var)
            self.num_batches_tracked += count > 1
        return mean, squares / count.clamp(min=1)


def synchronise_batch_norms(module: nn.Module, process_group: Any = None) -> None:
    """Let each ``BatchNorm`` in a module take its training statistics over all processes' points.

    Unlike PyTorch's ``SyncBatchNorm``, this works on the CPU too.
    """
    for layer in module.modules():
        if isinstance(layer, BatchNorm):
            layer.is_synchronised, layer.process_group = True, process_group
