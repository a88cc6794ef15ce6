"""The BatchNorms of vector attention as lines, as in csrc/attention/edge_norm/kernels.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pointattn.ops._arguments import widened
from torch_pointattn.ops._autograd import Derivatives, gradients_through, is_backward_recorded
from torch_pointattn.ops._registration import ops, register

_fold_norm_backward = ops._fold_norm_backward.default
norm_line, norm_line_backward = ops._norm_line.default, ops._norm_line_backward.default


def moments_from(count: Tensor, mean: Tensor, squares: Tensor) -> Tensor:
    """Return the (3, C) moments of numbers whose squared deviations have this sum."""
    count = count.to(mean.dtype)
    variance = squares.clamp(min=0) / count.clamp(min=1) + (count == 0)
    return torch.stack([mean, variance, count.expand_as(mean)])


def offset_moments(
    weight: Tensor, bias: Tensor, count: Tensor, centre: Tensor, squares: Tensor
) -> Tensor:
    """Return those of a linear layer's results on all offsets."""
    weight = widened(weight)
    spread = (weight[:, :, None] * squares.to(weight.dtype) * weight[:, None]).sum((1, 2))
    return moments_from(count, (weight * centre.to(weight.dtype)).sum(1) + bias, spread)


def _fold_formula(*args: Any) -> tuple[Tensor, Tensor]:
    weight, bias, gain, shift, mean, variance, count, centre, squares, eps = args
    if mean is None:
        moments = offset_moments(weight, bias, count, centre, squares)
    else:
        moments = widened(torch.stack([mean, variance, count.to(mean.dtype).expand_as(mean)]))
    slope = gain * (moments[1] + eps).rsqrt()
    intercept = slope * (bias - moments[0]) + shift
    return torch.cat([slope[:, None] * weight, intercept[:, None]], 1), moments.detach()


def _keep_fold(outputs: Sequence[Tensor], *args: Any) -> tuple[Any, ...]:
    """Running statistics may move before the backward pass."""
    given = [x if x is None or x.requires_grad else x.clone() for x in args[4:6]]
    return *args[:4], *given, *args[6:]


def _fold_gradients(grads: Sequence[Any], needs: Sequence[bool], *args: Any) -> tuple[Any, ...]:
    if grads[0] is None:
        return ()
    if is_backward_recorded() or any(needs[4:]):
        return tuple(gradients_through(lambda *x: _fold_formula(*x)[0], grads[0], needs, args))
    of_weight, of_vectors = _fold_norm_backward(grads[0], *args)
    return of_weight, *of_vectors.unbind()


def _blank(gain: Tensor, *shape: int) -> Tensor:
    return gain.new_empty(shape, dtype=torch.promote_types(gain.dtype, torch.float32))


def _fake_fold(columns: int, weight: Tensor, bias: Tensor, gain: Tensor, *_: Any) -> Any:
    return _blank(gain, len(gain), columns), _blank(gain, 3, len(gain))


def _fake_line(bias: Tensor, gain: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _blank(gain, 2, (len(gain) + 3) // 4 * 4), _blank(gain, 3, len(gain))


fold_norm = register(
    ops._fold_norm.default,
    fake=lambda *args: _fake_fold(4, *args),
    derivatives=Derivatives(
        _fold_gradients,
        keep=_keep_fold,
        fill_missing=False,
        constant_outputs=[1],
        formula=_fold_formula,
    ),
)
register(_fold_norm_backward, fake=lambda grad, *args: _fake_fold(3, *args))
register(norm_line, fake=_fake_line)
register(norm_line_backward, fake=lambda *args: _fake_line(*args[3:])[::-1])
